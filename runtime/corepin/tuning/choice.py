"""The decisions of tuning, free of engines, clocks and files."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context
from enum import StrEnum
from itertools import takewhile

from corepin.engines import engine_names, get_engine
from corepin.planning import race
from corepin.running.batch import BatchPlan
from corepin.schedule import EngineName, ForwardType, Level, ScheduleConfig
from corepin.settings import DEFAULT_SCHEDULE, ModelSettings
from corepin.tuning.accuracy import Accuracy

NOISE = 0.05
"""A smaller gain in speed is not worth a larger error, a larger batch or more threads."""
MAX_DRIFT = 0.25
"""Twice this is the widest tolerance that still verifies something."""
_CONTENDING = 0.8


class Weights(StrEnum):
    ORIGINAL = "original"
    PARTLY_INT8 = "partly int8"
    INT8 = "int8"


@dataclass(frozen=True)
class Variant:
    """Everything that changes the answers."""

    engine: EngineName
    weights: Weights = Weights.ORIGINAL
    half_floats: bool = False

    @property
    def precision(self) -> str:
        if self.weights is Weights.ORIGINAL:
            return "16-bit" if self.half_floats else "full"
        return self.weights + " + 16-bit" * self.half_floats

    def __str__(self) -> str:
        return f"{self.engine} {self.precision}"

    def schedule(self, base: ScheduleConfig) -> ScheduleConfig:
        named = base.with_changes(type=ForwardType.CPU, engine=self.engine)
        if self.half_floats:
            return named.with_precision(Level.LOW)
        return named.with_precision(Level.NORMAL) if base.backend_config.precision is Level.LOW else named


@dataclass(frozen=True)
class Speed:
    threads: int
    lanes: int
    batch: int
    rate: float
    """Samples a second, over all lanes."""
    p99_ms: float
    """Of running one batch while every lane is busy."""


@dataclass(frozen=True)
class Result:
    variant: Variant
    accuracy: Accuracy
    drift: float
    """The worst difference from onnxruntime on the same file, which is what the daemon verifies."""
    speed: Speed


@dataclass(frozen=True)
class Limits:
    max_error: float | None = None
    """For the mean error. None holds every sample to the tolerance of `auto`."""
    p99_ms: float | None = None

    def is_accurate(self, accuracy: Accuracy) -> bool:
        return accuracy.worst <= race.AUTO_TOLERANCE if self.max_error is None else accuracy.error <= self.max_error

    def is_prompt(self, speed: Speed) -> bool:
        return self.p99_ms is None or speed.p99_ms <= self.p99_ms

    def flags_to_admit(self, result: Result) -> str:
        """Empty where the result is within the limits."""
        flags = [] if self.is_accurate(result.accuracy) else [f"--max-error {round_up(result.accuracy.error):g}"]
        if not self.is_prompt(result.speed):
            flags.append(f"--p99-ms {round_up(result.speed.p99_ms * (1 + NOISE)):g}")
        return " ".join(flags)


def round_up(value: float) -> float:
    return float(Context(2, ROUND_CEILING).create_decimal(repr(value)))


def half_float_engines(cpu_identity: str) -> set[EngineName]:
    """Those whose `precision: low` changes anything on this CPU. onnxruntime's never does."""
    words = set(cpu_identity.replace(";", " ").split())
    return {name for name in engine_names() if words & get_engine(name).half_float_flags}


def variants(engines: Iterable[EngineName], weights: Weights, with_half_floats: set[EngineName]) -> list[Variant]:
    plain = [Variant(engine, weights) for engine in engines]
    return plain + [replace(each, half_floats=True) for each in plain if each.engine in with_half_floats]


def thread_counts(cores: int) -> list[int]:
    """Counts above one that leave no core idle, each at least twice the one before."""
    counts = [1]
    for count in range(2, cores + 1):
        if cores % count == 0 and count >= 2 * counts[-1]:
            counts.append(count)
    return counts[1:]


def best_of(results: Sequence[Result], limits: Limits) -> Result:
    """The plainest of those within noise of the fastest; if none meets the latency limit, the nearest to it."""
    prompt = [each for each in results if limits.is_prompt(each.speed)]
    if not prompt:
        return min(results, key=lambda each: each.speed.p99_ms)
    enough = max(each.speed.rate for each in prompt) * (1 - NOISE)
    return min((each for each in prompt if each.speed.rate >= enough), key=_plainness)


def _plainness(result: Result) -> tuple[float, ...]:
    variant, speed = result.variant, result.speed
    error = 0.0 if result.accuracy.worst <= race.AUTO_TOLERANCE else result.accuracy.error
    return error, variant != Variant(EngineName.ONNXRUNTIME), speed.threads, speed.batch, -speed.rate


def best_per_variant(results: Sequence[Result], limits: Limits) -> list[Result]:
    """Fastest first."""
    tried = dict.fromkeys(each.variant for each in results)
    best = [best_of([each for each in results if each.variant == variant], limits) for variant in tried]
    return sorted(best, key=lambda each: -each.speed.rate)


def winner(results: Sequence[Result], limits: Limits) -> Result | None:
    admitted = [each for each in results if not limits.flags_to_admit(each)]
    return best_of(admitted, limits) if admitted else None


def worth_quantizing_partly(results: Sequence[Result], limits: Limits) -> list[Variant]:
    """The int8 variants that would lead but for their error, with fewer layers in int8."""
    ranked = best_per_variant(results, limits)
    ahead = takewhile(lambda each: not limits.is_accurate(each.accuracy), ranked)
    variants = (each.variant for each in ahead if each.variant.weights is Weights.INT8)
    return [replace(each, weights=Weights.PARTLY_INT8) for each in variants]


def contenders(results: Sequence[Result], limits: Limits) -> list[Result]:
    """The variants that other thread counts could make the winner."""
    accurate = [each for each in best_per_variant(results, Limits()) if limits.is_accurate(each.accuracy)]
    leader = winner(results, limits)
    return [each for each in accurate if leader is None or each.speed.rate >= leader.speed.rate * _CONTENDING]


def faster_outside(results: Sequence[Result], limits: Limits, chosen: Result) -> list[Result]:
    """What wider limits would gain, without those that a faster one beats on error too."""
    found: list[Result] = []
    for each in best_per_variant(results, limits):
        gains = each.speed.rate * (1 - NOISE) > chosen.speed.rate and limits.flags_to_admit(each)
        if gains and each.accuracy.error < min((other.accuracy.error for other in found), default=math.inf):
            found.append(each)
    return found


def tuned_settings(source: ModelSettings, chosen: Result, original: BatchPlan, tuned: BatchPlan) -> ModelSettings:
    """`original` and `tuned` are what probing each model file found."""
    base, speed = source.schedules[DEFAULT_SCHEDULE], chosen.speed
    # Unset, the lanes cover whatever machine serves the folder.
    lanes = base.lanes and speed.lanes
    # The daemon's default is one thread too, and only then may a lone caller borrow the idle cores.
    threads = speed.threads if speed.threads > 1 or lanes or base.num_threads else None
    schedule = chosen.variant.schedule(base).with_changes(num_threads=threads, lanes=lanes)
    batching, verification = source.batching, source.verification
    if original.enabled:
        batching = replace(batching, max_batch_size=speed.batch)
        # Fixed scales cannot mix rows. But a float's last bit can tip a value to the next step, which fails the probe.
        batching = batching if tuned.enabled else replace(batching, enabled=True)
    # The margin is for another processor's rounding.
    if 2 * chosen.drift > race.tolerance_for(schedule, verification.tolerance):
        verification = replace(verification, tolerance=round_up(2 * chosen.drift))
    return ModelSettings({**source.schedules, DEFAULT_SCHEDULE: schedule}, batching, verification)
