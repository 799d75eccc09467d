import re
from pathlib import Path

import httpx
import numpy as np
import pytest
import tritonclient.grpc
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from tests.support.daemon import Daemon, json_request, triton_inputs, wait_until
from tests.support.graphs import save_mlp
from tests.support.models import write

X = {"x": np.ones((3, 8), "f")}
AWKWARD = 'a "b" \\ é'
PUBLIC = {
    "corepin_requests_total": "counter",
    "corepin_request_duration_seconds": "histogram",
    "corepin_queue_duration_seconds": "histogram",
    "corepin_compute_duration_seconds": "histogram",
    "corepin_batch_size": "histogram",
    "corepin_queue_depth": "gauge",
    "corepin_fallbacks_total": "counter",
    "corepin_worker_restarts_total": "counter",
    "corepin_session_info": "gauge",
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in (AWKWARD, "counted", "misused"):
        save_mlp(folder / name / "model.onnx")
    write(folder / "misused/corepin.yaml", "schedules: {gpu: {type: metal}}")
    with Daemon(folder, "--engine=onnxruntime", "--frontends=2") as started:
        yield started


def scrape(daemon):
    return httpx.get(daemon.metrics_url, trust_env=False)


def kinds(daemon):
    return dict(re.findall(r"^# TYPE (corepin_\w+) (\w+)$", scrape(daemon).text, re.MULTILINE))


def infer_over_grpc(daemon, model, inputs=X):
    with daemon.grpc_client() as client:
        client.infer(model, triton_inputs(tritonclient.grpc, inputs))


def test_the_public_metrics_keep_their_names_and_types(daemon):
    assert PUBLIC.items() <= kinds(daemon).items()
    assert scrape(daemon).headers["content-type"].startswith("text/plain; version=0.0.4")


def test_the_manual_lists_every_metric_with_its_type(daemon):
    manual = (Path(__file__).parents[3] / "docs/monitoring.md").read_text()
    assert dict(re.findall(r"^\| `(corepin_\w+)` \| (\w+) \|", manual, re.MULTILINE)) == kinds(daemon)


def test_counters_start_at_zero_under_any_model_name(daemon):
    families = text_string_to_metric_families(scrape(daemon).text)
    counting = [family for family in families if family.name.startswith("corepin") and family.type != "gauge"]
    for family in counting:
        values = {sample.value for sample in family.samples if sample.labels.get("model") == AWKWARD}
        assert values == {0} or family.name == "corepin_cpu_throttled_seconds", family.name
    assert len(counting) == 8
    assert daemon.metric("corepin_requests_total", model=AWKWARD, version="1", protocol="grpc", code="INTERNAL") == 0


def test_requests_are_counted_once_across_protocols_and_front_ends(daemon):
    wrong = {"x": np.ones((1, 7), "f")}
    for _ in range(8):
        # A connection each, which the kernel spreads over the front ends.
        daemon.http.post("/v2/models/counted/infer", json=json_request(X), headers={"connection": "close"})
    infer_over_grpc(daemon, "counted")
    daemon.post("counted", wrong)
    with pytest.raises(InferenceServerException):
        infer_over_grpc(daemon, "counted", wrong)

    samples = [sample for sample in daemon.samples() if sample.labels.get("model") == "counted" and sample.value]
    outcomes = {(s.labels["protocol"], s.labels["code"]): s.value for s in samples if "code" in s.labels}
    assert outcomes == {
        ("http", "OK"): 8,
        ("grpc", "OK"): 1,
        ("http", "INVALID_ARGUMENT"): 1,
        ("grpc", "INVALID_ARGUMENT"): 1,
    }
    value = {sample.name.removeprefix("corepin_"): sample.value for sample in samples}
    assert value["request_duration_seconds_count"] == 11
    assert value["queue_duration_seconds_count"] == value["compute_duration_seconds_count"] == 9
    assert value["batch_size_sum"] == 27
    assert [daemon.metric("corepin_batch_size_bucket", model="counted", le=le) for le in ("2.0", "4.0")] == [0, 9]
    inside = value["queue_duration_seconds_sum"] + value["compute_duration_seconds_sum"]
    assert 0 < inside < value["request_duration_seconds_sum"]


def test_gauges_agree_with_the_list_of_sessions(daemon):
    session = daemon.session("misused")
    labels = {"model": "misused", "version": "1"}
    described = {"schedule": "default", "backend": session["backend"], "state": "ready"}
    assert daemon.metric("corepin_session_info", **labels, **described) == 1
    assert len(daemon.sessions("misused")) > 1
    assert daemon.metric("corepin_lanes", **labels) == len(session["lanes"])
    assert daemon.metric("corepin_worker_memory_bytes", **labels) > 2**20
    assert daemon.metric("corepin_ready") == 1


def test_fallbacks_and_restarts_are_counted(daemon):
    daemon.infer("misused", X, schedule="gpu")
    assert daemon.metric("corepin_fallbacks_total", model="misused", reason="unavailable") == 1
    daemon.signal_worker("misused")
    wait_until(lambda: daemon.metric("corepin_worker_restarts_total", model="misused") == 1)


def test_nothing_that_a_client_makes_up_becomes_a_label(daemon):
    daemon.infer("misused", X, backup_type="none")
    before = daemon.metric("corepin_requests_total", model="", version="")
    daemon.post("invented", X)
    daemon.post("misused", X, version=777)
    daemon.post("misused", X, version="invented")
    with pytest.raises(InferenceServerException):
        infer_over_grpc(daemon, "invented")
    daemon.post("misused", {"invented": X["x"]})
    for parameter in ("schedule", "engine", "forward_type", "invented"):
        daemon.post("misused", X, **{parameter: "invented"})
    daemon.http.post("/v2/models/misused/infer", json=json_request(X) | {"id": "invented"})
    daemon.http.get("/v2/models/invented/stats")
    daemon.http.get("/invented")

    assert "invented" not in scrape(daemon).text
    samples = daemon.samples()
    assert {sample.labels.get("version", "") for sample in samples} == {"", "1"}
    assert {sample.labels["schedule"] for sample in samples if "schedule" in sample.labels} == {"", "default", "gpu"}
    assert daemon.metric("corepin_requests_total", model="", version="") == before + 4


def failed_loads(daemon):
    samples = [sample for sample in daemon.samples() if sample.name == "corepin_model_load_failed" and sample.value]
    return {(sample.labels["model"], sample.labels["version"]) for sample in samples}


def test_a_failed_load_shows_until_the_model_is_repaired_or_unloaded(tmp_path):
    for name in ("updated", "misconfigured"):
        save_mlp(tmp_path / name / "1/model.onnx")
    write(tmp_path / "misconfigured/corepin.yaml", "no_such_setting: 1")
    write(tmp_path / "broken/1/model.onnx", "not a model")
    options = ["--engine=onnxruntime", "--model-control-mode=explicit", "--load-model=*", "--strict-readiness=false"]
    with Daemon(tmp_path, *options) as daemon:
        write(tmp_path / "updated/2/model.onnx", "not a model")
        for name in ("updated", "invented"):
            assert daemon.http.post(f"/v2/repository/models/{name}/load").is_error
        assert failed_loads(daemon) == {("broken", "1"), ("misconfigured", ""), ("updated", "2")}
        assert daemon.metric("corepin_ready") == 1

        save_mlp(tmp_path / "broken/1/model.onnx")
        for action in ("broken/load", "misconfigured/unload"):
            assert daemon.http.post(f"/v2/repository/models/{action}").is_success
        assert failed_loads(daemon) == {("updated", "2")}
        assert daemon.metric("corepin_model_load_failed", model="broken") == 0


def test_a_load_that_fails_on_first_use_shows_too(tmp_path):
    write(tmp_path / "broken/1/model.onnx", "not a model")
    with Daemon(tmp_path, "--engine=onnxruntime", "--memory-budget=1GiB") as daemon:
        assert not failed_loads(daemon)
        assert daemon.post("broken", X).is_error
        assert failed_loads(daemon) == {("broken", "1")}
