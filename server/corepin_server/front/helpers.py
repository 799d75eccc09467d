"""Processes that take CPU-heavy codec work, such as a large JSON body, off a front end's event loop."""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, TypeVar

from corepin.errors import CorepinError
from corepin_server.errors import CancelledError, OverloadedError, UnavailableError, UndeliveredError
from corepin_server.front.channel import Channel
from corepin_server.ipc.contract import Control
from corepin_server.protocol.request import InferRequest
from corepin_server.tasks import spawn

T = TypeVar("T")
INLINE_BYTES = 256 * 1024
"""Decoding or encoding more than this would hold the event loop for over a millisecond or two."""
_TRIES = 2


class _Call:
    def __init__(self, request: InferRequest, job: tuple[Any, ...]) -> None:
        self.request, self.job = request, job
        self.answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.tries = 0

    def settle(self, result: Any) -> None:
        if self.answer.done():
            return
        if isinstance(result, CorepinError):
            self.answer.set_exception(result)
        else:
            self.answer.set_result(result)


class Helpers:
    """Starts a helper when all that it has are busy, up to `most`."""

    def __init__(self, control: Control, most: int, spare_bytes: int) -> None:
        self._control, self._most, self._spare_bytes = control, most, spare_bytes
        self._channels: list[Channel[_Call]] = []
        self._waiting: defaultdict[str, deque[_Call]] = defaultdict(deque)
        self._starting = False

    async def decode(self, request: InferRequest, function: Callable[..., T], *args: Any) -> T:
        """Like `call`, for a request whose bytes no queue counts yet."""
        if (size := request.size) > self._spare_bytes:
            raise OverloadedError("too many large requests are being decoded; try again later")
        self._spare_bytes -= size
        try:
            return await self.call(request, function, *args)
        finally:
            self._spare_bytes += size

    async def call(self, request: InferRequest, function: Callable[..., T], *args: Any) -> T:
        """Skipped, with a CancelledError, if `request` ends while the call waits for its turn."""
        call = _Call(request, (function, *args))
        self._waiting[request.model].append(call)
        self._dispatch()
        result: T = await call.answer
        return result

    def _next(self) -> _Call:
        """Models take turns, so that one with a backlog holds up no other."""
        line = self._waiting.pop(model := next(iter(self._waiting)))
        call = line.popleft()
        if line:
            self._waiting[model] = line
        return call

    def _dispatch(self) -> None:
        while self._waiting:
            channel = min(self._channels, key=lambda each: len(each.in_flight), default=None)
            if (channel is None or channel.in_flight) and len(self._channels) < self._most and not self._starting:
                self._starting = True
                spawn(self._start())
            if channel is None or not channel.free:
                return
            call = self._next()
            if call.request.done:
                call.settle(CancelledError("the caller has gone"))
                continue
            try:
                channel.send([call], [call.job])
            except UndeliveredError as error:
                call.settle(error)

    async def _start(self) -> None:
        try:
            link = await self._control.start_helper()
            channel = Channel(link, self._control, self._on_reply, self._on_lost, self._on_undelivered)
            self._channels.append(channel)
            await channel.greeted.wait()
        except (CorepinError, OSError) as error:
            while self._waiting and not self._channels:
                self._next().settle(UnavailableError(f"cannot start a decoder: {error}"))
            await asyncio.sleep(0.1)
        self._starting = False
        self._dispatch()

    def _on_reply(self, calls: list[_Call], started: float, ended: float, results: list[Any]) -> None:
        calls[0].settle(results[0])
        self._dispatch()

    def _on_undelivered(self, calls: list[_Call], started: float) -> None:
        calls[0].settle(UndeliveredError())
        self._dispatch()

    def _on_lost(self, channel: Channel[_Call], batches: list[tuple[list[_Call], float]]) -> None:
        self._channels.remove(channel)
        for (call,), started in batches:
            call.tries += bool(started)
            if call.tries > _TRIES:
                call.settle(CorepinError("the decoder died on this request every time"))
            else:
                self._waiting[call.request.model].appendleft(call)
        self._dispatch()
