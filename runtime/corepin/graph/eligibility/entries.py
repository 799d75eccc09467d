"""What a node needs on an engine's list: its own entry, and one for each form that some engine gets wrong."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

import onnx
import onnx_ir as ir

from corepin.graph.eligibility.facts import MOVES, Fact, clip_limits, scalar, words
from corepin.graph.eligibility.shapes import Shapes
from corepin.graph.rows.sizes import Shape, product

_FREE_ATTRIBUTES = words(
    """alpha axes axis beta blocksize dilations epsilon group hidden_size keepdims kernel_shape max min momentum
    num_groups num_outputs output_padding pads perm ratio scale split start end strides to transA transB value"""
)
"""An entry is tested over these. Any other attribute that differs from its default makes an entry of its own."""
_BROADCASTING = words("Add Sub Mul Div Max Min")
_SPLITS_HEADS = ((0, 2, 1, 3), (0, 2, 3, 1))


def entry_of(node: ir.Node, opset: int) -> str:
    """The node's name on an engine's list, such as `Conv`, `MaxPool:ceil_mode=1` or `com.microsoft.BiasGelu`."""
    defaults = {} if node.domain else _defaults(node.op_type, opset)
    options = sorted(
        f":{name}={attribute.value}".replace(" ", "")
        for name, attribute in node.attributes.items()
        if name not in _FREE_ATTRIBUTES
        and attribute.type != ir.AttributeType.GRAPH
        and attribute.value != defaults.get(name)
    )
    return f"{node.domain}.{node.op_type}".lstrip(".") + "".join(options)


@cache
def _defaults(op_type: str, opset: int) -> dict[str, object]:
    attributes = onnx.defs.get_schema(op_type, opset).attributes if onnx.defs.has(op_type, opset) else {}
    given = (each.default_value for each in attributes.values() if each.default_value.name)
    return {each.name: ir.serde.deserialize_attribute(each).value for each in given}


def variants_of(node: ir.Node, facts: Sequence[Fact], shapes: Shapes) -> Iterator[str]:
    """Such as `Conv/3d`. For a node whose shapes fit."""
    if node.op_type in MOVES and node.outputs[0].dtype == ir.DataType.BOOL:
        yield "*/bool"
    if node.op_type in _BROADCASTING and len(shapes.of(node.outputs[0]) or ()) == 4:
        # A converter that turns images channels-last must turn these operands too.
        operands = (shapes.of(value) or () for value in node.inputs)
        yield from {"*/lower-rank" for shape in operands if len(shape) < 4 and product(shape) != 1}
    yield from (f"{node.op_type}/{name}" for name, holds in _forms(node, facts, shapes).items() if holds)


def _forms(node: ir.Node, facts: Sequence[Fact], shapes: Shapes) -> dict[str, object]:
    given = [shapes.of(value) or () for value in node.inputs]
    first, attributes = given[0], node.attributes
    match node.op_type:
        case "Add" | "Sub" | "Mul":
            pairs = zip(facts, given, reversed(given), strict=True)
            return {"table": any(fact.steady and _is_table(shape, other) for fact, shape, other in pairs)}
        case "Max" | "Min" | "Sum":
            return {"variadic": len(given) != 2}
        case "Where":
            return {"broadcast": any(product(shape) != 1 and shape != shapes.of(node.outputs[0]) for shape in given)}
        case "Pow":
            return {"integer": node.inputs[1] and node.inputs[1].dtype != ir.DataType.FLOAT}
        case "Clip":
            return {"limits": clip_limits(node) != (0, 6)}
        case "PRelu":
            return {"trailing": product(given[1]) != 1 and not _is_per_channel(given[1], first)}
        case "Softmax" | "LogSoftmax":
            return {"inner": attributes.get_int("axis", -1) not in (-1, len(first) - 1)}
        case "MatMul":
            return {"vector": min(map(len, given)) < 2, "broadcast": given[1][:-2] not in ((), first[:-2])}
        case "Gemm":
            scaled = any(attributes.get_float(factor, 1.0) != 1 for factor in ("alpha", "beta"))
            columns = (shapes.of(node.outputs[0]) or ())[1:]
            dense = given[2:] in ([], [columns]) and all(fact.steady for fact in facts[1:])
            return {"general": scaled or attributes.get_int("transA", 0) or not dense}
        case "Conv" | "ConvTranspose":
            pads = zip(attributes.get_ints("pads", ()), given[1][2:] * 2, strict=False)
            padded = any(isinstance(width, int) and pad >= width for pad, width in pads)
            return {"1d": len(first) == 3, "3d": len(first) > 4, "overpadded": padded and node.op_type == "Conv"}
        case "MaxPool" | "AveragePool" | "GlobalMaxPool" | "GlobalAveragePool":
            dilated = set(attributes.get_ints("dilations", ())) - {1}
            signed = "Max" in node.op_type and not facts[0].sign
            return {"1d": len(first) == 3, "3d": len(first) > 4, "dilated": dilated, "signed": signed}
        case "ReduceSum" | "ReduceMean":
            lengths = [first[axis] for axis in shapes.axes(node)]
            return {"short": not lengths or not all(isinstance(dim, int) and dim > 1 for dim in lengths)}
        case "Squeeze" | "Unsqueeze":
            return {"unordered": (axes := shapes.axes(node)) != sorted(axes) or (len(axes) > 1 and min(axes) < 0)}
        case "Flatten":
            return {"axis": attributes.get_int("axis", 1) != 1 or len(first) < 2}
        case "Transpose":
            return {"general": tuple(attributes.get_ints("perm", ())) not in _SPLITS_HEADS}
        case "Shape":
            return {"part": attributes}
        case "Gather":
            return {"several": product(given[1]) != 1}
        case "Slice":
            return {"backward": any(node.inputs[4:]) and not facts[4].sign, "negative": not facts[1].sign}
        case "Pad":
            return {"value": any(node.inputs[2:3]) and scalar(node.inputs[2])}
    return {}


def _is_per_channel(shape: Shape, data: Shape) -> bool:
    channels = (*data[1:2], *(1,) * (len(data) - 2))
    return len(data) > 1 and shape in (channels, (1, *channels))


def _is_table(shape: Shape, data: Shape) -> bool:
    """Neither a vector nor a number for each channel. Converters take it for one if its size is right."""
    return len(shape) > 1 and not (len(data) == 4 and _is_per_channel(shape, data))
