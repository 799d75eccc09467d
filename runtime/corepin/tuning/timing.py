"""Running one candidate on all the cores, with its lanes placed as the daemon would place them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from corepin.cache import Cache
from corepin.cpu import Machine, call_pinned, fit_lanes, place
from corepin.datatype import Array
from corepin.engines import Backend, Runner
from corepin.model import ModelFile
from corepin.running.batch import Inputs, run_together
from corepin.running.lanes import Lanes
from corepin.running.target import Target
from corepin.schedule import ScheduleConfig
from corepin.tuning.choice import NOISE, Speed

T = TypeVar("T")
_FEWEST_RUNS = 3
_FAILED_DOUBLINGS = 2


@dataclass(frozen=True)
class Setup:
    model: ModelFile
    schedule: ScheduleConfig
    """Names the engine and the threads."""
    machine: Machine
    cache: Cache


@dataclass(frozen=True)
class Sweep:
    max_batch: int
    seconds: float
    """For each batch size."""
    p99_ms: float | None


def answer_and_time(
    setup: Setup, samples: Sequence[Inputs], sweep: Sweep, answer: bool
) -> tuple[list[list[Array]], list[Speed]]:
    """Each sample's outputs if `answer`, and the speed at batch sizes that double for as long as that pays."""
    bench = _Bench(setup)
    answers = bench.answer(samples) if answer else []
    speeds: list[Speed] = []
    batch, best, failed = 1, 0.0, 0
    while failed < _FAILED_DOUBLINGS:
        speeds.append(speed := bench.speed(samples, batch, sweep.seconds))
        failed = 0 if speed.rate * (1 - NOISE) > best else failed + 1
        best = max(best, speed.rate)
        if batch == sweep.max_batch or (sweep.p99_ms is not None and speed.p99_ms > sweep.p99_ms):
            break
        batch = min(2 * batch, sweep.max_batch)
    return answers, speeds


class _Bench:
    def __init__(self, setup: Setup) -> None:
        schedule = setup.schedule
        demand = fit_lanes(setup.machine, schedule)
        placement = place(setup.machine, {0: demand}, {})[0]
        target = Target(Backend(schedule.engine, schedule.type), schedule.backend_config)
        lanes = Lanes(setup.model, target, schedule, placement, demand.num_threads, setup.cache)
        self._threads, self._cores = demand.num_threads, placement.lanes
        self._outputs = lanes.network.signature.output_names
        self._runners = [lanes.open(lane) for lane in range(len(self._cores))]

    def answer(self, samples: Sequence[Inputs]) -> list[list[Array]]:
        count = len(self._runners)
        shares = self._on_each(lambda lane, runner: [runner(each, self._outputs) for each in samples[lane::count]])
        return [shares[index % count][index // count] for index in range(len(samples))]

    def speed(self, samples: Sequence[Inputs], batch: int, seconds: float) -> Speed:
        def run_batches(least: int, duration: float, _: int, runner: Runner) -> list[float]:
            jobs = itertools.cycle((sample, self._outputs) for sample in samples)
            marks = [time.perf_counter()]
            while len(marks) <= least or marks[-1] - marks[0] < duration:
                taken = list(itertools.islice(jobs, batch))
                runner(*taken[0]) if batch == 1 else run_together(runner, taken, None)
                marks.append(time.perf_counter())
            return [end - start for start, end in itertools.pairwise(marks)]

        # Engines compile and allocate when they first meet a shape.
        self._on_each(partial(run_batches, 1, 0.0))
        lanes = self._on_each(partial(run_batches, _FEWEST_RUNS, seconds))
        rate = sum(batch * len(runs) / sum(runs) for runs in lanes)
        p99 = float(np.percentile(np.concatenate(lanes), 99, method="higher"))
        return Speed(self._threads, len(lanes), batch, rate, p99 * 1e3)

    def _on_each(self, work: Callable[[int, Runner], T]) -> list[T]:
        jobs = [partial(work, lane, runner) for lane, runner in enumerate(self._runners)]
        with ThreadPoolExecutor(len(jobs)) as threads:
            return list(threads.map(call_pinned, self._cores, jobs))
