"""Which waiting requests form the next batch. The oldest is always in it, so none starves, and none ever waits."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from itertools import islice

from corepin.running.batch import BatchPlan
from corepin_server.front.form import Form
from corepin_server.protocol.request import InferRequest

Line = deque[InferRequest]
_LOOKAHEAD = 64


def take_batch(line: Line, plan: BatchPlan, most: int) -> list[InferRequest]:
    """Removes up to `most` requests from the line."""
    first = line.popleft()
    batch, key = [first], first.form.batch_key
    if not line or key is None or first.alone or most == 1:
        return batch
    if first.form.length:
        return _take_padded(first, line, plan, most)
    rows, size = first.form.rows, first.size
    passed_over: list[InferRequest] = []
    while line and len(batch) < most and len(passed_over) < _LOOKAHEAD:
        request = line[0]
        if request.form.batch_key != key or request.alone:
            passed_over.append(line.popleft())
            continue
        rows += request.form.rows
        size += request.size
        if rows > plan.max_rows or size > plan.max_bytes:
            break
        batch.append(line.popleft())
    line.extendleft(reversed(passed_over))
    return batch


def fills_a_batch(line: Line, plan: BatchPlan) -> bool:
    """Whether waiting for a free lane could not make the next batch any better."""
    form = line[0].form
    if form.batch_key is None or not plan.speeds_up:
        return True
    if form.length:
        return len(line) >= _LOOKAHEAD
    return len(line) * form.rows >= plan.max_rows


def slow_share(waiting: int, fast_seconds: float, slow_seconds: float) -> int:
    """How many requests a slow device can take and still finish before the fast one has done the rest."""
    return math.floor(waiting * fast_seconds / (fast_seconds + slow_seconds))


def _take_padded(first: InferRequest, line: Line, plan: BatchPlan, most: int) -> list[InferRequest]:
    key = first.form.batch_key
    others = [each for each in islice(line, _LOOKAHEAD) if each.form.batch_key == key and not each.alone]
    by_length = sorted([first, *others], key=lambda request: request.form.length)
    place = by_length.index(first)
    start, end = next(run for run in cheapest_runs([each.form for each in by_length], plan) if run[0] <= place < run[1])
    start = max(start, min(place, end - most))
    batch = by_length[start : min(end, start + most)]
    for request in batch:
        if request is not first:
            line.remove(request)
    return batch


def cheapest_runs(forms: Sequence[Form], plan: BatchPlan) -> list[tuple[int, int]]:
    """Cuts forms that are sorted by length into the batches that cost least: each a start-up, plus its padded size."""
    cost, cut = [0.0], [0]
    for end, longest in enumerate(forms, 1):
        length, rows = longest.length, 0
        most_rows = min(plan.max_rows, plan.max_bytes // (length * longest.position_bytes))
        best, best_start = math.inf, end - 1
        for start in range(end - 1, -1, -1):
            rows += forms[start].rows
            if start < end - 1 and (rows > most_rows or length - forms[start].length > plan.overhead):
                break
            if (total := cost[start] + plan.overhead + rows * length) <= best:
                best, best_start = total, start
        cost.append(best)
        cut.append(best_start)
    runs, end = [], len(forms)
    while end:
        runs.append((cut[end], end))
        end = cut[end]
    return runs
