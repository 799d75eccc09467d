"""What every engine owes its callers, checked against the reference."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from corepin.datatype import DataType
from corepin.engines import LoadOptions, engine_names, get_engine
from corepin.errors import ConfigError, InvalidInputError, LoadError, RunError
from corepin.graph.onnx_file import declared_signature
from corepin.model import open_model
from corepin.schedule import EngineName, ForwardType
from tests.support import graphs, mindspore
from tests.support.engines import answer, assert_close, load, random

ENGINES = [
    pytest.param(name, id=str(name), marks=[pytest.mark.tools] if name is EngineName.MINDSPORE_LITE else [])
    for name in engine_names()
    if name is not EngineName.PYTHON
]
# Any other datatype may be refused at load, but must never be answered wrongly.
REQUIRED_DATATYPES = {
    EngineName.ONNXRUNTIME: set(DataType),
    EngineName.OPENVINO: set(DataType) - {DataType.BYTES},
}
COMMON_DATATYPES = {DataType.FP32, DataType.INT32, DataType.INT64}


@pytest.fixture(params=ENGINES)
def engine(request, monkeypatch):
    if request.param is EngineName.MINDSPORE_LITE:
        for name, value in mindspore.environment().items():
            monkeypatch.setenv(name, value)
    elif get_engine(request.param).version() is None:
        pytest.skip(f"{request.param} has no wheel for this platform")
    return request.param


@pytest.fixture
def mlp(tmp_path):
    return graphs.save_mlp(tmp_path / "mlp.onnx")


def assert_like_reference(network, run, path, inputs):
    outputs = answer(network, run, inputs)
    for name, expected in graphs.plain_onnxruntime(path, inputs).items():
        assert_close(outputs[name], expected)


def sample_values(datatype):
    """The datatype's extremes, as far as 32 bits hold them."""
    if datatype is DataType.BYTES:
        values = [b"", b"a", b"\x00", b"\xff\xfe", "é".encode(), b"last\x00"]
    elif datatype is DataType.BOOL:
        values = [True, False, False, True, True, False]
    elif datatype.is_float:
        values = [0, 1, -1.5, 0.25, 1024, -3]
    else:
        limits = np.iinfo(datatype.dtype)
        values = [0, 1, 2, 100, max(limits.min, -(2**31)), min(limits.max, 2**31 - 1)]
    return np.array(values, datatype.dtype).reshape(2, 3)


def test_describes_itself(engine):
    adapter = get_engine(engine)
    assert re.match(r"\d+\.\d+", adapter.version())
    assert ".onnx" in adapter.formats
    assert ForwardType.CPU in adapter.forward_types
    assert adapter.why_unavailable(ForwardType.CPU) is None
    assert adapter.exact is (engine is EngineName.ONNXRUNTIME)


def test_an_absent_device_is_refused_or_owned_up_to(engine, mlp):
    adapter = get_engine(engine)
    for forward_type in filter(adapter.why_unavailable, adapter.forward_types):
        try:
            network = load(engine, mlp, type=forward_type)
        except LoadError:
            continue
        assert network.ran_on is ForwardType.CPU


def test_signature_is_what_the_file_declares(engine, mlp):
    network = load(engine, mlp)
    assert network.signature == declared_signature(open_model(mlp))
    assert network.ran_on is ForwardType.CPU


@pytest.mark.parametrize("datatype", list(DataType))
def test_a_datatype_is_carried_unchanged_or_refused_at_load(engine, tmp_path, datatype):
    kind = onnx.TensorProto.DataType.Name(datatype.onnx_code).lower()
    path = graphs.save(
        tmp_path / "m.onnx", f"g ({kind}[N, 3] x) => ({kind}[3, N] y) {{ y = Transpose<perm=[1,0]>(x) }}"
    )
    try:
        network = load(engine, path)
    except LoadError:
        assert datatype not in REQUIRED_DATATYPES.get(engine, COMMON_DATATYPES)
        return
    x = sample_values(datatype)
    x.flags.writeable = False
    (y,) = network.open_lane()({"x": x}, ["y"])
    assert y.dtype == datatype.dtype
    assert y.tolist() == x.T.tolist()


def test_shapes_a_then_b_then_a(engine, mlp):
    network = load(engine, mlp)
    run = network.open_lane()
    for seed, rows in enumerate([2, 7, 2, 1]):
        assert_like_reference(network, run, mlp, {"x": random(rows, 8, seed=seed)})


def test_images_keep_their_layout(engine, tmp_path):
    text = """g (float[N, 3, 6, 5] x) => (float[N, 5, 6, 5] y) {
        y = Conv<kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[1, 1], dilations=[1, 1]>(x, w)
    }"""
    path = graphs.save(tmp_path / "m.onnx", text, w=random(5, 3, 3, 3))
    network = load(engine, path)
    run = network.open_lane()
    for rows in (1, 2):
        assert_like_reference(network, run, path, {"x": random(rows, 3, 6, 5)})


def test_several_inputs_and_outputs_go_by_name(engine, tmp_path):
    text = """g (float[N, 4] z, float[N, 4] a) => (float[N, 4] sub, float[N, 4] mul, float[N, 8] both) {
        sub = Sub(z, a)
        mul = Mul(z, a)
        both = Concat<axis=1>(z, a)
    }"""
    run = load(engine, graphs.save(tmp_path / "m.onnx", text)).open_lane()
    a, z = random(3, 4, seed=1), random(3, 4, seed=2)
    both, sub = run({"a": a, "z": z}, ["both", "sub"])
    assert_close(both, np.hstack([z, a]))
    assert_close(sub, z - a)
    (mul,) = run({"z": z, "a": a}, ("mul",))
    assert_close(mul, z * a)


def test_token_ids_look_up_rows(engine, tmp_path):
    text = "g (int64[N, T] ids) => (float[N, T, 4] y) { y = Gather(table, ids) }"
    path = graphs.save(tmp_path / "m.onnx", text, table=random(10, 4))
    network = load(engine, path)
    assert_like_reference(network, network.open_lane(), path, {"ids": np.array([[0, 9, 3], [3, 3, 1]])})


def test_saved_tensors_follow_the_outputs(engine, mlp):
    network = load(engine, mlp, save_tensors=("dense", "hidden"))
    assert network.signature.output_names == ("y", "dense", "hidden")
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(mlp).graph.initializer}
    x = random(3, 8)
    outputs = answer(network, network.open_lane(), {"x": x})
    assert_close(outputs["dense"], x @ weights["w1"] + weights["b1"])
    assert_close(outputs["hidden"], np.maximum(outputs["dense"], 0))
    assert_close(outputs["y"], outputs["hidden"] @ weights["w2"])


def test_an_unknown_saved_tensor_is_refused_with_near_matches(engine, mlp):
    with pytest.raises(ConfigError, match=r'"hiden".*"hidden"'):
        load(engine, mlp, save_tensors=("hiden",))


@pytest.mark.parametrize("save_tensors", [(), ("hidden",)])
def test_external_weights_behind_a_link(engine, tmp_path, mlp, save_tensors):
    path = tmp_path / "linked" / "model.onnx"
    path.parent.mkdir()
    onnx.save(onnx.load(mlp), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    (path.parent / "weights.bin").rename(tmp_path / "blob")
    (path.parent / "weights.bin").symlink_to(tmp_path / "blob")
    network = load(engine, path, save_tensors=save_tensors)
    assert_like_reference(network, network.open_lane(), mlp, {"x": random(2, 8)})
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "weights.bin"]


def test_an_unknown_operator_fails_the_load_in_one_line(engine, tmp_path):
    path = graphs.save(tmp_path / "m.onnx", "g (float[N] x) => (float[N] y) { y = Frobnicate(x) }")
    with pytest.raises(LoadError) as caught:
        get_engine(engine).load(open_model(path), LoadOptions())
    assert not re.search(r"\n|\.(cc|cpp|h):\d", str(caught.value))


def test_a_failed_run_raises_and_the_lane_goes_on(engine, tmp_path):
    path = graphs.save(tmp_path / "m.onnx", "g (float[N, 4] a, float[M, 4] b) => (float[N, 4] y) { y = Add(a, b) }")
    network = load(engine, path)
    run = network.open_lane()
    good = {"a": random(3, 4), "b": random(3, 4, seed=1)}
    assert_like_reference(network, run, path, good)
    for _ in range(2):
        with pytest.raises((RunError, InvalidInputError)) as caught:
            run({"a": random(3, 4), "b": random(2, 4)}, ["y"])
        assert not re.search(r"\n|\.(cc|cpp|h):\d|::", str(caught.value))
    assert_like_reference(network, run, path, good)


@pytest.mark.parametrize("first", ["z = Relu(a)", "s = Shape(a) r = Relu(a) z = Reshape(r, s)"])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_failed_run_leaves_no_trace_of_its_shapes(engine, tmp_path, first, rows):
    nodes = f"{first} t = Softmax(z) y = Add(t, b)"
    text = f"g (float[N, 4] a, float[M, 4] b) => (float[N, 4] z, float[N, 4] y) {{ {nodes} }}"
    network = load(engine, path := graphs.save(tmp_path / "m.onnx", text))
    run, good = network.open_lane(), {"a": random(3, 4), "b": random(rows, 4, seed=1)}
    assert_like_reference(network, run, path, good)
    with pytest.raises((RunError, InvalidInputError)):
        run({"a": random(9, 4), "b": random(2, 4)}, ["z", "y"])
    assert_like_reference(network, run, path, good)


def test_inputs_are_not_overwritten(engine, tmp_path):
    path = graphs.save(tmp_path / "m.onnx", "g (float[N, 8] x) => (float[N, 8] y) { h = Relu(x) y = Neg(h) }")
    run = load(engine, path).open_lane()
    x = random(4, 8)
    (y,) = run({"x": x}, ["y"])
    run({"x": random(4, 8, seed=1)}, ["y"])
    np.testing.assert_array_equal(x, random(4, 8))
    assert not np.shares_memory(x, y)


def test_outputs_outlive_later_runs_and_the_network(engine, mlp):
    run = load(engine, mlp).open_lane()
    batches = [{"x": random(rows, 8, seed=seed)} for seed, rows in enumerate([3, 3, 50, 3])]
    answers = [run(inputs, ["y"])[0] for inputs in batches]
    del run
    for inputs, y in zip(batches, answers, strict=True):
        assert_close(y, graphs.plain_onnxruntime(mlp, inputs)["y"])


@pytest.mark.parametrize("num_threads", [1, 2])
def test_two_lanes_at_once_keep_their_answers_apart(engine, tmp_path, num_threads):
    path = graphs.save_mlp(tmp_path / "mlp.onnx", (64, 256, 16))
    network = load(engine, path, lanes=2, num_threads=num_threads)
    together = threading.Barrier(2, timeout=60)

    def work(run, rows):
        inputs = {"x": random(rows, 64, seed=rows)}
        expected = graphs.plain_onnxruntime(path, inputs)["y"]
        together.wait()
        for y in [run(inputs, ["y"])[0] for _ in range(40)]:
            assert_close(y, expected)

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        lanes = [(thread, thread.submit(network.open_lane).result()) for thread in (first, second)]
        for job in [thread.submit(work, run, rows) for (thread, run), rows in zip(lanes, (32, 33), strict=True)]:
            job.result()
