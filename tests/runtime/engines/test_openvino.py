import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from corepin.cache import Cache
from corepin.engines import LoadOptions
from corepin.engines.openvino import compile_properties
from corepin.errors import ConfigError, InvalidInputError, LoadError, RunError
from corepin.schedule import BackendConfig, ForwardType
from corepin.signature import TensorSpec
from tests.support import graphs, real_models
from tests.support.engines import answer, assert_close, load, on_core, random

openvino = pytest.importorskip("openvino", reason="OpenVINO has no wheel for this platform")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs thread affinities")


def as_xml(path):
    openvino.save_model(openvino.Core().read_model(path), path.with_suffix(".xml"), compress_to_fp16=False)
    return path.with_suffix(".xml")


def xml_lane(tmp_path, text, **weights):
    return load("openvino", as_xml(graphs.save(tmp_path / "m.onnx", text, **weights))).open_lane()


def test_an_xml_model_with_a_saved_tensor(tmp_path):
    source = graphs.save_mlp(tmp_path / "m.onnx")
    network, reference = (
        load(engine, path, save_tensors=("hidden", "y"))
        for engine, path in (("openvino", as_xml(source)), ("onnxruntime", source))
    )
    assert network.signature.inputs == (TensorSpec("x", "FP32", (-1, 8)),)
    assert network.signature == reference.signature
    inputs = {"x": random(3, 8)}
    outputs = answer(network, network.open_lane(), inputs)
    for name, expected in answer(reference, reference.open_lane(), inputs).items():
        assert_close(outputs[name], expected)


def test_an_unknown_tensor_of_an_xml_model_is_refused_with_near_matches(tmp_path):
    with pytest.raises(ConfigError, match=r'"hiden".*"hidden"'):
        load("openvino", as_xml(graphs.save_mlp(tmp_path / "m.onnx")), save_tensors=("hiden",))


@pytest.mark.parametrize("damaged", [".xml", ".bin"])
def test_a_damaged_xml_model_fails_the_load(tmp_path, damaged):
    path = as_xml(graphs.save_mlp(tmp_path / "m.onnx"))
    path.with_suffix(damaged).write_bytes(b"<net")
    with pytest.raises(LoadError, match=r"OpenVINO cannot load m\.xml"):
        load("openvino", path)


def test_overwriting_the_weights_file_leaves_a_loaded_model_alone(tmp_path):
    text = "g (int32[N] ids) => (float[N, 64] y) { y = Gather(table, ids) }"
    run = xml_lane(tmp_path, text, table=random(1000, 64))
    with (tmp_path / "m.bin").open("r+b") as weights:
        weights.write(bytes(1000 * 64 * 4))
    assert_close(run({"ids": np.array([500], np.int32)}, ["y"])[0], random(1000, 64)[[500]])


@pytest.mark.parametrize("bad", [10, -11, 2**32 + 1])
def test_an_xml_model_refuses_a_token_id_out_of_range(tmp_path, bad):
    text = "g (int64[N] ids) => (float[1, N, 4] y) { row = Unsqueeze(ids, axes) y = Gather(table, row) }"
    run = xml_lane(tmp_path, text, table=random(10, 4), axes=[0])
    assert_close(run({"ids": np.array([9, -10])}, ["y"])[0], random(10, 4)[None, [9, 0]])
    with pytest.raises(InvalidInputError, match=r'"ids".*-10 to 9'):
        run({"ids": np.array([1, bad])}, ["y"])


@pytest.mark.parametrize(
    ("kind", "fits", "too_wide"),
    [
        ("int64", np.int64(-5), np.int64(2**40)),
        ("uint64", np.uint64(5), np.uint64(2**63)),
        ("uint32", np.uint32(5), np.uint32(2**31)),
        ("double", 0.5, 1e300),
        ("double", 0.5, np.inf),
    ],
)
def test_an_xml_model_refuses_values_beyond_32_bits(tmp_path, kind, fits, too_wide):
    run = xml_lane(tmp_path, f"g ({kind}[N] x) => ({kind}[M] y) {{ y = Concat<axis=0>(x, x) }}")
    assert run({"x": np.array([fits])}, ["y"])[0].tolist() == [fits, fits]
    with pytest.raises(InvalidInputError, match="32 bits"):
        run({"x": np.array([too_wide])}, ["y"])


def test_a_stateful_model_remembers_no_earlier_caller(tmp_path):
    ops = openvino.opset13
    x = ops.parameter([2], np.float32, name="x")
    memory = ops.read_value(ops.constant(np.zeros(2, np.float32)), "total", np.float32, [2])
    total = ops.add(memory, x)
    openvino.save_model(openvino.Model([ops.result(total)], [ops.assign(total, "total")], [x]), tmp_path / "m.xml")
    network = load("openvino", tmp_path / "m.xml")
    run = network.open_lane()
    for _ in range(2):
        assert run({"x": np.ones(2, np.float32)}, network.signature.output_names)[0].tolist() == [1, 1]


def test_names_that_openvino_merges_are_kept(tmp_path):
    text = """g (float[N] unused, float[N] x) => (float[N] y, float[N] z, float[N] same, float[N] x) {
        same = Identity(x) z = Neg(same) y = Identity(z)
    }"""
    network = load("openvino", graphs.save(tmp_path / "m.onnx", text))
    x = np.array([1, 2], np.float32)
    outputs = answer(network, network.open_lane(), {"x": x, "unused": 5 * x})
    assert {name: y.tolist() for name, y in outputs.items()} == {
        "y": [-1, -2],
        "z": [-1, -2],
        "same": [1, 2],
        "x": [1, 2],
    }


def test_an_input_that_is_only_cast_to_its_own_type_survives_changes_of_shape(tmp_path):
    path = graphs.save(tmp_path / "m.onnx", "g (float[N, K] x) => (float[N, K] y) { y = Cast<to=1>(x) }")
    run = load("openvino", path).open_lane()
    for shape in [(2, 5), (2, 5), (1, 1), (300, 70), (2, 5)]:
        np.testing.assert_array_equal(run({"x": random(*shape)}, ["y"])[0], random(*shape))


@pytest.mark.parametrize(("dims", "shape"), [("", ()), ("[N, 3]", (0, 3))])
@pytest.mark.parametrize(("kind", "dtype"), [("float", "float32"), ("bfloat16", "bfloat16"), ("int64", "int64")])
def test_scalars_and_empty_tensors(tmp_path, dims, shape, kind, dtype):
    path = graphs.save(tmp_path / "m.onnx", f"g ({kind}{dims} x) => ({kind}{dims} y) {{ y = Neg(x) }}")
    x = np.full(shape, 2, dtype)
    (y,) = load("openvino", path).open_lane()({"x": x}, ["y"])
    assert (y.dtype, y.shape, y.tolist()) == (x.dtype, shape, np.negative(x).tolist())


@pytest.mark.parametrize("num_threads", [1, 2])
def test_a_failed_run_never_returns_the_last_answer(tmp_path, num_threads):
    path = graphs.save(tmp_path / "m.onnx", "g (float[N] a, float[M] b) => (float[N] y) { y = Add(a, b) }")
    run = load("openvino", path, num_threads=num_threads).open_lane()
    run({"a": random(3), "b": random(3)}, ["y"])
    with pytest.raises(RunError, match="mismatch"):
        run({"a": random(3), "b": random(2)}, ["y"])


@linux_only
def test_each_lane_computes_on_its_own_pinned_thread(tmp_path):
    cores = sorted(os.sched_getaffinity(0))
    network = load("openvino", graphs.save_mlp(tmp_path / "m.onnx", (512, 512, 64)), lanes=2)
    inputs = {"x": random(512, 512)}

    def work():
        run = network.open_lane()
        own, everyone = time.thread_time(), time.process_time()
        for _ in range(20):
            run(inputs, ["y"])
        return (time.thread_time() - own) / (time.process_time() - everyone), os.sched_getaffinity(0)

    for core in (cores[0], cores[-1]):
        share_of_work, mask = on_core(core, work)
        assert share_of_work > 0.25
        assert mask == {core}
    assert os.sched_getaffinity(0) == set(cores)


@pytest.mark.parametrize("forward_type", [ForwardType.CPU, ForwardType.OPENCL])
@pytest.mark.parametrize(("precision", "hint"), [("normal", "f32"), ("high", "f32"), ("low", None)])
def test_only_low_precision_leaves_the_float_type_open(forward_type, precision, hint):
    options = LoadOptions(forward_type, backend_config=BackendConfig(precision=precision))
    assert compile_properties(options).get("INFERENCE_PRECISION_HINT") == hint


def test_low_precision_still_answers_in_the_declared_datatype(tmp_path):
    path, inputs = graphs.save_mlp(tmp_path / "m.onnx", (64, 128, 10)), {"x": random(4, 64)}
    run = load("openvino", path, backend_config=BackendConfig(precision="low", memory="low")).open_lane()
    assert_close(run(inputs, ["y"])[0], graphs.plain_onnxruntime(path, inputs)["y"], 5e-2)


def test_loading_leaves_no_usage_records(tmp_path):
    script = "import sys; from tests.support.engines import load; load('openvino', sys.argv[1])"
    (home := tmp_path / "home").mkdir()
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name} | {"HOME": str(home)}
    model = graphs.save_mlp(tmp_path / "m.onnx")
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", script, model], env=environment, cwd=root, check=True)
    assert list(home.iterdir()) == []


def test_minilm_on_mixed_lengths():
    run, reference = (load(engine, real_models.minilm()).open_lane() for engine in ("openvino", "onnxruntime"))
    for length, rows in [(12, 1), (5, 3), (12, 1)]:
        inputs = real_models.minilm_inputs(length, rows)
        assert_close(run(inputs, ["last_hidden_state"])[0], reference(inputs, ["last_hidden_state"])[0])


def test_resnet18_from_a_conversion_that_is_made_once(tmp_path):
    inputs = {"image": random(1, 3, 224, 224)}
    expected = graphs.plain_onnxruntime(real_models.resnet18(), inputs)["logits"]
    conversions = set()
    for _ in range(2):
        run = load("openvino", real_models.resnet18(), cache=Cache(tmp_path)).open_lane()
        assert_close(run(inputs, ["logits"])[0], expected)
        conversions |= {(file, file.stat().st_mtime_ns) for file in tmp_path.rglob("*.xml")}
    assert len(conversions) == 1
