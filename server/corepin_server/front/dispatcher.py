"""Moves an open session's requests to its workers, and to the backup or a new worker when one fails."""

from __future__ import annotations

import asyncio
from bisect import insort
from collections import deque
from collections.abc import Callable
from time import monotonic

from corepin.errors import CorepinError, RunError
from corepin.running.fallback import Detour, Fallback
from corepin.running.target import Target
from corepin_server.errors import SessionGoneError, UnavailableError, UndeliveredError, WorkerDiedError
from corepin_server.front.batcher import Line, slow_share
from corepin_server.front.outlet import Outlet
from corepin_server.ipc.contract import Control, JobResult, SessionInfo
from corepin_server.protocol.request import InferRequest
from corepin_server.telemetry.stats import ModelStats
from corepin_server.telemetry.tracing import Attempt

MOST_CRASHES = 3


class Dispatcher:
    def __init__(
        self,
        model: str,
        session: SessionInfo,
        control: Control,
        stats: ModelStats,
        run_timeout: float,
        on_gone: Callable[[list[InferRequest]], None],
    ) -> None:
        self._model, self._session, self._control, self._stats = model, session, control, stats
        self._plan, self._run_timeout, self._on_gone = session.plan, run_timeout, on_gone
        self.fallback = Fallback(model, session.plan)
        self._line: Line = deque()
        self._primaries = [Outlet(self, control, session, target, self._line) for target in session.plan.primaries]
        self._detours: dict[Target, Outlet] = {}
        self._call_soon = asyncio.get_running_loop().call_soon
        self._dispatch_is_due = False

    @property
    def outlets(self) -> list[Outlet]:
        return [*self._primaries, *self._detours.values()]

    @property
    def waiting(self) -> int:
        return len(self._line) + sum(len(outlet.line) for outlet in self._detours.values())

    def enqueue(self, request: InferRequest) -> None:
        line = self._line
        if self.fallback.failures and (detour := self.fallback.bypass()):
            request.detour, line = detour, self._line_to(detour.target)
        if line and line[-1].priority > request.priority:
            insort(line, request, key=lambda each: each.priority)
        else:
            line.append(request)
        # Not a timer: requests that arrived together are all read before this runs, and so can share a batch.
        if not self._dispatch_is_due:
            self._dispatch_is_due = True
            self._call_soon(self.dispatch)

    def withdraw(self, request: InferRequest) -> None:
        for outlet in self.outlets:
            if request in outlet.line:
                outlet.line.remove(request)
            elif outlet.channel is not None:
                outlet.channel.withdraw(request)

    def dispatch(self) -> None:
        self._dispatch_is_due = False
        if self._line:
            first = self._primaries[0]
            if first.failure is None and len(self._primaries) == 1:
                first.dispatch()
            else:
                self._dispatch_among_primaries()
        for outlet in self._detours.values():
            if outlet.line:
                outlet.dispatch()

    def _dispatch_among_primaries(self) -> None:
        working = [outlet for outlet in self._primaries if outlet.failure is None]
        for outlet in self._primaries:
            if outlet.failure is not None and outlet.channel is None:
                outlet.probe()
        if not working:
            first = self._primaries[0]
            if self._plan.backup in (None, first.target) or self._plan.backup in self._plan.primaries:
                (self._outlet_of(self._plan.backup) or first).dispatch()
            else:
                self._divert_line(first, first.failure)
            return
        fastest, *slower = working
        fastest.dispatch()
        fast_seconds = self._plan.seconds_on(fastest.target) / self._session.lanes
        for outlet in slower:
            if share := slow_share(len(self._line), fast_seconds, self._plan.seconds_on(outlet.target)):
                outlet.dispatch(share)

    def answered(
        self, outlet: Outlet, batch: list[InferRequest], started: float, ended: float, results: list[JobResult]
    ) -> None:
        # The lane is fed before the answers are encoded.
        self.dispatch()
        if InferRequest.tracer is not None:
            _note_attempts(outlet, batch, started, ended, results)
        stats, standing_in = self._stats, self._plan.fallback_reason
        rows = ran = 0
        for request, result in zip(batch, results, strict=True):
            if result is None:
                continue
            if isinstance(result, CorepinError):
                if not request.done:
                    self._after_failure(request, outlet, result)
                continue
            rows += request.form.rows
            ran += 1
            stats.queue_seconds.observe(started - request.queued)
            if request.done:
                continue
            if request.detour is None and standing_in is None and not self.fallback.failures:
                request.succeed(result, outlet.backend, None)
            else:
                request.succeed(result, outlet.backend, self._note_fallback(request.detour))
        if ran:
            stats.record_batch(rows, ran, started, ended)
        if ran < len(batch):
            self.dispatch()

    def _note_fallback(self, detour: Detour | None) -> str | None:
        self.fallback.answered(detour)
        if detour is not None:
            self._stats.fallbacks["inexact" if detour.inexact else "failed"] += 1
            return detour.reason
        if self._plan.fallback_reason is not None:
            self._stats.fallbacks["unavailable"] += 1
        return self._plan.fallback_reason

    def _after_failure(self, request: InferRequest, outlet: Outlet, error: CorepinError) -> None:
        step = self.fallback.after(outlet.target, error)
        if isinstance(step, CorepinError):
            request.fail(step)
        else:
            request.detour = step
            self._line_to(step.target).append(request)

    def lost(self, outlet: Outlet, batches: list[tuple[list[InferRequest], float]]) -> None:
        error = WorkerDiedError("its worker died or hung")
        if outlet.channel is None:
            outlet.failure = error
        for batch, started in sorted(batches, key=lambda each: each[0][0].queued, reverse=True):
            if started and InferRequest.tracer is not None:
                _note_attempts(outlet, batch, started, monotonic(), [error] * len(batch))
            for request in reversed(batch):
                if request.done:
                    continue
                if started:
                    self._after_crash(request, outlet, error, timed_out=monotonic() - started >= self._run_timeout)
                else:
                    outlet.line.appendleft(request)
        self.dispatch()

    def _after_crash(self, request: InferRequest, outlet: Outlet, error: CorepinError, timed_out: bool) -> None:
        request.crashes += 2 if timed_out and request.alone else 1
        if not self._plan.retry_safe:
            problem = f'model "{self._model}" died or hung on this request, and does not declare itself retry_safe'
            request.fail(RunError(problem))
        elif request.crashes >= MOST_CRASHES:
            request.fail(RunError(f'this request made every worker of model "{self._model}" that it met die or hang'))
        elif isinstance(step := self.fallback.after(outlet.target, error), Detour):
            request.detour, request.alone = step, request.crashes > 1
            self._line_to(step.target).appendleft(request)
        else:
            if request.detour is None and self._plan.backup is not None:
                request.detour = Detour(outlet.target, f"{outlet.backend} was restarted: {error}")
            request.alone = True
            outlet.line.appendleft(request)

    def undelivered(self, outlet: Outlet, batch: list[InferRequest], started: float) -> None:
        """Only a large message needs a descriptor, so the requests of a batch may well pass one by one."""
        again = len(batch) > 1 and (self._plan.retry_safe or not started)
        for request in reversed(batch):
            if again and not request.done:
                request.alone = True
                outlet.line.appendleft(request)
            else:
                request.fail(UndeliveredError())

    def unreachable(self, outlet: Outlet, error: CorepinError) -> None:
        if isinstance(error, SessionGoneError):
            stranded = list(outlet.line)
            outlet.line.clear()
            self._on_gone(stranded)
        elif outlet not in self._primaries or all(each.failure for each in self._primaries):
            self._divert_line(outlet, error)

    def _divert_line(self, outlet: Outlet, cause: CorepinError | None) -> None:
        stranded = list(outlet.line)
        outlet.line.clear()
        backup = self._plan.backup
        for request in stranded:
            if outlet in self._primaries and backup is not None and backup not in self._plan.primaries:
                request.detour = Detour(backup, f"{outlet.backend} is down: {cause}")
                self._line_to(backup).append(request)
            else:
                request.fail(UnavailableError(f'model "{self._model}" has no worker on {outlet.backend}: {cause}'))

    def _outlet_of(self, target: Target | None) -> Outlet | None:
        return next((outlet for outlet in self._primaries if outlet.target == target), None)

    def _line_to(self, target: Target) -> Line:
        # A detour has a line of its own even to a primary: under `all`, any device may take from the shared one.
        if target not in self._detours:
            self._detours[target] = Outlet(self, self._control, self._session, target, deque())
        return self._detours[target].line


def _note_attempts(
    outlet: Outlet, batch: list[InferRequest], started: float, ended: float, results: list[JobResult]
) -> None:
    rows = sum(request.form.rows for request in batch)
    for request, result in zip(batch, results, strict=True):
        # An engine's message can quote the caller's data, which must stay out of traces.
        failure = type(result).__name__ if isinstance(result, CorepinError) else None
        request.attempts += (Attempt(outlet.backend, started, ended, rows, failure),)
