"""The control link: objects to and from another process on an event loop, and calls to an object there."""

from __future__ import annotations

import asyncio
import itertools
import logging
import socket
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from corepin.errors import CorepinError
from corepin_server.errors import UnavailableError, UndeliveredError
from corepin_server.ipc.parcel import Parcel, UnreadableError, receive_object
from corepin_server.tasks import spawn

Loss = UndeliveredError | UnreadableError
_RESEND_SECONDS = 0.1
_MOST_RESENDS = 100
_READS_PER_TURN = 64
_INTERNAL = "internal error; the server's log has the details"

log = logging.getLogger("corepin")


class ControlLink:
    """Never blocks, and keeps the order. Each object sent reaches the other end's `on_object`, or else its `on_loss`.

    It owns the socket. `on_end` is called once, when either end closes.
    """

    def __init__(
        self,
        channel: socket.socket,
        on_object: Callable[[Any], None],
        on_loss: Callable[[Loss], None],
        on_end: Callable[[], None],
    ) -> None:
        self._channel, self._on_object, self._on_loss, self._on_end = channel, on_object, on_loss, on_end
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[Parcel] = deque()
        self._loop.add_reader(channel.fileno(), self._read)

    def send(self, value: object, label: int = 0) -> None:
        """Pickles at once, so `value` may change afterwards. Raises only what pickling raises."""
        self._unsent.append(Parcel(value, label))
        if len(self._unsent) == 1:
            self._write()

    def close(self) -> None:
        if self._channel.fileno() < 0:
            return
        self._loop.remove_reader(self._channel.fileno())
        self._loop.remove_writer(self._channel.fileno())
        self._channel.close()
        self._drop_unsent()
        self._on_end()

    def _write(self) -> None:
        if self._channel.fileno() < 0:
            self._drop_unsent()
            return
        self._loop.remove_writer(self._channel.fileno())
        try:
            while self._unsent:
                self._unsent[0].send(self._channel, socket.MSG_DONTWAIT)
                self._unsent.popleft().close()
        except BlockingIOError:
            self._loop.add_writer(self._channel.fileno(), self._write)
        except ConnectionError:
            # `_read` ends the link, once it has read the other end's last words.
            self._drop_unsent()
        except OSError:
            # The kernel is short of memory. The socket stays writable, and would spin the loop.
            self._loop.call_later(_RESEND_SECONDS, self._write)

    def _drop_unsent(self) -> None:
        while self._unsent:
            self._unsent.popleft().close()

    def _read(self) -> None:
        for _ in range(_READS_PER_TURN):
            try:
                value = receive_object(self._channel, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except (UndeliveredError, UnreadableError) as loss:
                self._on_loss(loss)
            except (EOFError, OSError):
                self.close()
                return
            else:
                self._on_object(value)


class Peer:
    """Stands in for the object at the other end: `await peer.method(args)`. `local` answers that end's calls.

    A call raises UnavailableError once the link has ended. Whoever finds that the other end hangs must `hang_up`.
    """

    def __init__(self, channel: socket.socket) -> None:
        self.local: object = None
        self.closed = asyncio.Event()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count(1)
        self._link = ControlLink(channel, self._on_object, self._on_loss, self._on_end)

    def hang_up(self) -> None:
        self._link.close()

    def __getattr__(self, method: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        if method.startswith("_"):
            raise AttributeError(method)

        async def call(*args: Any) -> Any:
            for _ in range(_MOST_RESENDS):
                if self.closed.is_set():
                    break
                number = next(self._numbers)
                self._link.send((number, method, args), label=number)
                self._calls[number] = answer = asyncio.get_running_loop().create_future()
                try:
                    return await answer
                except UndeliveredError as error:
                    if error.label != number:
                        raise
                # The call itself was lost, so it has not run. Without it a front end could keep a stale model.
                await asyncio.sleep(_RESEND_SECONDS)
            else:
                log.error("giving up on a process that %s cannot reach, for lack of memory or file descriptors", method)
                self.hang_up()
            raise UnavailableError("the server is stopping")

        return call

    def _on_object(self, received: tuple[int, str | None, Any]) -> None:
        number, method, payload = received
        if method is None:
            self._settle(number, payload)
        else:
            spawn(self._answer(number, method, payload))

    def _on_loss(self, loss: Loss) -> None:
        """A call is labelled with its number, and its result with the negative."""
        if isinstance(loss, UnreadableError):
            log.error("%s", loss, exc_info=loss.__cause__)
        if loss.label > 0:
            self._reply(loss.label, loss)
        else:
            self._settle(-loss.label, loss)

    def _on_end(self) -> None:
        self.closed.set()
        for number in list(self._calls):
            self._settle(number, UnavailableError("the server is stopping"))

    def _settle(self, number: int, result: object) -> None:
        if (answer := self._calls.pop(number)).done():
            return
        if isinstance(result, CorepinError):
            answer.set_exception(result)
        else:
            answer.set_result(result)

    def _reply(self, number: int, result: object) -> None:
        try:
            self._link.send((number, None, result), label=-number)
        except Exception:
            log.exception("a result cannot be sent to another process")
            self._link.send((number, None, CorepinError(_INTERNAL)), label=-number)

    async def _answer(self, number: int, method: str, args: tuple[Any, ...]) -> None:
        result: object = CorepinError(_INTERNAL)
        try:
            result = await getattr(self.local, method)(*args)
        except CorepinError as error:
            result = error
        except (Exception, asyncio.CancelledError):
            # A method that waits for a cancelled task ends so, and its caller must still be answered.
            log.exception("%s failed", method)
        self._reply(number, result)
