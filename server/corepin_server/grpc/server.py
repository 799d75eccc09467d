"""The gRPC server: inference, health and reflection."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from corepin.errors import ConfigError
from corepin_server.access import Access
from corepin_server.front.helpers import Helpers
from corepin_server.front.router import Router
from corepin_server.grpc.service import InferenceService
from corepin_server.options import ServeOptions
from corepin_server.proto import POOL, SERVICE
from corepin_server.tasks import spawn

_HEALTH = "grpc.health.v1.Health"
_LAST_WRITES_SECONDS = 2.0
_FOREVER = 2**31 - 1
_SERVERS = 16
"""A grpc.aio server takes one new call per trip through its polling thread and the event loop. Several on one port
split the connections, so that a trip brings many calls, which then share its wake-ups and a batch."""
_LEAST_CONNECTIONS = 64
"""For each server. It has its own limit, and the kernel spreads connections unevenly."""
_HANDSHAKE_SECONDS = 10
_IDLE_SECONDS = 60


class _Health:
    """Any service name gets the server's readiness, as in Triton."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def Check(self, _request: object, _context: object) -> Any:  # noqa: N802
        return health_pb2.HealthCheckResponse(status="SERVING" if self._router.ready else "NOT_SERVING")

    async def List(self, request: object, context: object) -> Any:  # noqa: N802
        return health_pb2.HealthListResponse(statuses={"": await self.Check(request, context)})

    async def Watch(self, request: object, context: object) -> AsyncIterator[Any]:  # noqa: N802
        while True:
            reported = self._router.ready
            yield await self.Check(request, context)
            while self._router.ready == reported:
                await asyncio.sleep(0.1)


class GrpcServer:
    def __init__(self, router: Router, access: Access, helpers: Helpers, address: str, most: int) -> None:
        self._service = InferenceService(router, access, helpers)
        for module in (health_pb2, reflection_pb2):
            POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        count = max(1, min(_SERVERS, most // _LEAST_CONNECTIONS))
        self._servers = [self._listening(router, address, most // count) for _ in range(count)]

    async def start(self) -> None:
        await asyncio.gather(*(server.start() for server in self._servers))

    async def stop(self) -> None:
        """Returns once every request that was accepted is answered. Streams that merely stay open are cut."""
        self._service.stopping = True
        stopping = {spawn(server.stop(_FOREVER)) for server in self._servers}
        quiet = 0.0
        while stopping and quiet < _LAST_WRITES_SECONDS:
            _, stopping = await asyncio.wait(stopping, timeout=0.05)
            quiet = 0.0 if self._service.unanswered else quiet + 0.05

    def _listening(self, router: Router, address: str, most: int) -> grpc.aio.Server:
        options = router.options
        server = grpc.aio.server(options=_channel_options(options, most))
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE.full_name, self._service.handlers())]
        )
        health_pb2_grpc.add_HealthServicer_to_server(_Health(router), server)
        reflection.enable_server_reflection([SERVICE.full_name, _HEALTH, reflection.SERVICE_NAME], server, POOL)
        try:
            if options.tls_cert and options.tls_key:
                authority = options.tls_client_ca.read_bytes() if options.tls_client_ca else None
                pairs = [(options.tls_key.read_bytes(), options.tls_cert.read_bytes())]
                server.add_secure_port(address, grpc.ssl_server_credentials(pairs, authority, bool(authority)))
            else:
                server.add_insecure_port(address)
        except RuntimeError:
            raise ConfigError(f"cannot listen for gRPC on {address}; choose another --grpc-port") from None
        return server


def _channel_options(options: ServeOptions, most_connections: int) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", min(options.max_request_bytes, _FOREVER)),
        ("grpc.max_send_message_length", -1),
        ("grpc.so_reuseport", 1),
        ("grpc.enable_channelz", 0),
        ("grpc.max_connection_age_ms", int(options.max_connection_age * 1000) or _FOREVER),
        # At the limit grpc only closes new connections, so unused ones must time out.
        ("grpc.max_allowed_incoming_connections", most_connections),
        ("grpc.server_handshake_timeout_ms", 1000 * _HANDSHAKE_SECONDS),
        ("grpc.max_connection_idle_ms", 1000 * _IDLE_SECONDS),
        # Clients and proxies that ping an idle connection would otherwise be cut off for it.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        # grpc cancels calls at random once a thousand wait for Python; our queues refuse with a reason instead.
        ("grpc.server.max_pending_requests", 20000),
        ("grpc.server.max_pending_requests_hard_limit", 30000),
    ]
