import math

import numpy as np
import pytest

from corepin import ScheduleConfig
from corepin.engines import Backend
from corepin.planning import race
from corepin.planning.measure import difference
from corepin.planning.trial import Trial
from corepin.running.target import Target
from corepin.schedule import EngineName, ForwardType


def trial(backend, seconds, problem=None):
    engine, device = backend.split("/")
    return Trial(Target(Backend(EngineName(engine), ForwardType(device))), seconds, problem=problem)


@pytest.mark.parametrize(
    ("reference", "rival", "wins"),
    [(1e-2, 8.9e-3, True), (1e-2, 9.1e-3, False), (200e-6, 140e-6, True), (200e-6, 160e-6, False)],
)
def test_the_reference_is_left_only_for_a_tenth_and_fifty_microseconds(reference, rival, wins):
    incumbent, challenger = trial("onnxruntime/cpu", reference), trial("openvino/cpu", rival)
    assert race.winners(ScheduleConfig(), [challenger], incumbent) == [challenger if wins else incumbent]


def test_all_takes_the_fastest_verified_backend_of_each_device_fastest_first():
    trials = [
        trial("mnn/cpu", 1, "differs"),
        trial("openvino/cpu", 5),
        trial("onnxruntime/vulkan", 60),
        trial("mnn/cuda", 3),
        trial("onnxruntime/cuda", 2),
        trial("openvino/npu", None, "failed"),
    ]
    chosen = race.winners(ScheduleConfig(type="all"), trials, trial("onnxruntime/cpu", 10))
    assert [str(each.target) for each in chosen] == ["onnxruntime/cuda", "openvino/cpu", "onnxruntime/vulkan"]


@pytest.mark.parametrize(
    ("schedule", "configured", "tolerance"),
    [
        (ScheduleConfig(), None, 1e-4),
        (ScheduleConfig(), 1e-2, 1e-2),
        (ScheduleConfig(engine="mnn"), None, 5e-3),
        (ScheduleConfig(type="cuda"), 1e-6, 1e-6),
        (ScheduleConfig().with_precision("low"), 1e-6, 5e-2),
        (ScheduleConfig().with_precision("low"), 0.2, 0.2),
    ],
)
def test_the_tolerance_follows_the_schedule(schedule, configured, tolerance):
    assert race.tolerance_for(schedule, configured) == tolerance


@pytest.mark.parametrize(
    ("expected", "actual", "apart"),
    [
        ([0.0, 10.0], [1.0, 10.0], 0.1),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0),
        ([np.nan, 1.0], [0.0, 1.0], math.inf),
        ([0.0, 1.0], [np.nan, 1.0], math.inf),
        ([1.0], [[1.0]], math.inf),
        ([1, 2, 3, 1000], [1, 2, 3, 1001], 0.25),
    ],
)
def test_a_difference_is_a_share_of_the_range_or_of_the_exact_elements(expected, actual, apart):
    assert difference([np.array(expected)], [np.array(actual)]) == pytest.approx(apart)
