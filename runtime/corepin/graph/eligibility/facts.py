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
_ORDINARY_GAIN = 1e4
"""Multiplying by more than this, or dividing by less than its inverse, counts as a power of growth."""


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


MOVES = words("Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Gather Concat")
PRODUCTS = words("MatMul Gemm Conv ConvTranspose")
_ALL_DATA = words("Add Sub Mul Div Max Min Sum MatMul Gemm Concat Where Equal")
_DATA = {"SkipLayerNormalization": (0, 1), "LSTM": (0, 5, 6), "GRU": (0, 5), "Attention": (0, 1, 2, 3)}
_KEEP_SIGN = MOVES | words("Cast Sqrt Min MaxPool GlobalMaxPool ReduceMax ReduceMin ReduceMean ReduceSum")
_KEEP_NOT_NEGATIVE = words("Mul Div Pow Reciprocal AveragePool GlobalAveragePool")
"""Not products, which Winograd's and Strassen's methods work out from differences."""
_NEVER_NEGATIVE = words("Abs Relu Sigmoid HardSigmoid Softmax ReduceL2")
NORMALISE = words("LayerNormalization InstanceNormalization GroupNormalization RMSNormalization SkipLayerNormalization")
_BOUNDED = NORMALISE | words("Sigmoid HardSigmoid Tanh Erf Softmax LSTM GRU IsNaN QuantizeLinear")


class Sign(IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2
    """And far enough from zero to divide by."""
    SIZEABLE = 3
    """And so far that dividing by it makes nothing much larger."""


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
    norm: tuple[ir.Value | None, float] | None = None
    """It is this power of a norm of that tensor, and so can scale that tensor to a bounded size."""


ABSENT = Fact(Sign.SIZEABLE, growth=0, steady=True)


def is_data(node: ir.Node, position: int) -> bool:
    """As opposed to a weight or a parameter."""
    return node.op_type in _ALL_DATA or position in _DATA.get(node.op_type, (0,))


def fact_of_constant(tensor: ir.TensorProtocol) -> Fact:
    if not tensor.size or not (tensor.dtype.is_floating_point() or tensor.dtype.is_integer()):
        return Fact(growth=0, steady=True)
    array = tensor.numpy()
    low, high = float(array.min()), float(array.max())
    largest = EXACT_INTEGER if tensor.dtype.is_integer() else LARGEST_FLOAT
    growth = int(tensor.dtype.is_floating_point() and max(-low, high) > _ORDINARY_GAIN)
    return Fact(_sign_above(low), growth, steady=True, extreme=not (-largest <= low and high <= largest))


def fact_of_result(node: ir.Node, facts: Sequence[Fact]) -> Fact:
    name = node.op_type
    if name == "Shape":
        return Fact(Sign.SIZEABLE, steady=True)
    steady = all(fact.steady for fact in facts)
    growth = 0 if name in _BOUNDED else facts[2].growth if name == "Attention" else growth_within(node, facts)
    extreme = name in MOVES and any(fact.extreme for fact in _data(node, facts))
    return Fact(_sign(node, facts), growth, steady, extreme, _norm(node, facts))


def growth_within(node: ir.Node, facts: Sequence[Fact]) -> int:
    """Of the largest number that the node works with."""
    name, growths = node.op_type, [fact.growth for fact in _data(node, facts)]
    if name in ("Mul", "Div") and _divides_by_own_norm(node, facts):
        return 0
    if name in PRODUCTS or name in ("Mul", "PRelu", "Attention"):
        return max(facts[0].growth + facts[1].growth, *growths)
    if name in ("Pow", "Sqrt"):
        return math.ceil(growths[0] * (0.5 if name == "Sqrt" else scalar(node.inputs[1])))
    if name in ("Div", "Reciprocal"):
        return sum(growths[:-1]) + (facts[-1].sign < Sign.SIZEABLE)
    return max(growths) * (2 if name in NORMALISE or name == "ReduceL2" else 1)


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


def _is_square(node: ir.Node) -> bool:
    if node.op_type == "Mul":
        return node.inputs[0] is node.inputs[1]
    return node.op_type == "Pow" and scalar(node.inputs[1]) == 2


def _norm(node: ir.Node, facts: Sequence[Fact]) -> tuple[ir.Value | None, float] | None:
    name, data = node.op_type, _data(node, facts)
    if not node.attributes.get_int("keepdims", 1):
        return None
    if _is_square(node) or name in ("Abs", "ReduceL2"):
        return node.inputs[0], 2 if _is_square(node) else 1
    if (norm := next((fact.norm for fact in data if fact.norm), None)) is None:
        return None
    tensor, power = norm
    if name == "Sqrt":
        return tensor, power / 2
    if name == "Reciprocal" or (name == "Div" and data[0].steady and not data[0].growth):
        return tensor, -power
    floors = (name in ("Add", "Max") and all(fact.sign for fact in data)) or (
        name == "Clip" and clip_limits(node)[1] == math.inf
    )
    grows = floors or name in ("ReduceMean", "ReduceSum")
    return norm if name in ("Cast", "Expand", "Identity") or (grows and power > 0) else None


def _divides_by_own_norm(node: ir.Node, facts: Sequence[Fact]) -> bool:
    first, second = node.inputs
    if node.op_type == "Div":
        return facts[1].norm == (first, 1)
    return facts[1].norm == (first, -1) or facts[0].norm == (second, -1)


def _sign_above(low: float) -> Sign:
    return Sign(sum(low >= least for least in (0, SMALLEST_DIVISOR, 1 / _ORDINARY_GAIN)))


def _sign(node: ir.Node, facts: Sequence[Fact]) -> Sign:
    name = node.op_type
    signs = [fact.sign for fact in _data(node, facts)]
    if name == "Clip":
        low, high = clip_limits(node)
        return min(max(signs[0], _sign_above(low)), _sign_above(high))
    if name == "Max" or (name in ("Add", "Sum") and min(signs)):
        return max(signs)
    if name in _KEEP_SIGN:
        # A cast to an integer can take a small number to zero, but no eligible one starts from a float.
        return min(signs)
    if name in _NEVER_NEGATIVE or _is_square(node) or (name in _KEEP_NOT_NEGATIVE and min(signs)):
        return Sign.NOT_NEGATIVE
    return Sign.ANY
