import itertools
import json
import secrets
import subprocess
import sys
import time
from importlib.util import find_spec

import numpy as np
import pytest
import tritonclient.grpc

from corepin.errors import ConfigError
from corepin_server.telemetry.tracing import otlp_protocol, start_tracing
from tests.support.daemon import Daemon, json_request, triton_inputs, wait_until
from tests.support.graphs import save
from tests.support.models import Gate, save_adder, write
from tests.support.otlp import Receiver

X = {"x": np.ones(3, "f")}
CALLER = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as started:
        yield started


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, receiver):
    folder = tmp_path_factory.mktemp("models")
    save_adder(folder / "adder/model.onnx", 1)
    write(folder / "adder/corepin.yaml", "schedules: {gpu: {type: metal}}")
    save(folder / "double.onnx", "g (float[N] x) => (float[N] y) { y = Add(x, x) }")
    Gate(folder / "gate").shut()
    environment = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc_endpoint,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_BSP_SCHEDULE_DELAY": "20",
    }
    with Daemon(folder, "--engine=onnxruntime", "--frontends=2", env=environment) as started:
        yield started


def over_rest(daemon, headers, model="adder", inputs=X, request_id="", **parameters):
    body = json_request(inputs, **parameters) | {"id": request_id}
    return daemon.http.post(f"/v2/models/{model}/infer", content=json.dumps(body), headers=headers)


def over_grpc(daemon, headers, request_id):
    with daemon.grpc_client() as client:
        client.infer("adder", triton_inputs(tritonclient.grpc, X), request_id=request_id, headers=headers)


def traced(daemon, receiver, send=over_rest, **request):
    """The request's span, which is exported after all its children."""
    trace = secrets.token_hex(16)
    send(daemon, {"traceparent": f"00-{trace}-{CALLER}-01"}, **request)
    return wait_until(lambda: next((s for s in receiver.spans if (s.trace, s.parent) == (trace, CALLER)), None))


def with_id(receiver, request_id):
    return next((span for span in receiver.spans if span.attributes.get("corepin.request_id") == request_id), None)


def names(spans):
    return [span.name for span in spans]


@pytest.mark.parametrize(("protocol", "send"), [("http", over_rest), ("grpc", over_grpc)])
def test_a_request_continues_its_callers_trace(daemon, receiver, protocol, send):
    root = traced(daemon, receiver, send, request_id="order-7")
    assert (root.name, root.error, root.resource["service.name"]) == ("infer adder", None, "corepin")
    assert root.attributes == {
        "corepin.protocol": protocol,
        "corepin.model": "adder",
        "corepin.version": "1",
        "corepin.request_id": "order-7",
        "corepin.code": "OK",
    }
    phases = receiver.children(root)
    assert names(phases) == ["decode", "queue", "compute", "encode"]
    assert phases[2].attributes["corepin.backend"] == "onnxruntime/cpu"
    assert (phases[0].started, phases[-1].ended) == (root.started, root.ended)
    assert all(first.started < first.ended == second.started for first, second in itertools.pairwise(phases))
    assert root.started / 1e9 == pytest.approx(time.time(), abs=600)


def test_a_backup_that_stands_in_for_an_absent_device_shows_as_a_fallback(daemon, receiver):
    phases = receiver.children(traced(daemon, receiver, schedule="gpu"))
    assert names(phases) == ["decode", "fallback", "encode"]
    assert "metal" in phases[1].attributes["corepin.reason"]
    assert names(receiver.children(phases[1])) == ["queue", "compute"]


@pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO has no wheel for this platform")
def test_a_request_that_the_primary_passes_on_shows_both_runs(daemon, receiver):
    root = traced(daemon, receiver, model="double", inputs={"x": np.float32([2**40])}, engine="openvino")
    phases = receiver.children(root)
    assert names(phases) == ["decode", "queue", "compute", "fallback", "encode"]
    first, second = phases[2], receiver.children(phases[3])[1]
    assert (first.attributes["corepin.backend"], first.error) == ("openvino/cpu", "DivertedError")
    assert (second.attributes["corepin.backend"], second.error, root.error) == ("onnxruntime/cpu", None, None)
    assert "10995116" not in repr(receiver.spans)


def test_a_worker_that_dies_fails_the_run_and_the_request(daemon, receiver):
    root = traced(daemon, receiver, model="gate", inputs=Gate.request(-1))
    phases = [(span.name, span.error) for span in receiver.children(root)]
    assert phases == [("decode", None), ("queue", None), ("compute", "WorkerDiedError")]
    assert root.error == "INTERNAL"


def test_a_callers_mistake_is_no_error_and_names_no_span(daemon, receiver):
    root = traced(daemon, receiver, model="made-up")
    assert (root.name, root.error, root.attributes["corepin.code"]) == ("infer", None, "NOT_FOUND")
    assert names(receiver.children(root)) == ["decode"]


@pytest.mark.parametrize("headers", [{}, {"traceparent": "00-nonsense"}, {"traceparent": b"\xff" * 55}])
def test_without_a_usable_traceparent_a_request_starts_a_trace(daemon, receiver, headers):
    request_id = secrets.token_hex()
    assert over_rest(daemon, headers, request_id=request_id).status_code == 200
    assert wait_until(lambda: with_id(receiver, request_id)).parent == ""


def test_a_caller_that_does_not_sample_is_followed(daemon, receiver):
    over_rest(daemon, {"traceparent": f"00-{secrets.token_hex(16)}-{CALLER}-00"}, request_id="unsampled")
    # The same connection, so the same front end exports this one later.
    traced(daemon, receiver)
    assert with_id(receiver, "unsampled") is None


def test_spans_still_waiting_are_sent_at_shutdown_over_http(tmp_path, receiver):
    environment = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.http_endpoint,
        "OTEL_BSP_SCHEDULE_DELAY": "600000",
        "OTEL_SERVICE_NAME": "scoring",
    }
    with Daemon(save_adder(tmp_path / "adder.onnx", 1), "--engine=onnxruntime", env=environment) as daemon:
        over_rest(daemon, {}, request_id="last")
        assert with_id(receiver, "last") is None
    assert with_id(receiver, "last").resource["service.name"] == "scoring"


def test_with_tracing_off_the_sdk_is_never_imported():
    code = """if True:
        import sys, corepin_server.daemon.run
        from corepin_server.telemetry.tracing import start_tracing
        print(start_tracing(), "opentelemetry.sdk" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], env={}, text=True) == "None False\n"


@pytest.mark.parametrize(
    ("variables", "protocol"),
    [
        ({}, None),
        ({"EXPORTER_OTLP_ENDPOINT": "http://collector:4318"}, "http/protobuf"),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "http://collector:4317/"}, "grpc"),
        ({"EXPORTER_OTLP_ENDPOINT": "http://collector", "EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"}, "grpc"),
        ({"EXPORTER_OTLP_ENDPOINT": "http://collector", "SDK_DISABLED": "True"}, None),
        ({"EXPORTER_OTLP_ENDPOINT": "http://collector", "TRACES_EXPORTER": "none"}, None),
    ],
)
def test_the_standard_variables_choose_the_protocol(variables, protocol):
    assert otlp_protocol({f"OTEL_{name}": value for name, value in variables.items()}) == protocol


def test_an_unknown_protocol_is_refused():
    with pytest.raises(ConfigError, match='"http/json"; expected "grpc" or "http/protobuf"'):
        otlp_protocol({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"})


def test_without_the_packages_the_error_names_the_extra(monkeypatch, receiver):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.http_endpoint)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    monkeypatch.delitem(sys.modules, "corepin_server.telemetry.spans", raising=False)
    with pytest.raises(ConfigError, match=r'`pip install "\.\[otel\]"` in your clone'):
        start_tracing()
