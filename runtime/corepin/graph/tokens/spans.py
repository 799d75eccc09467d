"""Bounds on the values in part of a tensor, and what each elementwise operator makes of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

FAR = 1e120
"""Stands for no bound on a value that is finite. Ordinary values are taken not to overflow."""
_BEYOND_ANY_FLOAT32 = 1e60
_HUGE = 2.0**31
"""A larger value, as most masking values are, can overflow in ordinary arithmetic: its fourth power does."""


@dataclass(frozen=True, slots=True)
class Span:
    low: float
    high: float
    nan: bool = False
    assumed: bool = False
    """The bounds rest on the assumed size of attention scores, so only a Softmax may use them."""

    @property
    def is_finite(self) -> bool:
        return not self.nan and -math.inf < self.low and self.high < math.inf

    @property
    def is_zero(self) -> bool:
        return self.low == self.high == 0 and not self.nan and not self.assumed

    @property
    def is_huge(self) -> bool:
        return _HUGE < abs(self.low) < _BEYOND_ANY_FLOAT32 or _HUGE < abs(self.high) < _BEYOND_ANY_FLOAT32

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    @property
    def proved(self) -> Span:
        return blurred(self) if self.assumed else self


ANY, WILD = Span(-FAR, FAR), Span(-math.inf, math.inf, nan=True)
ZERO, ONE, UNIT, SIGNED_UNIT = Span(0, 0), Span(1, 1), Span(0, 1), Span(-1, 1)


def point(value: float) -> Span:
    return WILD if math.isnan(value) else Span(value, value)


def span_of(array: NDArray[Any]) -> Span:
    if array.size == 0 or array.dtype.kind in "OSUc":
        return WILD
    if array.dtype.kind not in "biuf":
        array = array.astype(np.float32)
    low, high = array.min().item(), array.max().item()
    return WILD if math.isnan(low) else Span(low, high)


def join(*spans: Span) -> Span:
    low, high = min(span.low for span in spans), max(span.high for span in spans)
    return Span(low, high, any(span.nan for span in spans), any(span.assumed for span in spans))


def blurred(*spans: Span) -> Span:
    """The result of ordinary arithmetic on these, when no more is known of it."""
    return ANY if all(span.is_finite and not span.is_huge for span in spans) else WILD


def truth(span: Span) -> Span:
    span = span.proved
    return UNIT if span.nan else ZERO if span.is_zero else ONE if span.low > 0 or span.high < 0 else UNIT


def choose(condition: Span, yes: Span, no: Span) -> Span:
    decided = truth(condition)
    return yes if decided == ONE else no if decided == ZERO else join(yes, no)


def compute(name: str, operands: Sequence[Span], dtype: ir.DataType | None) -> Span:
    """For an operator of `ELEMENTWISE`, whose result has this type."""
    if name not in _KEEP_ASSUMPTIONS:
        operands = [span.proved for span in operands]
    if name in _TESTS:
        return _TESTS[name](*operands)
    if name == "Cast" and dtype == ir.DataType.BOOL:
        return truth(operands[0])
    if name == "Cast" and dtype is not None and dtype.is_integer():
        operands = [span.proved for span in operands]
    result = WILD if any(span.nan for span in operands) else _ARITHMETIC[name](*operands)
    if dtype is None and name == "Div" and result.is_finite:
        result = join(result, _whole(result))
    result = _fitted(result, dtype, any(span.is_huge for span in operands))
    # Infinity is infinity whatever was added to it.
    certain = result.nan or result.high == -math.inf
    return replace(result, assumed=True) if not certain and any(span.assumed for span in operands) else result


def _fitted(span: Span, dtype: ir.DataType | None, from_huge: bool) -> Span:
    if dtype is not None and dtype.is_integer():
        return _whole(span) if span.is_finite and dtype.min <= span.low and span.high <= dtype.max else ANY
    if span.nan or (from_huge and _BEYOND_ANY_FLOAT32 < span.size < math.inf):
        return WILD
    # In 16 bits, the usual masking values overflow too.
    masks = dtype == ir.DataType.FLOAT16 and -_BEYOND_ANY_FLOAT32 < span.low < -2 * abs(span.high)
    low, high = _rounded(span.low, dtype, from_huge or masks, -1), _rounded(span.high, dtype, from_huge, 1)
    return Span(low, high) if low <= high else point(low if low == math.inf else high)


def _whole(span: Span) -> Span:
    return Span(math.trunc(span.low), math.trunc(span.high))


def _rounded(bound: float, dtype: ir.DataType | None, from_huge: bool, side: int) -> float:
    """A bound as the type holds it. `side` is 1 for an upper bound and -1 for a lower one."""
    dtype = dtype if dtype is not None and dtype.is_floating_point() else ir.DataType.FLOAT
    largest = float(dtype.max)
    if not from_huge and min(largest, _HUGE) < bound * side < math.inf:
        return FAR * side
    return math.copysign(math.inf, bound) if abs(bound) > largest else float(dtype.numpy().type(bound))


def _corners(function: Callable[[float, float], float], first: Span, second: Span) -> Span:
    values = [function(a, b) for a in (first.low, first.high) for b in (second.low, second.high)]
    return WILD if any(map(math.isnan, values)) else Span(min(values), max(values))


def _add(*terms: Span) -> Span:
    return reduce(lambda first, second: _corners(operator.add, first, second), terms)


def _negate(span: Span) -> Span:
    return Span(-span.high, -span.low)


def _multiply(first: Span, second: Span) -> Span:
    if any(one.low <= 0 <= one.high and not other.is_finite for one, other in ((first, second), (second, first))):
        return WILD
    return _corners(operator.mul, first, second)


def _divide(first: Span, second: Span) -> Span:
    return WILD if second.low <= 0 <= second.high else _corners(operator.truediv, first, second)


def _absolute(span: Span) -> Span:
    return Span(max(span.low, -span.high, 0), span.size)


def _power(base: Span, exponent: Span) -> Span:
    if exponent.low == exponent.high == 2:
        return _multiply(_absolute(base), _absolute(base))
    if exponent.low == exponent.high == 0.5:
        return _ARITHMETIC["Sqrt"](base)
    return blurred(base) if exponent.low == exponent.high and exponent.low in (1, 3, 4) else WILD


def _maximum(*spans: Span) -> Span:
    return Span(max(span.low for span in spans), max(span.high for span in spans))


def _minimum(*spans: Span) -> Span:
    return Span(min(span.low for span in spans), min(span.high for span in spans))


def _exponential(span: Span) -> Span:
    # Engines approximate it, and disagree about where it becomes zero.
    low = 0 if span.low < -80 else math.exp(min(span.low, 10)) / 2
    return Span(low, math.inf if span.high > 10 else 0 if span.high < -1000 else math.exp(max(span.high, -80)) * 2)


def _logarithm(span: Span) -> Span:
    low, high = (math.log(bound) if bound > 0 else -math.inf for bound in (span.low, span.high))
    return WILD if span.low < 0 else Span(low - 1, high + 1 if span.high < FAR else FAR)


def _root(span: Span) -> Span:
    return WILD if span.low < 0 else Span(math.sqrt(span.low), math.sqrt(span.high) if span.high != FAR else FAR)


def _within(bounds: Span, keeps_zero: bool = False) -> Callable[..., Span]:
    def bound(*spans: Span) -> Span:
        return ZERO if keeps_zero and spans[0].is_zero else bounds if blurred(*spans) == ANY else WILD

    return bound


def _less(first: Span, second: Span) -> Span:
    if first.nan or second.nan:
        return UNIT
    return ONE if first.high < second.low else ZERO if first.low >= second.high else UNIT


def _equal(first: Span, second: Span) -> Span:
    if ONE in (_less(first, second), _less(second, first)):
        return ZERO
    return ONE if _less(first, second) == _less(second, first) == ZERO else UNIT


def _not(span: Span) -> Span:
    span = truth(span)
    return Span(1 - span.high, 1 - span.low)


def _each(operators: str, function: Callable[..., Span]) -> dict[str, Callable[..., Span]]:
    return dict.fromkeys(operators.split(), function)


_TESTS: dict[str, Callable[..., Span]] = {
    "Less": _less,
    "Greater": lambda first, second: _less(second, first),
    "LessOrEqual": lambda first, second: _not(_less(second, first)),
    "GreaterOrEqual": lambda first, second: _not(_less(first, second)),
    "Equal": _equal,
    "Not": _not,
    "And": lambda *spans: _minimum(*map(truth, spans)),
    "Or": lambda *spans: _maximum(*map(truth, spans)),
    "Xor": lambda *spans: _not(_equal(*map(truth, spans))),
    "IsNaN": lambda span: UNIT if span.nan else ZERO,
    "IsInf": lambda span: ZERO if span.is_finite else UNIT,
}
_ARITHMETIC: dict[str, Callable[..., Span]] = {
    "Cast": lambda span: span,
    "Add": _add,
    "Sum": _add,
    "Sub": lambda first, second: _add(first, _negate(second)),
    "Neg": _negate,
    "Mul": _multiply,
    "Div": _divide,
    "Reciprocal": lambda span: _divide(ONE, span),
    "Pow": _power,
    "Sqrt": _root,
    "Exp": _exponential,
    "Log": _logarithm,
    "Abs": _absolute,
    "Max": _maximum,
    "Min": _minimum,
    "Relu": lambda span: _maximum(span, ZERO),
    "Mod": lambda first, second: WILD if second.low <= 0 <= second.high else blurred(first, second),
    **_each("Erf Sign Sin Softsign Tanh", _within(SIGNED_UNIT, keeps_zero=True)),
    **_each("Cos", _within(SIGNED_UNIT)),
    **_each("HardSigmoid Sigmoid", _within(UNIT)),
    **_each("Asinh Atan Ceil Floor Gelu HardSwish LeakyRelu PRelu Round Swish", _within(ANY, keeps_zero=True)),
    **_each("BiasGelu Celu Elu FastGelu Mean Mish QuickGelu Selu Shrink Softplus ThresholdedRelu", _within(ANY)),
    **_each("BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor", _within(ANY)),
    **_each("Acos Acosh Asin Atanh Cosh Sinh Tan", lambda span: WILD),
}
_KEEP_ASSUMPTIONS = {"Add", "Cast", "Div", "Max", "Mul", "Sub", "Sum"}
ELEMENTWISE = (_TESTS.keys() | _ARITHMETIC.keys()) - {"Cast"}
