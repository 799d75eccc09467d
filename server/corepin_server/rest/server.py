"""Running an ASGI app on uvicorn, inside our own event loop and under our own signal handling."""

from __future__ import annotations

import asyncio
import fcntl
import logging
import socket
import ssl
import termios
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

import uvicorn

from corepin_server.errors import UnavailableError
from corepin_server.options import ServeOptions
from corepin_server.rest.connection import PATIENCE_SECONDS, Connection, last_response
from corepin_server.rest.infer import Service
from corepin_server.tasks import spawn

_IDLE_SECONDS = 1.0
_WARN_EVERY_SECONDS = 60.0

log = logging.getLogger("corepin")


class HttpServer:
    """Holds at most `most` connections. It accepts them itself: uvicorn sees none until its TLS handshake ends."""

    def __init__(
        self,
        app: Callable[..., Any],
        listener: socket.socket,
        most: int,
        protocol: type[Connection] = Connection,
        **settings: Any,
    ) -> None:
        self._config = config = uvicorn.Config(
            app,
            http=protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            **settings,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)
        self._listener, self._most, self._protocol = listener, most, protocol
        self._pacer: asyncio.Task[None] | None = None
        self._sockets: dict[Connection, socket.socket] = {}
        self._newcomers: OrderedDict[Connection, None] = OrderedDict()
        """In order of arrival, from the oldest that may not have made a request yet."""
        self._idle: list[Connection] = []
        """The longest idle last. Only kept up while room is short."""
        self._warn_at = 0.0

    async def start(self) -> None:
        await self._server.startup([])
        self._listener.setblocking(False)
        self._listen()
        self._pacer = spawn(self._check_pace_forever())

    def retire_connections(self) -> None:
        """Each connection closes after its next response, so that clients move to another replica."""
        self._server.server_state.lame_duck = True
        for connection in self._server.server_state.connections:
            connection.retire(within=0)

    async def stop(self) -> None:
        """Returns once every request that was accepted is answered."""
        self.retire_connections()
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        await self._server.shutdown([self._listener])
        if self._pacer is not None:
            self._pacer.cancel()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            # Something else has used up the descriptors. The listener stays readable, and would spin the loop.
            self._make_room()
            asyncio.get_running_loop().remove_reader(self._listener.fileno())
            asyncio.get_running_loop().call_later(0.01, self._listen)
            return
        if len(self._sockets) >= self._most and not self._make_room():
            with client:
                self._refuse(client)
            return
        connection = self._protocol(self._config, self._server.server_state, self._server.lifespan.state)
        connection.on_closed = self._forget
        self._sockets[connection], self._newcomers[connection] = client, None
        spawn(self._open(connection, client))

    async def _open(self, connection: Connection, client: socket.socket) -> None:
        tls = self._config.ssl
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, client, ssl=tls, ssl_handshake_timeout=PATIENCE_SECONDS if tls else None
            )
        except OSError:
            self._forget(connection)
        if self._listener.fileno() < 0 and connection in self._sockets:
            connection.shutdown()

    def _forget(self, connection: Connection) -> None:
        self._sockets.pop(connection, None)
        self._newcomers.pop(connection, None)

    def _make_room(self) -> bool:
        """Closes a connection that has been silent while many others came, or else the longest idle one."""
        now = monotonic()
        if now >= self._warn_at:
            self._warn_at = now + _WARN_EVERY_SECONDS
            problem = "port %d is full, with %d connections: closing idle ones or refusing new ones; raise `ulimit -Hn`"
            log.warning(problem, self._listener.getsockname()[1], len(self._sockets))
        while len(self._newcomers) > max(1, self._most // 4):
            connection, _ = self._newcomers.popitem(last=False)
            if connection.cycle is None and self._evict(connection):
                return True
        while self._idle:
            connection = self._idle.pop()
            if 0 < connection.idle_since() <= now - _IDLE_SECONDS and self._evict(connection):
                return True
        return False

    def _evict(self, connection: Connection) -> bool:
        client = self._sockets.get(connection)
        if client is None or client.fileno() < 0 or _has_bytes_in_transit(client):
            return False
        if connection.cycle is None:
            self._refuse(client)
        # Its transport then closes as if the client had, at any stage of TLS too.
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)
        self._forget(connection)
        return True

    def _refuse(self, client: socket.socket) -> None:
        if self._config.ssl is None:
            error = UnavailableError(f"the server has {self._most} connections open, its limit; try again later")
            with suppress(OSError):
                client.send(last_response(error), socket.MSG_DONTWAIT)

    async def _check_pace_forever(self) -> None:
        while True:
            await asyncio.sleep(1)
            now = monotonic()
            for connection in list(self._server.server_state.connections):
                if isinstance(connection, Connection):
                    connection.check_pace(now)
            crowd = self._sockets if 2 * len(self._sockets) > self._most or now < self._warn_at else ()
            self._idle = sorted(filter(Connection.idle_since, crowd), key=Connection.idle_since, reverse=True)


def _has_bytes_in_transit(client: socket.socket) -> bool:
    return any(any(fcntl.ioctl(client, queue, bytes(4))) for queue in (termios.FIONREAD, termios.TIOCOUTQ))


def rest_server(
    app: Callable[..., Any], service: Service, listener: socket.socket, most: int, options: ServeOptions
) -> HttpServer:
    return HttpServer(
        app,
        listener,
        most,
        type("Connection", (Connection,), {"service": service}),
        ssl_certfile=options.tls_cert,
        ssl_keyfile=options.tls_key,
        ssl_ca_certs=options.tls_client_ca and str(options.tls_client_ca),
        ssl_cert_reqs=ssl.CERT_REQUIRED if options.tls_client_ca else ssl.CERT_NONE,
    )
