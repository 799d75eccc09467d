"""Which requests a session takes: those that it has room for and that fit the model. It takes them while it loads."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, replace
from time import monotonic

from corepin_server.errors import OverloadedError
from corepin_server.front.scheduler import Scheduler
from corepin_server.ipc.contract import Activity, SessionInfo
from corepin_server.options import ServeOptions
from corepin_server.protocol.form import Form, check_form
from corepin_server.protocol.request import InferRequest

SHORTEST_QUEUE = 256
LONGEST_QUEUE = 8192
QUEUED_SECONDS = 2.0
_MOST_FORMS = 4096


@dataclass
class Spare:
    """What is left of the bytes that all of a front end's sessions may hold together."""

    bytes: int


class Admission:
    """Counts each request from `submit` until it ends."""

    opening: asyncio.Task[SessionInfo | None]

    def __init__(self, model: str, max_rows: int, options: ServeOptions, spare: Spare) -> None:
        self.scheduler: Scheduler | None = None
        self._model, self._max_rows, self._options, self._spare = model, max_rows, options, spare
        self._forms: dict[object, Form] = {}
        self._early: list[InferRequest] = []
        self._pending = self._bytes = 0
        self._max_pending = options.max_queue_size or SHORTEST_QUEUE
        self._max_bytes = options.max_queue_bytes
        self._last_used = 0.0
        self._empty: asyncio.Event | None = None

    def open(self, scheduler: Scheduler) -> None:
        session = scheduler.session
        fitting = QUEUED_SECONDS * session.lanes / (session.plan.run_seconds or 1.0)
        self._max_pending = self._options.max_queue_size or int(min(max(fitting, SHORTEST_QUEUE), LONGEST_QUEUE))
        self.scheduler = scheduler
        for request in self.take_early():
            try:
                self._pass_on(request, scheduler)
            except Exception as error:
                request.fail(error)

    def take_early(self) -> list[InferRequest]:
        """The requests that have waited for the session to open."""
        early, self._early = self._early, []
        return early

    def check_room(self, size: int) -> None:
        """A queue with nothing in it always takes one request, so a flood elsewhere cannot shut a model out."""
        if self._pending >= self._max_pending:
            raise OverloadedError(
                f'model "{self._model}" has {self._pending} requests queued, its limit; try again later'
            )
        if self._pending and (self._bytes + size > self._max_bytes or size > self._spare.bytes):
            raise OverloadedError(f'model "{self._model}" has {self._bytes} bytes queued, its limit; try again later')

    def submit(self, request: InferRequest) -> None:
        """If this raises, the caller must fail the request; otherwise it will be answered."""
        size = request.size
        self.check_room(size)
        self._pending += 1
        self._bytes += size
        self._spare.bytes -= size
        request.holder = self
        request.queued = self._last_used = monotonic()
        if self.scheduler is None:
            self._early.append(request)
        else:
            self._pass_on(request, self.scheduler)

    def hold(self, request: InferRequest, size: int) -> None:
        request.size += size
        self._bytes += size
        self._spare.bytes -= size

    def withdraw(self, request: InferRequest) -> None:
        if self.scheduler is not None:
            self.scheduler.withdraw(request)
        elif request in self._early:
            self._early.remove(request)

    def release(self, request: InferRequest) -> None:
        request.holder = None
        self._pending -= 1
        self._bytes -= request.size
        self._spare.bytes += request.size
        if self._empty is not None and not self._pending:
            self._empty.set()

    def activity(self) -> Activity:
        queued = self.scheduler.activity() if self.scheduler else Activity()
        return replace(queued, pending=self._pending, last_used=self._last_used)

    async def drain(self) -> None:
        if self._pending:
            self._empty = self._empty or asyncio.Event()
            await self._empty.wait()
        if self.scheduler is not None:
            self.scheduler.close()

    def _pass_on(self, request: InferRequest, scheduler: Scheduler) -> None:
        key = (request.heads, request.outputs)
        form = self._forms.get(key)
        if form is None:
            form = check_form(self._model, scheduler.session, self._max_rows, *key)
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            if len(request.outputs) <= len(form.outputs):
                self._forms[key] = form
        request.form = form
        if form.order is not None:
            request.heads = tuple(request.heads[place] for place in form.order)
            request.datas = [request.datas[place] for place in form.order]
        scheduler.enqueue(request)
