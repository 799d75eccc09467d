import numpy as np
import onnx
import pytest

from corepin.errors import LoadError
from corepin.model import open_model
from corepin.tuning.accuracy import compare
from corepin.tuning.quantize import quantize
from tests.support.engines import assert_close, random
from tests.support.graphs import plain_onnxruntime, save, save_mlp

ROWS = [{"x": random(1, 8, seed=seed)} for seed in range(64)]


def quantized(path, samples=ROWS, partly=False):
    return quantize(open_model(path), samples, path.with_name("int8.onnx"), partly, keep_tensors=False).path


def int8_shapes(path):
    weights = onnx.load(path).graph.initializer
    return [tuple(each.dims) for each in weights if each.data_type == onnx.TensorProto.INT8 and len(each.dims) > 1]


def error(original, changed, samples=ROWS):
    return compare(*([[plain_onnxruntime(path, each)["y"]] for each in samples] for path in (original, changed))).error


def test_the_result_is_one_standard_onnx_file_that_answers_nearly_alike(tmp_path):
    path = save_mlp(tmp_path / "m.onnx")
    before, int8 = path.read_bytes(), quantized(path)
    onnx.checker.check_model(int8, full_check=True)
    assert {node.domain for node in onnx.load(int8).graph.node} == {""}
    assert sorted(int8_shapes(int8)) == [(8, 16), (16, 4)]
    assert 0 < error(path, int8) < 0.05
    assert (path.read_bytes(), sorted(tmp_path.iterdir())) == (before, [int8, path])


def test_a_row_does_not_depend_on_the_others_in_its_batch(tmp_path):
    int8, row = quantized(save_mlp(tmp_path / "m.onnx")), ROWS[0]["x"]
    together = plain_onnxruntime(int8, {"x": np.concatenate([row, 100 * row])})["y"]
    assert_close(together[:1], plain_onnxruntime(int8, ROWS[0])["y"])


def test_each_channel_of_an_old_convolution_gets_its_own_scale(tmp_path):
    filters = random(4, 3, 3, 3) * np.float32([1, 1, 1, 1000]).reshape(4, 1, 1, 1)
    text = "g (float[N, 3, 5, 5] x) => (float[N, 4, 3, 3] y) { y = Conv(x, w) }"
    int8 = quantized(save(tmp_path / "m.onnx", text, opset=11, w=filters), [{"x": random(1, 3, 5, 5)}])
    stored = next(each for each in onnx.load(int8).graph.initializer if len(each.dims) == 4)
    assert np.abs(onnx.numpy_helper.to_array(stored)).max(axis=(1, 2, 3)).tolist() == [64] * 4


def test_partly_spares_the_layer_whose_input_has_outliers(tmp_path):
    text = """g (float[N, 8] x) => (float[N, 4] y) {
        a = MatMul(x, first) b = MatMul(a, second) c = Mul(b, spike) y = MatMul(c, third)
    }"""
    spike = np.float32([1000, *[1] * 31])
    weights = {"first": random(8, 16), "second": random(16, 32), "third": random(32, 4) / spike[:, None]}
    path = save(tmp_path / "m.onnx", text, spike=spike, **weights)
    assert error(path, quantized(path)) > 0.2
    assert sorted(int8_shapes(partly := quantized(path, partly=True))) == [(8, 16), (16, 32)]
    assert error(path, partly) < 0.05


def test_external_weights_are_taken_in(tmp_path):
    path = save_mlp(tmp_path / "m.onnx", sizes=(8, 512, 8))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    assert not open_model(int8 := quantized(path)).companions
    assert error(path, int8) < 0.05


def test_a_model_that_int8_cannot_help_says_why(tmp_path):
    with pytest.raises(LoadError, match="already quantised"):
        quantized(quantized(save_mlp(tmp_path / "m.onnx")))
    with pytest.raises(LoadError, match="no float32 convolution or dense layer"):
        quantized(save(tmp_path / "m.onnx", "g (float[N, 8] x) => (float[N, 8] y) { y = Relu(x) }"))
