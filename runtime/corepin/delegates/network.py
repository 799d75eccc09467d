"""Running partitions one after another on the caller's thread, so that they never compete for its cores."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from time import perf_counter

from corepin.cache import Cache
from corepin.datatype import Array
from corepin.engines import Backend, Network, Runner
from corepin.engines.base import Widening
from corepin.errors import CorepinError, InvalidInputError, LoadError, RefusedError, RunError, quote
from corepin.guard import DivertedError, Guard, Length
from corepin.model import ModelFile, open_model
from corepin.schedule import Delegate, EngineName, ForwardType
from corepin.signature import Signature, TensorSpec

PYTHON = Backend(EngineName.PYTHON, ForwardType.CPU)
CACHE_KIND = "partitions"
FILE = "partition.onnx"
_TIMED_RUNS = 3


@dataclass(frozen=True)
class Split:
    """How a model is to be divided."""

    rest: Backend
    """Runs the nodes that the delegates leave."""
    delegates: tuple[Delegate, ...] = ()
    python_only: bool = False
    """Keeps on `rest` the runs that users' code hands to other backends, as the reference must."""


@dataclass(frozen=True)
class PartitionInfo:
    """For people."""

    backend: str
    nodes: int
    """0 where the format does not tell."""
    seconds: float | None = None
    """For the typical input on one core, measured when the plan was made."""
    reason: str | None = None
    """Why these nodes are not on the backend that was to run them."""


@dataclass(frozen=True)
class Partition:
    backend: Backend
    nodes: int
    key: str | None
    """Of its file in the cache. A Python kernel has none."""
    guard: Guard | None = None
    """Every partition on an inexact backend has one."""
    work: int = 0
    reason: str | None = None

    @property
    def is_light(self) -> bool:
        """Lookups and the like, left to the reference, for which waking a thread costs more than it saves."""
        return self.reason is not None and not self.work

    def find_file(self, cache: Cache) -> ModelFile | None:
        entry = cache.find(CACHE_KIND, self.key) if self.key else None
        return open_model(entry / FILE) if entry else None


@dataclass(frozen=True)
class Division:
    signature: Signature
    partitions: tuple[Partition, ...]
    """In execution order."""
    lengths: tuple[Length, ...] = ()

    def busiest(self, otherwise: Backend) -> Backend:
        backends = dict.fromkeys([otherwise, *(each.backend for each in self.partitions)])
        return max(backends, key=lambda backend: sum(each.work for each in self.partitions if each.backend == backend))


@dataclass(frozen=True)
class Step:
    partition: int
    outputs: tuple[str, ...]
    frees: tuple[str, ...]
    """Tensors that nothing reads after this step."""


def steps_for(signatures: Sequence[Signature], wanted: Sequence[str]) -> list[Step]:
    """Only the partitions that `wanted` depends on."""
    needed, steps = set(wanted), []
    for index, signature in reversed(list(enumerate(signatures))):
        if outputs := tuple(name for name in signature.output_names if name in needed):
            steps.append(Step(index, outputs, tuple(name for name in signature.input_names if name not in needed)))
            needed.update(signature.input_names)
    return steps[::-1]


class PartitionedNetwork:
    def __init__(self, division: Division, networks: Sequence[Network], ran_on: ForwardType) -> None:
        self.division, self.signature, self.ran_on = division, division.signature, ran_on
        self._networks = networks
        self._steps = lru_cache(maxsize=64)(partial(steps_for, [each.signature for each in networks]))
        self._lane_seconds: list[list[float]] = []

    def partitions(self, run: Callable[[], object] | None = None) -> tuple[PartitionInfo, ...]:
        """With `run`, each has its best time over a few calls of that."""
        infos = [PartitionInfo(str(each.backend), each.nodes, None, each.reason) for each in self.division.partitions]
        laps: list[list[float]] = []
        while run and len(laps) < _TIMED_RUNS:
            before = self.partition_seconds()
            run()
            laps.append([end - start for start, end in zip(before, self.partition_seconds(), strict=True)])
        return tuple(replace(info, seconds=min(times, default=None)) for info, *times in zip(infos, *laps, strict=True))

    def partition_seconds(self) -> list[float]:
        """The time spent so far in each partition, over all lanes. Any thread may ask."""
        return [sum((lane[index] for lane in self._lane_seconds), 0.0) for index in range(len(self._networks))]

    def open_lane(self) -> Runner:
        return self._lane([network.open_lane() for network in self._networks])

    def open_wide_lane(self) -> Runner:
        openers = []
        for partition, network in zip(self.division.partitions, self._networks, strict=True):
            if partition.is_light:
                openers.append(network.open_lane)
            elif isinstance(network, Widening):
                openers.append(network.open_wide_lane)
            else:
                raise LoadError(f"{partition.backend} has no wide lane")
        return self._lane([opener() for opener in openers])

    def _lane(self, runners: list[Runner]) -> Runner:
        division, steps = self.division, self._steps
        partitions = division.partitions
        runners = [each.guard.around(run) if each.guard else run for each, run in zip(partitions, runners, strict=True)]
        # ONNX Runtime's int64 is NumPy's `longlong`, an equal dtype that OpenVINO refuses. A view copies nothing.
        feeds = [[(spec.name, spec.datatype.dtype) for spec in each.signature.inputs] for each in self._networks]
        # Anything else may be the caller's own input, or a buffer that a kernel fills again.
        made_by_engines = (network for each, network in zip(partitions, self._networks, strict=True) if each.key)
        fresh = {name for network in made_by_engines for name in network.signature.output_names}
        prefix = next((index for index, each in enumerate(partitions) if each.guard or not each.key), len(partitions))
        unproved = self._unproved_inputs()
        seconds = [0.0] * len(partitions)
        self._lane_seconds.append(seconds)

        def run(inputs: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
            for length in division.lengths:
                length.check(inputs)
            held = dict(inputs)
            for step in steps(tuple(names)):
                index, start = step.partition, perf_counter()
                for spec in unproved[index]:
                    if not spec.accepts(held[spec.name].shape):
                        raise DivertedError(f"tensor {quote(spec.name)} does not have the shape that the file declares")
                try:
                    made = runners[index]({name: held[name].view(t) for name, t in feeds[index]}, step.outputs)
                except CorepinError as error:
                    if index < prefix and isinstance(error, RunError | InvalidInputError):
                        raise RefusedError(str(error)) from None
                    raise in_partition(error, index, division) from error.__cause__
                seconds[index] += perf_counter() - start
                held.update(zip(step.outputs, made, strict=True))
                for name in step.frees:
                    del held[name]
            return [held[name] if name in fresh else held[name].copy() for name in names]

        return run

    def _unproved_inputs(self) -> list[list[TensorSpec]]:
        """For each partition, those whose shape may rest on the file's word alone, which the reference ignores."""
        pairs = list(zip(self.division.partitions, self._networks, strict=True))
        made = {name for each, network in pairs if each.reason for name in network.signature.output_names}
        return [[spec for spec in network.signature.inputs if spec.name in made] for _, network in pairs]


def in_partition(error: CorepinError, index: int, division: Division) -> CorepinError:
    if len(division.partitions) == 1:
        return error
    return type(error)(f"partition {index} ({division.partitions[index].backend}): {error}")
