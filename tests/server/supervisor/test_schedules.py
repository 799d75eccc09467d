import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc

from tests.support.daemon import FREE_PORTS, Daemon, run_cli, triton_inputs, wait_until
from tests.support.graphs import save_mlp
from tests.support.models import write

X = {"x": np.ones((1, 8), "f")}
CORES = sorted(os.sched_getaffinity(0))[:2]
two_cores = pytest.mark.skipif(len(CORES) < 2, reason="this machine has only one core")
ON_TWO_CORES = ["taskset", "--cpu-list", ",".join(map(str, CORES))]


def model(folder, schedules):
    save_mlp(folder / "model.onnx")
    write(folder / "corepin.yaml", f"schedules: {schedules}")
    return folder


def affinities(pid):
    statuses = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status")]
    return sorted(re.search(r"Cpus_allowed_list:\s*(\S+)", status)[1] for status in statuses)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    schedules = """{
        default: {cpu_bind_mode: higher_cpu},
        features: {save_tensors: [hidden]},
        wide: {num_threads: 2, cpu_bind_mode: MID_CPU},
        gpu: {type: metal},
        strict: {type: metal, backup_type: none}}"""
    with Daemon(model(tmp_path_factory.mktemp("models") / "mlp", schedules), prefix=ON_TWO_CORES) as started:
        yield started


@two_cores
def test_each_lane_is_pinned_to_its_own_core(daemon):
    row = daemon.session("mlp")
    assert sorted(row["lanes"]) == [[core] for core in CORES]
    assert {str(core) for core in CORES} <= set(affinities(row["pid"]))


@two_cores
def test_a_wide_lane_has_a_thread_for_each_of_its_cores(daemon):
    row = daemon.session("mlp", "wide")
    assert (row["lanes"], row["num_threads"]) == ([CORES], 2)
    assert len(affinities(row["pid"])) == 3


@two_cores
def test_reserved_cores_are_cleared_of_other_sessions(tmp_path):
    model(tmp_path / "shared", "{default: {cpu_bind_mode: higher_cpu}}")
    model(tmp_path / "owner", "{default: {reserved_cores: 1}}")
    with Daemon(tmp_path, "--model-control-mode=explicit", "--load-model=shared", prefix=ON_TWO_CORES) as daemon:
        shared = daemon.session("shared")["pid"]
        assert daemon.http.post("/v2/repository/models/owner/load").status_code == 200
        (reserved,), (left,) = set(affinities(daemon.session("owner")["pid"])), set(affinities(shared))
        assert {reserved, left} == set(map(str, CORES))
        daemon.http.post("/v2/repository/models/owner/unload")
        assert {reserved, left} <= set(affinities(shared))


def test_a_named_schedule_adds_its_saved_tensors(daemon):
    assert list(daemon.infer("mlp", X, schedule="features")) == ["y", "hidden"]
    assert daemon.post("mlp", X, ["hidden"]).status_code == 400


def test_an_absent_device_goes_to_the_backup_and_says_so(daemon):
    parameters = daemon.post("mlp", X, schedule="gpu").json()["parameters"]
    assert parameters["backend"] == "onnxruntime/cpu"
    assert "metal" in parameters["fallback_reason"]
    assert daemon.metric("corepin_fallbacks_total", reason="unavailable") == 1
    assert daemon.log.count("fell back") == 1


def test_without_a_backup_an_absent_device_is_an_error_for_that_schedule_alone(daemon):
    assert "backup_type is none" in daemon.post("mlp", X, schedule="strict").json()["error"]
    assert daemon.session("mlp", "strict")["state"] == "failed"
    assert daemon.http.get("/v2/health/ready").status_code == 200


def test_concurrent_first_requests_in_any_spelling_over_either_protocol_share_one_session(daemon):
    def over_grpc():
        with daemon.grpc_client() as client:
            parameters = {"cpu_bind_mode": 0, "forward_type": "CPU"}
            return client.infer("mlp", triton_inputs(tritonclient.grpc, X), parameters=parameters).as_numpy("y")

    before = len(daemon.processes())
    with ThreadPoolExecutor(16) as threads:
        calls = [threads.submit(daemon.infer, "mlp", X, forward_type="cpu", cpu_bind_mode="No_Bind") for _ in range(8)]
        calls += [threads.submit(over_grpc) for _ in range(8)]
        assert all(len(each.result()) for each in calls)
    assert [row["config"]["cpu_bind_mode"] for row in daemon.sessions() if row["schedule"] is None] == ["no_bind"]
    # One worker more, and perhaps the planners' fork server.
    wait_until(lambda: len(daemon.processes()) - before in (1, 2))


def test_override_sessions_are_limited_and_the_least_recently_used_goes(daemon):
    for mode in (1, 2, 3, 4, 1, 5):
        daemon.infer("mlp", X, mode=mode)
    wait_until(lambda: {row["config"]["mode"] for row in daemon.sessions() if row["schedule"] is None} == {1, 3, 4, 5})
    assert daemon.session("mlp", "features")["state"] == "ready"


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"schedule": "fats"}, "it has default, features"),
        ({"forward_type": "tpu"}, "cuda"),
        ({"num_threads": 0}, "num_threads"),
        ({"precision": "half"}, "normal, high, low"),
        ({"enable_float16": "perhaps"}, "enable_float16"),
        ({"save_tensors": "hidden"}, "corepin.yaml"),
        ({"schedule": "wide", "mode": 1}, "does both"),
        ({"timeout": -1}, "whole number"),
    ],
)
def test_a_wrong_parameter_is_refused_with_what_is_allowed(daemon, parameters, words):
    response = daemon.post("mlp", X, **parameters)
    assert response.status_code == 400
    assert words in response.json()["error"]


def test_an_idle_override_session_is_closed(tmp_path):
    with Daemon(model(tmp_path / "mlp", "{}"), "--override-idle-secs", 0.1) as daemon:
        daemon.infer("mlp", X, num_threads=1)
        wait_until(lambda: [row["schedule"] for row in daemon.sessions()] == ["default"])
        daemon.infer("mlp", X, num_threads=1)


def test_overrides_can_be_switched_off(tmp_path):
    with Daemon(model(tmp_path / "mlp", "{one: {lanes: 1}}"), env={"COREPIN_NO_REQUEST_OVERRIDES": "true"}) as daemon:
        assert "--no-request-overrides" in daemon.post("mlp", X, num_threads=1).json()["error"]
        assert daemon.post("mlp", X, schedule="one").status_code == 200


def test_an_unknown_saved_tensor_is_refused_with_near_matches(tmp_path):
    result = run_cli("serve", model(tmp_path / "mlp", "{f: {save_tensors: [hiden]}}"), *FREE_PORTS)
    assert result.returncode == 1
    assert re.search('schedule "f".*hiden.*"hidden"', result.stderr)
