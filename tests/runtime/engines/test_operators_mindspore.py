"""MindSpore Lite earns the entries on its list."""

import pytest

from corepin.engines.mindspore import PYTHON_VARIABLE
from tests.support import mindspore
from tests.support.operators import compositions, misfits, trials
from tests.support.operators.forms import GROUPS
from tests.support.operators.trials import MINDSPORE_LITE

UNLISTED = ("recurrences", "fused", "quantised", "quantised_text", "rearrangements", "Boolean moves")
pytestmark = pytest.mark.tools


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    monkeypatch.setenv(PYTHON_VARIABLE, str(mindspore.PYTHON))


@pytest.mark.parametrize("group", [name for name in GROUPS if name not in UNLISTED])
def test_each_form_is_answered_as_the_reference_answers_it(group):
    assert trials.wrong_answers_in(MINDSPORE_LITE, group) == []


@pytest.mark.parametrize("concealed", [False, True])
@pytest.mark.parametrize("group", misfits.GROUPS)
def test_what_does_not_fit_is_never_answered(group, concealed):
    assert misfits.answered(MINDSPORE_LITE, group, concealed) == []


@pytest.mark.parametrize("seed", range(3))
def test_random_compositions_are_answered_as_the_reference_answers_them(seed):
    assert compositions.wrong_answers(MINDSPORE_LITE, seed) == []
