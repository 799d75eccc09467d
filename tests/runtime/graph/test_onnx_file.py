import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from corepin.cache import Cache
from corepin.errors import ConfigError, LoadError
from corepin.graph.onnx_file import declared_signature, engine_ready
from corepin.model import open_model
from corepin.signature import TensorSpec
from tests.support import graphs
from tests.support.engines import answer, load, random


def signature_of(tmp_path, text, save_tensors=(), **weights):
    return declared_signature(open_model(graphs.save(tmp_path / "m.onnx", text, **weights)), save_tensors)


def test_free_dimensions_scalars_and_unknown_ranks(tmp_path):
    text = "g (float[N, ?, 3] x, float s, float[3] w) => (float[] y) { h = Mul(x, s) y = Add(h, w) }"
    signature = signature_of(tmp_path, text, w=random(3))
    assert signature.inputs == (TensorSpec("x", "FP32", (-1, -1, 3)), TensorSpec("s", "FP32", ()))
    assert signature.outputs == (TensorSpec("y", "FP32", None),)


@pytest.mark.parametrize(("kind", "words"), [("seq(float[N])", "sequence"), ("complex64[N]", "COMPLEX64")])
def test_an_input_that_no_protocol_carries_is_refused(tmp_path, kind, words):
    with pytest.raises(LoadError, match=f'input "x".*{words}'):
        signature_of(tmp_path, f"g ({kind} x, float[N] a) => (float[N] y) {{ y = Relu(a) }}")


def test_outputs_that_are_not_tensors_are_left_out(tmp_path):
    body = "{ parts = SplitToSequence(x) y = Relu(x) }"
    signature = signature_of(tmp_path, f"g (float[N] x) => (seq(float[1]) parts, float[N] y) {body}")
    assert signature.output_names == ("y",)
    with pytest.raises(LoadError, match=r'no output.*"parts" is an ONNX sequence'):
        signature_of(tmp_path, f"g (float[N] x) => (seq(float[1]) parts) {body}")


def test_a_zip_map_is_served_as_its_table_of_scores(tmp_path):
    model = graphs.onnx_model("g (float[N, 2] x) => (seq(map(int64, float)) scores) { p = Softmax(x) }")
    model.graph.node.append(
        helper.make_node("ZipMap", ["p"], ["scores"], domain="ai.onnx.ml", classlabels_int64s=[4, 9])
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, tmp_path / "m.onnx")
    network = load("onnxruntime", tmp_path / "m.onnx")
    assert network.signature.outputs == (TensorSpec("scores", "FP32", (-1, 2)),)
    assert answer(network, network.open_lane(), {"x": np.zeros((1, 2), np.float32)})["scores"].tolist() == [[0.5, 0.5]]


def test_saved_tensors_get_inferred_types_and_appear_once(tmp_path):
    model = open_model(graphs.save_mlp(tmp_path / "m.onnx", (64, 128, 4)))
    assert declared_signature(model, ("hidden", "y")).outputs == (
        TensorSpec("y", "FP32", (-1, 4)),
        TensorSpec("hidden", "FP32", (-1, 128)),
    )


def test_a_tensor_behind_a_vendor_operator_can_be_saved(tmp_path):
    model = graphs.onnx_model("g (float[N, 2] x) => (float[N, 2] y) { h = com.microsoft.Gelu(x) y = Neg(h) }")
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, tmp_path / "m.onnx")
    assert declared_signature(open_model(tmp_path / "m.onnx"), ("h",)).outputs[1] == TensorSpec("h", "FP32", (-1, 2))


def test_a_saved_sequence_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="sequence"):
        signature_of(tmp_path, "g (float[N] x) => (float[N] y) { s = SplitToSequence(x) y = Relu(x) }", ("s",))


def test_a_copy_is_made_only_when_needed(tmp_path):
    model, cache = open_model(graphs.save_mlp(tmp_path / "m.onnx")), Cache(tmp_path / "cache")
    assert engine_ready(model, ("y",), cache) == model
    assert not cache.root.exists()
    copy = engine_ready(model, ("hidden",), cache)
    assert copy.path.is_relative_to(cache.root)
    assert copy == open_model(copy.path) == engine_ready(model, ("hidden",), cache)
    assert [(value.name, value.type.tensor_type.elem_type) for value in onnx.load(copy.path).graph.output] == [
        ("y", TensorProto.FLOAT),
        ("hidden", TensorProto.FLOAT),
    ]


def test_importing_the_adapters_imports_no_engine():
    script = """
import sys, corepin.engines.onnxruntime, corepin.engines.openvino
print([name for name in ("onnx", "onnx_ir", "onnxruntime", "openvino") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
