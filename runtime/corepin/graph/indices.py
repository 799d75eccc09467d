"""The inputs of a graph that index a table directly, and the values that the reference accepts for them."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from corepin.graph.load import fed_inputs

_ALONG_AN_AXIS = {"Gather", "GatherElements", "Scatter", "ScatterElements"}
_KEEP_EVERY_ELEMENT = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
_EMBEDDING_TABLES = {0: 2, 1: 4, 8: 3}
"""Of EmbedLayerNormalization: where the table is for the words, the segments and the positions."""


def index_bounds(graph: ir.Graph) -> dict[str, tuple[int, int]]:
    """Both ends are included."""
    bounds = {}
    for value in fed_inputs(graph):
        if value.dtype is not None and value.dtype.is_integer() and (ranges := list(_ranges(value, graph))):
            lows, highs = zip(*ranges, (int(value.dtype.min), int(value.dtype.max)), strict=True)
            bounds[str(value.name)] = (max(lows), min(highs))
    return bounds


def _ranges(value: ir.Value, graph: ir.Graph) -> Iterator[tuple[int, int]]:
    for node, position in value.uses():
        if node.graph is not graph:  # A branch may never run, so its index is not surely an error.
            continue
        name, attributes = node.op_type, node.attributes
        if name in _ALONG_AN_AXIS and position == 1:
            yield from ((-size, size - 1) for size in _size(node.inputs[0], attributes.get_int("axis", 0)))
        elif name == "GatherBlockQuantized" and position == 1:
            yield from ((-size, size - 1) for size in _size(node.inputs[0], attributes.get_int("gather_axis", 0)))
        elif name == "EmbedLayerNormalization" and position in _EMBEDDING_TABLES:
            yield from ((0, size - 1) for size in _size(node.inputs[_EMBEDDING_TABLES[position]], 0))
        elif position == 0 and (name in _KEEP_EVERY_ELEMENT or _casts_to_index(node)):
            yield from _ranges(node.outputs[0], graph)


def _size(table: ir.Value | None, axis: int) -> list[int]:
    shape = () if table is None or table.shape is None else table.shape
    return [size for size in list(shape)[axis:][:1] if isinstance(size, int)]


def _casts_to_index(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") in (ir.DataType.INT32, ir.DataType.INT64)
