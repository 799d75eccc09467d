"""What a `.ms` or `.mindir` file says of itself. Slots and codes are those of MindSpore's schemas."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from corepin.engines.native_graph import Node, index_bounds, root_table, shapes_depend_on_values
from corepin.errors import LoadError
from corepin.signature import Bounds

_MS_GRAPH_INPUTS, _MS_NODES, _MS_TENSORS = 3, 6, 7
_MS_NODE_PRIMITIVE, _MS_NODE_INPUTS, _MS_NODE_OUTPUTS = 2, 3, 4
_MS_TENSOR_DIMS, _MS_TENSOR_DATA = 2, 6
_KEEP_VALUES = {
    28: "Cast",
    56: "ExpandDims",
    61: "Flatten",
    119: "Reshape",
    147: "Squeeze",
    162: "Transpose",
    165: "Unsqueeze",
}
_READ_ONLY_SHAPES = {114: "Rank", 130: "Shape", 175: "Size"}
_SHAPED_BY_ANY_INPUT = {
    38: "ConstantOfShape",
    104: "NonMaxSuppression",
    115: "Range",
    154: "Switch",
    163: "Unique",
    173: "NonZero",
    176: "RandomStandardNormal",
    182: "UniformReal",
}
_SHAPED_BY_LATER_INPUTS = {
    27: "BroadcastTo",
    56: "ExpandDims",
    66: "Fill",
    105: "OneHot",
    107: "PadFusion",
    118: "ReduceFusion",
    119: "Reshape",
    120: "Resize",
    135: "SliceFusion",
    145: "Split",
    147: "Squeeze",
    151: "StridedSlice",
    160: "TileFusion",
    161: "TopKFusion",
    162: "Transpose",
}
_MS_OPERATORS = (
    {69: "Gather", 168: "Where"} | _KEEP_VALUES | _READ_ONLY_SHAPES | _SHAPED_BY_ANY_INPUT | _SHAPED_BY_LATER_INPUTS
)
_SHAPE_FROM_VALUES: dict[Hashable, slice] = {
    **dict.fromkeys(_SHAPED_BY_ANY_INPUT.values(), slice(0, None)),
    **dict.fromkeys(_SHAPED_BY_LATER_INPUTS.values(), slice(1, None)),
}

_IR_GRAPH = 7
_IR_NODES, _IR_PARAMETERS, _IR_GRAPH_INPUTS = 1, 3, 5
_IR_NODE_INPUTS, _IR_NODE_OUTPUTS, _IR_NODE_OPERATOR = 1, 2, 4
_IR_TENSOR_DIMS, _IR_TENSOR_NAME, _IR_TENSOR_DATA = 1, 7, 9
_IR_VALUE_NAME = 1


@dataclass(frozen=True)
class MindSporeGraph:
    index_bounds: Bounds
    shapes_depend_on_values: bool


@dataclass(frozen=True)
class _Graph:
    inputs: list[Hashable]
    nodes: list[Node]
    constant_shapes: dict[Hashable, tuple[int, ...]]
    constant_ints: dict[Hashable, int]


def read_graph(path: Path, input_names: tuple[str, ...]) -> MindSporeGraph:
    """`input_names` are the engine's, in the file's order."""
    graph = _read_mindir(path) if path.suffix.lower() == ".mindir" else _read_ms(path)
    inputs = dict(zip(graph.inputs, input_names, strict=False))
    return MindSporeGraph(
        index_bounds(graph.nodes, inputs, _lookups(graph), _KEEP_VALUES.values()),
        shapes_depend_on_values(graph.nodes, inputs, _SHAPE_FROM_VALUES, _READ_ONLY_SHAPES.values()),
    )


def _node(operator: str, inputs: tuple[Hashable, ...], outputs: tuple[Hashable, ...]) -> Node:
    return Node("NonZero" if operator == "Where" and len(inputs) == 1 else operator, inputs, outputs)


def _lookups(graph: _Graph) -> Iterator[tuple[Hashable, range]]:
    for node in graph.nodes:
        if node.operator == "Gather" and len(node.inputs) >= 3:
            table, indices, axis = node.inputs[:3]
            shape = graph.constant_shapes.get(table)
            if shape and graph.constant_ints.get(axis) in range(-len(shape), len(shape)):
                rows = shape[graph.constant_ints[axis]]
                yield indices, range(-rows, rows)


def _read_ms(path: Path) -> _Graph:
    with root_table(path, "a MindSpore Lite model") as root:
        nodes = [
            _node(
                _MS_OPERATORS.get(primitive.number(0, "B"), ""),
                node.numbers(_MS_NODE_INPUTS),
                node.numbers(_MS_NODE_OUTPUTS),
            )
            for node in root.tables(_MS_NODES)
            if (primitive := node.table(_MS_NODE_PRIMITIVE))
        ]
        constants = {i: each for i, each in enumerate(root.tables(_MS_TENSORS)) if each.length(_MS_TENSOR_DATA) >= 4}
        return _Graph(
            list(root.numbers(_MS_GRAPH_INPUTS)),
            nodes,
            {index: tensor.numbers(_MS_TENSOR_DIMS) for index, tensor in constants.items()},
            {index: tensor.leading_int(_MS_TENSOR_DATA) or 0 for index, tensor in constants.items()},
        )


def _read_mindir(path: Path) -> _Graph:
    try:
        fields = _fields(_fields(path.read_bytes())[_IR_GRAPH][0])
        graph = _Graph([_fields(value)[_IR_VALUE_NAME][0] for value in fields[_IR_GRAPH_INPUTS]], [], {}, {})
        for tensor in map(_fields, fields[_IR_PARAMETERS]):
            name = tensor[_IR_TENSOR_NAME][0]
            graph.constant_shapes[name] = tuple(tensor[_IR_TENSOR_DIMS])
            for data in tensor[_IR_TENSOR_DATA]:
                graph.constant_ints[name] = int.from_bytes(data[:4], "little", signed=True)
        for node in map(_fields, fields[_IR_NODES]):
            operator = node[_IR_NODE_OPERATOR][0].decode().removeprefix("REF::").partition(":")[0]
            graph.nodes.append(_node(operator, tuple(node[_IR_NODE_INPUTS]), tuple(node[_IR_NODE_OUTPUTS])))
    except (DecodeError, ValueError, LookupError, TypeError, AttributeError):
        raise LoadError(f"{path} is not a MindIR model, or is damaged") from None
    return graph


def _fields(message: bytes) -> dict[int, list[Any]]:
    """A protobuf message's values by field number, with no schema."""
    fields: dict[int, list[Any]] = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):  # type: ignore[attr-defined]
        fields[field.field_number].append(field.data)
    return fields
