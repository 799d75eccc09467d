"""A backend with its settings, and loading a model on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from corepin.datatype import Array
from corepin.delegates.loading import load_partitioned
from corepin.delegates.network import PartitionedNetwork, Split
from corepin.engines import Backend, LoadOptions, Network, Runner, get_engine, is_exact, load_on
from corepin.errors import CorepinError, InvalidInputError, RunError
from corepin.guard import Guard
from corepin.model import ModelFile
from corepin.schedule import BackendConfig, Delegate, ForwardType, Level, ScheduleConfig
from corepin.signature import Bounds, check_indices


@dataclass(frozen=True)
class Target:
    backend: Backend
    config: BackendConfig = field(default_factory=BackendConfig)
    delegates: tuple[Delegate, ...] = ()
    python_only: bool = False
    busiest: Backend | None = field(default=None, compare=False)
    """Of a model that is split: the backend that does most of the work, which is the one that responses name."""

    def __str__(self) -> str:
        return str(self.busiest or self.backend)

    @property
    def split(self) -> Split:
        return Split(self.backend, self.delegates, self.python_only)

    @property
    def computes_in_thread(self) -> bool:
        """Whether no part of a run waits for a device, another process or users' code."""
        backends = (self.backend, *(Backend(each.engine, each.type) for each in self.delegates))
        return not any(each.python for each in self.delegates) and all(
            each.type is ForwardType.CPU and get_engine(each.engine).computes_in_thread for each in backends
        )

    @property
    def title(self) -> str:
        """For messages, in which a split model and its backup would otherwise read the same."""
        return f"{self.backend} with delegates" if self.delegates else str(self.backend)


class Route(Protocol):
    """The part of a plan that says where requests go."""

    @property
    def reference(self) -> Target: ...

    @property
    def primaries(self) -> tuple[Target, ...]: ...

    @property
    def backup(self) -> Target | None: ...

    @property
    def index_bounds(self) -> Bounds: ...


def reference_target(model: ModelFile, schedule: ScheduleConfig) -> Target:
    low = schedule.backend_config.precision is Level.LOW
    config = (schedule.with_precision(Level.NORMAL) if low else schedule).backend_config
    return Target(Backend(model.reference_engine, ForwardType.CPU), config)


def load_target(model: ModelFile, target: Target, options: LoadOptions) -> Network:
    options = replace(options, backend_config=target.config)
    if not target.delegates and (is_exact(target.backend) or not model.is_onnx):
        return load_on(target.backend, model, options)
    return load_partitioned(model, target.split, options)


def checked(network: Network, runner: Runner, is_reference: bool, bounds: Bounds) -> Runner:
    """Only the reference may blame the caller, and an engine's own error for a bad index names no input."""
    if is_reference and not bounds:
        return runner
    # Partitions have guards of their own. A native file cannot be cut, so it is guarded whole.
    guarded = runner if is_reference or isinstance(network, PartitionedNetwork) else Guard().around(runner)

    def run(inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        try:
            return guarded(inputs, outputs)
        except CorepinError as error:
            check_indices(bounds, inputs)
            if isinstance(error, InvalidInputError) and not is_reference:
                # The text is dropped, since users' code may quote the request.
                raise RunError("it refuses these inputs") from None
            raise

    return run
