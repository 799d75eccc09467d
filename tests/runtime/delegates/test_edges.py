"""What crosses from one partition to the next."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from corepin import ScheduleConfig, Session
from tests.support.engines import random

X, W = random(3, 4), random(4, 4, seed=1)


def strict_session(folder, text, engine):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> graph {text}')
    model.graph.initializer.append(numpy_helper.from_array(W, "W"))
    onnx.save(model, folder / "model.onnx")
    return Session(folder / "model.onnx", ScheduleConfig(engine=engine, backup_type="none"))


@pytest.mark.parametrize("engine", ["openvino", "mnn"])
def test_a_tensor_that_is_not_of_its_declared_shape_goes_to_the_reference(tmp_path, engine):
    text = """(float[N, 4] x) => (float[N, 4] y) <float[N, 4] i> {
        seven = Constant<value = float {7}>()
        top = ReduceMax<keepdims = 0>(x)
        rare = Equal(top, seven)
        i = If(rare) <
            then_branch = a() => (float[4] p) { p = ReduceMax<axes = [0], keepdims = 0>(x) },
            else_branch = b() => (float[N, 4] q) { q = Identity(x) }>
        y = MatMul(i, W)
    }"""
    with strict_session(tmp_path, text, engine) as session:
        assert session.infer({"x": X}).backend == f"{engine}/cpu"
        answer = session.infer({"x": np.full((3, 4), 7, np.float32)})
    np.testing.assert_allclose(answer.outputs["y"], 7 * W.sum(axis=0), atol=1e-5)
    assert "does not have the shape that the file declares" in answer.fallback_reason


def test_a_graph_that_would_be_cut_at_a_sequence_is_served_by_the_reference(tmp_path):
    text = """(float[N, 4] x) => (float[N, 4] y) {
        zero = Constant<value = int64 {0}>()
        s = SequenceConstruct(x, x)
        m = MatMul(x, W)
        t = SequenceInsert(s, m, zero)
        y = SequenceAt(t, zero)
    }"""
    with strict_session(tmp_path, text, "openvino") as session:
        np.testing.assert_allclose(session.run({"x": X})["y"], X @ W, atol=1e-5)
        assert "not a plain tensor" in session.fallback_reason
