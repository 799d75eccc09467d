"""One backend of a session, as a front end sees it: a line of requests and the worker that empties it."""

from __future__ import annotations

import asyncio
from time import monotonic
from typing import Protocol

from corepin.errors import CorepinError
from corepin.running.target import Target
from corepin_server.errors import OverloadedError, UndeliveredError
from corepin_server.front.batcher import Line, fills_a_batch, take_batch
from corepin_server.front.channel import Channel
from corepin_server.ipc.contract import Control, JobResult, SessionInfo
from corepin_server.ipc.mailbox import MOST_JOBS
from corepin_server.protocol.request import InferRequest
from corepin_server.tasks import spawn

_WORTH_SHARING_SECONDS = 500e-6
_LIGHT_SECONDS = 30e-6
_TRIVIAL_BYTES = 32 * 1024
_LONG_QUEUE_BATCHES = 2
_MOST_HELLOS = 3


class Owner(Protocol):
    def dispatch(self) -> None: ...

    def answered(
        self, outlet: Outlet, batch: list[InferRequest], started: float, ended: float, results: list[JobResult]
    ) -> None: ...

    def lost(self, outlet: Outlet, batches: list[tuple[list[InferRequest], float]]) -> None: ...

    def undelivered(self, outlet: Outlet, batch: list[InferRequest], started: float) -> None: ...

    def unreachable(self, outlet: Outlet, error: CorepinError) -> None: ...


class Outlet:
    def __init__(self, owner: Owner, control: Control, session: SessionInfo, target: Target, line: Line) -> None:
        self.target, self.backend, self.line = target, str(target), line
        self.channel: Channel[InferRequest] | None = None
        self.failure: CorepinError | None = None
        """Why there is no worker, from a death or a failed start until the next one answers."""
        self._owner, self._control, self._session = owner, control, session
        self._batching = session.plan.batching
        self._shares_out = (session.plan.run_seconds or 1.0) >= _WORTH_SHARING_SECONDS
        self._is_light = self._batching.enabled and (session.plan.run_seconds or 1.0) < _LIGHT_SECONDS
        self._last_was_trivial = False
        """Its lane is free again sooner than another wakes up, and meanwhile the next batch grows."""
        self._connecting: asyncio.Task[None] | None = None
        self._retry_at = 0.0
        self._unanswered_hellos = 0
        self._exclusive = False

    def dispatch(self, most: int | None = None) -> None:
        """Hand the worker what it has room for; with `most`, only one batch of up to that many, to a free lane."""
        line, channel = self.line, self.channel
        if channel is None:
            self.connect()
            return
        while line and channel.free:
            free_lanes = (1 if self._last_was_trivial else channel.lanes) - len(channel.in_flight)
            if channel.in_flight and (self._exclusive or line[0].alone):
                return
            if free_lanes <= 0 and (most is not None or not fills_a_batch(line, self._batching)):
                return
            share = -(-len(line) // free_lanes) if free_lanes > 1 and self._shares_out else MOST_JOBS
            if not self._batching.speeds_up:
                share = max(1, len(line) // (_LONG_QUEUE_BATCHES * channel.lanes))
            batch = take_batch(line, self._batching, min(share, most or MOST_JOBS, MOST_JOBS))
            self._exclusive = batch[0].alone
            self._last_was_trivial = self._is_light and batch[0].size * len(batch) < _TRIVIAL_BYTES
            try:
                channel.send(batch, [(request.form.job, request.datas) for request in batch])
            except UndeliveredError:
                self._owner.undelivered(self, batch, 0.0)
            if most is not None:
                return

    def connect(self) -> None:
        if self._connecting is None:
            self._connecting = spawn(self._connect())

    def probe(self) -> None:
        """Look now and then for a new worker, while the requests go elsewhere."""
        if monotonic() >= self._retry_at:
            self._retry_at = monotonic() + 0.25
            self.connect()

    async def reconnect(self) -> None:
        old, self.channel = self.channel, None
        self.connect()
        if old is not None:
            await old.close_when_idle()

    def close(self) -> None:
        if self._connecting is not None:
            self._connecting.cancel()
        if self.channel is not None:
            self.channel.close()

    async def _connect(self) -> None:
        try:
            link = await self._control.connect(self._session.id, self.target)
            self.channel = channel = Channel(link, self._control, self._on_reply, self._on_lost, self._on_undelivered)
            await channel.greeted.wait()
            self._unanswered_hellos = 0 if channel.accepted else self._unanswered_hellos + 1
            if self._unanswered_hellos >= _MOST_HELLOS:
                raise OverloadedError("it keeps dying, or is out of file descriptors")
        except (CorepinError, OSError) as error:
            self._connecting = None
            self.failure = error if isinstance(error, CorepinError) else OverloadedError(str(error.strerror))
            self._owner.unreachable(self, self.failure)
        else:
            self._connecting = None
            if self.channel is channel:
                self.failure = None
        self._owner.dispatch()

    def _on_reply(self, batch: list[InferRequest], started: float, ended: float, results: list[JobResult]) -> None:
        self._owner.answered(self, batch, started, ended, results)

    def _on_undelivered(self, batch: list[InferRequest], started: float) -> None:
        self._owner.undelivered(self, batch, started)
        self._owner.dispatch()

    def _on_lost(self, channel: Channel[InferRequest], batches: list[tuple[list[InferRequest], float]]) -> None:
        if self.channel is channel:
            self.channel = None
        self._owner.lost(self, batches)
