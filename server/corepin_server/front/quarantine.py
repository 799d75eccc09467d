"""Keeps inputs that kill workers from costing other callers much. It has no timer and does no I/O.

A killer is a request that ended unanswered after workers died under it alone. Content is refused from its third death.
From the second killer, requests that share a trait with one (shape, host or connection) are suspects: they run one at a
time, and after a death they all wait. A trait of most answered requests marks nobody, as holding those up costs more.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable
from time import monotonic

from corepin.errors import RunError
from corepin_server.errors import OverloadedError
from corepin_server.ipc.chunks import Chunks
from corepin_server.protocol.request import InferRequest

MOST_CRASHES = 3
MEMORY_SECONDS = 60.0
"""All is forgotten once no worker has died for this long."""
MOST_HELD = 128
"""Half of the shortest queue, so that suspects cannot take the others' room."""
_PAUSE_TO_OUTAGE = 9
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_MOST_REMEMBERED = 4096

Traits = tuple[Hashable, str, str]


class Quarantine:
    def __init__(self, model: str, clock: Callable[[], float] = monotonic) -> None:
        self.held: dict[InferRequest, Traits] = {}
        self._model, self._clock = model, clock
        self._forget()

    def _forget(self) -> None:
        self.killers = 0
        """While there are none, it need be told of nothing else."""
        self._crashes: Counter[bytes] = Counter()
        self._guilty: set[Hashable] = set()
        self._guilty_shapes: set[Hashable] = set()
        self._answers: Counter[Hashable] = Counter()
        self._answered = 0
        self._running: InferRequest | None = None
        self._died_at = self._resume_at = 0.0

    def note_killer(self, request: InferRequest) -> None:
        if len(self._crashes) >= _MOST_REMEMBERED or self._has_lapsed():
            self._forget()
        self.killers += 1
        self._crashes[_digest(request)] += request.crashes
        self._guilty.update(traits := _traits(request))
        self._guilty_shapes.add(traits[0])
        self._died_at = self._died_at or self._clock()

    def note_death(self, now: float) -> None:
        if not self._has_lapsed():
            self._died_at, self._resume_at, self._running = now, now + _LONGEST_PAUSE, None

    def note_recovery(self, died_at: float) -> None:
        """Sets the pause so that suspects keep the worker away for about a tenth of the time."""
        if self.killers and died_at == self._died_at:
            now = self._clock()
            self._resume_at = now + min(max(_PAUSE_TO_OUTAGE * (now - died_at), _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def note_answer(self, request: InferRequest) -> None:
        if len(self._answers) >= _MOST_REMEMBERED:
            self._answers = Counter(dict(self._answers.most_common(_MOST_REMEMBERED // 2)))
        self._answers.update(set(traits := _traits(request)))
        if self._crashes and traits[0] in self._guilty_shapes:
            self._crashes.pop(_digest(request), None)
        self._answered += 1

    def holds(self, request: InferRequest) -> bool:
        """Whether it has kept the request, for `release`. Raises if the request must be refused."""
        if self._has_lapsed():
            self._forget()
            return False
        traits = _traits(request)
        if traits[0] in self._guilty_shapes and self._crashes[_digest(request)] >= MOST_CRASHES:
            raise RunError(
                f'these inputs made workers of model "{self._model}" die or hang, so they are not run again for now'
            )
        if not self._is_suspect(traits):
            return False
        if len(self.held) >= MOST_HELD:
            raise self.refusal()
        self.held[request] = traits
        return True

    def release(self) -> list[InferRequest]:
        """The requests that may run now: those that are no longer suspects, and one that still is."""
        if self._has_lapsed():
            self._forget()
        if self._clock() < self._resume_at or not (self._running is None or self._running.done):
            return []
        free = [request for request, traits in self.held.items() if not self._is_suspect(traits)]
        self.held = {request: traits for request, traits in self.held.items() if request not in free}
        if self.held:
            self._running = min(self.held, key=lambda each: len(self._guilty.intersection(self.held[each])))
            self._running.alone = True
            del self.held[self._running]
            free.append(self._running)
        return free

    def overdue(self) -> list[InferRequest]:
        """Takes out those that have waited too long, since a backlog of killers would hold up a shutdown."""
        since = self._clock() - MEMORY_SECONDS
        late = [request for request in self.held if request.queued < since]
        for request in late:
            del self.held[request]
        return late

    def refusal(self) -> OverloadedError:
        return OverloadedError(
            f'this request resembles ones that killed workers of model "{self._model}", and too many such are waiting; '
            "try again later"
        )

    def _has_lapsed(self) -> bool:
        return self._clock() - self._died_at > MEMORY_SECONDS

    def _is_suspect(self, traits: Traits) -> bool:
        if self.killers < 2:
            return False
        answers, (shape, _, connection) = self._answers, traits
        # Once killers come in several shapes, the next may well have a new one.
        if len(self._guilty_shapes) > 1 and not answers[shape] and not answers[connection]:
            return True
        return any(trait in self._guilty and 2 * answers[trait] <= self._answered for trait in traits)


def _traits(request: InferRequest) -> Traits:
    caller = request.caller()
    return request.form.job[0], caller.rpartition(":")[0], caller


def _digest(request: InferRequest) -> bytes:
    digest = hashlib.sha256(repr(request.form.job).encode())
    for data in request.datas:
        for view in data.views() if isinstance(data, Chunks) else [memoryview(data)]:
            digest.update(view)
    return digest.digest()
