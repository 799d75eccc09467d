"""Optional OpenTelemetry traces. A front end notes when things happened; `spans` turns that into a trace afterwards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from corepin.errors import ConfigError, quote


@dataclass(frozen=True)
class Attempt:
    """One run of a request on a worker."""

    backend: str
    started: float
    ended: float
    rows: int
    """Of the whole batch."""
    failure: str | None


@dataclass(frozen=True)
class Timeline:
    """A request that has ended. Times are on the monotonic clock."""

    protocol: str
    model: str
    """Empty if the server has no such model."""
    version: str
    request_id: str
    traceparent: str
    """As the caller sent it, so it may be empty or malformed."""
    code: str
    arrived: float
    queued: float
    """0 if it never was."""
    ended: float
    attempts: Sequence[Attempt]
    fallback_reason: str | None


class Tracer(Protocol):
    def record(self, timeline: Timeline) -> None:
        """Never waits for the collector."""

    def close(self) -> None:
        """Sends what is left, giving up after a moment."""


def otlp_protocol(environment: Mapping[str, str]) -> str | None:
    """How the standard variables say to export traces, or None if they ask for none."""

    def setting(name: str) -> str:
        general = environment.get(f"OTEL_EXPORTER_OTLP_{name}", "")
        return (environment.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general).strip()

    disabled = environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if not setting("ENDPOINT") or disabled or environment.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none":
        return None
    # SDKs disagree on the default, so people set up either kind without naming it. 4317 is OTLP's port for gRPC.
    protocol = setting("PROTOCOL") or ("grpc" if setting("ENDPOINT").rstrip("/").endswith(":4317") else "http/protobuf")
    if protocol not in ("grpc", "http/protobuf"):
        raise ConfigError(f'OTEL_EXPORTER_OTLP_PROTOCOL is {quote(protocol)}; expected "grpc" or "http/protobuf"')
    return protocol
