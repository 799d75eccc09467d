"""Probing whether a model's rows stay apart, and how large a batch pays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from corepin.errors import CorepinError
from corepin.planning.measure import best_seconds
from corepin.planning.padding import SELECTING, find_padding
from corepin.planning.samples import repeat_rows
from corepin.planning.subject import Subject
from corepin.running.batch import BatchPlan
from corepin.settings import Batching

if TYPE_CHECKING:
    import onnx_ir as ir

DEFAULT_MAX_ROWS = 128
_DISPATCH_SECONDS = 100e-6
"""Roughly what it costs to hand any batch to a worker and get it back."""
_LONGEST_PROBE = 0.15
_WORTHWHILE = 0.95
_HARMLESS = 1.1
_FEW_ROWS = 4


@dataclass(frozen=True)
class Proof:
    """What analysis shows of a model's rows."""

    apart: bool
    reason: str
    """Why rows do or do not stay apart."""
    may_select: bool = True


def prove(graph: ir.Model, saved: Sequence[str], settings: Batching) -> Proof:
    # Imported here because onnx-ir is large, and a worker that only serves never needs it.
    from corepin.graph.rows import analyze_rows

    verdict = analyze_rows(graph, saved)
    selects = any(node.op_type in SELECTING or node.domain == "corepin" for node in graph.graph.all_nodes())
    return Proof(verdict.apart, verdict.reason, selects)


def unprobed(settings: Batching, reason: str) -> BatchPlan:
    if settings.enabled is True:
        return BatchPlan(True, "corepin.yaml enables it", settings.max_batch_size or 32)
    return BatchPlan(False, "corepin.yaml disables it" if settings.enabled is False else reason)


def plan_batching(subject: Subject, settings: Batching, proof: Proof) -> BatchPlan:
    apart, reason = proof.apart, proof.reason
    if settings.enabled is False or (not apart and settings.enabled is not True):
        return unprobed(settings, reason)
    try:
        if settings.enabled is True:
            reason = "corepin.yaml enables it"
        elif not subject.together_equals_alone([subject.typical, *(subject.others or [subject.typical])], None):
            return BatchPlan(False, "a probe found that a row's answer changes with the other rows")
        plan = _sized(subject, BatchPlan(True, reason), settings.max_batch_size)
    except CorepinError as error:
        return unprobed(settings, f"the probe failed: {error}")
    return replace(plan, padding=find_padding(subject, settings, proof.may_select))


def _sized(subject: Subject, plan: BatchPlan, max_rows: int | None) -> BatchPlan:
    def per_row(rows: int) -> float:
        inputs = repeat_rows(subject.typical, rows)
        (seconds,) = best_seconds(subject.runner, [inputs], subject.signature.output_names, subject.clock, budget=0.03)
        return (seconds + _DISPATCH_SECONDS) / rows

    rows, alone = 1, per_row(1)
    best = alone
    while rows < DEFAULT_MAX_ROWS and (rows == 1 or best * rows < _LONGEST_PROBE):
        step = 2 if best * rows > _LONGEST_PROBE / 10 or rows * 4 > DEFAULT_MAX_ROWS else 4
        cost = per_row(rows * step)
        if cost > best * _WORTHWHILE:
            if rows == 1 and max_rows is None and cost < alone * _HARMLESS and alone * _FEW_ROWS < _LONGEST_PROBE:
                rows, plan = _FEW_ROWS, replace(plan, speeds_up=False)
            break
        rows, best = rows * step, cost
    first = next(iter(subject.typical.values()))
    length = first.shape[1] if first.ndim > 1 else 1
    plan = replace(plan, overhead=(alone / best - 1) * length)
    if max_rows is not None:
        return replace(plan, max_rows=max_rows)
    if any(array.dtype == object for array in subject.typical.values()):
        return replace(plan, max_rows=rows)
    # Rows shorter than the probe's fit more to a batch, and longer ones fewer.
    fixed = all(spec.shape and -1 not in spec.shape[1:] for spec in subject.signature.inputs)
    size = rows * sum(array.nbytes for array in subject.typical.values())
    return replace(plan, max_rows=rows if fixed else DEFAULT_MAX_ROWS, max_bytes=size)
