"""Answers that are far larger than their requests, for callers that are slow or gone."""

import socket

import grpc
import numpy as np
import pytest

from corepin_server.proto import pb
from tests.server.front.test_overload import count, raw_post
from tests.support.daemon import Daemon, wait_until
from tests.support.engines import random
from tests.support.graphs import save

ONE = {"x": np.ones((1, 1), "f")}


@pytest.fixture
def daemon(tmp_path):
    text = "g (float[1, 1] x) => (float[1, 1000000] y) { y = Mul(x, k) }"
    model = save(tmp_path / "large.onnx", text, k=random(1, 1_000_000))
    with Daemon(model, "--engine", "onnxruntime", "--max-queue-bytes", "64MiB") as started:
        yield started


def test_answers_that_wait_to_be_encoded_fill_the_queue_and_go_with_their_callers(daemon):
    callers = [socket.create_connection(("127.0.0.1", daemon.port)) for _ in range(100)]
    for each in callers:
        each.sendall(raw_post("large", ONE))
    wait_until(lambda: daemon.metric("corepin_batch_size_count") >= 40)
    assert daemon.post("large", ONE).status_code == 429
    for each in callers:
        each.close()
    wait_until(lambda: count(daemon, "CANCELLED", "large"))
    wait_until(lambda: daemon.post("large", ONE).is_success)


@pytest.mark.slow
def test_a_stream_that_is_not_read_is_told_so_and_does_not_hold_up_shutdown(daemon):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1]}
    request = pb.ModelInferRequest(model_name="large", inputs=[tensor], raw_input_contents=[bytes(4)])
    with grpc.insecure_channel(daemon.grpc_address) as channel:
        method = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        resumed, never_read = (method(iter([request.SerializeToString()] * 16), timeout=200) for _ in range(2))
        wait_until(lambda: daemon.log.count("ending a gRPC stream") == 2)
        with pytest.raises(grpc.RpcError, match="stopped reading"):
            list(resumed)
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0
        never_read.cancel()
    assert "Traceback" not in daemon.log
