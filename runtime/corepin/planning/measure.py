"""How far two answers are apart, and what a run costs."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from corepin.datatype import Array, DataType
from corepin.engines import Runner
from corepin.running.batch import Inputs
from corepin.running.target import Target

Clock = Callable[[], float]
_RANGE_IN_MEDIANS = 10
"""A thousand normally distributed values span about this many times their median magnitude."""
_LOW_PRECISION_MEDIANS = 50
"""In 16 bits, the rounding of a transformer's few large activations spreads to all the others."""
_LARGE, _GAP = 1e3, 100
"""A large magnitude that is this many times the next smaller one is not ordinary."""


def difference(expected: Sequence[Array], actual: Sequence[Array], low_precision: bool = False) -> float:
    """The largest error of any element, as a share of its own magnitude plus the ordinary one in its output.

    That sum counts for no more than the output's range. For exact types, it is the share of wrong elements.
    """
    medians = _LOW_PRECISION_MEDIANS if low_precision else _RANGE_IN_MEDIANS
    return max((_difference(want, got, medians) for want, got in zip(expected, actual, strict=True)), default=0.0)


def _difference(expected: Array, actual: Array, medians: int) -> float:
    if expected.shape != actual.shape or expected.dtype != actual.dtype:
        return math.inf
    if expected.size == 0:
        return 0.0
    if not DataType.of(expected.dtype).is_float:
        return float(np.mean(expected != actual))
    want, got = expected.astype(np.float64), actual.astype(np.float64)
    finite = np.isfinite(want)
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    want, got = want[finite], got[finite]
    if want.size == 0:
        return 0.0
    return float(
        (np.abs(want - got) / np.minimum(np.abs(want) + _ordinary_magnitude(want, medians), _range(want))).max()
    )


def _range(values: Array) -> float:
    """An output that is nearly constant has no range to speak of, and rounding alone would exceed it."""
    largest, spread = np.abs(values).max(), np.ptp(values)
    return float(max(spread, largest / 100) if spread else largest or 1.0)


def _ordinary_magnitude(values: Array, medians: int) -> float:
    """About the range of the values, were there no outliers and no stand-ins for minus infinity among them."""
    sizes = np.sort(np.abs(values[values != 0]))
    if sizes.size and _LARGE <= sizes[0] == sizes[-1]:
        # One large number, however often it occurs, says nothing of how exact the zeros beside it should be.
        return 1.0
    gaps = np.flatnonzero((sizes[1:] >= _LARGE) & (sizes[1:] >= _GAP * sizes[:-1]))
    ordinary = sizes[: gaps[0] + 1] if gaps.size else sizes
    median = ordinary[(len(ordinary) - 1) // 2] if ordinary.size else 0.0
    # Probabilities are mostly near zero, and engines agree on them only to a share of one.
    return float(max(medians * median, 1.0))


def has_evidence(expected: Array) -> bool:
    """Whether agreeing with it shows anything."""
    return bool(np.isfinite(expected).any() if DataType.of(expected.dtype).is_float else expected.size)


def clock_for(target: Target) -> Clock:
    """This thread's CPU time where it does all the work, since neither a busy machine nor a busy caller distorts it."""
    return time.thread_time if target.computes_in_thread else time.perf_counter


def best_seconds(
    runner: Runner, batches: Sequence[Inputs], outputs: Sequence[str], clock: Clock, budget: float = 0.1
) -> tuple[float, ...]:
    """Each batch's fastest of several runs, since noise only ever adds.

    They take turns, as shapes do under real traffic: some engines pay for every change of shape.
    """
    best, spent = [math.inf] * len(batches), 0.0
    for count in range(1, 41):
        for index, inputs in enumerate(batches):
            start = clock()
            runner(inputs, outputs)
            seconds = clock() - start
            best[index], spent = min(best[index], max(seconds, 1e-7)), spent + seconds
        if spent > budget * len(batches) * (1 if count >= 3 else 5):
            break
    return tuple(best)
