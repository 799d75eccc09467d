import os
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corepin.datatype import DataType
from corepin.engines import LoadOptions, get_engine
from corepin.engines.onnxruntime.devices import provider_options
from corepin.errors import BackendUnavailableError, InvalidInputError, OutOfMemoryError, RunError
from corepin.schedule import BackendConfig, ForwardType
from tests.support import graphs, real_models
from tests.support.engines import answer, assert_close, load, on_core, random, thread_ids

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="threads are read from /proc")


def lane(folder, text, **options):
    return load("onnxruntime", graphs.save(folder / "m.onnx", text), **options).open_lane()


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    return lane(tmp_path_factory.mktemp("echo"), "g (string[N] x) => (string[N] y) { y = Identity(x) }")


@settings(deadline=None)
@given(st.lists(st.lists(st.binary() | st.sampled_from([b"\0", "\U0010feff".encode(), b"\xed\xb2\x80"])).map(b"".join)))
def test_any_bytes_survive(echo, items):
    assert echo({"x": np.array(items, dtype=object)}, ["y"])[0].tolist() == items


def test_string_operators_see_text(tmp_path):
    run = lane(tmp_path, "g (string[N] x) => (float[N] y) { y = Cast<to=1>(x) }")
    assert run({"x": np.array([b"1.5"], dtype=object)}, ["y"])[0].tolist() == [1.5]


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_tensors_of_mixed_datatypes(tmp_path, shape):
    text = """g (bfloat16[] a, string[] b, double[] c) => (bfloat16[] x, string[] y, double[] z) {
        x = Identity(a) y = Identity(b) z = Identity(c)
    }"""
    inputs = {"a": np.full(shape, 3, DataType.BF16.dtype), "b": np.full(shape, b"b", object), "c": np.ones(shape)}
    for sent, got in zip(inputs.values(), lane(tmp_path, text)(inputs, ["x", "y", "z"]), strict=True):
        assert (got.dtype, got.shape, got.tolist()) == (sent.dtype, shape, sent.tolist())


def test_wide_types_and_nan_are_kept(tmp_path):
    text = """g (int64[N] a, double[N] b, float[N] c) => (int64[N] x, double[N] y, float[N] z) {
        x = Add(a, a) y = Add(b, b) z = Relu(c)
    }"""
    inputs = {"a": np.array([2**40 + 1]), "b": np.array([1 + 1e-12]), "c": np.array([np.nan], np.float32)}
    x, y, z = lane(tmp_path, text)(inputs, ["x", "y", "z"])
    assert (x.item(), y.item()) == (2**41 + 2, 2 + 2e-12)
    assert np.isnan(z.item())


@pytest.mark.parametrize(
    ("operator", "second", "error", "message"),
    [
        ("Gather", [7], InvalidInputError, "Gather node: indices element out of data bounds"),
        ("Reshape", [7], RunError, "Reshape node: The input tensor cannot be reshaped"),
        ("Expand", [2**55, 3], OutOfMemoryError, "the run needs more memory"),
    ],
)
@pytest.mark.parametrize("memory", ["normal", "low"])
def test_failures_are_told_apart_and_nothing_is_printed(tmp_path, capfd, memory, operator, second, error, message):
    text = f"g (float[N] x, int64[M] i) => (float[] y) {{ y = {operator}(x, i) }}"
    run = lane(tmp_path, text, backend_config=BackendConfig(memory=memory))
    with pytest.raises(error, match=f"^{message}") as caught:
        run({"x": random(3), "i": np.array(second)}, ["y"])
    assert "onnxruntime" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("operator", "kept"), [("Gather", "[-3,2]"), ("Reshape", "{3}"), ("Unsqueeze", "[-2,1]")])
def test_a_failure_gives_the_limit_and_not_the_callers_value(tmp_path, operator, kept):
    run = lane(tmp_path, f"g (float[N] x, int64[M] i) => (float[] y) {{ y = {operator}(x, i) }}")
    with pytest.raises((InvalidInputError, RunError)) as caught:
        run({"x": random(3), "i": np.array([31337])}, ["y"])
    assert kept in str(caught.value)
    assert "31337" not in str(caught.value)


@linux_only
def test_single_threaded_lanes_start_no_thread(tmp_path):
    path = graphs.save_mlp(tmp_path / "m.onnx")
    load("onnxruntime", path)
    before = thread_ids()
    network = load("onnxruntime", path, lanes=2)
    for run in (network.open_lane(), network.open_lane()):
        run({"x": random(1, 8)}, ["y"])
    assert thread_ids() <= before


@linux_only
def test_a_lanes_threads_stay_on_its_cores(tmp_path):
    path = graphs.save_mlp(tmp_path / "m.onnx")
    load("onnxruntime", path)
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))

    def cores_of_threads_started_by(work):
        before = thread_ids()
        return work(), [os.sched_getaffinity(thread) for thread in thread_ids() - before]

    def start(core, work):
        return on_core(core, lambda: cores_of_threads_started_by(work))

    network, cores = start(first, lambda: load("onnxruntime", path, lanes=2, num_threads=2))
    assert cores == [{first}]
    assert start(first, network.open_lane)[1] == []
    assert start(last, network.open_lane)[1] == [{last}]


def test_a_device_it_does_not_offer_is_unavailable(tmp_path):
    assert "opencl" in get_engine("onnxruntime").why_unavailable(ForwardType.OPENCL)
    with pytest.raises(BackendUnavailableError):
        load("onnxruntime", graphs.save_mlp(tmp_path / "m.onnx"), type=ForwardType.OPENCL)


@pytest.mark.parametrize(("precision", "tf32", "units"), [("normal", "0", "CPUAndGPU"), ("low", "1", "ALL")])
def test_devices_use_short_floats_only_at_low_precision(precision, tf32, units):
    config = BackendConfig(precision=precision, device_id=2)
    cuda = provider_options(LoadOptions(ForwardType.CUDA, backend_config=config))
    assert (cuda["use_tf32"], cuda["device_id"]) == (tf32, "2")
    assert provider_options(LoadOptions(ForwardType.COREML, backend_config=config))["MLComputeUnits"] == units


def test_minilm():
    network = load("onnxruntime", real_models.minilm())
    inputs = real_models.minilm_inputs(12, rows=2)
    expected = graphs.plain_onnxruntime(real_models.minilm(), inputs)["last_hidden_state"]
    assert_close(answer(network, network.open_lane(), inputs)["last_hidden_state"], expected, 1e-6)


def test_resnet18_with_its_features():
    network = load("onnxruntime", real_models.resnet18(), save_tensors=("pooled",))
    inputs = {"image": random(1, 3, 224, 224)}
    outputs = answer(network, network.open_lane(), inputs)
    assert_close(outputs["logits"], graphs.plain_onnxruntime(real_models.resnet18(), inputs)["logits"], 1e-6)
    assert outputs["pooled"].shape == (1, 512)


@pytest.mark.parametrize(
    ("nodes", "weights", "shape"),
    [
        ("t = Transpose<perm=[1,0,2]>(x) y = LSTM<hidden_size=2>(t, w, r)", [(1, 8, 8), (1, 8, 2)], (0, 4, 8)),
        ("y = GRU<hidden_size=2>(x, w, r)", [(1, 6, 8), (1, 6, 2)], (0, 4, 8)),
        ("y = GRU<hidden_size=2>(x, w, r)", [(1, 6, 8), (1, 6, 2)], (4, 0, 8)),
        ("y = ConvTranspose(x, w, r)", [(4, 2, 3), (2,)], (1, 4, 0)),
        ("y = InstanceNormalization(x, w, r)", [(4,), (4,)], (1, 4, 0)),
    ],
)
def test_an_empty_tensor_is_kept_from_an_operator_that_would_abort(tmp_path, nodes, weights, shape):
    text = f"g (float[A, B, C] x, float[N] other) => (float[] y, float[N] z) {{ {nodes} z = Neg(other) }}"
    network = load("onnxruntime", graphs.save(tmp_path / "m.onnx", text, w=random(*weights[0]), r=random(*weights[1])))
    run = network.open_lane()
    with pytest.raises(InvalidInputError, match='input "x" is empty'):
        run({"x": random(*shape), "other": random(1)}, ["y"])
    y, z = run({"x": random(1, 4, 8), "other": random(0)}, ["y", "z"])
    assert (y.size > 0, z.shape) == (True, (0,))
