import json
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from tests.support.daemon import Daemon, json_request, outputs_of, triton_inputs, wait_until
from tests.support.models import Gate, save_adder, save_spinner, write
from tests.support.traffic import adder_traffic


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_adder(folder / "adder.onnx", 1)
    save_spinner(folder / "spinner.onnx")
    return folder


@pytest.fixture(scope="module")
def gate(folder):
    return Gate(folder / "gate")


@pytest.fixture(scope="module")
def daemon(folder, gate):
    with Daemon(folder, "--max-queue-size", 16, "--max-queue-bytes", "100kB") as started:
        yield started


def count(daemon, code, model="gate"):
    samples = (each for each in daemon.samples() if each.name == "corepin_requests_total")
    return sum(each.value for each in samples if (each.labels["model"], each.labels["code"]) == (model, code))


def raw_post(model, inputs):
    body = json.dumps(json_request(inputs)).encode()
    return b"POST /v2/models/%b/infer HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (
        model.encode(),
        len(body),
        body,
    )


def test_a_full_queue_refuses_at_once_and_harms_no_other_model(daemon, gate):
    with ThreadPoolExecutor(16) as threads, gate.closed(), daemon.grpc_client() as client:
        held = [threads.submit(daemon.post, "gate", gate.request(1)) for _ in range(16)]
        wait_until(lambda: daemon.metric("corepin_queue_depth", model="gate") == 14)
        refusal = daemon.post("gate", gate.request(5))
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        with pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*16 requests queued"):
            client.infer("gate", triton_inputs(tritonclient.grpc, gate.request(5)))
        assert daemon.infer("adder", {"x": np.zeros(1, "f")})["y"] == 1
    assert [each.result().status_code for each in held] == [200] * 16


def test_a_flooded_schedule_leaves_room_for_a_named_one(tmp_path):
    gate = Gate(tmp_path / "gate")
    write(tmp_path / "gate/corepin.yaml", "schedules: {other: {cpu_bind_mode: mid_cpu}}")
    with Daemon(tmp_path, "--max-queue-size", 1) as daemon, ThreadPoolExecutor(1) as threads, gate.closed():
        threads.submit(daemon.post, "gate", gate.request(1))
        gate.wait_until_held()
        assert daemon.post("gate", gate.request(2)).status_code == 429
        assert daemon.post("gate", gate.request(2), schedule="other", padding=" " * 20_000).status_code == 200


def test_a_queue_is_bounded_in_bytes_too(daemon, gate):
    def post_padded():
        return daemon.http.post(
            "/v2/models/gate/infer", content=json.dumps(json_request(gate.request(1))).ljust(60_000)
        )

    with ThreadPoolExecutor(1) as threads, gate.closed():
        held = threads.submit(post_padded)
        gate.wait_until_held()
        assert "bytes queued" in post_padded().json()["error"]
    assert held.result().status_code == 200


def test_a_higher_priority_goes_first(daemon, gate):
    with ThreadPoolExecutor(8) as threads, gate.closed():
        for _ in range(3):
            threads.submit(daemon.post, "gate", gate.request(1), priority=1)
        wait_until(lambda: daemon.session("gate")["queue_depth"] == 1)
        for waiting, (value, priority) in enumerate([(10, 0), (20, 5), (30, 2)], 2):
            threads.submit(daemon.post, "gate", gate.request(value), priority=priority)
            wait_until(lambda depth=waiting: daemon.session("gate")["queue_depth"] == depth)
    assert gate.runs == [1, 1, 1, 30, 20, 10]


def test_a_deadline_fires_behind_a_long_run_and_the_request_never_runs(daemon, gate):
    before = count(daemon, "DEADLINE_EXCEEDED")
    with ThreadPoolExecutor(1) as threads, gate.closed(), daemon.grpc_client() as client:
        held = threads.submit(daemon.post, "gate", gate.request(1))
        gate.wait_until_held()
        assert [daemon.post("gate", gate.request(7), timeout=50_000).status_code for _ in range(3)] == [504] * 3
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            client.infer("gate", triton_inputs(tritonclient.grpc, gate.request(7)), client_timeout=1)
        wait_until(lambda: count(daemon, "DEADLINE_EXCEEDED") == before + 4)
    assert held.result().status_code == 200
    daemon.infer("gate", gate.request(8))
    assert gate.runs == [1, 8]


def test_cancelled_and_disconnected_requests_are_never_run(daemon, gate):
    before = count(daemon, "CANCELLED")
    with ThreadPoolExecutor(2) as threads, gate.closed(), daemon.grpc_client() as client:
        held = threads.submit(daemon.post, "gate", gate.request(1))
        gate.wait_until_held()
        inputs = triton_inputs(tritonclient.grpc, gate.request(7))
        calls = [client.async_infer("gate", inputs, lambda result, error: None) for _ in range(2)]
        client.start_stream(lambda result, error: None)
        client.async_stream_infer("gate", inputs)
        with (
            socket.create_connection(("127.0.0.1", daemon.port)) as plain,
            socket.create_connection(("127.0.0.1", daemon.port)) as pipelined,
        ):
            plain.sendall(raw_post("gate", gate.request(7)))
            pipelined.sendall(raw_post("adder", {"x": np.zeros(1, "f")}) + raw_post("gate", gate.request(7)))
            kept = threads.submit(daemon.post, "gate", gate.request(2))
            wait_until(lambda: daemon.session("gate")["queue_depth"] == 5)
        for call in calls:
            call.cancel()
        client.stop_stream(cancel_requests=True)
        wait_until(lambda: count(daemon, "CANCELLED") == before + 5)
    assert [outputs_of(each.result())["y"] for each in (held, kept)] == [1, 2]
    assert gate.runs == [1, 2]


@pytest.mark.slow
def test_a_flood_is_answered_or_refused_while_other_models_and_health_go_on(daemon):
    request = tritonclient.grpc.service_pb2.ModelInferRequest(
        model_name="spinner", inputs=[{"name": "steps", "datatype": "INT64", "contents": {"int64_contents": [1000]}}]
    )
    front_end, stop, outcomes = psutil.Process(daemon.process.pid), threading.Event(), Counter()

    def flood():
        with grpc.insecure_channel(daemon.grpc_address) as channel:
            infer = tritonclient.grpc.service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
            while not stop.is_set():
                outcomes.update([call.code().name for call in [infer.future(request) for _ in range(160)]])

    with ThreadPoolExecutor(1) as threads:
        flooding = threads.submit(flood)
        try:
            wait_until(lambda: outcomes.total() > 800)
            memory = front_end.memory_info().rss
            with adder_traffic(daemon, "adder", 1):
                wait_until(lambda: daemon.http.get("/v2/health/ready").raise_for_status() and outcomes.total() > 2400)
            assert front_end.memory_info().rss - memory < 20 * 2**20
        finally:
            stop.set()
        flooding.result()
    assert outcomes.keys() == {"OK", "RESOURCE_EXHAUSTED"}
