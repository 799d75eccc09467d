"""The little that must be known of a tensor's values to rule out NaN: their sign, and how fast they grow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir

from corepin.graph.load import constant
from corepin.guard import EXACT_INTEGER, LARGEST_FLOAT

SMALLEST_DIVISOR = 1e-13


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


MOVES = words("Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Gather Concat")
PRODUCTS = words("MatMul Gemm Conv ConvTranspose")
_ALL_DATA = words("Add Sub Mul Div Max Min Sum MatMul Gemm Concat Where Equal")
_DATA = {"SkipLayerNormalization": (0, 1), "LSTM": (0, 5, 6), "GRU": (0, 5)}
_KEEP_SIGN = MOVES | words("Cast Sqrt Min MaxPool GlobalMaxPool ReduceMax ReduceMin ReduceMean ReduceSum")
_KEEP_NOT_NEGATIVE = PRODUCTS | words("Mul Div Reciprocal AveragePool GlobalAveragePool")
_NEVER_NEGATIVE = words("Abs Relu Sigmoid HardSigmoid Softmax Softplus ReduceL2")
_NORMALISE = words("LayerNormalization InstanceNormalization SkipLayerNormalization")
_BOUNDED = _NORMALISE | words("Sigmoid HardSigmoid Tanh Erf Softmax LSTM GRU IsNaN QuantizeLinear")


class Sign(IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2
    """And far enough from zero to divide by."""


@dataclass(frozen=True)
class Fact:
    """The defaults hold for whatever has passed a guard."""

    sign: Sign = Sign.ANY
    growth: int = 1
    """Its magnitude follows this power of the magnitude of what passed the guard."""
    steady: bool = False
    """Made of constants and shapes alone, by eligible nodes."""
    extreme: bool = False
    """Holds a constant that is beyond the guard's limits."""


ABSENT = Fact(Sign.POSITIVE, growth=0, steady=True)


def is_data(node: ir.Node, position: int) -> bool:
    """As opposed to a weight or a parameter."""
    return node.op_type in _ALL_DATA or position in _DATA.get(node.op_type, (0,))


def fact_of_constant(tensor: ir.TensorProtocol) -> Fact:
    if not tensor.size or not (tensor.dtype.is_floating_point() or tensor.dtype.is_integer()):
        return Fact(growth=0, steady=True)
    array = tensor.numpy()
    low, high = float(array.min()), float(array.max())
    largest = EXACT_INTEGER if tensor.dtype.is_integer() else LARGEST_FLOAT
    return Fact(_sign_above(low), growth=0, steady=True, extreme=not (-largest <= low and high <= largest))


def fact_of_result(node: ir.Node, facts: Sequence[Fact]) -> Fact:
    name = node.op_type
    if name == "Shape":
        return Fact(Sign.POSITIVE, steady=True)
    steady = all(fact.steady for fact in facts)
    bounded = name in _BOUNDED or (steady and node.outputs[0].dtype == ir.DataType.FLOAT)
    extreme = name in MOVES and any(fact.extreme for fact in _data(node, facts))
    return Fact(_sign(node, facts), 0 if bounded else growth_within(node, facts), steady, extreme)


def growth_within(node: ir.Node, facts: Sequence[Fact]) -> int:
    """Of the largest number that the node works with."""
    name, growths = node.op_type, [fact.growth for fact in _data(node, facts)]
    if name in ("Mul", "MatMul", "Gemm"):
        return max(growths[0] + growths[1], *growths)
    if name in ("Pow", "Sqrt"):
        return math.ceil(growths[0] * (0.5 if name == "Sqrt" else scalar(node.inputs[1])))
    if name == "Div":
        return max(0, growths[0] - growths[1])
    return max(growths) * (2 if name in _NORMALISE or name == "ReduceL2" else 1)


def scalar(value: ir.Value | None) -> float:
    content = constant(value)
    if content is None:
        raise ValueError("not a constant")
    return float(content.item())


def clip_limits(node: ir.Node) -> tuple[float, float]:
    low, high = (*node.inputs, None, None)[1:3]
    return (
        node.attributes.get_float("min", -math.inf) if low is None else scalar(low),
        node.attributes.get_float("max", math.inf) if high is None else scalar(high),
    )


def _data(node: ir.Node, facts: Sequence[Fact]) -> list[Fact]:
    return [fact for position, fact in enumerate(facts) if is_data(node, position)]


def _sign_above(low: float) -> Sign:
    return Sign.POSITIVE if low >= SMALLEST_DIVISOR else Sign.NOT_NEGATIVE if low >= 0 else Sign.ANY


def _sign(node: ir.Node, facts: Sequence[Fact]) -> Sign:
    name = node.op_type
    signs = [fact.sign for fact in (facts if name in PRODUCTS else _data(node, facts))]
    if name == "Clip":
        low, high = clip_limits(node)
        return min(max(signs[0], _sign_above(low)), _sign_above(high))
    if name == "Max" or (name in ("Add", "Sum") and min(signs)):
        return max(signs)
    if name in _KEEP_SIGN:
        # A cast to an integer can take a small number to zero, but no eligible one starts from a float.
        return min(signs)
    is_square = node.inputs[0] is node.inputs[-1] if name == "Mul" else name == "Pow" and scalar(node.inputs[1]) != 3
    flips = any(node.attributes.get_float(factor, 1.0) < 0 for factor in ("alpha", "beta"))
    if name in _NEVER_NEGATIVE or is_square or (name in _KEEP_NOT_NEGATIVE and min(signs) and not flips):
        return Sign.NOT_NEGATIVE
    return Sign.ANY
