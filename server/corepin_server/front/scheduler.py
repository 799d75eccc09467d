"""The owner of a session's queue: it moves requests to the workers, and on to the backup when one fails."""

from __future__ import annotations

import asyncio
from bisect import insort
from collections import deque
from dataclasses import dataclass, field
from time import monotonic

from corepin.errors import CorepinError, RunError
from corepin.running.fallback import Detour, Fallback
from corepin.running.target import Target
from corepin_server.errors import (
    OverloadedError,
    SessionGoneError,
    UnavailableError,
    UndeliveredError,
    WorkerDiedError,
    visible,
)
from corepin_server.front.batcher import Line, batch_size, own_lanes, slow_share, take_batch
from corepin_server.front.channel import Channel, ChannelLostError
from corepin_server.front.quarantine import MOST_CRASHES, Quarantine
from corepin_server.ipc.contract import Activity, Control, JobResult, SessionInfo, WorkerLink
from corepin_server.protocol.request import InferRequest
from corepin_server.tasks import spawn
from corepin_server.telemetry.stats import ModelStats
from corepin_server.telemetry.tracing import Attempt

_MOST_HELLOS = 3
_RETRY_SECONDS = 0.25
_RELEASE_SECONDS = 0.05
_PATIENCE_SECONDS = 2.0
"""With the replacement of a worker that died idle. Most are long since ready, and a backup has yet to start."""


@dataclass(eq=False)
class _Outlet:
    """A line of requests, and the worker that empties it."""

    target: Target
    backend: str
    line: Line = field(default_factory=deque)
    channel: Channel[InferRequest] | None = None
    connecting: asyncio.Task[None] | None = None
    failure: CorepinError | None = None
    """Why there is no worker, from a death or a failed start until the next one answers."""
    lost_at: float = 0.0
    answered: float = 0.0


class Scheduler:
    """Every request that it is given ends, is withdrawn, or comes out of `stranded`."""

    def __init__(
        self, model: str, session: SessionInfo, control: Control, stats: ModelStats, run_timeout: float
    ) -> None:
        self.session, self._plan = session, session.plan
        self.stranded: asyncio.Queue[list[InferRequest] | None] = asyncio.Queue()
        """Requests whose session has gone, to be routed again; None after `close`."""
        self._model, self._control, self._stats, self._run_timeout = model, control, stats, run_timeout
        self._fallback = Fallback(model, session.plan)
        self._has_own_backup = session.plan.backup not in (None, *session.plan.primaries)
        self._quarantine = Quarantine(model)
        self._releasing: asyncio.Handle | None = None
        self._line: Line = deque()
        self._primaries = [_Outlet(target, str(target), self._line) for target in session.plan.primaries]
        self._detours: dict[Target, _Outlet] = {}
        self._loop = asyncio.get_running_loop()
        self._dispatch_is_due = self._closed = False

    def enqueue(self, request: InferRequest) -> None:
        if self._quarantine.killers and self._is_set_aside(request):
            return
        line = self._line
        if self._fallback.failures and (detour := self._fallback.bypass()):
            request.detour, line = detour, self._line_to(detour.target)
        if line and line[-1].priority > request.priority:
            insort(line, request, key=lambda each: each.priority)
        else:
            line.append(request)
        # Not a timer: requests that arrived together are all read before this runs, and so can share a batch.
        if not self._dispatch_is_due:
            self._dispatch_is_due = True
            self._loop.call_soon(self._dispatch)

    def withdraw(self, request: InferRequest) -> None:
        self._quarantine.held.pop(request, None)
        self._note_abandoned(request)
        for outlet in self._outlets():
            if request in outlet.line:
                outlet.line.remove(request)
            elif outlet.channel is not None:
                outlet.channel.withdraw(request)

    async def reconnect(self, target: Target) -> None:
        """Moves to the target's new worker, and returns once the old one owes nothing."""
        for outlet in self._outlets():
            if outlet.target == target and outlet.connecting is not None:
                await asyncio.wait([outlet.connecting])
            if outlet.target == target and (old := outlet.channel):
                outlet.channel = None
                self._connect(outlet)
                await old.close_when_idle()

    def activity(self) -> Activity:
        backups = [each for each in self._detours.values() if each.target not in self._plan.primaries]
        in_use = any(each.line or (each.channel and each.channel.in_flight) for each in backups)
        return Activity(
            waiting=len(self._line)
            + len(self._quarantine.held)
            + sum(len(each.line) for each in self._detours.values()),
            bypassing=self._fallback.bypassing,
            partition_seconds=tuple(channel.totals) if (channel := self._primaries[0].channel) else (),
            detour_used=monotonic() if in_use else max((each.answered for each in backups), default=0.0),
        )

    def close(self) -> None:
        self._closed = True
        self.stranded.put_nowait(None)
        for outlet in self._outlets():
            if outlet.connecting is not None:
                outlet.connecting.cancel()
            if outlet.channel is not None:
                outlet.channel.close()

    def _outlets(self) -> list[_Outlet]:
        return [*self._primaries, *self._detours.values()]

    def _line_to(self, target: Target) -> Line:
        # A detour has a line of its own even to a primary: under `all`, any device may take from the shared one.
        if target not in self._detours:
            self._detours[target] = _Outlet(target, str(target))
        return self._detours[target].line

    def _is_set_aside(self, request: InferRequest) -> bool:
        try:
            if not self._quarantine.holds(request):
                return False
            self._releasing = self._releasing or self._loop.call_soon(self._release)
        except Exception as error:
            request.fail(error)
        return True

    def _release(self) -> None:
        if self._releasing is not None:
            self._releasing.cancel()
        for request in self._quarantine.release():
            if request.detour is None or request.detour.target in self._plan.primaries:
                self._line.append(request)
            else:
                self._line_to(request.detour.target).append(request)
        for request in self._quarantine.overdue():
            request.fail(self._quarantine.refusal())
        # A suspect can end in many ways, and a pause by itself.
        self._releasing = self._loop.call_later(_RELEASE_SECONDS, self._release) if self._quarantine.held else None
        self._dispatch()

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        if self._line:
            first = self._primaries[0]
            if first.failure is None and len(self._primaries) == 1:
                self._feed(first)
            else:
                self._dispatch_among_primaries()
        for outlet in self._detours.values():
            if outlet.line:
                self._feed(outlet)

    def _dispatch_among_primaries(self) -> None:
        plan, first = self._plan, self._primaries[0]
        if working := [outlet for outlet in self._primaries if outlet.failure is None]:
            self._feed(working[0])
            fast_seconds = plan.seconds_on(working[0].target) / self.session.lanes
            for outlet in working[1:]:
                if share := slow_share(len(self._line), fast_seconds, plan.seconds_on(outlet.target)):
                    self._feed(outlet, share)
        elif self._has_own_backup:
            self._divert_line(first)
        else:
            self._feed(next((outlet for outlet in self._primaries if outlet.target == plan.backup), first))

    def _feed(self, outlet: _Outlet, most: int = 0) -> None:
        """Hands the worker what it has room for; with `most`, only one batch of up to that many, to a free lane."""
        line, channel, plan = outlet.line, outlet.channel, self._plan
        if channel is None:
            self._connect(outlet)
            return
        lanes = channel.lanes if channel.roster[0] == 1 else own_lanes(channel.lanes, channel.lanes_of_others())
        while line and channel.free and (size := batch_size(line, plan, lanes, channel.in_flight, most)):
            batch = take_batch(line, plan.batching, size)
            try:
                channel.send(batch, [(request.form.job, request.datas) for request in batch], batch[0].alone)
            except UndeliveredError:
                self._after_undelivered(outlet, batch, 0.0)
            if most:
                return

    def _connect(self, outlet: _Outlet) -> None:
        if outlet.channel is None and outlet.connecting is None and not self._closed:
            outlet.connecting = spawn(self._open_channel(outlet))

    async def _open_channel(self, outlet: _Outlet) -> None:
        can_be_passed = outlet in self._primaries and (len(self._primaries) > 1 or self._has_own_backup)
        try:
            for _ in range(_MOST_HELLOS):
                channel: Channel[InferRequest] = Channel(await self._link(outlet, can_be_passed))
                if await channel.open(self._control, self._read, outlet, channel):
                    break
            else:
                raise OverloadedError("it keeps dying, or is out of file descriptors")
        except Exception as error:
            outlet.failure = visible(error, "connecting to a worker")
            if isinstance(error, SessionGoneError):
                self.stranded.put_nowait(_take_all(outlet.line))
            elif outlet not in self._primaries or all(each.failure for each in self._primaries):
                self._divert_line(outlet)
            if can_be_passed and not isinstance(error, SessionGoneError):
                # Requests go elsewhere meanwhile, so none of them will ask.
                self._loop.call_later(_RETRY_SECONDS, self._connect, outlet)
        else:
            outlet.channel, outlet.failure = channel, None
            self._quarantine.note_recovery(outlet.lost_at)
        outlet.connecting = None
        self._dispatch()

    async def _link(self, outlet: _Outlet, can_be_passed: bool) -> WorkerLink:
        """Only this wait shows that there is no worker. One that is slow to greet may just be busy."""
        patience = self._loop.call_later(_PATIENCE_SECONDS, self._pass_over, outlet) if can_be_passed else None
        try:
            return await self._control.connect(self.session.id, outlet.target)
        finally:
            if patience:
                patience.cancel()

    def _pass_over(self, outlet: _Outlet) -> None:
        outlet.failure = outlet.failure or WorkerDiedError("its worker is being replaced")
        self._dispatch()

    def _divert_line(self, outlet: _Outlet) -> None:
        backup, cause = self._plan.backup, outlet.failure
        for request in _take_all(outlet.line):
            if outlet in self._primaries and backup is not None and self._has_own_backup:
                request.detour = Detour(backup, f"{outlet.backend} is down: {cause}")
                self._line_to(backup).append(request)
            else:
                request.fail(UnavailableError(f'model "{self._model}" has no worker on {outlet.backend}: {cause}'))

    def _read(self, outlet: _Outlet, channel: Channel[InferRequest]) -> None:
        try:
            reply = channel.receive()
        except ChannelLostError as lost:
            self._after_loss(outlet, channel, lost)
            return
        if reply is None:
            return
        batch, started, outlet.answered, results = reply
        if results is None:
            self._after_undelivered(outlet, batch, started)
            self._dispatch()
            return
        # The lane is fed before the answers are encoded.
        self._dispatch()
        if InferRequest.tracer is not None:
            _note_attempts(outlet, batch, started, outlet.answered, results)
        stats, quarantine, standing_in = self._stats, self._quarantine, self._plan.fallback_reason
        rows = ran = 0
        for request, result in zip(batch, results, strict=True):
            if result is None:
                continue
            if isinstance(result, CorepinError):
                if not request.done:
                    self._after_error(request, outlet, result)
                continue
            rows += request.form.rows
            ran += 1
            stats.queue_seconds.observe(started - request.queued)
            if request.done:
                continue
            if quarantine.killers:
                quarantine.note_answer(request)
            if request.detour is None and standing_in is None and not self._fallback.failures:
                request.succeed(result, outlet.backend, None)
            else:
                request.succeed(result, outlet.backend, self._note_fallback(request.detour))
        if ran:
            stats.record_batch(rows, ran, started, outlet.answered)
        if quarantine.held and batch[0].alone:
            self._release()
        elif ran < len(batch):
            self._dispatch()

    def _note_fallback(self, detour: Detour | None) -> str | None:
        self._fallback.answered(detour)
        if detour is not None:
            self._stats.fallbacks["inexact" if detour.inexact else "failed"] += 1
            return detour.reason
        if self._plan.fallback_reason is not None:
            self._stats.fallbacks["unavailable"] += 1
        return self._plan.fallback_reason

    def _after_error(self, request: InferRequest, outlet: _Outlet, error: CorepinError) -> None:
        step = self._fallback.after(outlet.target, error)
        if isinstance(step, CorepinError):
            request.fail(step)
        else:
            request.detour = step
            self._line_to(step.target).append(request)

    def _after_undelivered(self, outlet: _Outlet, batch: list[InferRequest], started: float) -> None:
        """Only a large message needs a descriptor, so the requests of a batch may well pass one by one."""
        again = len(batch) > 1 and (self._plan.retry_safe or not started)
        for request in reversed(batch):
            if again and not request.done:
                request.alone = True
                outlet.line.appendleft(request)
            else:
                request.fail(UndeliveredError())

    def _after_loss(self, outlet: _Outlet, channel: Channel[InferRequest], lost: ChannelLostError) -> None:
        error, now, batches = WorkerDiedError("its worker died or hung"), monotonic(), lost.batches
        if outlet.channel is channel:
            outlet.channel, outlet.lost_at = None, now
            # A worker that ends idle has failed nobody, and may have been stopped on purpose.
            if batches:
                outlet.failure = error
                self._connect(outlet)
        running = sum(len(batch) for batch, started in batches if started)
        for batch, started in sorted(batches, key=lambda each: each[0][0].queued, reverse=True):
            if started and InferRequest.tracer is not None:
                _note_attempts(outlet, batch, started, now, [error] * len(batch))
            for request in reversed(batch):
                if started:
                    hung = now - started >= self._run_timeout
                    request.crashes += 2 if request.alone and hung else 1
                    request.blamed = len(batch) == 1 and (hung or (running == 1 and not lost.shared))
                if request.done:
                    self._note_abandoned(request)
                elif started:
                    self._after_crash(request, outlet, error, by_itself=running == 1)
                else:
                    outlet.line.appendleft(request)
        if running and self._quarantine.killers:
            self._quarantine.note_death(now)
            for line in (self._line, *(each.line for each in self._detours.values())):
                line.extend([request for request in _take_all(line) if not self._is_set_aside(request)])
        self._dispatch()

    def _note_abandoned(self, request: InferRequest) -> None:
        """A caller with a deadline seldom waits for the last death, and may well send the same again."""
        if request.blamed:
            self._quarantine.note_killer(request)
            request.blamed, request.crashes = False, 0

    def _after_crash(self, request: InferRequest, outlet: _Outlet, error: CorepinError, by_itself: bool) -> None:
        if by_itself and (request.crashes >= MOST_CRASHES or not self._plan.retry_safe):
            self._quarantine.note_killer(request)
        if not self._plan.retry_safe:
            problem = f'model "{self._model}" died or hung on this request, and does not declare itself retry_safe'
            request.fail(RunError(problem))
        elif request.crashes >= MOST_CRASHES:
            request.fail(RunError(f'this request made every worker of model "{self._model}" that it met die or hang'))
        elif isinstance(step := self._fallback.after(outlet.target, error), Detour):
            request.detour, request.alone = step, request.crashes > 1
            self._line_to(step.target).appendleft(request)
        else:
            if request.detour is None and self._plan.backup is not None:
                request.detour = Detour(outlet.target, f"{outlet.backend} was restarted: {error}")
            request.alone = True
            outlet.line.appendleft(request)


def _take_all(line: Line) -> list[InferRequest]:
    return [line.popleft() for _ in range(len(line))]


def _note_attempts(
    outlet: _Outlet, batch: list[InferRequest], started: float, ended: float, results: list[JobResult]
) -> None:
    rows = sum(request.form.rows for request in batch)
    for request, result in zip(batch, results, strict=True):
        # An engine's message can quote the caller's data, which must stay out of traces.
        failure = type(result).__name__ if isinstance(result, CorepinError) else None
        request.attempts += (Attempt(outlet.backend, started, ended, rows, failure),)
