import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from corepin.cache import Cache
from corepin.datatype import DataType
from corepin.engines import LoadOptions
from corepin.engines.mnn import ENGINE, session_config
from corepin.engines.mnn.convert import converted
from corepin.errors import BackendUnavailableError, ConfigError, InvalidInputError, LoadError, RunError
from corepin.model import open_model
from corepin.schedule import BackendConfig, ForwardType
from corepin.signature import Signature, TensorSpec
from tests.support import graphs, real_models
from tests.support.engines import assert_close, random

pytestmark = pytest.mark.skipif(ENGINE.version() is None, reason="MNN has no wheel for this platform")


def load(path, **options):
    return ENGINE.load(open_model(path), LoadOptions(**options))


def native(path):
    return Path(shutil.copy(converted(open_model(path), ENGINE.version(), Cache()), path.with_suffix(".mnn")))


def python(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)


@pytest.fixture
def mlp(tmp_path):
    return graphs.save_mlp(tmp_path / "mlp.onnx")


def test_a_native_file_takes_any_batch(mlp):
    network = load(native(mlp))
    assert network.signature == Signature((TensorSpec("x", "FP32", (-1, 8)),), (TensorSpec("y", "FP32", (-1, 4)),))
    run = network.open_lane()
    for rows in (1, 9, 1):
        inputs = {"x": random(rows, 8)}
        assert_close(run(inputs, ["y"])[0], graphs.plain_onnxruntime(mlp, inputs)["y"])


def test_a_native_file_that_only_runs_one_row_says_so(tmp_path):
    text = "g (float[1, 6] x) => (float[2, 3] y) { y = Reshape(x, shape) }"
    signature = load(native(graphs.save(tmp_path / "m.onnx", text, shape=[2, 3]))).signature
    assert (signature.inputs[0].shape, signature.outputs[0].shape) == ((1, 6), (2, 3))


def test_a_saved_tensor_packed_by_channel_comes_out_plain(tmp_path):
    text = """g (float[N, 3, H, W] x) => (float[N, 2, H, W] y) {
        features = Conv<kernel_shape=[1, 1]>(x, w1)
        squashed = Sigmoid(features)
        y = Conv<kernel_shape=[1, 1]>(squashed, w2)
    }"""
    w1, x = random(21, 3, 1, 1), random(2, 3, 4, 5)
    path = native(graphs.save(tmp_path / "m.onnx", text, w1=w1, w2=random(2, 21, 1, 1)))
    network = load(path, save_tensors=("features",))
    assert network.signature.outputs[1] == TensorSpec("features", "FP32", (-1, 21, -1, -1))
    assert_close(network.open_lane()({"x": x}, ["features"])[0], np.einsum("nchw,oc->nohw", x, w1[:, :, 0, 0]))
    with pytest.raises(ConfigError, match=r'"featurs".*near matches: "features"'):
        load(path, save_tensors=("featurs",))


def test_a_native_file_refuses_token_ids_out_of_range(tmp_path):
    text = "g (int64[N, T] ids) => (float[N, T, 1, 4] y) { column = Unsqueeze(ids, axes) y = Gather(table, column) }"
    table = random(10, 4)
    run = load(native(graphs.save(tmp_path / "m.onnx", text, table=table, axes=[2]))).open_lane()
    for bad in (10, -11, 2**31 - 1):
        with pytest.raises(InvalidInputError, match=r'"ids" holds an index out of range.*-10 to 9'):
            run({"ids": np.array([[0, bad]], np.int32)}, ["y"])
    assert_close(run({"ids": np.array([[9, -10]], np.int32)}, ["y"])[0][0, :, 0], table[[9, 0]])


def test_an_integer_too_wide_for_the_engine_is_not_wrapped(tmp_path):
    run = load(graphs.save(tmp_path / "m.onnx", "g (int64[N] x) => (int64[N] y) { y = Add(x, x) }")).open_lane()
    with pytest.raises(RunError, match="does not fit"):
        run({"x": np.array([2**40])}, ["y"])


def test_a_bad_shape_for_a_native_file_is_the_callers_fault_and_prints_nothing(tmp_path, capfd):
    text = "g (float[N, 4] a, float[M, 4] b) => (float[N, 4] y) { y = Add(a, b) }"
    run = load(native(graphs.save(tmp_path / "m.onnx", text))).open_lane()
    for rows in (2, 0):
        with pytest.raises(InvalidInputError, match=rf'"a" \[3, 4\], "b" \[{rows}, 4\]'):
            run({"a": random(3, 4), "b": random(rows, 4)}, ["y"])
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (
            "g (float[N] x) => (int64[1, K] y) { y = NonZero(x) }",
            [{"x": [0, 2, 3]}, {"x": [1, 0, 0]}, {"x": [0, 0, 0]}],
        ),
        (
            "g (float[6] x, int64[2] to) => (float[A, B] y) { y = Reshape(x, to) }",
            [{"x": range(6), "to": [2, 3]}, {"x": range(6), "to": [6, 1]}],
        ),
        (
            """g (float[N] x, bool flip) => (float[N] y) {
                y = If(flip) <then_branch = a () => (float[N] n) { n = Neg(x) },
                              else_branch = b () => (float[N] s) { s = Add(x, x) }>
            }""",
            [{"x": [1, 2], "flip": True}, {"x": [1, 2], "flip": False}],
        ),
    ],
    ids=["non-zero", "shape as input", "branch"],
)
def test_shapes_and_branches_may_depend_on_values(tmp_path, text, feeds):
    path = graphs.save(tmp_path / "m.onnx", text)
    network = load(path)
    run = network.open_lane()
    for feed in feeds:
        inputs = {spec.name: np.array(feed[spec.name], spec.datatype.dtype) for spec in network.signature.inputs}
        np.testing.assert_array_equal(run(inputs, ["y"])[0], graphs.plain_onnxruntime(path, inputs)["y"], strict=True)


def test_bytes_may_be_cast_but_not_computed_on(tmp_path):
    cast = graphs.save(tmp_path / "cast.onnx", "g (uint8[N] x) => (float[N] y) { y = Cast<to=1>(x) }")
    assert load(cast).open_lane()({"x": np.array([0, 255], np.uint8)}, ["y"])[0].tolist() == [0, 255]
    with pytest.raises(LoadError, match=DataType.UINT8):
        load(graphs.save(tmp_path / "add.onnx", "g (uint8[N] x) => (uint8[N] y) { y = Add(x, x) }"))


@pytest.mark.parametrize("kept", [0, 3, 200])
def test_a_truncated_file_is_a_load_error(mlp, kept):
    path = native(mlp)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(LoadError, match="is not an MNN model"):
        load(path)


def test_a_conversion_is_made_once_for_each_content_and_version(tmp_path, mlp):
    cache = Cache(tmp_path / "cache")
    first = converted(open_model(mlp), "1", cache)
    made = first.stat().st_ino
    assert converted(open_model(shutil.copy(mlp, tmp_path / "twin.onnx")), "1", cache).stat().st_ino == made
    assert converted(open_model(mlp), "2", cache) != first


def test_a_conversion_leaves_the_scratch_file_of_another_alone(tmp_path, monkeypatch):
    scratch = tmp_path / ".__convert_external_data.bin"
    scratch.write_text("weights")
    monkeypatch.chdir(tmp_path)
    load(graphs.save_mlp(tmp_path / "wide.onnx", (256, 2048, 256)))
    assert scratch.read_text() == "weights"


def test_a_device_that_the_build_lacks_is_reported(mlp):
    for forward_type in ENGINE.forward_types:
        if reason := ENGINE.why_unavailable(forward_type):
            assert f"no {forward_type} device" in reason
            with pytest.raises(BackendUnavailableError):
                load(mlp, type=forward_type)
        else:
            assert load(mlp, type=forward_type).ran_on is forward_type


def test_mode_reaches_a_gpu_and_leaves_cpu_threads_alone():
    assert session_config(LoadOptions(num_threads=3, mode=132), 0, False)["numThread"] == 3
    assert session_config(LoadOptions(ForwardType.OPENCL, num_threads=3, mode=132), 0, False)["numThread"] == 132


def test_only_low_precision_lets_mnn_compute_in_fewer_bits():
    def levels(quantised, **config):
        chosen = session_config(LoadOptions(ForwardType.OPENCL, backend_config=BackendConfig(**config)), 0, quantised)
        return chosen["precision"], chosen["power"], chosen["memory"]

    assert levels(False, power="low", memory="low") == (1, 2, 2)
    assert levels(True, memory="low") == (1, 0, 0)
    assert levels(True, memory="low", precision="low") == (2, 0, 2)


def test_high_power_and_low_memory_keep_the_answer_and_the_cores(mlp):
    cores, inputs = os.sched_getaffinity(0), {"x": random(3, 8)}
    run = load(mlp, backend_config=BackendConfig(power="high", memory="low")).open_lane()
    assert_close(run(inputs, ["y"])[0], graphs.plain_onnxruntime(mlp, inputs)["y"])
    assert os.sched_getaffinity(0) == cores


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has executable stacks to refuse")
def test_the_mended_library_runs_quietly_with_no_executable_stack(mlp):
    script = """if True:
        import importlib.util, pathlib, sys, numpy
        from corepin.engines import LoadOptions, mnn
        from corepin.engines.mnn import library as mnn_library
        from corepin.model import open_model

        file = pathlib.Path(importlib.util.find_spec("_mnncengine").origin)
        with mnn_library.captured_output():
            mnn_library.import_without_executable_stack("_mnncengine", file)
        run = mnn.ENGINE.load(open_model(sys.argv[1]), LoadOptions()).open_lane()
        print(*run({"x": numpy.ones((1, 8), "float32")}, ["y"])[0][0])
        print(next(line.split()[1] for line in open("/proc/self/maps") if "[stack]" in line))
    """
    answer, stack = python(script, mlp).stdout.splitlines()
    expected = graphs.plain_onnxruntime(mlp, {"x": np.ones((1, 8), np.float32)})["y"][0]
    assert_close(np.array(answer.split(), np.float32), expected)
    assert stack == "rw-p"


def test_importing_and_probing_print_nothing():
    script = "from corepin.engines.mnn import ENGINE; [*map(ENGINE.why_unavailable, ENGINE.forward_types)]"
    assert python(script).stdout == ""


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
