"""A session's bounded queue in one front end. It accepts requests while the session is still loading."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from corepin.errors import CorepinError
from corepin_server.errors import OverloadedError, SessionGoneError
from corepin_server.front.dispatcher import Dispatcher
from corepin_server.front.form import Form, check_form
from corepin_server.ipc.contract import Activity, Control, Generation, SessionInfo, SessionKey
from corepin_server.options import ServeOptions
from corepin_server.protocol.request import InferRequest
from corepin_server.tasks import spawn
from corepin_server.telemetry.stats import ModelStats

SHORTEST_QUEUE = 256
LONGEST_QUEUE = 8192
QUEUED_SECONDS = 2.0
_MOST_FORMS = 4096


@dataclass
class Surroundings:
    """What all of a front end's queues share."""

    control: Control
    options: ServeOptions
    reroute: Callable[[InferRequest], None]
    forget: Callable[[SessionQueue], None]
    """Stop sending new requests to this queue."""
    spare_bytes: int


class SessionQueue:
    def __init__(self, key: SessionKey, generation: Generation, stats: ModelStats, shared: Surroundings) -> None:
        self.key = key
        self.info: SessionInfo | None = None
        self.dispatcher: Dispatcher | None = None
        self._model, self._stats, self._shared = generation.source.name, stats, shared
        self._max_rows = generation.source.triton.max_batch_size if generation.source.triton else 0
        self._forms: dict[object, Form] = {}
        self._early: list[InferRequest] = []
        self._pending = self._bytes = 0
        self._max_pending = shared.options.max_queue_size or SHORTEST_QUEUE
        self._max_bytes = shared.options.max_queue_bytes
        self._last_used = 0.0
        self._empty: asyncio.Event | None = None
        self.opened = spawn(self._open())

    def check_room(self, size: int) -> None:
        """A queue with nothing in it always takes one request, so a flood elsewhere cannot shut a model out."""
        if self._pending >= self._max_pending:
            raise OverloadedError(
                f'model "{self._model}" has {self._pending} requests queued, its limit; try again later'
            )
        if self._pending and (self._bytes + size > self._max_bytes or size > self._shared.spare_bytes):
            raise OverloadedError(f'model "{self._model}" has {self._bytes} bytes queued, its limit; try again later')

    def submit(self, request: InferRequest) -> None:
        """Raises if the request is refused; otherwise it will be answered."""
        size = request.size
        self.check_room(size)
        self._pending += 1
        self._bytes += size
        self._shared.spare_bytes -= size
        request.queue = self
        request.queued = self._last_used = monotonic()
        if self.dispatcher is None:
            self._early.append(request)
        else:
            self._admit(request, self.dispatcher)

    def hold(self, request: InferRequest, size: int) -> None:
        """Counts the bytes of an answer that is waiting to be encoded."""
        request.size += size
        self._bytes += size
        self._shared.spare_bytes -= size

    def withdraw(self, request: InferRequest) -> None:
        if self.dispatcher is not None:
            self.dispatcher.withdraw(request)
        elif request in self._early:
            self._early.remove(request)

    def release(self, request: InferRequest) -> None:
        request.queue = None
        self._pending -= 1
        self._bytes -= request.size
        self._shared.spare_bytes += request.size
        if self._empty is not None and not self._pending:
            self._empty.set()

    def activity(self) -> Activity:
        assert self.dispatcher is not None
        dispatcher, channel = self.dispatcher, self.dispatcher.outlets[0].channel
        totals = tuple(channel.totals) if channel else ()
        return Activity(self._pending, dispatcher.waiting, self._last_used, dispatcher.fallback.bypassing, totals)

    async def drain(self) -> None:
        self._shared.forget(self)
        if self._pending:
            self._empty = self._empty or asyncio.Event()
            await self._empty.wait()
        for outlet in self.dispatcher.outlets if self.dispatcher else ():
            outlet.close()

    def _admit(self, request: InferRequest, dispatcher: Dispatcher) -> None:
        key = (request.heads, request.outputs)
        form = self._forms.get(key)
        if form is None:
            assert self.info is not None
            form = check_form(self._model, self.info, self._max_rows, *key)
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            if len(request.outputs) <= len(form.outputs):
                self._forms[key] = form
        request.form = form
        if form.order is not None:
            request.heads = tuple(request.heads[place] for place in form.order)
            request.datas = [request.datas[place] for place in form.order]
        dispatcher.enqueue(request)

    async def _open(self) -> SessionInfo:
        shared = self._shared
        try:
            self.info = info = await shared.control.open_session(self.key)
        except SessionGoneError:
            self._reroute(self._early)
            raise
        except CorepinError as error:
            shared.forget(self)
            for request in list(self._early):
                request.fail(error)
            raise
        if shared.options.max_queue_size is None:
            fitting = QUEUED_SECONDS * info.lanes / (info.plan.run_seconds or 1.0)
            self._max_pending = int(min(max(fitting, SHORTEST_QUEUE), LONGEST_QUEUE))
        timeout = shared.options.run_timeout
        self.dispatcher = dispatcher = Dispatcher(
            self._model, info, shared.control, self._stats, timeout, self._reroute
        )
        early, self._early = self._early, []
        for request in early:
            try:
                self._admit(request, dispatcher)
            except CorepinError as error:
                request.fail(error)
        return info

    def _reroute(self, requests: list[InferRequest]) -> None:
        self._shared.forget(self)
        spawn(self.drain())
        for request in list(requests):
            self.release(request)
            request.detour = None
            self._shared.reroute(request)
