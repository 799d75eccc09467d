"""uvicorn's HTTP connection, with a shortcut for infer requests and limits on slow senders.

An infer request is answered straight from the parser's callbacks, with no task, ASGI scope or middleware, which
together cost more than the rest of a small request. Every other request goes to the FastAPI app as usual, and so
does an infer request that is pipelined behind another.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from time import monotonic
from typing import Any, ClassVar
from urllib.parse import unquote

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from corepin.errors import CorepinError, InvalidInputError
from corepin_server.errors import CancelledError, SlowSenderError, TooLargeError
from corepin_server.ipc.mailbox import Data
from corepin_server.rest.infer import ExtraHeaders, HttpInfer, Service, error_response

MAX_HEAD_BYTES = 64 * 1024
KEEP_ALIVE_SECONDS = 650
"""Longer than the idle times of common proxies, the longest being Google Cloud's 600 s."""
PATIENCE_SECONDS = 20.0
"""For a request to arrive, or a response to be read, beyond what its size earns at the slowest rate."""
SLOWEST_BYTES_PER_SECOND = 16 * 1024

_INFER_PATH = re.compile(rb"/v2/models/([^/?]+)(?:/versions/([^/?]+))?/infer(?:\?.*)?")
_ONE_WRITE_BYTES = 32 * 1024


@lru_cache(maxsize=1024)
def _infer_route(url: bytes) -> tuple[str, str] | None:
    found = _INFER_PATH.fullmatch(url)
    return (unquote(found[1]), unquote(found[2] or b"")) if found else None


def last_response(error: CorepinError) -> bytes:
    status, headers, body = error_response(error)
    return _head(status, headers, len(body), False) + body


@lru_cache(maxsize=1024)
def _head(status: int, headers: ExtraHeaders, size: int, keep_alive: bool) -> bytes:
    fields = [*headers, (b"content-length", b"%d" % size), *([] if keep_alive else [(b"connection", b"close")])]
    return b"%b%b\r\n" % (STATUS_LINE[status], b"".join(b"%b: %b\r\n" % field for field in fields))


class _Shortcut:
    """Stands where uvicorn keeps its request cycle, with the fields that uvicorn reads and sets there."""

    response_complete = False
    response_started = False
    keep_alive = True


class Connection(HttpToolsProtocol):
    service: ClassVar[Service | None] = None
    """None on a port that has no infer route."""
    on_closed: Callable[[Connection], None]
    cycle: Any
    url: bytes
    _infer: HttpInfer | None = None
    """The shortcut's request that awaits its response."""
    _receiver: HttpInfer | None = None
    """The shortcut's request whose body is arriving, even if it has been refused."""
    _arriving_since = 0.0
    """0 between requests."""
    _arrived_bytes = 0
    _in_head = False
    _quiet_since = 0.0
    _unread = (0, 0.0)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._arriving_since = self._quiet_since = monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_closed(self)
        if type(self.cycle) is _Shortcut:
            self.cycle = None
        super().connection_lost(exc)
        if self._infer is not None:
            self._infer.give_up(CancelledError("the caller has gone"))

    def data_received(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._hang_up(InvalidInputError("the request is not valid HTTP/1.1"))
        if self._arriving_since:
            self._arrived_bytes += len(data)
            if self._in_head and self._arrived_bytes - len(data) > MAX_HEAD_BYTES:
                self._hang_up(TooLargeError(f"the request's headers are larger than {MAX_HEAD_BYTES} bytes"))

    def on_message_begin(self) -> None:
        self.url, self.headers, self.expect_100_continue = b"", [], False
        self._arriving_since, self._arrived_bytes, self._in_head = monotonic(), 0, True

    def on_headers_complete(self) -> None:
        parser = self.parser
        if parser.should_upgrade():
            return
        self._in_head = False
        free = (self.cycle is None or self.cycle.response_complete) and not self.flow.write_paused
        route = _infer_route(self.url) if free and len(self.url) < 1024 and parser.get_method() == b"POST" else None
        if route is None or self.service is None:
            request = self.url, self.headers, self.expect_100_continue
            super().on_message_begin()
            self.url, self.headers, self.expect_100_continue = request
            self.scope["headers"] = self.headers
            super().on_headers_complete()
            return
        self.cycle = self._shortcut = shortcut = _Shortcut()
        if not parser.should_keep_alive() or parser.get_http_version() != "1.1" or self.server_state.lame_duck:
            shortcut.keep_alive = False
        self._infer = self._receiver = infer = HttpInfer(self.service, self, *route)
        infer.begin(self.headers)
        if self.expect_100_continue:
            if infer.done:
                self.transport.close()
            else:
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        if self._receiver is not None:
            self._receiver.feed(body)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._in_head:
            return
        self._arriving_since = 0.0
        receiver = self._receiver
        if receiver is None:
            super().on_message_complete()
            return
        self._receiver = None
        if not receiver.done:
            receiver.finish()
        elif not self._shortcut.keep_alive:
            self.transport.close()

    def send_response(self, status: int, headers: ExtraHeaders, parts: Sequence[Data]) -> None:
        transport, shortcut = self.transport, self._shortcut
        self._infer, shortcut.response_complete = None, True
        if transport.is_closing():
            return
        first: Any = parts[0]
        if len(parts) == 1 and type(first) is bytes and len(first) < _ONE_WRITE_BYTES:
            transport.write(_head(status, headers, len(first), shortcut.keep_alive) + first)
        else:
            self._write(status, headers, parts, shortcut.keep_alive)
        # A refused body is read to its end first: closing on a sender resets it before it can read the refusal.
        if not shortcut.keep_alive and self._receiver is None:
            transport.close()
        self.on_response_complete()

    def on_response_complete(self) -> None:
        # uvicorn would set a keep-alive timer for every response; `check_pace` does that job once a second.
        self._quiet_since = monotonic()
        if self.flow.read_paused and not self.transport.is_closing():
            self.flow.resume_reading()
        if self.pipeline and not self.transport.is_closing():
            self._start_asgi_task(*self.pipeline.pop())

    def shutdown(self) -> None:
        if self._arriving_since and self._in_head:
            return
        if self._infer is not None and self.cycle is self._shortcut:
            self._shortcut.keep_alive = False
        else:
            super().shutdown()

    def idle_since(self) -> float:
        """0 during a request. The first one counts only once its headers are complete."""
        if self.cycle is None or (self.cycle.response_complete and not self._arriving_since):
            return self._quiet_since
        return 0.0

    def check_pace(self, now: float) -> None:
        """Called once a second."""
        unread = self.transport.get_write_buffer_size()
        if not unread or unread != self._unread[0]:
            self._unread = (unread, now)
        most_bytes = self.service.max_request_bytes if self.service else 0
        earned = min(self._arrived_bytes, most_bytes) / SLOWEST_BYTES_PER_SECOND
        refused = self.cycle is not None and self.cycle.response_complete and not self._in_head
        if now - self._unread[1] > PATIENCE_SECONDS:
            self.transport.abort()
        elif self._arriving_since and self._arrived_bytes and not self.flow.read_paused:
            if now - self._arriving_since > PATIENCE_SECONDS + (0 if refused else earned):
                problem = f"the request is arriving at less than {SLOWEST_BYTES_PER_SECOND} bytes a second"
                self._hang_up(SlowSenderError(problem))
        elif (self.cycle is None or self.cycle.response_complete) and now - self._quiet_since > KEEP_ALIVE_SECONDS:
            self.transport.close()

    def _write(self, status: int, headers: ExtraHeaders, parts: Sequence[Data], keep_alive: bool) -> None:
        views = [memoryview(part) for part in parts]
        size = sum([view.nbytes for view in views])
        pieces: list[bytes | memoryview] = [_head(status, headers, size, keep_alive), *filter(None, views)]
        if size < _ONE_WRITE_BYTES:
            self.transport.write(b"".join(pieces))
        else:
            self.transport.writelines(pieces)

    def _hang_up(self, error: CorepinError) -> None:
        if self._infer is not None and self._infer is self._receiver:
            self._shortcut.keep_alive = False
            self._infer.give_up(error)
        elif not self.transport.is_closing() and (
            self.cycle is None or (self.cycle.response_complete and self._in_head)
        ):
            self.transport.write(last_response(error))
        self.transport.close()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's HttpClient offers h2c on a request with a body. The parser stops there, so it is fed again without."""
        if self.parser.get_method() == b"CONNECT":
            self._hang_up(InvalidInputError("CONNECT is not supported"))
            return
        kept = (b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (self.parser.get_method(), self.url, b"".join(kept))
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(head + rest)
