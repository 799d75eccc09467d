"""Taking the ports before anything slow begins, so that a busy one is reported at once."""

from __future__ import annotations

import os
import resource
import socket
from typing import NamedTuple

from corepin.errors import ConfigError

_OWN_DESCRIPTORS = 64


class ConnectionLimits(NamedTuple):
    rest: int
    grpc: int
    metrics: int


def connection_limits() -> ConnectionLimits:
    """For this process. Over a fifth of its descriptors stay free for workers, loads and large tensors."""
    room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OWN_DESCRIPTORS
    return ConnectionLimits(*(max(4, room // share) for share in (2, 4, 32)))


def listen(host: str, port: int, flag: str, copies: int = 1) -> list[socket.socket]:
    """Sockets that listen on one port; the kernel spreads connections over them."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        both = family == socket.AF_INET6 and address[0] == "::"
        # Without SO_REUSEPORT first, or a second daemon would silently share the port with this one.
        alone = socket.create_server(address, family=family, backlog=4096, dualstack_ipv6=both)
        if copies == 1:
            return [alone]
        with alone:
            address = alone.getsockname()
        return [
            socket.create_server(address, family=family, backlog=4096, dualstack_ipv6=both, reuse_port=True)
            for _ in range(copies)
        ]
    except socket.gaierror as error:
        raise ConfigError(f"cannot listen on {host!r}: {error.strerror}; choose another --host") from None
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno else str(error)
        raise ConfigError(f"cannot listen on {join_address(host, port)}: {cause}; choose another {flag}") from None


def free_port(host: str, port: int, flag: str) -> str:
    """The address for gRPC, which opens its own socket."""
    with listen(host, port, flag)[0] as probe:
        return address_of(probe)


def address_of(listener: socket.socket) -> str:
    return join_address(*listener.getsockname()[:2])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
