import numpy as np
import onnx
import pytest

from corepin.errors import LoadError
from corepin.graph.load import constant, load_graph
from corepin.graph.rows import analyze_rows
from corepin.model import open_model
from tests.support.graphs import onnx_model, save


def test_nodes_are_sorted_functions_inlined_and_shapes_inferred(tmp_path):
    model = onnx_model(
        """g (float[N,4] x) => (float[N,4] y) { y = Neg(a) a = local.Twice(x) }
        <domain: "local", opset_import: ["": 17]> Twice (p) => (q) { q = Add(p, p) }"""
    )
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    onnx.save(model, tmp_path / "m.onnx")
    graph = load_graph(open_model(tmp_path / "m.onnx")).graph
    assert [node.op_type for node in graph] == ["Add", "Neg"]
    assert graph[0].outputs[0].shape[1] == 4


def test_constant_reads_only_small_constants(tmp_path):
    text = "g (float[N] x) => (y) { c = Constant<value_ints=[1,2]>() y = Sum(x, c, small, large) }"
    path = save(tmp_path / "m.onnx", text, small=np.float32(3), large=np.zeros(10_000, np.float32))
    x, c, small, large = map(constant, load_graph(open_model(path)).graph[-1].inputs)
    assert (x, c.tolist(), small.tolist(), large) == (None, [1, 2], 3, None)


def test_small_external_constants_are_read_through_links_and_huge_ones_left(tmp_path):
    model = onnx_model("g (float[N,4] x) => (y) { a = Reshape(x, target) y = MatMul(a, huge) }")
    for name, kind, dims in (("target", onnx.TensorProto.INT64, [2]), ("huge", onnx.TensorProto.FLOAT, [4, 2**28])):
        tensor = model.graph.initializer.add(name=name, data_type=kind, dims=dims)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights")
    # The file holds none of the 4 GiB that `huge` declares, so reading it would fail.
    (tmp_path / "blob").write_bytes(np.array([-1, 4], np.int64).tobytes())
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").symlink_to(tmp_path / "blob")
    (tmp_path / "model/m.onnx").write_bytes(model.SerializeToString())
    loaded = load_graph(open_model(tmp_path / "model/m.onnx"))
    assert loaded.graph.outputs[0].shape[1] == 2**28
    assert analyze_rows(loaded).apart


def test_a_cycle_is_a_load_error(tmp_path):
    path = save(tmp_path / "m.onnx", "g (float[N] x) => (y) { a = Add(x, y) y = Neg(a) }")
    with pytest.raises(LoadError, match="malformed graph"):
        load_graph(open_model(path))
