"""Sharing a run of nodes between an inexact backend and the reference, with as few cuts as possible."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from corepin.graph.eligibility import Eligibility, Shapes
from corepin.graph.load import read_by

_HEAVY = ("MatMul", "Gemm", "Conv", "Einsum", "Attention", "LSTM", "GRU", "RNN")


def cut(nodes: Sequence[ir.Node], eligibility: Eligibility) -> list[list[ir.Node]]:
    """Stages in execution order: the even ones for the reference, the odd ones for the backend. Some may be empty.

    A cut pays only to reach heavy work, so a light node stays with the latest of its inputs. A text model's lookups
    and positions thus all come first, and a bad id or an over-long text fails there, before the backend sees it.
    """
    refused, steady = eligibility.refused, eligibility.steady
    free = [node for node in nodes if node not in refused and node not in steady]
    worth_a_cut = set(filter(_is_heavy, free)) or set(free)
    earliest: dict[ir.Node | None, int] = {}
    for node in nodes:
        stage = max((earliest.get(value.producer(), 0) for value in read_by(node)), default=0)
        earliest[node] = stage | 1 if node in worth_a_cut else _even(stage) if node in refused else stage
    first = 0 if any(earliest[node] == 0 for node in nodes if node in refused) else 1
    stages: list[list[ir.Node]] = [[] for _ in range(max(earliest.values(), default=0) + 3)]
    for node in nodes:
        # Partitions copy the steady nodes that they need. The reference makes any such value that must cross an edge.
        stages[_even(earliest[node]) if node in steady else max(earliest[node], first)].append(node)
    return stages


def work_of(nodes: Sequence[ir.Node], shapes: Shapes) -> int:
    """Roughly, the multiplications for a typical input."""
    work = 0
    for node in filter(_is_heavy, nodes):
        data, weights = (shapes.of(value) or () for value in (*node.inputs, None)[:2])
        terms = weights[1:] if "Conv" in node.op_type else data[-1:]
        work += shapes.typical_count(terms) * max(shapes.typical_count(shapes.of(value)) for value in node.outputs)
    return work


def _is_heavy(node: ir.Node) -> bool:
    return any(word in node.op_type for word in _HEAVY)


def _even(stage: int) -> int:
    return stage + stage % 2
