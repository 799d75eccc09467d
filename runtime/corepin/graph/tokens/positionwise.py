"""Operators that leave each position alone: arithmetic, changes of layout, lookups and position numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from corepin.graph.rows.flow import MixingError, position
from corepin.graph.rows.sizes import involves, product
from corepin.graph.rows.step import EVERY, MICROSOFT
from corepin.graph.tokens.facts import (
    LENGTH,
    LONGEST,
    Crossing,
    Fact,
    Place,
    Ramp,
    TokenStep,
    Where,
    build,
    combined,
    is_tokens,
    lined_up,
    rule,
    token_axes,
    uniform,
)
from corepin.graph.tokens.scores import WEAKEST_MASK, assumed_scores, needs_reach
from corepin.graph.tokens.spans import (
    ANY,
    ELEMENTWISE,
    FAR,
    ONE,
    WILD,
    ZERO,
    Span,
    blurred,
    choose,
    compute,
    join,
    point,
    span_of,
)

_WIDE_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_POSITIONS = Ramp((1,), 0)
_BY_LENGTH = "picks positions by the padded length"


@rule(" ".join(ELEMENTWISE), tokens=EVERY)
@rule("BiasGelu FastGelu Gelu QuickGelu", domain=MICROSOFT, tokens=EVERY)
def _elementwise(step: TokenStep) -> Fact:
    name, operands = step.node.op_type, [step.operand(index) for index in step.present]
    if name in ("Add", "Sub") and (ramp := _ramp_sum(operands, 1 if name == "Add" else -1)):
        return ramp
    if name in _COMPARISONS and (gap := _ramp_sum(operands, -1)):
        return gap.mapped(lambda span: compute(name, [span, ZERO], step.dtype))
    if name == "Add":
        operands = [_as_scores(step, 0, *operands), _as_scores(step, 1, *reversed(operands))]
    elif name == "Sub":
        negated = operands[1].mapped(lambda span: compute("Neg", [span], step.dtype))
        operands[0] = _as_scores(step, 0, operands[0], negated)
    return combined(lambda *spans: compute(name, spans, step.dtype), *operands)


@rule("Where", tokens=EVERY)
def _where(step: TokenStep) -> Fact:
    condition, yes, no = map(step.operand, range(3))
    check = step.value(0).producer()
    if check and (check.domain, check.op_type) == ("", "IsNaN") and check.inputs[0] is step.value(2):
        return combined(lambda fill, span: join(fill, replace(span, nan=False)) if span.nan else span, yes, no)
    return combined(choose, condition, _as_scores(step, 1, yes, no), _as_scores(step, 2, no, yes))


def _as_scores(step: TokenStep, index: int, scores: Fact, mask: Fact) -> Fact:
    """What meets a masking value is taken to be scores. This is the one place where a bound is assumed."""
    least = min(mask.spans.values(), key=lambda span: span.high)
    if not scores.axes or least.nan or least.high > (WEAKEST_MASK / 2 if least.assumed else WEAKEST_MASK):
        return scores
    strength = min(least.high, WEAKEST_MASK)
    if any(span.assumed or span.high <= WEAKEST_MASK for span in scores.spans.values()):
        return scores
    limit = assumed_scores(strength, step.weights.reach(step.value(index)) if needs_reach(strength) else None)
    return scores.mapped(lambda span: limit if blurred(span) == ANY and span.size > limit.size else span)


def _ramp_sum(operands: Sequence[Fact], sign: int) -> Fact | None:
    first, second = operands
    if not (first.ramp or second.ramp):
        return None
    slopes, offset = dict.fromkeys((*first.axes, *second.axes), 0), 0
    for fact, factor in ((first, 1), (second, sign)):
        whole = fact.overall
        if fact.ramp:
            offset += factor * fact.ramp.offset
            for axis, slope in zip(fact.axes, fact.ramp.slopes, strict=True):
                slopes[axis] += factor * slope
        elif whole.low == whole.high:
            offset += factor * int(whole.low)
        else:
            return None
    moving = sorted(slope for slope in slopes.values() if slope)
    # Within these, nothing overflows 32 bits.
    fits = moving in ([], [1], [-1], [-1, 1]) and abs(offset) < LONGEST
    return _ramped(tuple(slopes), Ramp(tuple(slopes.values()), offset)) if fits else None


def _ramped(axes: tuple[int, ...], ramp: Ramp) -> Fact:
    def span(where: Where) -> Span:
        places = {slope: where[axis] for axis, slope in zip(axes, ramp.slopes, strict=True)}
        ahead, behind = places.get(1, Place.FIRST), places.get(-1, Place.FIRST)
        low, high = _least_lead(ahead, behind), -_least_lead(behind, ahead)
        return Span(low + ramp.offset, high + ramp.offset)

    return build(axes, span, ramp)


def _least_lead(one: Place, other: Place) -> int:
    """The least that a position at `one` can exceed a position at `other` by."""
    if one is Place.PADDED and other is not Place.PADDED:
        return 1
    return 0 if other is Place.FIRST or one is other is Place.SAME else -LONGEST


@rule("Clip")
def _clip(step: TokenStep) -> Fact:
    def limit(index: int, name: str) -> Span | None:
        if name in step.node.attributes:
            return point(step.attribute(name))
        return step.fact(index).overall if step.optional(index) else None

    def clipped(span: Span) -> Span:
        for name, bound in (("Max", limit(1, "min")), ("Min", limit(2, "max"))):
            span = compute(name, [span, bound], step.dtype) if bound else span
        # A limit that is left out may be taken as the largest finite number.
        largest = float((step.dtype or ir.DataType.FLOAT).max)
        return span if span.is_finite else replace(span, low=min(span.low, largest), high=max(span.high, -largest))

    return step.fact(0).mapped(clipped)


@rule("Identity Dropout")
def _identity(step: TokenStep) -> Fact:
    return step.fact(0)


@rule("Cast CastLike", tokens=(0, 1))
def _cast(step: TokenStep) -> Fact:
    source = step.fact(0)
    to = ir.DataType(step.attribute("to")) if step.node.op_type == "Cast" else step.value(1).dtype
    if to is None or to == ir.DataType.STRING:
        return source.mapped(lambda _: WILD)
    if to == step.value(0).dtype:
        return source
    result = source.mapped(lambda span: compute("Cast", [span], to))
    return replace(result, ramp=source.ramp, counts=source.counts) if to in _WIDE_INTEGERS else result


@rule("QuantizeLinear DequantizeLinear")
@rule("QuantizeLinear DequantizeLinear", domain=MICROSOFT)
def _static_quantization(step: TokenStep) -> Fact:
    if step.fact(0).axes and not step[1].is_single:
        step.keep_off([step.attribute("axis", 1)] if step[1].rank == 1 else range(step[0].rank), "changes its scale")
    return step.fact(0).mapped(blurred)


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization", tokens=(0, 1, 2))
def _layer_normalization(step: TokenStep) -> Fact:
    axes = range(step[0].index(step.attribute("axis", -1)), step[0].rank)
    step.keep_off(axes, "normalises")
    shift = step.operand(2) if step.optional(2) else uniform(ZERO)
    width = product(step.shape[axis] for axis in axes)
    return combined(partial(normalised, step, width), step.fact(0), step.operand(1), shift)


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", domain=MICROSOFT, tokens=(0, 1))
def _skip_normalization(step: TokenStep) -> list[Fact | None]:
    step.keep_off([-1], "normalises")
    shifts = step.node.op_type == "SkipLayerNormalization"
    terms = [step.operand(index) for index in step.present if index in (0, 1, 3 + shifts)]
    total = combined(blurred, *terms)
    shift = step.operand(3) if shifts and step.optional(3) else uniform(ZERO)
    return [combined(partial(normalised, step, step.shape[-1]), total, step.operand(2), shift), None, None, total]


def normalised(step: TokenStep, width: object, source: Span, scale: Span, shift: Span) -> Span:
    if blurred(source) != ANY or step.attribute("epsilon", 1e-5) <= 0:
        return WILD
    # Twice the true bound, since a variance in floats is not exact.
    size = 2 * math.sqrt(width) if isinstance(width, int) else FAR
    return compute("Add", [compute("Mul", [Span(-size, size), scale], None), shift], None)


@rule("BatchNormalization")
def _batch_normalization(step: TokenStep) -> Fact:
    step.keep_off([1], "normalises")
    parameters = [step.fact(index).overall for index in range(1, 5)]
    positive = parameters[-1].low + step.attribute("epsilon", 1e-5) > 0
    return step.fact(0).mapped(lambda span: blurred(span, *parameters) if positive else WILD)


@rule("LpNormalization")
def _lp_normalization(step: TokenStep) -> Fact:
    step.keep_off([step.attribute("axis", -1)], "normalises")
    return step.fact(0).mapped(lambda _: WILD)


@rule("RotaryEmbedding", tokens=EVERY)
@rule("RotaryEmbedding", domain=MICROSOFT, tokens=(0, 1))
def _rotary_embedding(step: TokenStep) -> Fact:
    data, by_number = step.fact(0), step.node.domain or step.optional(3)
    if data.axes != (step[0].rank - 2,):
        raise MixingError("does not get the positions on its own sequence axis")
    numbers, tables = (1, (2, 3)) if step.node.domain else (3, (1, 2))
    one_start = step.node.domain and step[1].shape == (1,) and step.fact(1).overall.is_zero
    if not one_start and any(step.fact(index).axes != (1,) for index in ([numbers] if by_number else tables)):
        raise MixingError("does not get one angle for each position")
    if by_number and any(step.fact(index).axes for index in tables):
        raise MixingError("picks across positions")
    return data.mapped(lambda span: blurred(span, *(step.fact(index).overall for index in tables)))


@rule("Shape Size")
def _measure(step: TokenStep) -> Fact:
    declared = step.value(0).shape
    # Engines replace the node with the declared shape when that is fixed, even if it is wrong.
    if declared is not None and len(declared) == step[0].rank:
        for length in (declared[axis] for axis in step.fact(0).axes):
            if isinstance(length, int) and length >= 0:
                raise MixingError(f"measures a tensor whose token axis the file declares as fixed at {length}")
    return replace(uniform(Span(0, FAR)), sized_by=step.node if step.fact(0).axes else None)


@rule("ConstantOfShape", tokens=(), sizes=(0,))
def _constant_of_shape(step: TokenStep) -> Fact:
    fill = step.attribute("value")
    return uniform(ZERO if fill is None else span_of(fill.numpy()), token_axes(step.shape))


@rule("Range", tokens=(), sizes=(1,))
def _range(step: TokenStep) -> Fact:
    if not involves(step.scalar(1), LENGTH):
        return uniform(join(step.fact(0).overall, step.fact(1).overall))
    if not is_tokens(step.shape[0]) or step.dtype not in _WIDE_INTEGERS:
        raise MixingError("counts in a way that depends on the padded length")
    return _ramped((0,), _POSITIONS)


@rule("Expand", sizes=(1,))
def _expand(step: TokenStep) -> Fact:
    wanted = tuple(step.listed(1) or ())
    lined_up(uniform(ANY), wanted, step.shape)
    return _spread(step.operand(0), token_axes(step.shape))


@rule("Tile", sizes=(1,))
def _tile(step: TokenStep) -> Fact:
    step.keep_off([axis for axis, count in enumerate(step.listed(1) or ()) if count != 1], "repeats")
    return _spread(step.fact(0), token_axes(step.shape))


def _spread(fact: Fact, axes: tuple[int, ...]) -> Fact:
    if fact.ramp is None:
        return build(axes, fact.at)
    slopes = dict(zip(fact.axes, fact.ramp.slopes, strict=True))
    return build(axes, fact.at, Ramp(tuple(slopes.get(axis, 0) for axis in axes), fact.ramp.offset))


@rule("Transpose")
def _transpose(step: TokenStep) -> Fact:
    order = [step[0].index(axis) for axis in step.attribute("perm") or reversed(range(step[0].rank))]
    return step.fact(0).moved(order.index)


@rule("Flatten Squeeze Unsqueeze")
@rule("Reshape", sizes=(1,))
def _reshape(step: TokenStep) -> Fact:
    old, new = step[0].shape, step.shape
    if len(token_axes(old)) != len(token_axes(new)):
        raise MixingError("merges the token axis with another, or splits it")
    moves = dict(zip(token_axes(old), token_axes(new), strict=True))
    if moves and step.node.op_type == "Reshape" and not all(map(_is_length, step.listed(1) or ())):
        raise MixingError("has a target shape that the analysis cannot tell")
    if any(old[axis] != new[to] or product(old[:axis]) != product(new[:to]) for axis, to in moves.items()):
        raise MixingError("reshapes in a way that moves values between positions")
    return step.fact(0).moved(moves.__getitem__)


def _is_length(element: object) -> bool:
    return isinstance(element, int | type(LENGTH))


@rule("Slice", sizes=(2,))
def _slice(step: TokenStep) -> Fact:
    fact, starts, ends = step.fact(0), step.listed(1, "starts") or [], step.listed(2, "ends") or []
    axes = map(step[0].index, step.integers(3, "axes") or range(len(starts)))
    for axis, start, end, stride in zip(axes, starts, ends, step.listed(4) or [1] * len(starts), strict=True):
        prefix = (start, stride) == (0, 1)
        if axis in fact.axes and prefix and end == 1:
            fact = _first(step, fact, axis)
        elif axis in fact.axes or involves(end, LENGTH):
            if not prefix or not is_tokens(step.shape[axis]):
                raise MixingError("takes other positions than the first ones" if axis in fact.axes else _BY_LENGTH)
            fact = _spread(fact, tuple({*fact.axes, axis}))
    return fact


def _first(step: TokenStep, fact: Fact, axis: int) -> Fact:
    step.crosses(Crossing.FIRST)
    return fact.without(axis, lambda where: fact.at({**where, axis: Place.FIRST}))


@rule("Split")
def _split(step: TokenStep) -> Sequence[Fact]:
    step.keep_off([step.attribute("axis", 0)], "splits")
    return [step.fact(0)] * len(step.node.outputs)


@rule("Concat", tokens=EVERY)
def _concat(step: TokenStep) -> Fact:
    for index in step.present:
        step.keep_off([step.attribute("axis")], "joins", index)
        if set(step.fact(index).axes) != set(step.fact(0).axes):
            raise MixingError("pairs the token axis with an axis of another length")
    return combined(join, *map(step.fact, step.present))


@rule("Pad")
def _pad(step: TokenStep) -> Fact:
    pads = step.listed(1, "pads") or []
    axes = step.integers(3) or range(step[0].rank)
    sides = zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
    step.keep_off([axis for axis, before, after in sides if (before, after) != (0, 0)], "shifts values")
    fill = step.fact(2).overall if step.optional(2) else point(step.attribute("value", 0))
    return step.fact(0).mapped(partial(join, fill))


@rule("Trilu")
def _triangle(step: TokenStep) -> Fact:
    fact, rank = step.fact(0), step[0].rank
    (offset,) = step.integers(1) or [0]
    if not {rank - 2, rank - 1} <= set(fact.axes):
        return fact.mapped(partial(join, ZERO))
    name = "GreaterOrEqual" if step.attribute("upper", 1) else "LessOrEqual"
    lead = _ramped((rank - 1, rank - 2), Ramp((1, -1), 0))
    return combined(lambda span, gap: choose(compute(name, [gap, point(offset)], None), span, ZERO), fact, lead)


@rule("Gather", tokens=(0, 1))
def _gather(step: TokenStep) -> Fact:
    axis, added = step[0].index(step.attribute("axis", 0)), step[1].rank
    data, indices = step.fact(0), step.fact(1).moved(lambda each: each + axis)
    if axis not in data.axes:
        return _looked_up(step, data.moved(lambda each: each if each < axis else each + added - 1), indices, axis)
    if indices.ramp == _POSITIONS:
        return data.moved(lambda each: indices.axes[0] if each == axis else each if each < axis else each + added - 1)
    if indices.axes or not indices.overall.is_zero:
        raise MixingError("takes other positions than the first")
    return _first(step, data, axis).moved(lambda each: each if each < axis else each + added - 1)


def _looked_up(step: TokenStep, data: Fact, indices: Fact, axis: int) -> Fact:
    if not indices.axes:
        return replace(data, counts=False)
    # A table's row for the padding id may hold what no real token meets, such as a NaN.
    return combined(lambda span, index: step.weights.rows(step.value(0), ANY if axis else index) or span, data, indices)


@rule("GatherBlockQuantized", domain=MICROSOFT, tokens=(1,))
def _quantized_gather(step: TokenStep) -> Fact:
    axis = step[0].index(step.attribute("gather_axis", 0))
    return uniform(blurred(step.fact(2).overall), (each + axis for each in step.fact(1).axes))


@rule("GatherElements", tokens=(0, 1))
def _gather_elements(step: TokenStep) -> Fact:
    step.keep_off([step.attribute("axis", 0)], "picks")
    if not set(step.fact(0).axes) <= set(step.fact(1).axes):
        raise MixingError("takes other positions than its own")
    return combined(lambda span, _: span, step.fact(0), step.fact(1))


@rule("GatherND", tokens=(0, 1))
def _gather_nd(step: TokenStep) -> Fact:
    data, indices = step.fact(0), step.fact(1)
    step.keep_off([-1], "reads coordinates", 1)
    if not data.axes and not step.attribute("batch_dims"):
        return uniform(data.overall, indices.axes)
    # Exporters write `mask[arange(N)[:, None], arange(S)]` this way, and the analysis sees a single row.
    pairs = step.value(1).producer()
    if pairs and pairs.op_type == "Concat" and step[1].index(pairs.attributes["axis"].as_int()) == step[1].rank - 1:
        parts = [step.fact_of(value) for value in pairs.inputs if value]
        own = step[1].shape[-1] == len(parts) == 2 and parts[1].ramp == _POSITIONS
        if own and data.axes == (1,) and not step.attribute("batch_dims"):
            return data.moved(lambda _: parts[1].axes[0])
    raise MixingError("takes other positions than its own")


@rule("OneHot")
def _one_hot(step: TokenStep) -> Fact:
    axis = position(step.attribute("axis", -1), step[0].rank + 1)
    return uniform(step.fact(2).overall, (each + (each >= axis) for each in step.fact(0).axes))


@rule("EmbedLayerNormalization", domain=MICROSOFT, tokens=(0, 1, 7, 8))
def _embedding_normalization(step: TokenStep) -> list[Fact | None]:
    if any(step.fact(index).axes != (1,) for index in step.present if index in (0, 1, 7, 8)):
        raise MixingError("does not get the positions on its own sequence axis")
    tables = [step.fact(index).overall for index in step.present if index in (2, 3, 4)]
    total = blurred(*tables)
    embedded = normalised(step, step.shape[-1], total, step.fact(5).overall, step.fact(6).overall)
    count = None
    if step.optional(7) and step.fact(7).at({1: Place.PADDED}).is_zero:
        step.crosses(Crossing.SUM)
        least = int(step.fact(7).at({1: Place.FIRST}) == ONE)
        count = replace(uniform(Span(least, LONGEST)), counts=True)
    return [uniform(embedded, (1,)), count, uniform(total, (1,))]
