"""What `corepin serve` was asked to do."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from corepin.cache import default_cache_dir
from corepin.names import NamedEnum
from corepin.schedule import EngineName

DEMO = Path(__file__).with_name("demo") / "digits"


class ControlMode(NamedEnum):
    NONE = "none"
    EXPLICIT = "explicit"
    POLL = "poll"


@dataclass(frozen=True)
class ServeOptions:
    sources: tuple[str, ...] = ()
    repositories: tuple[str, ...] = ()
    demo: bool = False
    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 8001
    metrics_port: int = 8002
    frontends: int | None = None
    cpus: int | None = None
    engine: EngineName = EngineName.AUTO
    request_overrides: bool = True
    shutdown_delay: float = 0.0
    control_mode: ControlMode = ControlMode.NONE
    load_models: tuple[str, ...] = ()
    poll_seconds: float = 15.0
    exit_on_error: bool = False
    strict_readiness: bool = True
    allow_remote_code: bool = False
    max_request_bytes: int = 64 * 2**20
    max_queue_size: int | None = None
    max_queue_bytes: int = 256 * 2**20
    memory_budget: int | None = None
    run_timeout: float = 60.0
    override_idle_seconds: float = 300.0
    """For a session that an override made, and for a backup's worker."""
    max_connection_age: float = 300.0
    cache_dir: Path = field(default_factory=default_cache_dir)
    api_key_file: Path | None = None
    admin_key_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
