"""Attention masks: huge negative numbers that are harmless because they go nowhere but into a Softmax."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

import onnx_ir as ir

from corepin.graph.eligibility.shapes import Shapes
from corepin.graph.load import constant
from corepin.guard import LARGEST_FLOAT, Guard, Mask

_MOVES = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Expand"}


class Masks:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes

    def guard(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> Guard:
        """For a partition of eligible nodes."""
        inside, groups = set(nodes), []
        for node in nodes:
            scores = node.inputs[0] if self._is_softmax(node) else _attention_mask(node)
            masks = (
                Mask(str(value.name), shows)
                for value, shows in self._sources(
                    scores, inside, True if scores and scores.dtype == ir.DataType.BOOL else None
                )
                if shows is not None or self.feeds_only_softmax(value, inside, outputs)
            )
            groups.append(tuple(dict.fromkeys(masks)))
        return Guard(tuple(dict.fromkeys(filter(None, groups))))

    def feeds_only_softmax(self, value: ir.Value, inside: Container[ir.Node], outputs: Container[ir.Value]) -> bool:
        def passes_on(node: ir.Node, position: int) -> bool:
            if node.op_type == "Where":
                return position > 0 and hiding_branch(node) is not None
            return node.op_type == "Add" or (position == 0 and self._keeps_rows(node))

        return value not in outputs and all(
            node.op_type == "Shape"
            or self._is_softmax(node)
            or (node.op_type, position) == ("Attention", 3)
            or (passes_on(node, position) and self.feeds_only_softmax(node.outputs[0], inside, outputs))
            for node, position in value.uses()
            if node in inside
        )

    def condition_origin(self, value: ir.Value) -> ir.Value:
        """The earliest tensor whose rows are this one's, or their negation."""
        while (node := value.producer()) and (node.op_type == "Not" or self._keeps_rows(node)) and node.inputs[0]:
            value = node.inputs[0]
        return value

    def _sources(
        self, value: ir.Value | None, inside: Container[ir.Node], shows: bool | None
    ) -> Iterator[tuple[ir.Value, bool | None]]:
        """The partition's inputs that are added to these scores, or that choose which of them to hide."""
        if value is None or value.is_initializer():
            return
        node = value.producer()
        if node is None or node not in inside:
            yield value, shows
        elif self._keeps_rows(node) or node.op_type == "Not":
            yield from self._sources(node.inputs[0], inside, not shows if node.op_type == "Not" else shows)
        elif node.op_type == "Add":
            for term in node.inputs:
                yield from self._sources(term, inside, None)
        elif hiding := hiding_branch(node):
            yield from self._sources(node.inputs[0], inside, hiding == 2)
            yield from self._sources(node.inputs[3 - hiding], inside, None)

    def _is_softmax(self, node: ir.Node) -> bool:
        shape = self._shapes.of(node.inputs[0]) if node.op_type == "Softmax" else None
        return bool(shape and node.attributes.get_int("axis", -1) in (-1, len(shape) - 1))

    def _keeps_rows(self, node: ir.Node) -> bool:
        """Whether each row along the last axis of its result is a row of its input."""
        if node.domain or not (node.op_type in _MOVES or (node.op_type == "Cast" and node.inputs[0])):
            return False
        given, made = node.inputs[0], node.outputs[0]
        before, after = self._shapes.of(given), self._shapes.of(made)
        return bool(given and given.dtype == made.dtype and before and after and before[-1] == after[-1])


def hiding_condition(node: ir.Node) -> ir.Value | None:
    """The Booleans by which the node hides scores, if it does."""
    condition = node.inputs[0] if hiding_branch(node) else _attention_mask(node)
    return condition if condition is not None and condition.dtype == ir.DataType.BOOL else None


def _attention_mask(node: ir.Node) -> ir.Value | None:
    return node.inputs[3] if node.op_type == "Attention" and len(node.inputs) > 3 else None


def hiding_branch(node: ir.Node) -> int | None:
    """For a Where that puts a huge negative constant in place of scores, the position of that constant."""
    fills = map(constant, node.inputs[1:]) if node.op_type == "Where" else ()
    hiding = [
        position
        for position, fill in enumerate(fills, 1)
        if fill is not None and fill.dtype.kind == "f" and (fill < -LARGEST_FLOAT).all()
    ]
    return hiding[0] if len(hiding) == 1 else None
