"""Follows the token axis from a graph's inputs to its outputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from corepin.errors import quote, summarize
from corepin.graph.load import constant, constant_tensor, describe, opset_of
from corepin.graph.rows.analysis import follow_shapes
from corepin.graph.rows.flow import Flow, MixingError, Opaque
from corepin.graph.rows.sizes import Shape, involves, unknown
from corepin.graph.tokens import positionwise  # noqa: F401  (importing fills RULES)
from corepin.graph.tokens.crossings import flattened_scores, flattened_softmax
from corepin.graph.tokens.facts import (
    LENGTH,
    RULES,
    Crossing,
    Fact,
    Place,
    TokenStep,
    build,
    is_tokens,
    token_axes,
    uniform,
)
from corepin.graph.tokens.scores import Weights
from corepin.graph.tokens.spans import ANY, FAR, ONE, UNIT, WILD, ZERO, Span, span_of

_USES_LENGTH = "makes a value depend on the padded length"
_MOST_MASKS = 8
"""Each input that is tried as the mask costs three walks of the graph."""


@dataclass(frozen=True)
class Premise:
    """What the proof needs of a caller's mask: at the least, that its first position holds 1 or more."""

    mask: str
    binary: bool = False
    """It holds nothing below 0 or above 1."""
    full: bool = False
    """It holds only ones."""


@dataclass(frozen=True)
class TokenProof:
    holds: bool
    reason: str
    inputs: tuple[str, ...] = ()
    """Those that are padded, on axis 1."""
    premise: Premise | None = None
    outputs: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The token axes of each output and saved tensor."""
    facts: Mapping[ir.Value, Fact] = field(default_factory=dict)
    """Of every tensor that those depend on."""
    crossings: Mapping[ir.Node, Crossing] = field(default_factory=dict)
    """Every node that reads another position than the one that it writes, in the graph's order."""


class _RefusedError(Exception):
    """Carries a complete reason."""


def analyze_tokens(model: ir.Model, saved: Sequence[str] = ()) -> TokenProof:
    """Whether adding zeros at the end of axis 1, to every input in which that axis is free, leaves each output and
    saved tensor as it was at the row's own positions.

    `model` comes from `load_graph`, and must pass `analyze_rows`: only a single row is followed here. The proof holds
    for finite inputs that have one length and meet its premise, in a run that succeeds and in which no ordinary value
    overflows. `scores` says what it assumes of the size of attention scores.
    """
    try:
        return _analyze(model, saved)
    except _RefusedError as error:
        return TokenProof(False, str(error))
    except Exception as error:
        return TokenProof(False, f"the graph could not be analysed: {summarize(error, 120)}")


def _analyze(model: ir.Model, saved: Sequence[str]) -> TokenProof:
    shapes = {value: _input_shape(value) for value in model.graph.inputs if not value.is_initializer()}
    padded = [value for value, shape in shapes.items() if token_axes(shape)]
    if not padded:
        raise _RefusedError("no input has a free axis 1")
    if text := next((value for value in padded if value.dtype == ir.DataType.STRING), None):
        raise _RefusedError(f"input {quote(text.name)} holds strings")
    flows = follow_shapes(model, shapes)
    named = {value.name: value for value in flows}
    results = {str(value.name): value for value in (*model.graph.outputs, *(named[name] for name in saved))}
    nodes, weights = _needed(model.graph, list(results.values()), flows), Weights(flows)
    masks = [str(value.name) for value in padded if len(shapes[value]) == 2]
    masks = sorted(masks, key=lambda name: "mask" not in name.lower())[:_MOST_MASKS]
    demands = ((False, False), (True, False), (True, True))
    furthest = (-1, "")
    # The weakest premise that suffices lets the most requests be padded.
    for premise in (None, *(Premise(mask, *demand) for demand in demands for mask in masks)):
        inputs = {value: _input_fact(value, shape, premise) for value, shape in shapes.items()}
        weights.start_over(named[premise.mask] if premise and premise.binary else None)
        walk = _Walk(inputs, flows, weights, opset_of(model))
        try:
            for node in nodes:
                walk.visit(node)
            outputs = {name: walk.result_axes(value) for name, value in results.items()}
        except _RefusedError as error:
            furthest = max(furthest, (walk.visited, str(error)), key=lambda attempt: attempt[0])
            continue
        names = tuple(str(value.name) for value in padded)
        return TokenProof(True, _why(premise), names, premise, outputs, walk.facts, walk.crossings)
    raise _RefusedError(furthest[1])


def _why(premise: Premise | None) -> str:
    if premise is None:
        return "no operator lets padded positions reach a row's own"
    return f"input {quote(premise.mask)} keeps padded positions from a row's own in every operator"


def _input_shape(value: ir.Value) -> Shape:
    dims = [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape or ()]
    return (1, *((LENGTH if axis == 1 else unknown()) if dim is None else dim for axis, dim in enumerate(dims) if axis))


def _input_fact(value: ir.Value, shape: Shape, premise: Premise | None) -> Fact:
    first = own = ANY
    if premise and premise.mask == value.name:
        first = ONE if premise.binary else Span(1, FAR)
        own = ONE if premise.full else UNIT if premise.binary else ANY
    spans = {Place.FIRST: first, Place.OWN: own, Place.PADDED: ZERO}
    return build(token_axes(shape), lambda where: spans[where.get(1, Place.OWN)])


def _needed(graph: ir.Graph, results: Sequence[ir.Value], flows: Mapping[ir.Value, Flow]) -> list[ir.Node]:
    wanted: set[ir.Value | None] = set(results)
    nodes = []
    for node in reversed(graph):
        if not wanted.isdisjoint(node.outputs) and (node.domain, node.op_type) != ("", "Constant"):
            scores = flattened_scores(node, flows)
            wanted.update(node.inputs if scores is None else (scores, node.inputs[1]))
            nodes.append(node)
    return nodes[::-1]


class _Walk:
    def __init__(
        self, inputs: dict[ir.Value, Fact], flows: Mapping[ir.Value, Flow], weights: Weights, opset: int
    ) -> None:
        self.facts = inputs
        self.crossings: dict[ir.Node, Crossing] = {}
        self.visited = 0
        self._flows, self._weights, self._opset = flows, weights, opset

    def fact_of(self, value: ir.Value) -> Fact:
        if value not in self.facts:
            if constant_tensor(value) is None:
                node = value.producer()
                source = describe(node) if node else "the graph"
                raise _RefusedError(f"{source} makes {quote(value.name)} in a way that the analysis does not follow")
            content = constant(value)
            self.facts[value] = uniform(self._weights.whole(value) if content is None else span_of(content))
        return self.facts[value]

    def result_axes(self, value: ir.Value) -> tuple[int, ...]:
        fact = self.fact_of(value)
        if fact.sized_by:
            raise _RefusedError(f"{describe(fact.sized_by)} makes {quote(value.name)} depend on the padded length")
        return tuple(sorted(fact.axes))

    def visit(self, node: ir.Node) -> None:
        inputs = [None if value is None else self._flows[value] for value in node.inputs]
        step = TokenStep(
            node, inputs, self._opset, lambda _: [], self._flows, self.fact_of, self._weights, self.crossings
        )
        try:
            facts = _transfer(step)
            for value, fact in zip(node.outputs, facts, strict=False):
                if fact and not self._flows[value].declared:
                    self.facts[value] = _checked(fact, self._flows[value], node)
        except MixingError as error:
            raise _RefusedError(f"{describe(node)} {error}") from None
        except (ArithmeticError, LookupError, TypeError, ValueError):
            reason = f"{describe(node)} is malformed, or has a form that the analysis does not understand"
            raise _RefusedError(reason) from None
        self.visited += 1


def _transfer(step: TokenStep) -> Sequence[Fact | None]:
    node, results = step.node, [step.flows[value] for value in step.node.outputs]
    if scores := flattened_scores(node, step.flows):
        return [flattened_softmax(step, scores)]
    found = RULES.get((node.domain, node.op_type))
    facts = {index: step.fact(index) for index in step.present}
    with_tokens = [index for index, fact in facts.items() if fact.axes]
    if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
        raise MixingError("has a subgraph, which the analysis does not follow")
    if with_tokens and not found:
        raise MixingError("is not an operator known to ignore padding")
    if results[0].declared:
        raise MixingError("has a result whose shape the analysis cannot tell")
    if node.op_type == "CastLike":
        del facts[1]
    measures = node.op_type in ("Shape", "Size")
    sized = {index: fact.sized_by for index, fact in facts.items() if fact.sized_by and not measures}
    if sized and not with_tokens and all(flow.content is not None for flow in results):
        origin = next(iter(sized.values()))
        # The node to blame is the one that turns a shape into a plain number.
        plain = any(_is_opaque(flow) for flow in results) and not any(_is_opaque(step[index]) for index in sized)
        return [replace(uniform(ANY), sized_by=node if plain else origin)] * len(results)
    if any(not found or index not in found.sizes or not _is_shape(step[index]) for index in sized):
        raise MixingError(_USES_LENGTH)
    if not found:
        return [uniform(WILD)] * len(results)
    for index in with_tokens:
        if index not in found.tokens:
            raise MixingError(f"takes input {index} from the positions, so padded ones can affect the rest")
    result = found.transfer(step)
    return [result] if isinstance(result, Fact) else result


def _is_opaque(flow: Flow) -> bool:
    return flow.content is None or any(isinstance(element, Opaque) for element in flow.content.flat)


def _is_shape(flow: Flow) -> bool:
    return not _is_opaque(flow) and not _distorts_length(() if flow.content is None else flow.content.flat)


def _distorts_length(dims: Iterable[object]) -> bool:
    return any(involves(dim, LENGTH) and not is_tokens(dim) for dim in dims)


def _checked(fact: Fact, flow: Flow, node: ir.Node) -> Fact:
    """What holds for every rule, and what the content of a small tensor adds."""
    if _distorts_length(flow.shape) or tuple(sorted(fact.axes)) != token_axes(flow.shape):
        raise MixingError("has a result whose positions are not those of its input")
    if flow.content is None or _is_opaque(flow):
        return fact
    elements = list(flow.content.flat)
    if any(involves(element, LENGTH) for element in elements):
        return replace(fact, sized_by=fact.sized_by or node)
    numbers = all(isinstance(element, int | float) for element in elements)
    return uniform(span_of(np.array(elements)) if numbers else ANY)
