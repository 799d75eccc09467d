"""What the supervisor, the front ends and the workers say to each other. All of it can cross a process."""

from __future__ import annotations

import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from corepin.cache import Cache
from corepin.cpu import Placement
from corepin.errors import CorepinError
from corepin.model import ModelFile
from corepin.planning.plan import Plan
from corepin.running.target import Target
from corepin.schedule import ScheduleConfig
from corepin.signature import Shape, Signature
from corepin_server.ipc.mailbox import Data
from corepin_server.repository import ModelVersion, TritonConfig, View
from corepin_server.telemetry.stats import ModelLabels, ModelStats

RawTensor = tuple[Shape, Data]
JobForm = tuple[tuple[Shape, ...], tuple[str, ...], tuple[int, ...]]
"""Input shapes in the model's order, output names, and for each output a class count (empty if none has one)."""
WireJob = tuple[JobForm, list[Data]]
JobResult = list[RawTensor] | CorepinError | None
"""None for a job that was withdrawn before it ran."""


@dataclass(frozen=True)
class WorkerSpec:
    model: ModelFile
    plan: Plan
    target: Target
    schedule: ScheduleConfig
    placement: Placement
    threads: int
    wide_threads: int
    cache: Cache
    triton: TritonConfig | None
    view: View | None
    samples: Path | None
    memory_growth: int
    max_response_bytes: int


class SessionKey(NamedTuple):
    generation: int
    """Names one load of one model version: a version whose files change gets a new one."""
    schedule: ScheduleConfig


@dataclass(frozen=True)
class SessionInfo:
    id: int
    plan: Plan
    view: View | None
    lanes: int

    @property
    def signature(self) -> Signature:
        """As clients see it."""
        return self.view.signature if self.view else self.plan.signature


@dataclass(frozen=True)
class Generation:
    id: int
    source: ModelVersion

    @property
    def labels(self) -> ModelLabels:
        return self.source.name, str(self.source.version)


@dataclass(frozen=True)
class ModelInfo:
    versions: dict[int, Generation] = field(default_factory=dict)
    refusal: CorepinError | None = None
    """The answer while there is no version."""


@dataclass(frozen=True)
class WorkerLink:
    pid: int
    lanes: int
    requests: socket.socket
    """The receiver closes it."""


@dataclass(frozen=True)
class Activity:
    pending: int = 0
    waiting: int = 0
    last_used: float = 0.0
    bypassing: bool = False
    partition_seconds: tuple[float, ...] = ()
    """The primary worker's running totals, as of its last reply."""


@dataclass(frozen=True)
class IndexRow:
    name: str
    version: str = ""
    state: str = ""
    reason: str = ""


class FrontEnd(Protocol):
    """What the supervisor asks of each front end."""

    async def publish(self, name: str, model: ModelInfo | None) -> None:
        """Route new requests for `name` to these versions."""

    async def set_ready(self, ready: bool) -> None: ...

    async def retire(self, session: int) -> None:
        """Send the session nothing new, and return once what it was given is answered."""

    async def reconnect(self, session: int, target: Target) -> None:
        """Move to the target's new worker, and return once the old one owes nothing."""

    async def activity(self) -> dict[int, Activity]:
        """By session."""

    async def stats(self) -> dict[ModelLabels, ModelStats]: ...


class Control(Protocol):
    """What a front end asks of the supervisor."""

    async def open_session(self, key: SessionKey) -> SessionInfo:
        """Loads it if need be. Raises SessionGoneError if the generation is no longer served."""

    async def connect(self, session: int, target: Target) -> WorkerLink:
        """Starts the worker if need be. Raises SessionGoneError, or why the worker cannot start."""

    async def check_worker(self, pid: int, running_seconds: float) -> None:
        """The worker has owed an answer for a while; end it if it hangs."""

    async def start_helper(self) -> WorkerLink: ...

    async def load(self, name: str) -> None: ...

    async def unload(self, name: str) -> None: ...

    async def index(self) -> list[IndexRow]: ...

    async def sessions(self) -> list[dict[str, Any]]: ...

    async def total_stats(self) -> dict[ModelLabels, ModelStats]: ...
