"""What is not eligible in a graph that quantises.

OpenVINO moves roundings and scales through the nodes around them, to stay in bytes for as long as it can. It gets that
right for the layers that quantisers write, and wrong for many others.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import onnx_ir as ir

from corepin.graph.eligibility.facts import Fact, words
from corepin.graph.eligibility.shapes import Shapes

_READ_BYTES = words("Conv Gemm MatMul QuantizeLinear Shape")
_BETWEEN_ROUNDINGS = words("Add AveragePool Concat Flatten GlobalAveragePool MaxPool Relu")


def why_not_when_quantised(node: ir.Node, facts: Sequence[Fact], shapes: Shapes, present: Container[str]) -> str | None:
    """`present` has the operators of the whole graph. The text continues a sentence whose subject is the node."""
    name, operands = node.op_type, list(zip(node.inputs, facts, strict=True))
    if "QuantizeLinear" not in present or all(fact.steady for fact in facts):
        return None
    if any(_is_dequantised(value) and not fact.steady for value, fact in operands) and not _is_layer(node, facts):
        return "reads a dequantised tensor, and is no plain quantised layer"
    if name in ("ReduceMax", "ReduceMin", "GlobalMaxPool"):
        return "picks extremes in a quantised graph"
    if name in ("Add", "Sub", "Mul", "Div", "Sum"):
        _, is_data = max((len(shapes.of(value) or ()), not fact.steady) for value, fact in operands)
        if not is_data:
            return "adds axes in a quantised graph"
    flips = name == "Neg" or (name == "Mul" and any(fact.steady and not fact.sign for fact in facts))
    return "may flip the scale of a quantised convolution" if flips and "Conv" in present else None


def _is_dequantised(value: ir.Value | None) -> bool:
    return bool(value and (node := value.producer()) and node.op_type == "DequantizeLinear")


def _is_layer(node: ir.Node, facts: Sequence[Fact]) -> bool:
    if node.op_type in _READ_BYTES or (node.op_type == "Add" and not any(fact.steady for fact in facts)):
        return True
    rounded_again = all(reader.op_type in _READ_BYTES for reader in node.outputs[0].consumers())
    plain = node.op_type in _BETWEEN_ROUNDINGS and not node.attributes.get_int("count_include_pad", 0)
    return plain and rounded_again and all(map(_is_dequantised, node.inputs))
