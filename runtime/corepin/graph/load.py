"""An ONNX file as a graph that can be analysed, without the cost of its weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common

from corepin.errors import LoadError, quote, summarize
from corepin.model import ModelFile, read_onnx

SMALL_ELEMENTS = 4096
"""Shapes, axes and index tables fit; weights do not."""

_LITERAL_TYPES = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}


def load_graph(model: ModelFile) -> ir.Model:
    """Sorted, with local functions inlined, and with the shapes and types that ONNX can infer.

    Large external weights stay unread. onnx-ir refuses to read them through a link, so a caller that needs them
    passes `model.without_links(cache)`.
    """
    if not model.is_onnx:
        raise LoadError(f"{model.path} is not an ONNX model, so its graph cannot be read")
    proto = read_onnx(model.path)
    try:
        for tensor in _tensors(proto):
            _embed_if_small(tensor, model.path.parent)
        graph = ir.from_proto(proto)
        ir.external_data.set_base_dir(graph.graph, model.path.parent)
        common.TopologicalSortPass()(graph)
        if graph.functions:
            common.InlinePass()(graph)
    except Exception as error:
        raise LoadError(f"{model.path} has a malformed graph: {summarize(error.__cause__ or error)}") from error
    # Engines run many models that inference rejects, and no caller depends on a shape being known.
    with suppress(Exception):
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(graph)
    return graph


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Old exporters list the weights among the inputs."""
    return [value for value in graph.inputs if not value.is_initializer()]


def read_by(node: ir.Node) -> list[ir.Value]:
    """Its inputs, then what its bodies capture from the graph around it."""
    captured = (value for inner in nested(node) for value in inner.inputs if value is not None)
    return [*filter(None, node.inputs), *(value for value in captured if value.graph is node.graph)]


def nested(node: ir.Node) -> Iterator[ir.Node]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()


def describe(node: ir.Node) -> str:
    operator = quote(node.op_type)[1:-1]
    if node.name or not node.outputs:
        return f"{operator} node {quote(node.name)}"
    return f"{operator} node that makes {quote(node.outputs[0].name)}"


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    """The content of a small initializer or Constant node; None for anything else."""
    tensor = None if value is None else constant_tensor(value)
    if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.size > SMALL_ELEMENTS:
        return None
    return tensor.numpy()


def constant_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """An initializer or Constant node of any size, unread."""
    node = value.producer()
    if node is None:
        return value.const_value
    if (node.domain, node.op_type) != ("", "Constant"):
        return None
    for name, attribute in node.attributes.items():
        if name == "value":
            return attribute.as_tensor()
        if name in _LITERAL_TYPES:
            return ir.Tensor(np.array(attribute.value, _LITERAL_TYPES[name]))
    return None


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while nodes:
        for attribute in nodes.pop().attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from attribute.g.initializer
                nodes.extend(attribute.g.node)


def _embed_if_small(proto: onnx.TensorProto, folder: Path) -> None:
    if proto.data_location != onnx.TensorProto.EXTERNAL:
        return
    tensor = ir.serde.deserialize_tensor(proto)
    if not isinstance(tensor, ir.ExternalTensor) or tensor.size > SMALL_ELEMENTS:
        return
    # Read here because onnx and onnx-ir refuse links; `open_model` has kept the location inside the folder.
    with (folder / str(tensor.location).replace("\\", "/")).open("rb") as file:
        file.seek(tensor.offset or 0)
        content = file.read(tensor.nbytes)
    if len(content) != tensor.nbytes:
        raise ValueError("a weight file is cut short")
    proto.raw_data = content
    proto.ClearField("external_data")
    proto.ClearField("data_location")
