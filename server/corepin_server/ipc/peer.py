"""Calling an object's async methods from another process, in both directions over one socket."""

from __future__ import annotations

import asyncio
import itertools
import logging
import queue
import socket
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from corepin.errors import CorepinError
from corepin_server.errors import UnavailableError, UndeliveredError
from corepin_server.ipc.messages import receive_object, send_object
from corepin_server.tasks import spawn

_RESEND_SECONDS = 0.1

log = logging.getLogger("corepin")


class Peer:
    """Stands in for the object at the other end: `await peer.method(args)`. `local` answers that end's calls."""

    def __init__(self, channel: socket.socket) -> None:
        self.local: object = None
        self.closed = asyncio.Event()
        self._channel = channel
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count(1)
        self._outbox: queue.SimpleQueue[tuple[int, str | None, object] | None] = queue.SimpleQueue()
        asyncio.get_running_loop().add_reader(channel.fileno(), self._read)
        # Sending on the loop would deadlock two processes whose socket buffers are both full.
        threading.Thread(target=self._write, name="corepin-peer", daemon=True).start()

    def __getattr__(self, method: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        if method.startswith("_"):
            raise AttributeError(method)

        async def call(*args: Any) -> Any:
            while not self.closed.is_set():
                number = next(self._numbers)
                self._calls[number] = answer = asyncio.get_running_loop().create_future()
                self._outbox.put((number, method, args))
                try:
                    return await answer
                except UndeliveredError as error:
                    if error.label != number:
                        raise
                # The call itself was lost, so it has not run. Without it a front end could keep a stale model.
                await asyncio.sleep(_RESEND_SECONDS)
            raise UnavailableError("the server is stopping")

        return call

    def _write(self) -> None:
        with self._channel:
            while (message := self._outbox.get()) is not None:
                number, method, _ = message
                with suppress(OSError):
                    send_object(self._channel, message, label=number if method else -number)

    def _read(self) -> None:
        try:
            number, method, payload = receive_object(self._channel)
        except UndeliveredError as error:
            if error.label > 0:
                self._outbox.put((error.label, None, error))
            else:
                self._settle(-error.label, error)
            return
        except EOFError:
            asyncio.get_running_loop().remove_reader(self._channel.fileno())
            self.closed.set()
            self._outbox.put(None)
            for number in list(self._calls):
                self._settle(number, UnavailableError("the server is stopping"))
            return
        if method is None:
            self._settle(number, payload)
        else:
            spawn(self._answer(number, method, payload))

    def _settle(self, number: int, result: object) -> None:
        if (answer := self._calls.pop(number)).done():
            return
        if isinstance(result, CorepinError):
            answer.set_exception(result)
        else:
            answer.set_result(result)

    async def _answer(self, number: int, method: str, args: tuple[Any, ...]) -> None:
        try:
            result = await getattr(self.local, method)(*args)
        except CorepinError as error:
            result = error
        except Exception:
            log.exception("%s failed", method)
            result = CorepinError("internal error; the server's log has the details")
        self._outbox.put((number, None, result))
