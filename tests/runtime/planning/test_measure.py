import math

import numpy as np
import pytest

from corepin.planning.measure import difference, has_evidence
from tests.support.engines import random


@pytest.mark.parametrize("stand_in", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("banned", [1, 50, 99])
def test_banned_classes_hide_no_error_in_the_others(stand_in, banned):
    expected = random(100)
    expected[:banned] = stand_in
    actual = expected.copy()
    actual[-1] += 0.1
    assert difference([expected], [expected]) == 0
    assert 5e-3 < difference([expected], [actual]) < 0.2


def test_one_large_value_hides_no_error_and_may_itself_be_rounded():
    expected = np.float32([500, *random(99)])
    assert difference([expected], [expected + np.float32([0, 0.05, *[0] * 98])]) > 5e-3
    assert difference([expected], [expected * np.float32(1 + 1e-6)]) < 2e-6


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_measure_does_not_depend_on_the_scale_of_ordinary_outputs(scale):
    expected, noise = random(1000) * scale, random(1000, seed=1) * scale
    assert 3e-4 < difference([expected], [expected + noise * 1e-3]) < 8e-4


def test_the_tails_of_probabilities_need_agree_only_absolutely():
    expected = np.float32([0.999, *[1e-9] * 99])
    assert difference([expected], [expected + np.float32(6e-8)]) < 1e-6


@pytest.mark.parametrize("actual", [[1, 2], [1, np.nan], [np.inf, -np.inf], [1, -np.inf, 0]])
def test_an_infinity_must_stay_in_its_place(actual):
    assert difference([np.float32([1, -np.inf])], [np.float32(actual)]) == math.inf


@pytest.mark.parametrize(("values", "shows"), [([], False), ([np.nan, -np.inf], False), ([-np.inf, 0], True)])
def test_only_finite_values_are_evidence(values, shows):
    assert has_evidence(np.float32(values)) is shows


@pytest.mark.parametrize("large", [1e6, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("count", [1, 9])
def test_one_large_number_hides_no_error_in_the_zeros_beside_it(large, count):
    expected = np.float32([*[large] * count, 0])
    assert difference([expected], [np.float32([*expected[:-1], 0.5])]) == 0.5


def test_a_mild_stand_in_hides_no_error_in_large_scores():
    expected = np.float32([*[-1e4] * 8, 12, 15])
    assert difference([expected], [np.float32([*expected[:-1], 16])]) == pytest.approx(1 / (15 + 120))


def test_low_precision_allows_for_outliers_but_not_for_banned_classes():
    outlier, banned = np.float32([30, *random(99)]), np.float32([-1e9, *random(99)])
    assert difference([outlier], [outlier + 0.5], low_precision=True) < 5e-2 < difference([outlier], [outlier + 0.5])
    assert difference([banned], [banned + 5], low_precision=True) > 5e-2
