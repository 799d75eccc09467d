import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from corepin.engines import LoadOptions
from corepin.engines.mindspore import ENGINE, PYTHON_VARIABLE
from corepin.engines.mindspore.process import run_command
from corepin.errors import BackendUnavailableError, ConfigError, InvalidInputError, LoadError, RunError
from corepin.model import open_model
from corepin.schedule import BackendConfig, CpuBindMode, ForwardType
from corepin.signature import Signature, TensorSpec
from tests.support import graphs, mindspore, real_models
from tests.support.engines import assert_close, random

pytestmark = pytest.mark.tools
either_format = pytest.mark.parametrize("suffix", [".ms", ".mindir"])


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    monkeypatch.setenv(PYTHON_VARIABLE, str(mindspore.PYTHON))


@pytest.fixture
def mlp(tmp_path):
    return graphs.save_mlp(tmp_path / "mlp.onnx")


def load(path, **options):
    return ENGINE.load(open_model(path), LoadOptions(**options))


def native(path, suffix=".ms"):
    run_command(str(mindspore.PYTHON), "convert", str(path), str(path.with_suffix(suffix)))
    return path.with_suffix(suffix)


def with_new_children(action):
    before = set(psutil.Process().children())
    return action(), list(set(psutil.Process().children()) - before)


def assert_answers(run, path, inputs):
    for name, expected in graphs.plain_onnxruntime(path, inputs).items():
        assert_close(run(inputs, [name])[0], expected)


@pytest.mark.parametrize(
    ("python", "reason"), [("/no/such/python", "cannot be started"), (sys.executable, "No module named")]
)
def test_a_wrong_interpreter_is_reported_with_the_cure(monkeypatch, mlp, python, reason):
    monkeypatch.setenv(PYTHON_VARIABLE, python)
    assert ENGINE.version() is None
    assert reason in ENGINE.why_unavailable(ForwardType.CPU)
    with pytest.raises(BackendUnavailableError, match=f"set {PYTHON_VARIABLE}"):
        load(mlp)


@either_format
def test_a_native_file_takes_any_batch(mlp, suffix):
    network = load(native(mlp, suffix))
    assert network.signature == Signature((TensorSpec("x", "FP32", (-1, 8)),), (TensorSpec("y", "FP32", (-1, 4)),))
    run = network.open_lane()
    for rows in (1, 9, 1):
        assert_answers(run, mlp, {"x": random(rows, 8)})


@either_format
def test_a_native_file_refuses_token_ids_out_of_range(tmp_path, suffix):
    text = """g (int64[N, T] ids) => (float[N, T, 4] y) {
        column = Unsqueeze(ids, axes)
        again = Squeeze(column, axes)
        flat = Flatten(again)
        y = Gather(table, flat)
    }"""
    table = random(10, 4)
    run = load(native(graphs.save(tmp_path / "m.onnx", text, table=table, axes=[2]), suffix)).open_lane()
    for bad in (10, -11):
        with pytest.raises(InvalidInputError, match=r'"ids" holds an index out of range.*-10 to 9'):
            run({"ids": np.array([[0, bad]], np.int32)}, ["y"])
    assert_close(run({"ids": np.array([[9, -9]], np.int32)}, ["y"])[0][0], table[[9, 1]])


@either_format
def test_a_truncated_file_is_a_load_error(mlp, suffix):
    path = native(mlp, suffix)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(LoadError):
        load(path)


def test_a_native_file_has_no_tensors_to_save(mlp):
    with pytest.raises(ConfigError, match="only the outputs of a native file"):
        load(native(mlp), save_tensors=("hidden",))


def test_a_bad_shape_for_a_native_file_is_the_callers_fault(tmp_path):
    text = "g (float[N, 4] a, float[M, 4] b) => (float[N, 4] y) { y = Add(a, b) }"
    run = load(native(graphs.save(tmp_path / "m.onnx", text))).open_lane()
    with pytest.raises(InvalidInputError, match=r'"a" \[3, 4\], "b" \[2, 4\]'):
        run({"a": random(3, 4), "b": random(2, 4)}, ["y"])


@either_format
def test_a_shape_given_as_an_input_is_followed_on_every_run(tmp_path, suffix):
    path = graphs.save(tmp_path / "m.onnx", "g (float[N] x, int64[1] k) => (float[M] y) { y = Tile(x, k) }")
    run = load(native(path, suffix)).open_lane()
    x = random(2)
    for times in (2, 3, 1):
        assert_close(run({"x": x, "k": np.array([times], np.int32)}, ["y"])[0], np.tile(x, times))


def test_an_activation_is_not_folded_into_a_result_that_others_read(tmp_path):
    text = "g (float[N, 8] x) => (float[N, 4] y) { dense = Gemm(x, w, b) active = Relu(dense) y = Add(active, dense) }"
    path = graphs.save(tmp_path / "m.onnx", text, w=random(8, 4), b=random(4))
    assert_answers(load(path).open_lane(), path, {"x": random(3, 8)})


def test_images_stay_channels_first_even_when_no_shape_would_tell(tmp_path):
    text = """g (float[N, 3, 3, 3] x, float[N, 3, 3, 3] plain) => (float[N, 3, 3, 3] y, float[N, 3, 3, 3] z) {
        features = Conv(x, w)
        y = Relu(features)
        z = Neg(plain)
    }"""
    w = random(3, 3, 1, 1)
    path = graphs.save(tmp_path / "m.onnx", text, w=w)
    run = load(path, save_tensors=("features",)).open_lane()
    inputs = {"x": random(2, 3, 3, 3), "plain": random(2, 3, 3, 3, seed=1)}
    assert_answers(run, path, inputs)
    assert_close(run(inputs, ["features"])[0], np.einsum("nchw,oc->nohw", inputs["x"], w[:, :, 0, 0]))


def test_inputs_keep_their_names_when_the_converter_renames_them(tmp_path):
    text = "g (float[N] b, float[N] a) => (float[N] y, float[N] z) { y = Identity(a) z = Sub(b, a) }"
    path = graphs.save(tmp_path / "m.onnx", text)
    assert_answers(load(path).open_lane(), path, {"a": random(3), "b": random(3, seed=1)})


@pytest.mark.parametrize("bind_mode", list(CpuBindMode))
def test_every_thread_stays_on_the_lanes_cores(mlp, bind_mode):
    core = {max(os.sched_getaffinity(0))}

    def open_lane():
        os.sched_setaffinity(0, core)
        return load(mlp, cpu_bind_mode=bind_mode, backend_config=BackendConfig(precision="low")).open_lane()

    with ThreadPoolExecutor(1) as lane:
        run, (bridge,) = with_new_children(lambda: lane.submit(open_lane).result())
    run({"x": random(2, 8)}, ["y"])  # The thread that started the bridge has ended by now.
    assert all(os.sched_getaffinity(thread.id) == core for thread in bridge.threads())


def test_a_dead_bridge_fails_one_run_and_is_restarted(mlp):
    run, (bridge,) = with_new_children(lambda: load(mlp).open_lane())
    bridge.kill()
    with pytest.raises(RunError, match="SIGKILL"):
        run({"x": random(2, 8)}, ["y"])
    assert_answers(run, mlp, {"x": random(2, 8)})


def test_each_lane_has_a_bridge_that_ends_when_the_network_is_dropped(mlp):
    def open_lanes():
        network = load(mlp, lanes=2)
        return [network, network.open_lane(), network.open_lane()]

    held, bridges = with_new_children(open_lanes)
    assert len(bridges) == 2
    held.clear()
    assert not any(bridge.is_running() for bridge in bridges)


def test_a_stuck_bridge_dies_with_its_parent(mlp):
    script = """if True:
        import sys
        from corepin.engines import LoadOptions, mindspore
        from corepin.model import open_model

        network = mindspore.ENGINE.load(open_model(sys.argv[1]), LoadOptions())
        print(flush=True)
        input()
    """
    with subprocess.Popen([sys.executable, "-c", script, mlp], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (bridge,) = psutil.Process(parent.pid).children()
        ended = os.pidfd_open(bridge.pid)
        bridge.send_signal(signal.SIGSTOP)
        parent.kill()
    assert select.select([ended], [], [], 30)[0]
    os.close(ended)


@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        (real_models.minilm, [real_models.minilm_inputs(12, 2), real_models.minilm_inputs(5)]),
        (real_models.resnet18, [{"image": random(2, 3, 224, 224)}]),
    ],
    ids=["minilm", "resnet18"],
)
def test_real_models_match_the_reference(model, feeds):
    run = load(model()).open_lane()
    for inputs in feeds:
        ((name, expected),) = graphs.plain_onnxruntime(model(), inputs).items()
        assert np.abs(run(inputs, [name])[0] - expected).max() <= 1e-4 * np.ptp(expected)
