"""When a batch goes, how large it is, and who is in it. The oldest request always is, and there is no timer."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from itertools import islice

from corepin.planning.plan import Plan
from corepin.running.batch import BatchPlan
from corepin_server.ipc.mailbox import MOST_JOBS, SPARE_SLOTS
from corepin_server.protocol.form import Form
from corepin_server.protocol.request import InferRequest

Line = deque[InferRequest]
_LOOKAHEAD = 64
_WORTH_SHARING_SECONDS = 500e-6
_LIGHT_SECONDS = 30e-6
_TRIVIAL_BYTES = 32 * 1024
_LONG_QUEUE_BATCHES = 2


def own_lanes(lanes: int, others: Sequence[int]) -> int:
    """How many lanes a front end may count on, given whom the others work for: the rest, and at least a fair share."""
    return max(lanes - len(others), lanes // (1 + len(set(others))), 1)


def batch_size(line: Line, plan: Plan, lanes: int, in_flight: dict[int, list[InferRequest]], most: int = 0) -> int:
    """How many requests the next batch may take, or 0 if it should wait. With `most`, it goes only to a free lane."""
    batching, seconds, free = plan.batching, plan.run_seconds or 1.0, lanes
    if in_flight:
        sent, form = in_flight[next(reversed(in_flight))], line[0].form
        if sent[0].alone or line[0].alone or len(in_flight) >= lanes + SPARE_SLOTS:
            return 0
        # After a trivial batch its lane is free again sooner than another wakes up, and meanwhile the next one grows.
        trivial = batching.enabled and seconds < _LIGHT_SECONDS and sent[0].size * len(sent) < _TRIVIAL_BYTES
        free = (1 if trivial else lanes) - len(in_flight)
        if free <= 0:
            could_grow = len(line) < _LOOKAHEAD if form.length else len(line) * form.rows < batching.max_rows
            if most or (could_grow and batching.speeds_up and form.batch_key is not None):
                return 0
    if not batching.speeds_up:
        share = len(line) // (_LONG_QUEUE_BATCHES * lanes) or 1
    else:
        share = -(-len(line) // free) if free > 1 and seconds >= _WORTH_SHARING_SECONDS else MOST_JOBS
    return min(share, most or MOST_JOBS, MOST_JOBS)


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
