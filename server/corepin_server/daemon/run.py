"""The daemon from start to stop."""

from __future__ import annotations

import asyncio
import logging
import signal
from contextlib import suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from corepin.cpu import detect_machine
from corepin.errors import CorepinError
from corepin_server.access import check_tls, read_access
from corepin_server.daemon import ports
from corepin_server.daemon.banner import banner
from corepin_server.daemon.fleet import Fleet, chosen_front_ends
from corepin_server.daemon.front_end import Assignment
from corepin_server.ipc.forks import Forks
from corepin_server.options import ServeOptions
from corepin_server.rest.server import HttpServer
from corepin_server.supervisor.catalog import Catalog
from corepin_server.supervisor.context import Context
from corepin_server.supervisor.supervisor import Supervisor
from corepin_server.tasks import spawn

log = logging.getLogger("corepin")


class Daemon:
    """Whatever the operator got wrong raises a CorepinError, as early as it can be known."""

    def __init__(self, options: ServeOptions, forks: Forks) -> None:
        catalog = Catalog(options)
        catalog.check_local()
        access = read_access(options)
        check_tls(options)
        self._options, self._machine = options, detect_machine(options.cpus)
        count = options.frontends or chosen_front_ends(self._machine.budget)
        listeners = ports.listen(options.host, options.http_port, "--http-port", count)
        metrics = ports.listen(options.host, options.metrics_port, "--metrics-port")[0]
        grpc_address = ports.free_port(options.host, options.grpc_port, "--grpc-port")
        self._addresses = {
            "http": ports.address_of(listeners[0]),
            "grpc": grpc_address,
            "metrics": ports.address_of(metrics),
        }
        context = Context(options, self._machine, forks)
        self._supervisor = Supervisor(context, catalog)
        helpers = max(1, self._machine.budget // (2 * count))
        assignments = [Assignment(options, access, each, grpc_address, helpers) for each in listeners]
        self._fleet = Fleet(context, self._supervisor, assignments)
        # Health is here too because a kubelet has no client certificate to show to the REST port.
        routes = [
            Route("/metrics", self._scrape),
            *(Route(f"/v2/health/{each}", self._health) for each in ("live", "ready")),
        ]
        self._metrics = HttpServer(Starlette(routes=routes), metrics, ports.connection_limits().metrics)
        self._signals: asyncio.Queue[None] = asyncio.Queue()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._signals.put_nowait, None)
        try:
            await self._until_signal(self._start_and_serve())
            # A second signal ends the wait for accepted work.
            await self._until_signal(self._drain())
        finally:
            await self._supervisor.close()
            self._fleet.kill()

    async def _until_signal(self, work: Any) -> None:
        task, signalled = asyncio.ensure_future(work), spawn(self._signals.get())
        await asyncio.wait([task, signalled], return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        if task.done():
            task.result()
        task.cancel()

    async def _start_and_serve(self) -> None:
        await self._metrics.start()
        await self._fleet.start()
        broken = await self._supervisor.start()
        for name, trouble in broken.items():
            log.error('model "%s" cannot be loaded: %s', name, trouble, extra={"model": name})
        sessions, example = await self._supervisor.sessions(), None
        if name := next((row["model"] for row in sessions if row["state"] == "ready"), ""):
            with suppress(CorepinError, IndexError):
                example = name, await self._fleet.members[0].example_request(name)
        ready = self._supervisor.repository.ready
        print(banner(self._options, self._machine, self._addresses, sessions, example, ready), flush=True)
        await asyncio.Event().wait()

    async def _drain(self) -> None:
        delay = self._options.shutdown_delay
        log.info("stopping: no longer ready%s", f", and accepting requests for {delay:g} s more" if delay else "")
        await self._supervisor.repository.stop()
        await self._fleet.retire_connections()
        await asyncio.sleep(delay)
        await self._fleet.stop()

    async def _health(self, request: Request) -> Response:
        ready = self._supervisor.repository.ready
        return JSONResponse({"live": True, "ready": ready}, 200 if ready or request.url.path.endswith("live") else 503)

    async def _scrape(self, _: Request) -> Response:
        snapshot = await self._supervisor.metrics()
        return Response(await asyncio.to_thread(snapshot.exposition), media_type=CONTENT_TYPE_PLAIN_0_0_4)
