import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from tests.support.daemon import Daemon, outputs_of, wait_until
from tests.support.graphs import plain_onnxruntime, save, save_mlp
from tests.support.models import save_lookup, write

CENTRE = "g (float[N, 2] x) => (float[N, 2] y) { mean = ReduceMean<axes=[0]>(x) y = Sub(x, mean) }"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_mlp(folder / "mlp/model.onnx")
    write(folder / "mlp/corepin.yaml", "schedules: {default: {save_tensors: [hidden]}}")
    save_lookup(folder / "lookup.onnx")
    save(folder / "centre.onnx", CENTRE)
    picky = "g (float[N, M] x) => (float[N, 7, 11] y) { y = Reshape(x, shape) }"
    save(folder / "picky.onnx", picky, shape=np.array([0, 7, 11]))
    return folder


@pytest.fixture(scope="module")
def daemon(folder):
    with Daemon(folder) as started:
        yield started


@contextmanager
def piled_up(daemon, model, requests):
    """Sends the requests while the worker is stopped, so that most of them must share a batch."""
    outputs_of(daemon.post(model, *requests[0]))
    pid = daemon.signal_worker(model, signal.SIGSTOP)
    with ThreadPoolExecutor(len(requests)) as threads:
        try:
            futures = [threads.submit(daemon.post, model, *each) for each in requests]
            wait_until(lambda: daemon.session(model)["queue_depth"] >= 3)
        finally:
            os.kill(pid, signal.SIGCONT)
        yield [future.result() for future in futures]


def test_callers_in_one_batch_get_their_own_rows_and_outputs(daemon, folder):
    rng = np.random.default_rng(0)
    wanted = [["y"], ["hidden"], ["hidden", "y"]]
    requests = [({"x": rng.standard_normal((1 + i % 4, 8), np.float32)}, wanted[i % 3]) for i in range(12)]
    with piled_up(daemon, "mlp", requests) as responses:
        for (inputs, names), response in zip(requests, responses, strict=True):
            answer = outputs_of(response)
            assert list(answer) == names
            assert all(len(values) == len(inputs["x"]) for values in answer.values())
            if "y" in names:
                expected = plain_onnxruntime(folder / "mlp/model.onnx", inputs)["y"]
                np.testing.assert_allclose(answer["y"], expected, atol=1e-5)
    assert daemon.metric("corepin_batch_size_count", model="mlp") < len(requests)


def test_only_the_guilty_request_of_a_batch_fails(daemon):
    ids = [0, 1, 2, 3, 4, 5, 99, 6, 7, 8, 99, 9]
    with piled_up(daemon, "lookup", [({"ids": np.array([each])},) for each in ids]) as responses:
        assert [each.status_code for each in responses] == [400 if each == 99 else 200 for each in ids]
        answers = [outputs_of(each)["y"][0, 0] for each in responses if each.status_code == 200]
    assert answers == [4 * each for each in range(10)]


def test_a_model_that_mixes_rows_is_never_batched(daemon):
    assert daemon.session("centre")["batching"].startswith("off: ReduceMean")
    with piled_up(daemon, "centre", [({"x": np.full((1, 2), each, "f")},) for each in range(12)]) as responses:
        assert all(not outputs_of(each)["y"].any() for each in responses)


def test_a_model_that_refuses_generated_inputs_is_served_unbatched(daemon):
    assert daemon.session("picky")["batching"].startswith("off")
    assert daemon.infer("picky", {"x": np.ones((1, 77), "f")})["y"].shape == (1, 7, 11)
