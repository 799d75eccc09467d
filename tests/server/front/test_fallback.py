"""Each kind of fallback through the daemon, on real engines, with no failed request."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import tritonclient.grpc

from corepin.running.fallback import FAILURES_TO_BYPASS
from tests.support import faults, mindspore, vulkan
from tests.support.daemon import Daemon, outputs_of, triton_inputs, wait_until
from tests.support.engines import assert_close, random
from tests.support.faults import LONG, REFERENCE, SHORT
from tests.support.graphs import plain_onnxruntime, save, save_mlp
from tests.support.models import write

OPENVINO = "{default: {engine: openvino}}"
SCHEDULES = {
    "default": "{}",
    "all": "{type: all}",
    "openvino": "{engine: openvino}",
    "low": "{engine: openvino, backend_config: {precision: low}}",
    "mnn": "{engine: mnn, backup_type: none}",
}
MODELS = {
    "absent": (save_mlp, "{default: {type: opengl}}"),
    "ineligible": (faults.save_determinant, OPENVINO),
    "wrong": (faults.save_ill_conditioned, "{default: {engine: mnn}}"),
    "failing": (faults.save_pool, OPENVINO),
    "dying": (save_mlp, OPENVINO),
    "idle": (save_mlp, OPENVINO),
    "doubles": (faults.save_doubles, OPENVINO),
    "shortcuts": (faults.save_shortcuts, "{" + ", ".join(f"{name}: {text}" for name, text in SCHEDULES.items()) + "}"),
}
X = {"x": random(2, 8)}


def add_model(folder, save_model, schedules):
    write(folder / "corepin.yaml", f"schedules: {schedules}")
    return save_model(folder / "model.onnx")


def served_by(daemon, model, inputs, **parameters):
    """The response's parameters."""
    response = daemon.post(model, inputs, **parameters)
    assert response.status_code == 200, response.text
    return response.json()["parameters"]


def fallback_lines(daemon, model):
    return daemon.log.replace("\\", "").count(f'model "{model}" fell back')


@contextmanager
def traffic(daemon, model, path, clients=3, **parameters):
    """Keeps requests in flight and checks every answer. Yields the list of their parameters."""
    seen, stop, expected = [], threading.Event(), plain_onnxruntime(path, X)["y"]

    def client():
        while not stop.is_set():
            response = daemon.post(model, X, **parameters)
            assert_close(outputs_of(response)["y"], expected)
            seen.append(response.json()["parameters"])

    with ThreadPoolExecutor(clients) as threads:
        calls = [threads.submit(client) for _ in range(clients)]
        try:
            yield seen
        finally:
            stop.set()
            for call in calls:
                call.result()


def wait_for_backend(seen, backend):
    start = len(seen)
    return wait_until(lambda: next((each for each in seen[start:] if each["backend"] == backend), None))


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return faults.FaultyOpenVino(tmp_path_factory.mktemp("faulty"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def paths(root):
    return {name: add_model(root / name, *recipe) for name, recipe in MODELS.items()}


@pytest.fixture(scope="module")
def daemon(root, paths, faulty):
    with Daemon(root, env=faulty.environment) as started:
        wait_until(lambda: started.http.get("/v2/health/ready").status_code == 200, timeout=200)
        yield started


@pytest.mark.parametrize(
    ("model", "inputs", "words"),
    [
        ("absent", X, "mnn/opengl is unavailable"),
        ("ineligible", {"x": random(2, 3, 3)}, 'Det node that makes "y" is not on'),
        ("wrong", {"x": random(9, 3)}, "differs from the reference"),
        ("doubles", {"x": np.array([1 + 1e-12, 0])}, "could answer wrongly"),
    ],
)
def test_the_backup_stands_in_over_both_protocols(daemon, paths, model, inputs, words):
    expected, response = plain_onnxruntime(paths[model], inputs)["y"], daemon.post(model, inputs)
    with daemon.grpc_client() as client:
        result = client.infer(model, triton_inputs(tritonclient.grpc, inputs))
    np.testing.assert_equal([outputs_of(response)["y"], result.as_numpy("y")], [expected] * 2)
    parameters = response.json()["parameters"]
    assert {name: value.string_param for name, value in result.get_response().parameters.items()} == parameters
    row = daemon.session(model)
    assert parameters["backend"] == row["backend"] == REFERENCE
    assert words in parameters["fallback_reason"]
    assert any(words in f"{trial['backend']} {trial['problem']}" for trial in row["race"])
    assert daemon.metric("corepin_fallbacks_total", model=model) == 2
    assert fallback_lines(daemon, model) == 1


def test_a_failed_run_goes_to_the_backup_and_repeated_ones_bypass_the_primary_for_a_while(daemon):
    assert served_by(daemon, "failing", LONG) == {"backend": "openvino/cpu"}
    response = daemon.post("failing", SHORT)
    assert outputs_of(response)["y"].item() == 5
    assert response.json()["parameters"]["backend"] == REFERENCE
    assert "openvino/cpu failed" in response.json()["parameters"]["fallback_reason"]
    assert daemon.metric("corepin_fallbacks_total", model="failing") == 1

    def bypassed():
        last = [served_by(daemon, "failing", inputs) for inputs in [SHORT] * FAILURES_TO_BYPASS + [LONG]][-1]
        return last["backend"] == REFERENCE and "fallback_reason" in last

    for _ in range(FAILURES_TO_BYPASS):
        served_by(daemon, "failing", SHORT)
    assert fallback_lines(daemon, "failing") == 1
    wait_until(bypassed)
    wait_until(lambda: served_by(daemon, "failing", LONG) == {"backend": "openvino/cpu"})
    assert daemon.session("failing")["backend"] == "openvino/cpu"


def test_the_backup_answers_from_a_workers_death_until_a_new_one_can_load(daemon, paths, faulty):
    with traffic(daemon, "dying", paths["dying"]) as seen:
        assert wait_for_backend(seen, "openvino/cpu") == {"backend": "openvino/cpu"}
        faulty.start("refuse")
        try:
            daemon.signal_worker("dying")
            assert "openvino/cpu" in wait_for_backend(seen, REFERENCE)["fallback_reason"]
            wait_until(lambda: "libopenvino.so is damaged" in daemon.log)
            wait_for_backend(seen, REFERENCE)
            assert daemon.session("dying")["backend"] == REFERENCE
        finally:
            faulty.stop("refuse")
        assert wait_for_backend(seen, "openvino/cpu") == {"backend": "openvino/cpu"}
    assert daemon.metric("corepin_fallbacks_total", model="dying") == sum("fallback_reason" in each for each in seen)
    assert daemon.metric("corepin_worker_restarts_total", model="dying") == 1
    assert fallback_lines(daemon, "dying") <= 1


def test_the_request_after_an_idle_worker_was_replaced_goes_to_the_primary(daemon):
    assert served_by(daemon, "idle", X) == {"backend": "openvino/cpu"}
    dead = daemon.signal_worker("idle")
    wait_until(lambda: (row := daemon.session("idle"))["backend"] != REFERENCE and row["pid"] not in (None, dead))
    assert served_by(daemon, "idle", X) == {"backend": "openvino/cpu"}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_no_schedule_lets_a_shortcut_change_an_answer_and_bad_input_trips_nothing(daemon, paths, schedule):
    primary = daemon.session("shortcuts", schedule)["backend"]
    assert (primary != REFERENCE) or schedule in ("default", "all")
    with daemon.grpc_client() as client:
        for inputs in (*faults.WIDE_INTEGERS, *faults.NOT_FINITE):
            tensors = triton_inputs(tritonclient.grpc, inputs)
            result = client.infer("shortcuts", tensors, parameters={"schedule": schedule})
            for name, expected in plain_onnxruntime(paths["shortcuts"], inputs).items():
                np.testing.assert_equal(result.as_numpy(name), expected)
            backend = result.get_response().parameters["backend"].string_param
            assert backend == (primary if np.isfinite(inputs["x"]).all() else REFERENCE)
    for inputs in faults.BAD_IDS * 2:
        assert daemon.post("shortcuts", inputs, schedule=schedule).status_code == 400
    assert served_by(daemon, "shortcuts", faults.ORDINARY, schedule=schedule) == {"backend": primary}
    assert daemon.metric("corepin_fallbacks_total", model="shortcuts", reason="failed") == 0
    assert fallback_lines(daemon, "shortcuts") == 0


@pytest.mark.slow
def test_a_race_that_a_candidate_holds_up_is_finished_later_and_the_session_moves(tmp_path):
    faulty, path = faults.FaultyOpenVino(tmp_path / "faulty"), faults.save_chain(tmp_path / "chain.onnx", 92)
    inputs = {"x": random(1, 32768)}
    expected = plain_onnxruntime(path, inputs)["y"]

    def moved():
        response = daemon.post("chain", inputs)
        assert_close(outputs_of(response)["y"], expected)
        return response.json()["parameters"] == {"backend": "openvino/cpu"}

    faulty.start("hang")
    with Daemon(path, env=faulty.environment) as daemon:
        assert not moved()
        faulty.stop("hang")
        wait_until(moved, timeout=200)
        race = {trial["backend"]: trial for trial in daemon.session("chain")["race"]}
    assert 0 < race["openvino/cpu"]["seconds"] <= 0.9 * race[REFERENCE]["seconds"]
    assert race["openvino/cpu"]["error"] <= 1e-4


@pytest.mark.tools
def test_mindspore_lite_serves_and_survives_its_death(tmp_path):
    path = add_model(tmp_path / "mlp", save_mlp, "{default: {engine: mindspore-lite}}")
    with Daemon(path.parent, env=mindspore.environment()) as daemon, traffic(daemon, "mlp", path) as seen:
        assert wait_for_backend(seen, "mindspore-lite/cpu") == {"backend": "mindspore-lite/cpu"}
        daemon.signal_worker("mlp", signal.SIGSTOP)
        wait_until(lambda: any(each["backend"] == REFERENCE and "fallback_reason" in each for each in seen))
        wait_for_backend(seen, "mindspore-lite/cpu")


@pytest.mark.tools
def test_vulkan_serves_alone_and_beside_the_cpu(tmp_path):
    schedules = "{default: {type: vulkan}, all: {type: all}}"
    path = add_model(tmp_path / "mlp", save_mlp, schedules)
    with Daemon(path.parent, env=vulkan.environment()) as daemon:
        with traffic(daemon, "mlp", path) as seen:
            assert wait_for_backend(seen, "onnxruntime/vulkan") == {"backend": "onnxruntime/vulkan"}
            daemon.signal_worker("mlp", signal.SIGSTOP)
            wait_until(lambda: any(each["backend"] == REFERENCE for each in seen))
            wait_for_backend(seen, "onnxruntime/vulkan")
        wait_until(lambda: daemon.session("mlp", "all")["devices"] == [REFERENCE, "onnxruntime/vulkan"], timeout=200)
        # The slow device takes nothing while the fast one keeps up, and everything while that is away.
        assert served_by(daemon, "mlp", X, schedule="all") == {"backend": REFERENCE}
        with traffic(daemon, "mlp", path, schedule="all") as seen:
            wait_for_backend(seen, REFERENCE)
            # A new CPU worker can be ready before the other device has taken a request.
            for _ in range(10):
                dead = daemon.signal_worker("mlp", signal.SIGSTOP, schedule="all")
                wait_until(lambda dead=dead: daemon.session("mlp", "all")["pid"] != dead)
                wait_until(lambda: daemon.session("mlp", "all")["backend"] == REFERENCE)
                wait_for_backend(seen, REFERENCE)
                if "onnxruntime/vulkan" in (backends := {each["backend"] for each in seen}):
                    break
        assert backends == {REFERENCE, "onnxruntime/vulkan"}


@pytest.mark.tools
def test_a_silent_move_to_the_cpu_is_a_fallback(tmp_path):
    """The provider has no kernel for Sum."""
    save_sum = partial(save, text="g (float[N, 3] x) => (float[N, 3] y) { y = Sum(x, x) }")
    path = add_model(tmp_path / "sum", save_sum, "{default: {type: vulkan, engine: onnxruntime}}")
    with Daemon(path.parent, env=vulkan.environment()) as daemon:
        assert "moved the model to cpu" in served_by(daemon, "sum", {"x": random(1, 3)})["fallback_reason"]
