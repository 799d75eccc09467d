"""The values that an .xml model can take. OpenVINO answers wrongly for others, and no other engine reads .xml."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from corepin.datatype import Array, DataType, is_within
from corepin.engines.native_graph import Node, index_bounds
from corepin.engines.openvino.model import Graph
from corepin.errors import InvalidInputError, quote
from corepin.signature import check_indices

_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_NARROWED: dict[DataType, tuple[float, float]] = {
    **dict.fromkeys((DataType.INT64, DataType.UINT64, DataType.UINT32), (-(2**31), 2**31 - 1)),
    DataType.FP64: (-_LARGEST_FLOAT, _LARGEST_FLOAT),
}
_KEEP_VALUES = {"Convert", "Reshape", "Squeeze", "Unsqueeze", "Transpose"}


def input_check(graph: Graph) -> Callable[[Mapping[str, Array]], None]:
    """Gives a function that raises InvalidInputError."""
    specs, operators = graph.signature.inputs, graph.model.get_ordered_ops()
    parameters = zip(graph.model.get_parameters(), specs, strict=True)
    integers = {node.get_name(): spec.name for node, spec in parameters if spec.datatype.is_integer}
    nodes = [
        Node(each.get_type_name(), tuple(map(_maker, each.input_values())), (each.get_name(),)) for each in operators
    ]
    bounds = index_bounds(nodes, integers, _lookups(operators), _KEEP_VALUES)
    narrowed = [spec for spec in specs if spec.datatype in _NARROWED]

    def check(inputs: Mapping[str, Array]) -> None:
        check_indices(bounds, inputs)
        for spec in narrowed:
            values, (low, high) = inputs[spec.name], _NARROWED[spec.datatype]
            if not is_within(values[~np.isnan(values)] if spec.datatype.is_float else values, low, high):
                reason = f"OpenVINO computes {spec.datatype} in 32 bits"
                raise InvalidInputError(f"input {quote(spec.name)} has a value outside [{low}, {high}]: {reason}")

    return check


def _maker(port: Any) -> str:
    return str(port.get_node().get_name())


def _lookups(operators: list[Any]) -> Iterator[tuple[str, range]]:
    for gather in (node for node in operators if node.get_type_name() == "Gather"):
        axis, shape = gather.input_value(2).get_node(), gather.get_input_partial_shape(0)
        while axis.get_type_name() in _KEEP_VALUES:
            axis = axis.input_value(0).get_node()
        if axis.get_type_name() == "Constant" and shape.rank.is_static:
            size = list(shape)[int(axis.get_data().item())]
            if size.is_static:
                counts_from_end = gather.get_type_info().version_id not in ("opset1", "opset7")
                yield _maker(gather.input_value(1)), range(-size.get_length() * counts_from_end, size.get_length())
