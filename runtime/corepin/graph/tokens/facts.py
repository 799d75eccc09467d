"""What the analysis knows of one tensor, one node as a rule sees it, and the table of rules."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import TYPE_CHECKING

import onnx_ir as ir

from corepin.graph.rows.flow import Flow, MixingError
from corepin.graph.rows.sizes import Shape, counts_up_to, unknown
from corepin.graph.rows.step import Step
from corepin.graph.tokens.spans import Span, join

if TYPE_CHECKING:
    from corepin.graph.tokens.scores import Weights

LENGTH = unknown()
"""The row's own length when it runs alone, and the batch's when it is padded."""
LONGEST = 2**30
_MOST_TOKEN_AXES = 3


class Place(Enum):
    """Where an element lies on one token axis."""

    FIRST = "position 0"
    OWN = "any of the row's own positions"
    PADDED = "any position after those"
    SAME = "an own position, and the same one on the only other token axis"


class Crossing(Enum):
    """The ways in which a node may read other positions than the one that it writes."""

    ATTENTION = "a fused attention"
    SOFTMAX = "a softmax that gives padding no weight"
    SUM = "a sum to which padding adds zeros"
    EXTREME = "a maximum or minimum that padding cannot win"
    RUNNING_SUM = "a cumulative sum"
    WINDOW = "a convolution"
    FIRST = "taking the first position"


Where = Mapping[int, Place]


@dataclass(frozen=True)
class Ramp:
    """Each value is `offset` plus, for each token axis, its slope times the position."""

    slopes: tuple[int, ...]
    offset: int


@dataclass(frozen=True, eq=False)
class Fact:
    """Unless the tensor is `sized_by` a node, each element that is padded on no axis equals the one of the run alone.

    So a tensor with no token axis is the same padded as alone.
    """

    axes: tuple[int, ...]
    """The token axes, in no particular order."""
    spans: Mapping[tuple[Place, ...], Span]
    """By place on each of `axes`."""
    ramp: Ramp | None = None
    counts: bool = False
    """No value exceeds the row's own length."""
    sized_by: ir.Node | None = None
    """The values depend on the padded length, which this node read or calculated with."""

    def at(self, where: Where) -> Span:
        places = tuple(where[axis] for axis in self.axes)
        return self.spans.get(places) or self.spans[tuple(Place.OWN if at is Place.SAME else at for at in places)]

    @property
    def overall(self) -> Span:
        return join(*self.spans.values())

    def moved(self, to: Callable[[int], int]) -> Fact:
        return replace(self, axes=tuple(map(to, self.axes)))

    def mapped(self, function: Callable[[Span], Span]) -> Fact:
        return Fact(self.axes, {places: function(span) for places, span in self.spans.items()})

    def without(self, axis: int, span: Callable[[Where], Span]) -> Fact:
        return build((each for each in self.axes if each != axis), span)


def build(axes: Iterable[int], span: Callable[[Where], Span], ramp: Ramp | None = None) -> Fact:
    axes = tuple(dict.fromkeys(axes))
    if len(axes) > _MOST_TOKEN_AXES:
        raise MixingError("has more token axes than the analysis follows")
    regions = list(itertools.product((Place.FIRST, Place.OWN, Place.PADDED), repeat=len(axes)))
    if len(axes) == 2:
        regions.append((Place.SAME, Place.SAME))
    return Fact(axes, {places: span(dict(zip(axes, places, strict=True))) for places in regions}, ramp)


def uniform(span: Span, axes: Iterable[int] = ()) -> Fact:
    return build(axes, lambda _: span)


def combined(function: Callable[..., Span], *facts: Fact) -> Fact:
    axes = (axis for fact in facts for axis in fact.axes)
    return build(axes, lambda where: function(*(fact.at(where) for fact in facts)))


def is_tokens(dim: object) -> bool:
    return counts_up_to(dim, LENGTH)


def token_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, dim in enumerate(shape) if is_tokens(dim))


def lined_up(fact: Fact, shape: Shape, result: Shape) -> Fact:
    """The fact of a tensor of `shape`, with its axes numbered as in the result that it is broadcast to."""
    shift = len(result) - len(shape)
    for dim, final in zip(shape, result[shift:], strict=True):
        if dim != 1 and is_tokens(dim) != is_tokens(final):
            raise MixingError("pairs the token axis with an axis of another length")
    return fact.moved(lambda axis: axis + shift)


@dataclass(frozen=True)
class TokenStep(Step):
    """`step[i]` is an input's shape and content, and `step.fact(i)` what its positions hold."""

    flows: Mapping[ir.Value, Flow]
    fact_of: Callable[[ir.Value], Fact]
    weights: Weights
    crossings: dict[ir.Node, Crossing]

    def value(self, index: int) -> ir.Value:
        value = self.node.inputs[index]
        if value is None:
            raise MixingError(f"lacks input {index}")
        return value

    def fact(self, index: int) -> Fact:
        return self.fact_of(self.value(index))

    @property
    def present(self) -> list[int]:
        return [index for index, flow in enumerate(self.inputs) if flow]

    @property
    def shape(self) -> Shape:
        """Of the first output."""
        return self.flows[self.node.outputs[0]].shape

    @property
    def dtype(self) -> ir.DataType | None:
        """Of arithmetic. ONNX infers no types after an operator that it does not know, but constants have them."""
        operands = self.node.inputs[:1] if self.node.op_type == "Pow" else self.node.inputs
        return next((value.dtype for value in (self.node.outputs[0], *operands) if value and value.dtype), None)

    def operand(self, index: int) -> Fact:
        """An input that is broadcast to the first output."""
        return lined_up(self.fact(index), self[index].shape, self.shape)

    def keep_off(self, axes: Iterable[int], action: str, index: int = 0) -> None:
        if any(self[index].index(axis) in self.fact(index).axes for axis in axes):
            raise MixingError(f"{action} across positions")

    def crosses(self, how: Crossing) -> None:
        self.crossings[self.node] = how


Transfer = Callable[[TokenStep], Fact | Sequence[Fact | None]]
"""Gives the node's outputs. One that is left out or None must not be used."""


@dataclass(frozen=True)
class Rule:
    transfer: Transfer
    tokens: Container[int]
    """The inputs that may have a token axis."""
    sizes: Container[int]
    """The inputs read as shapes, in which the padded length may appear as it is."""


RULES: dict[tuple[str, str], Rule] = {}


def rule(
    operators: str, *, domain: str = "", tokens: Container[int] = (0,), sizes: Container[int] = ()
) -> Callable[[Transfer], Transfer]:
    def register(transfer: Transfer) -> Transfer:
        RULES.update({(domain, name): Rule(transfer, tokens, sizes) for name in operators.split()})
        return transfer

    return register
