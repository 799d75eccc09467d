"""The contract between corepin and an engine adapter."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from corepin.cache import Cache
from corepin.model import ModelFile
from corepin.schedule import BackendConfig, CpuBindMode, EngineName, ForwardType
from corepin.signature import Runner, Signature

ARM_HALF_FLOATS = frozenset({"asimdhp", "arm64"})
"""macOS lists no flags, only "arm64", and every Apple processor has the instructions."""


@dataclass(frozen=True)
class Backend:
    engine: EngineName
    type: ForwardType

    def __str__(self) -> str:
        return f"{self.engine}/{self.type}"


@dataclass(frozen=True)
class LoadOptions:
    type: ForwardType = ForwardType.CPU
    num_threads: int = 1
    lanes: int = 1
    """How many runners will work at the same time."""
    wide_threads: int = 0
    """Above 0, a network that is `Widening` will also be asked for one lane of that many threads."""
    mode: int = 0
    cpu_bind_mode: CpuBindMode = CpuBindMode.NO_BIND
    """For information: the caller pins threads, and an engine must not move them."""
    spin: bool = False
    """Whether the engine's threads may busy-wait during a run."""
    save_tensors: tuple[str, ...] = ()
    backend_config: BackendConfig = field(default_factory=BackendConfig)
    cache: Cache = field(default_factory=Cache)


class Network(Protocol):
    """A model loaded on one backend."""

    @property
    def signature(self) -> Signature:
        """For ONNX, the names, types and shapes that the file declares, then the saved tensors as outputs."""

    @property
    def ran_on(self) -> ForwardType:
        """The device that the engine says it uses, which may not be the one asked for."""

    def open_lane(self) -> Runner:
        """Called once per lane, one call at a time, on a thread that has the lane's affinity.

        Threads that the engine starts here inherit that affinity. Lanes share the weights where the engine can.
        """


@runtime_checkable
class Widening(Protocol):
    def open_wide_lane(self) -> Runner:
        """A further lane, of `LoadOptions.wide_threads`. Called last, on a thread that may use every lane's cores."""


@runtime_checkable
class Declaring(Protocol):
    """A network that runs users' code, which cannot be analysed and so speaks for itself."""

    @property
    def keeps_rows_apart(self) -> bool: ...

    @property
    def retry_safe(self) -> bool:
        """Whether running a request twice, or running a generated one, does no harm."""


class Engine(Protocol):
    """Importing an adapter is cheap: it imports its engine on first use."""

    @property
    def forward_types(self) -> tuple[ForwardType, ...]:
        """Every device that some build of the engine offers."""

    @property
    def formats(self) -> tuple[str, ...]:
        """File suffixes that it can load."""

    @property
    def exact(self) -> bool:
        """Whether on the CPU it keeps 64-bit types, propagates NaN and refuses an index out of range."""

    @property
    def operators(self) -> frozenset[str]:
        """What it may be given of an ONNX graph wherever it is not exact."""

    @property
    def computes_in_thread(self) -> bool:
        """Whether on the CPU a run never waits: all its work shows as the CPU time of the caller's process."""

    @property
    def runs_user_code(self) -> bool:
        """Whether a model is a program, which may read other files, keep state and take any time to load."""

    @property
    def half_float_flags(self) -> frozenset[str]:
        """The CPU flags with any of which `precision: low` makes it faster."""

    def version(self) -> str | None:
        """The installed version, or None, found without importing the engine."""

    def why_unavailable(self, forward_type: ForwardType) -> str | None:
        """None if the device is here and usable; otherwise the reason, with the cure if there is one."""

    def load(self, model: ModelFile, options: LoadOptions) -> Network:
        """Called on a thread that has the first lane's affinity. Raises LoadError."""
