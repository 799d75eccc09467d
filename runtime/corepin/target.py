"""A backend with its settings, and loading a model on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from corepin.cache import Cache
from corepin.cpu import Placement
from corepin.datatype import Array
from corepin.delegates.network import PartitionedNetwork
from corepin.engines import Backend, LoadOptions, Network, Runner, get_engine, is_exact
from corepin.errors import BackendUnavailableError, CorepinError, InvalidInputError, LoadError, RunError
from corepin.guard import Guard, check_indices
from corepin.model_file import ModelFile
from corepin.schedule import BackendConfig, Delegate, ForwardType, Level, ScheduleConfig


@dataclass(frozen=True)
class Target:
    backend: Backend
    config: BackendConfig = field(default_factory=BackendConfig)
    delegates: tuple[Delegate, ...] = ()
    """`backend` runs the nodes that these leave."""
    python_only: bool = False
    """Keeps on `backend` the runs that users' code hands to other backends, as the reference must."""
    busiest: Backend | None = field(default=None, compare=False)
    """Of a model that is split: the backend that does most of the work, which is the one that responses name."""

    def __str__(self) -> str:
        return str(self.busiest or self.backend)

    @property
    def title(self) -> str:
        """For messages, in which a split model and its backup would otherwise read the same."""
        return f"{self.backend} with delegates" if self.delegates else str(self.backend)


def reference_target(model: ModelFile, schedule: ScheduleConfig) -> Target:
    low = schedule.backend_config.precision is Level.LOW
    config = (schedule.with_precision(Level.NORMAL) if low else schedule).backend_config
    return Target(Backend(model.reference_engine, ForwardType.CPU), config)


def load_options(schedule: ScheduleConfig, placement: Placement, threads: int, cache: Cache) -> LoadOptions:
    return LoadOptions(
        num_threads=threads,
        lanes=len(placement.lanes),
        mode=schedule.mode,
        cpu_bind_mode=placement.bind_mode,
        spin=bool(placement.reserved) or schedule.backend_config.power is Level.HIGH,
        save_tensors=schedule.save_tensors,
        cache=cache,
    )


def load_target(model: ModelFile, target: Target, options: LoadOptions) -> Network:
    if not target.delegates and (is_exact(target.backend) or not model.is_onnx):
        return load_whole(model, target, options)
    from corepin.delegates.loading import load_partitioned

    return load_partitioned(model, target, options)


def load_whole(model: ModelFile, target: Target, options: LoadOptions) -> Network:
    engine, wanted = get_engine(target.backend.engine), target.backend.type
    if reason := engine.why_unavailable(wanted):
        raise BackendUnavailableError(f"{target} is unavailable: {reason}")
    network = engine.load(model, replace(options, type=wanted, backend_config=target.config))
    if network.ran_on is not wanted:
        raise LoadError(f"{target} moved the model to {network.ran_on}")
    return network


def standing_in(network: Network, runner: Runner) -> Runner:
    """For every target but the reference, which alone may blame the caller."""
    # Partitions have guards of their own. A native file cannot be cut, so it is guarded whole.
    guarded = runner if isinstance(network, PartitionedNetwork) else Guard().around(runner)

    def run(inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        try:
            return guarded(inputs, outputs)
        except InvalidInputError:
            # The text is dropped, since users' code may quote the request.
            raise RunError("it refuses these inputs") from None

    return run


def naming_bad_indices(runner: Runner, bounds: Mapping[str, tuple[int, int]]) -> Runner:
    def run(inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        try:
            return runner(inputs, outputs)
        except CorepinError:
            check_indices(bounds, inputs)
            raise

    return run if bounds else runner
