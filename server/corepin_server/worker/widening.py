"""Narrow lanes give many callers the most throughput, and a wide one gives a lone caller the least latency."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from corepin.datatype import Array
from corepin.engines import Runner

_CALM_RUNS = 3
"""Lanes that are all busy still finish together now and then; that is no lone caller."""


class WideLane:
    """Lends the idle lanes' cores to a lane, for as long as runs do not overlap."""

    def __init__(self) -> None:
        self.runner: Runner | None = None
        self._running: list[None] = []
        self._runs_alone = _CALM_RUNS

    def beside(self, narrow: Runner) -> Runner:
        running = self._running

        def run(inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
            # Appending is atomic, so two lanes never both find themselves alone.
            running.append(None)
            try:
                alone = len(running) == 1
                self._runs_alone = self._runs_alone + 1 if alone else 0
                wide = self.runner if alone and self._runs_alone > _CALM_RUNS else None
                return (wide or narrow)(inputs, outputs)
            finally:
                running.pop()

        return run
