"""Loading a model for the cores that it was given, with a runner for each lane."""

from __future__ import annotations

from collections.abc import Callable

from corepin.cache import Cache
from corepin.cpu import Placement, call_pinned
from corepin.engines import LoadOptions
from corepin.engines.base import Widening
from corepin.errors import LoadError
from corepin.model import ModelFile
from corepin.running.target import Route, Target, checked, load_target
from corepin.schedule import Level, ScheduleConfig
from corepin.signature import Runner


class Lanes:
    """Any thread may load and open, one at a time. Threads that the engine starts stay on their lane's cores."""

    def __init__(
        self,
        model: ModelFile,
        target: Target,
        schedule: ScheduleConfig,
        placement: Placement,
        threads: int,
        cache: Cache,
        route: Route | None = None,
        wide_threads: int = 0,
    ) -> None:
        options = LoadOptions(
            num_threads=threads,
            lanes=len(placement.lanes),
            wide_threads=wide_threads,
            mode=schedule.mode,
            cpu_bind_mode=placement.bind_mode,
            spin=bool(placement.reserved) or schedule.backend_config.power is Level.HIGH,
            save_tensors=schedule.save_tensors,
            cache=cache,
        )
        self._placement, self._bounds = placement, route.index_bounds if route else {}
        self._is_reference = route is None or target == route.reference
        self.network = call_pinned(placement.lanes[0], lambda: load_target(model, target, options))

    def open(self, lane: int) -> Runner:
        return self._open(self._placement.lanes[lane], self.network.open_lane)

    def open_wide(self) -> Runner:
        """One further lane, of `wide_threads` on all the cores."""
        if not isinstance(self.network, Widening):
            raise LoadError("the engine has no wide lane")
        return self._open(self._placement.cores, self.network.open_wide_lane)

    def _open(self, cores: tuple[int, ...], opener: Callable[[], Runner]) -> Runner:
        return checked(self.network, call_pinned(cores, opener), self._is_reference, self._bounds)
