"""One front end: a router behind a REST server and a gRPC server, in this process or in one of its own."""

from __future__ import annotations

import asyncio
import gc
import os
import signal
import socket
import sys
from dataclasses import dataclass
from typing import Any, cast

import uvloop

from corepin.heap import keep_heap
from corepin.process import die_with_parent
from corepin_server.access import Access
from corepin_server.daemon.ports import connection_limits
from corepin_server.front import queries
from corepin_server.front.helpers import Helpers
from corepin_server.front.router import Router
from corepin_server.grpc.server import GrpcServer
from corepin_server.ipc.contract import Control
from corepin_server.ipc.messages import receive_object
from corepin_server.ipc.peer import Peer
from corepin_server.options import ServeOptions
from corepin_server.protocol.request import InferRequest
from corepin_server.rest.app import create_app
from corepin_server.rest.infer import Service
from corepin_server.rest.server import rest_server
from corepin_server.telemetry.logs import set_up_logging
from corepin_server.telemetry.tracing import start_tracing


@dataclass(frozen=True)
class Assignment:
    options: ServeOptions
    access: Access
    listener: socket.socket
    grpc_address: str
    helpers: int


class FrontEndServers(Router):
    """The router, with the calls by which the daemon starts and stops its servers."""

    def __init__(self, control: Control, assignment: Assignment) -> None:
        super().__init__(control, assignment.options)
        self._assignment = assignment

    async def start(self) -> None:
        given, options = self._assignment, self.options
        InferRequest.tracer = start_tracing()
        spare_bytes = max(options.max_queue_bytes, 2 * options.max_request_bytes)
        keep_heap(32 * 2**20)
        helpers = Helpers(self.control, given.helpers, spare_bytes)
        service = Service(self, given.access, helpers, options.max_request_bytes, spare_bytes)
        limits = connection_limits()
        self._http = rest_server(create_app(service), service, given.listener, limits.rest, options)
        self._grpc = GrpcServer(self, given.access, helpers, given.grpc_address, limits.grpc)
        await self._grpc.start()
        await self._http.start()
        # Requests leave no cycles, so collections would only walk what start-up made, again and again.
        gc.freeze()
        gc.set_threshold(20_000)

    async def example_request(self, model: str) -> dict[str, Any]:
        return await queries.example_request(self, model)

    async def retire_connections(self) -> None:
        self._http.retire_connections()

    async def stop(self) -> None:
        await asyncio.gather(self._http.stop(), self._grpc.stop())
        if InferRequest.tracer is not None:
            await asyncio.to_thread(InferRequest.tracer.close)


def main() -> None:
    """A front end's own process. Its argument is the parent's pid; standard input is a socket to the supervisor."""
    die_with_parent(int(sys.argv[1]))
    # The supervisor orders the shutdown.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    set_up_logging()
    channel = socket.socket(fileno=os.dup(0))
    uvloop.run(_serve(channel, receive_object(channel)))


async def _serve(channel: socket.socket, assignment: Assignment) -> None:
    supervisor = Peer(channel)
    supervisor.local = FrontEndServers(cast(Control, supervisor), assignment)
    await supervisor.closed.wait()
    os._exit(0)
