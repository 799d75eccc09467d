"""ONNX Runtime on Vulkan earns the entries on the list for its devices."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support import vulkan
from tests.support.operators import compositions, misfits, trials
from tests.support.operators.forms import GROUPS
from tests.support.operators.trials import VULKAN

pytestmark = pytest.mark.tools


@pytest.fixture(scope="module")
def process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in vulkan.environment().items():
                patch.setenv(name, value)
            pool.submit(int).result()
        yield pool


@pytest.mark.parametrize("group", [name for name in GROUPS if name != "recurrences"])
def test_each_form_is_answered_as_the_reference_answers_it(process, group):
    assert process.submit(trials.wrong_answers_in, VULKAN, group).result() == []


@pytest.mark.parametrize("concealed", [False, True])
@pytest.mark.parametrize("group", misfits.GROUPS)
def test_what_does_not_fit_is_never_answered(process, group, concealed):
    assert process.submit(misfits.answered, VULKAN, group, concealed).result() == []


@pytest.mark.parametrize("seed", range(3))
def test_random_compositions_are_answered_as_the_reference_answers_them(process, seed):
    assert process.submit(compositions.wrong_answers, VULKAN, seed).result() == []
