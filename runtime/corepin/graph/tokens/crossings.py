"""Operators that work along an axis, and what padding must hold when that is the token axis."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import onnx_ir as ir

from corepin.graph.rows.flow import Flow, MixingError
from corepin.graph.rows.rules.linear import einsum_labels
from corepin.graph.rows.sizes import Dim, product, unknown
from corepin.graph.rows.step import EVERY, MICROSOFT
from corepin.graph.tokens.facts import (
    LENGTH,
    LONGEST,
    Crossing,
    Fact,
    Place,
    TokenStep,
    Where,
    build,
    combined,
    is_tokens,
    lined_up,
    rule,
    uniform,
)
from corepin.graph.tokens.scores import WEAKEST_MASK, Reach, assumed_scores, made_by, needs_reach
from corepin.graph.tokens.spans import (
    ANY,
    FAR,
    ONE,
    UNIT,
    WILD,
    ZERO,
    Span,
    blurred,
    choose,
    compute,
    join,
    point,
)

_UNDERFLOW, _DOUBLE_UNDERFLOW = 104, 746
"""A score this far below the best has a weight of exactly zero, in 32 bits and in 64."""
_LOWEST = point(-3.4e38)
_QUERIES, _KEYS = 2, 3
_OFF_AXIS = "does not get the positions on its own sequence axis"


def _beside(fact: Fact, axis: int, place: Place, where: Where | None = None) -> Span:
    """At `place` on this axis. On the others, at `where` or else at the row's own positions."""
    return fact.at({**(dict.fromkeys(fact.axes, Place.OWN) if where is None else where), axis: place})


def _require_zeros(fact: Fact, axis: int) -> None:
    padded = _beside(fact, axis, Place.PADDED)
    if not padded.is_finite:
        raise MixingError("sums over positions, and padded ones may hold NaN or infinity")
    if not padded.is_zero:
        raise MixingError("sums over positions, and padded ones are not known to hold zeros")


def _total(terms: Span, count: Dim) -> Span:
    return compute("Mul", [terms.proved, Span(0, count if isinstance(count, int) else LONGEST)], None)


def _summed(step: TokenStep, fact: Fact, axis: int) -> Fact:
    _require_zeros(fact, axis)
    step.crosses(Crossing.SUM)

    def span(where: Where) -> Span:
        terms = join(_beside(fact, axis, Place.OWN, where), _beside(fact, axis, Place.PADDED, where))
        return compute("Add", [_beside(fact, axis, Place.FIRST, where).proved, _total(terms, LENGTH)], None)

    return fact.without(axis, span)


def _reduced_axes(step: TokenStep) -> list[int]:
    if step.node.op_type.startswith("Arg"):
        return [step[0].index(step.attribute("axis", 0))]
    axes = step.integers(1, "axes") or ([] if step.attribute("noop_with_empty_axes") else range(step[0].rank))
    return sorted({step[0].index(axis) for axis in axes})


def _closed_up(step: TokenStep, fact: Fact) -> Fact:
    gone = [] if step.attribute("keepdims", 1) else _reduced_axes(step)
    return fact.moved(lambda axis: axis - sum(each < axis for each in gone))


@rule("ReduceSum ReduceL1 ReduceL2 ReduceSumSquare")
def _sum(step: TokenStep) -> Fact:
    source, axes, plain = step.fact(0), _reduced_axes(step), step.node.op_type == "ReduceSum"
    fact = source if plain else source.mapped(lambda span: ZERO if span.is_zero else _positive(span))
    for axis in axes:
        if axis in fact.axes:
            fact = _summed(step, fact, axis)
    count = product(step[0].shape[axis] for axis in axes if axis not in source.axes)
    if count != 1:
        fact = fact.mapped(lambda span: _total(span, count))
    fact = fact.mapped(lambda span: compute("Cast", [span], step.dtype))
    ones = plain and count == len(source.axes) == 1 and not fact.axes and join(source.overall, UNIT) == UNIT
    return replace(_closed_up(step, fact), counts=ones)


def _positive(span: Span) -> Span:
    return Span(0, FAR) if blurred(span) == ANY else WILD


@rule("ReduceMax ReduceMin")
def _extreme(step: TokenStep) -> Fact:
    fact = step.fact(0).mapped(lambda span: span.proved)
    for axis in _reduced_axes(step):
        if axis in fact.axes:
            fact = _outdone(step, fact, axis)
    return _closed_up(step, fact)


def _outdone(step: TokenStep, fact: Fact, axis: int) -> Fact:
    first, own, padded = (_beside(fact, axis, place) for place in (Place.FIRST, Place.OWN, Place.PADDED))
    largest = FAR if step.dtype is None else min(float(step.dtype.max), FAR)
    if step.node.op_type == "ReduceMax":
        loses = padded.high <= (max(first.low, -largest) if first.is_finite and _is_float(step) else first.low)
    else:
        loses = padded.low >= (min(first.high, largest) if first.is_finite else first.high)
    if not loses or own.nan or padded.nan:
        raise MixingError("takes an extreme over positions, and a padded one may hold it")
    step.crosses(Crossing.EXTREME)
    return fact.without(axis, lambda where: join(*(_beside(fact, axis, at, where) for at in (Place.OWN, Place.PADDED))))


def _is_float(step: TokenStep) -> bool:
    return step.dtype is not None and step.dtype.is_floating_point()


@rule("ArgMax ArgMin ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd")
def _other_reduction(step: TokenStep) -> Fact:
    name = step.node.op_type
    step.keep_off(_reduced_axes(step), "averages, padding included," if name == "ReduceMean" else "reduces")

    def span(source: Span) -> Span:
        if name == "ReduceMean" and blurred(source) == ANY:
            return join(source.proved, ZERO)
        return Span(0, LONGEST) if name.startswith("Arg") else WILD

    return _closed_up(step, step.fact(0).mapped(span))


@rule("TopK")
def _top_k(step: TokenStep) -> list[Fact]:
    step.keep_off([step.attribute("axis", -1)], "sorts")
    return [step.fact(0).mapped(lambda span: span), uniform(Span(0, LONGEST), step.fact(0).axes)]


@rule("CumSum")
def _cumulative_sum(step: TokenStep) -> Fact:
    fact, (axis,) = step.fact(0), map(step[0].index, step.integers(1) or ())
    if axis in fact.axes:
        step.crosses(Crossing.RUNNING_SUM)
        if step.attribute("reverse"):
            _require_zeros(fact, axis)

    def span(where: Where) -> Span:
        terms = fact.at(where)
        if axis in where:
            own = all(place is not Place.PADDED for place in where.values())
            terms = join(*(_beside(fact, axis, at, where) for at in (Place.OWN, Place.OWN if own else Place.PADDED)))
        return compute("Cast", [_total(terms, LENGTH)], step.dtype)

    return build(fact.axes, span)


@rule("Softmax LogSoftmax Hardmax")
def _softmax(step: TokenStep) -> Fact:
    fact, data = step.fact(0), step[0]
    axis = data.index(step.attribute("axis", -1 if step.opset >= 13 else 1))
    # Older operator sets flatten everything from the axis on.
    axes = [axis] if step.opset >= 13 else [each for each in range(axis, data.rank) if data.shape[each] != 1]
    if step.node.op_type == "Softmax" and len(axes) == 1 and axes[0] in fact.axes:
        step.crosses(Crossing.SOFTMAX)
        return _weighted(step, fact, axes[0])
    step.keep_off(axes, "normalises")
    if step.node.op_type == "LogSoftmax":
        return fact.mapped(blurred)
    return fact.mapped(lambda span: replace(UNIT, nan=not span.is_finite))


def flattened_scores(node: ir.Node, flows: Mapping[ir.Value, Flow]) -> ir.Value | None:
    """The `x` of `Reshape(Softmax(Flatten(x)), Shape(x))`, if this Reshape ends a softmax over its last axis.

    ONNX's converter writes an older operator set's Softmax so, which merges the queries with the heads in between.
    """
    softmax = made_by(node.inputs[0], "Softmax") if (node.domain, node.op_type) == ("", "Reshape") else None
    flatten = softmax and made_by(softmax.inputs[0], "Flatten")
    if not softmax or not flatten or not flatten.inputs[0] or softmax.attributes.get_int("axis", 1) not in (1, -1):
        return None
    shape, result = flows[flatten.inputs[0]].known_shape, flows[node.outputs[0]]
    if not shape or result.declared or result.known_shape != shape or not is_tokens(shape[-1]):
        return None
    return flatten.inputs[0] if flatten.attributes.get_int("axis", 1) in (-1, len(shape) - 1) else None


def flattened_softmax(step: TokenStep, scores: ir.Value) -> Fact:
    step.crosses(Crossing.SOFTMAX)
    return _weighted(step, step.fact_of(scores), len(step.shape) - 1)


def _weighted(step: TokenStep, scores: Fact, axis: int) -> Fact:
    """A padded key has no weight where some own key is certain to score far higher: the first, or the query's own."""
    gap = _DOUBLE_UNDERFLOW if step.dtype == ir.DataType.DOUBLE else _UNDERFLOW

    def floor(where: Where) -> float:
        first = _beside(scores, axis, Place.FIRST, where).low
        itself = len(scores.axes) == 2 and all(where[each] is not Place.PADDED for each in scores.axes if each != axis)
        return max(first, scores.at(dict.fromkeys(scores.axes, Place.SAME)).low) if itself else first

    def span(where: Where) -> Span:
        own, padded = (_beside(scores, axis, place, where) for place in (Place.OWN, Place.PADDED))
        nan = own.nan or padded.nan or math.inf in (own.high, padded.high) or floor(where) == -math.inf
        hidden = where[axis] is Place.PADDED and floor(where) - padded.high >= gap
        return replace(ZERO if hidden else UNIT, nan=nan)

    result = build(scores.axes, span)
    padded = _beside(scores, axis, Place.PADDED)
    if padded.nan:
        raise MixingError("weighs positions, and the scores of padded ones may be NaN")
    if _beside(result, axis, Place.PADDED).high:
        if padded.high > WEAKEST_MASK / 2:
            raise MixingError("weighs positions, and no mask is known to outweigh the scores of padded ones")
        raise MixingError("weighs positions, and a query may have every key masked, which gives padded ones weight")
    return result


@rule("MatMul", tokens=(0, 1))
@rule("FusedMatMul", domain=MICROSOFT, tokens=(0, 1))
@rule("Gemm", tokens=(0, 1, 2))
@rule("FusedGemm", domain=MICROSOFT, tokens=(0, 1, 2))
def _matmul(step: TokenStep) -> Fact:
    def labels(index: int, pair: str, flag: str) -> list[Hashable]:
        rank = step[index].rank
        return ["k"] if rank == 1 else [*range(2 - rank, 0), *(pair[::-1] if step.attribute(flag) else pair)]

    first, second = labels(0, "mk", "transA"), labels(1, "kn", "transB")
    stack = range(2 - max(len(first), len(second), 2), 0)
    result = _contracted(step, [first, second], [*stack, *(name for name in "mn" if name in (*first, *second))])
    if step.optional(2):
        return combined(blurred, result, step.operand(2))
    if step.node.op_type == "FusedGemm":
        return result.mapped(blurred)
    return result.mapped(lambda span: compute("Mul", [span, point(step.attribute("alpha", 1))], step.dtype))


@rule("Einsum", tokens=EVERY)
def _einsum(step: TokenStep) -> Fact:
    return _contracted(step, *einsum_labels(step)).mapped(lambda span: compute("Cast", [span], step.dtype))


def _contracted(step: TokenStep, terms: Sequence[Sequence[Hashable]], kept: Sequence[Hashable]) -> Fact:
    order = list(dict.fromkeys([*kept, *(label for term in terms for label in term)]))
    lengths: dict[int, Dim] = {}
    factors = []
    for index, term in enumerate(terms):
        axes = [order.index(label) for label in term]
        factors.append(step.fact(index).moved(axes.__getitem__))
        if len(set(factors[-1].axes)) < len(factors[-1].axes):
            raise MixingError("takes a diagonal of positions")
        for axis, dim in zip(axes, step[index].shape, strict=True):
            if dim != 1 and is_tokens(lengths.setdefault(axis, dim)) != is_tokens(dim):
                raise MixingError("pairs the token axis with an axis of another length")
    fact = combined(lambda *spans: reduce(lambda a, b: compute("Mul", [a.proved, b.proved], None), spans), *factors)
    summed = {axis: dim for axis, dim in lengths.items() if axis >= len(kept)}
    for axis in summed.keys() & set(fact.axes):
        fact = _summed(step, fact, axis)
    count = product(dim for dim in summed.values() if not is_tokens(dim))
    return fact.mapped(lambda span: _total(span, count))


@rule("MatMulNBits", domain=MICROSOFT)
@rule("MatMulInteger QLinearMatMul")
def _quantized_matmul(step: TokenStep) -> Fact:
    step.keep_off([-1], "sums")
    if not step.node.domain:
        step.require_single(*((2,) if step.node.op_type == "MatMulInteger" else (1, 2, 6, 7)))
        if step[1 if step.node.op_type == "MatMulInteger" else 3].rank != 2:
            raise MixingError("has weights that are not a matrix")
    return step.fact(0).mapped(blurred)


@rule("Conv")
def _convolution(step: TokenStep) -> Fact:
    fact, parameters = step.fact(0), [step.fact(index).overall for index in step.present[1:]]
    step.keep_off([1], "sums")
    windows = [axis for axis in fact.axes if axis > 1 and (step[1].shape[axis] != 1 or not is_tokens(step.shape[axis]))]
    if not windows:
        return fact.mapped(lambda span: blurred(span, *parameters))
    if len(fact.axes) > 1 or not is_tokens(step.shape[windows[0]]):
        raise MixingError("changes the number of positions, so that a padded row gets windows that it lacks alone")
    # Alone, a window that reaches past the end reads zeros there.
    if step.attribute("auto_pad", "NOTSET") != "NOTSET" or step.attribute("pads")[windows[0] - 2 + step[0].rank - 2]:
        _require_zeros(fact, windows[0])
    step.crosses(Crossing.WINDOW)
    return uniform(blurred(fact.overall, *parameters), fact.axes)


@rule("Attention", tokens=(0, 1, 2, 3))
def _attention(step: TokenStep) -> Fact:
    windowed = any(step.attribute(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    if any(step.inputs[4:]) or windowed or step.attribute("softcap"):
        raise MixingError("has a cache or a window, or caps its scores, which the analysis does not follow")
    biases = []
    if step.optional(3):
        mask, dtype = _bias(step, 3), step.value(3).dtype
        if dtype is None or _KEYS not in mask.axes:
            raise MixingError("has a mask whose type or layout the analysis cannot tell")
        biases.append(mask.mapped(lambda span: choose(span, ZERO, _LOWEST)) if dtype == ir.DataType.BOOL else mask)
    if step.attribute("is_causal"):
        biases.append(build((_QUERIES, _KEYS), _causal))
    heads = 1 if step[0].rank == 4 else step.attribute("q_num_heads")
    return _attended(step, (0, 1, 2), biases, heads)


def _causal(where: Where) -> Span:
    query, key = where[_QUERIES], where[_KEYS]
    if key is Place.PADDED and query is not Place.PADDED:
        return _LOWEST
    return ZERO if key in (Place.FIRST, Place.SAME) else join(ZERO, _LOWEST)


@rule("Attention", domain=MICROSOFT, tokens=(0, 3, 5))
def _fused_attention(step: TokenStep) -> Fact:
    return _attended(step, (0,), _fused_biases(step, 3, 5), step.attribute("num_heads"))


@rule("MultiHeadAttention", domain=MICROSOFT, tokens=(0, 1, 2, 4, 5))
def _multi_head_attention(step: TokenStep) -> Fact:
    if any(step.inputs[6:]) or not all(flow and flow.rank == 3 for flow in map(step.optional, range(3))):
        raise MixingError("has a cache or packed inputs, which the analysis does not follow")
    return _attended(step, (0, 1, 2), _fused_biases(step, 4, 5), step.attribute("num_heads"))


def _bias(step: TokenStep, index: int) -> Fact:
    return lined_up(step.fact(index), step[index].shape, (1, unknown(), LENGTH, LENGTH))


def _fused_biases(step: TokenStep, mask: int, bias: int) -> list[Fact]:
    """`unidirectional` hides more, but never the first key or the query's own, so it can be left out."""
    biases = [_bias(step, bias)] if step.optional(bias) else []
    if not step.optional(mask):
        return biases
    fact, rank, fill = step.fact(mask), step[mask].rank, point(step.attribute("mask_filter_value", WEAKEST_MASK))
    if step[mask].shape == (1,) and fact.counts:
        first = ONE if fact.overall.low >= 1 else UNIT
        fact = build((_KEYS,), lambda where: {Place.FIRST: first, Place.PADDED: ZERO}.get(where[_KEYS], UNIT))
    elif rank in (2, 3) and sorted(fact.axes) == list(range(1, rank)):
        fact = fact.moved(lambda axis: axis + 4 - rank)
    else:
        raise MixingError("has a mask that is neither one flag for each position nor a count of them")
    # Kernels differ on what a flag above 1 or below 0 means.
    shown = fact.mapped(lambda span: span if span in (ZERO, ONE) else UNIT)
    return [*biases, shown.mapped(lambda span: choose(span, ZERO, fill))]


def _attended(step: TokenStep, sources: Sequence[int], biases: Sequence[Fact], heads: int) -> Fact:
    if any(step.fact(index).axes != (step[index].rank - 2,) for index in sources):
        raise MixingError(_OFF_AXIS)
    if blurred(*(step.fact(index).overall for index in sources)) != ANY:
        raise MixingError("weighs positions that may hold NaN or infinity")
    bias = combined(lambda *spans: compute("Sum", spans, None), uniform(ZERO, (_QUERIES, _KEYS)), *biases)
    strength = _beside(bias, _KEYS, Place.PADDED).high
    strength = min(strength, WEAKEST_MASK) if strength <= WEAKEST_MASK / 2 else strength
    weak = needs_reach(strength) and strength <= WEAKEST_MASK
    scores = assumed_scores(strength, _fused_reach(step, heads) if weak else None)
    weights = _weighted(step, bias.mapped(lambda span: compute("Add", [scores, span], None)), _KEYS)
    step.crosses(Crossing.ATTENTION)
    result = weights.without(_KEYS, lambda where: WILD if _beside(weights, _KEYS, Place.OWN, where).nan else ANY)
    return result.moved(lambda _: step[0].rank - 2)


def _fused_reach(step: TokenStep, heads: int) -> Reach:
    weights, inputs = step.weights, [*step.node.inputs, None]
    width: object = step[0].shape[-1]
    if step.node.domain and step.node.op_type == "Attention":
        query = key = weights.projected(inputs[0], inputs[1]) + weights.reach(inputs[2])
        width = (step.attribute("qkv_hidden_sizes") or step.shape[-1:])[0]
    else:
        shift = weights.reach(inputs[3] if step.node.domain else None)
        query, key = weights.reach(inputs[0]) + shift, weights.reach(inputs[1]) + shift
    depth = width / heads if isinstance(width, int) else math.inf
    return query * key * Reach(depth * abs(step.attribute("scale") or depth**-0.5))
