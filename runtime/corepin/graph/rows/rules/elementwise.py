"""Operators that treat each element alone, and the integer arithmetic that exporters do on shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from corepin.graph.rows.flow import Flow, MixingError, Opaque, broadcast, holding, small, varies
from corepin.graph.rows.sizes import Size, quotient, smaller, times
from corepin.graph.rows.step import EVERY, MICROSOFT, Step, rule

_INT32_LIMIT = 2**31
_ON_INTEGERS: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": abs,
    "Min": lambda *operands: min(operands),
    "Max": lambda *operands: max(operands),
    "Equal": operator.eq,
    "Less": operator.lt,
    "Greater": operator.gt,
    "Not": operator.not_,
}


@rule(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"""
)
@rule(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min
    Mod Mul Or Pow PRelu StringConcat Sub Sum Where Xor""",
    rows=EVERY,
)
@rule("BiasGelu FastGelu Gelu QuickGelu QLinearLeakyRelu QLinearSigmoid", domain=MICROSOFT)
@rule("QLinearAdd QLinearMul", domain=MICROSOFT, rows=(0, 3))
def _elementwise(step: Step) -> Flow:
    operands = [flow for flow in step.inputs if flow]
    shape = broadcast(*(flow.shape for flow in operands))
    if small(shape) is None or any(flow.elements is None for flow in operands):
        return Flow(shape)
    return _mapped(partial(_element, step.node.op_type), *operands)


@rule("Identity")
def _identity(step: Step) -> Flow:
    return step[0]


@rule("Cast")
def _cast(step: Step) -> Flow:
    return _converted(step[0], step.attribute("to"))


@rule("CastLike", ignores=(1,))
def _cast_like(step: Step) -> Flow:
    return _converted(step[0], None)


@rule("Dropout")
def _dropout(step: Step) -> list[Flow]:
    training = step.optional(2)
    if training and (training.content is None or list(training.content.flat) != [False]):
        raise MixingError("draws random numbers in training mode")
    return [Flow(step[0].known_shape)] * 2


@rule("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def _random(step: Step) -> Flow:
    raise MixingError("draws random numbers, which depend on a row's place in the batch")


@rule("QuantizeLinear DequantizeLinear")
@rule("QuantizeLinear DequantizeLinear", domain=MICROSOFT)
def _static_quantization(step: Step) -> Flow:
    data = step[0]
    if data.has_rows:
        per_axis = step[1].rank == 1 and data.rank > 1 and data.index(step.attribute("axis", 1)) != data.axis
        if not per_axis:
            step.require_single(1, 2)
    return Flow(data.shape)


@rule("DynamicQuantizeLinear")
@rule("DynamicQuantizeLSTM DynamicQuantizeMatMul", domain=MICROSOFT, rows=EVERY)
def _dynamic_quantization(step: Step) -> Flow:
    raise MixingError("quantises with one scale taken across rows")


def _converted(source: Flow, to: int | None) -> Flow:
    def convert(element: object) -> object:
        if to == ir.DataType.FLOAT and isinstance(element, float):
            return element
        if to == ir.DataType.BOOL and isinstance(element, int):
            return bool(element)
        if to in (ir.DataType.INT64, ir.DataType.INT32) and isinstance(element, Size):
            return element
        if isinstance(element, int) and (to == ir.DataType.INT64 or (to == ir.DataType.INT32 and _fits(element))):
            return int(element)
        return _opaque(element)

    return Flow(source.known_shape) if source.content is None else _mapped(convert, source)


def _mapped(function: Callable[..., object], *operands: Flow) -> Flow:
    arrays: list[Any] = [flow.elements for flow in operands]
    return holding(np.frompyfunc(function, len(arrays), 1)(*arrays))


def _element(name: str, *operands: Any) -> object:
    if name == "Where" and isinstance(operands[0], bool):
        return operands[1] if operands[0] else operands[2]
    if name in _ON_INTEGERS and all(isinstance(operand, int) for operand in operands):
        result = _ON_INTEGERS[name](*operands)
        return result if _fits(result) else Opaque.STEADY
    if len(operands) == 2 and all(isinstance(operand, int | Size) for operand in operands):
        first, second = operands
        negative = any(isinstance(operand, int) and operand < 0 for operand in operands)
        if name == "Equal" and (negative or first == second):
            return bool(first == second)
        if name in ("Add", "Sub") and second == 0:
            return first
        if name == "Add" and first == 0:
            return second
        if name == "Min" and not negative and not any(map(varies, operands)):
            return smaller(first, second) or _opaque(*operands)
        if name == "Mul" and not negative:
            return times(first, second)
        if name == "Div" and not negative:
            if isinstance(first, int) and isinstance(second, int) and second:
                return first // second
            return quotient(first, second) or _opaque(*operands)
    return _opaque(*operands)


def _fits(number: int) -> bool:
    return -_INT32_LIMIT <= number < _INT32_LIMIT


def _opaque(*sources: object) -> Opaque:
    return Opaque.VARYING if any(map(varies, sources)) else Opaque.STEADY
