import pytest

from corepin import ScheduleConfig
from corepin.cache import Cache
from corepin.cpu import detect_machine
from corepin.model import open_model
from corepin.tuning.timing import Setup, Sweep, answer_and_time
from tests.support.engines import assert_close, random
from tests.support.graphs import plain_onnxruntime, save_mlp

SAMPLES = [{"x": random(1, 8, seed=seed)} for seed in range(7)]


@pytest.fixture
def setup(tmp_path):
    schedule = ScheduleConfig(type="cpu", engine="onnxruntime", num_threads=1)
    return Setup(open_model(save_mlp(tmp_path / "m.onnx")), schedule, detect_machine(), Cache())


def test_answers_keep_the_samples_order_across_lanes(setup):
    answers, speeds = answer_and_time(setup, SAMPLES, Sweep(3, 0, None), answer=True)
    for sample, (answer,) in zip(SAMPLES, answers, strict=True):
        assert_close(answer, plain_onnxruntime(setup.model.path, sample)["y"])
    assert [(each.lanes, each.batch) for each in speeds] == [(setup.machine.budget, batch) for batch in (1, 2, 3)]


def test_batches_stop_growing_once_they_pass_the_p99_limit(setup):
    assert [each.batch for each in answer_and_time(setup, SAMPLES, Sweep(128, 0, 0), answer=False)[1]] == [1]
