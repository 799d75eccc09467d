"""Choosing among backends: the candidates, their trials, and the rules that pick the winner."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence

from corepin.engines import Backend, LoadOptions, get_engine
from corepin.model import ModelFile
from corepin.planning.devices import NO_ANSWER, all_backends, why_unavailable
from corepin.planning.probe import Findings
from corepin.planning.trial import Trial, rematch, seconds_per_row, try_target
from corepin.running.target import Target
from corepin.schedule import EngineName, ForwardType, Level, ScheduleConfig

AUTO_TOLERANCE = 1e-4
NAMED_TOLERANCE = 5e-3
LOW_PRECISION_TOLERANCE = 5e-2
MIN_GAIN_SHARE = 0.10
MIN_GAIN_SECONDS = 50e-6
_SURE_GAIN_SHARE = 0.30
GPU_TYPES = (ForwardType.CUDA, ForwardType.METAL, ForwardType.OPENCL, ForwardType.VULKAN, ForwardType.OPENGL)
UNFINISHED = "the race is not finished"
_NO_GAIN = "no verified backend is clearly faster"
_UNPROBED = "cannot be verified: probing the model crashed or took too long"
_SHORTEST_TRIAL = 1.0


class Race:
    """Tries backends against the reference, and keeps their trials."""

    def __init__(
        self,
        model: ModelFile,
        schedule: ScheduleConfig,
        tolerance: float | None,
        options: LoadOptions,
        findings: Findings,
        probed: bool,
    ) -> None:
        self._model, self._schedule, self._tolerance, self._options = model, schedule, tolerance, options
        self.findings, self._probed = findings, probed
        seconds = seconds_per_row(findings, findings.seconds) if findings.seconds else None
        self.baseline = Trial(findings.reference, seconds, 0.0, partitions=findings.partitions)
        self.trials = [self.baseline]

    def why_not_run(self) -> str | None:
        if not self._challengers():
            return "the only backend for this model"
        if not self._probed:
            return f"another backend {_UNPROBED}"
        if not self.findings.cases:
            return "no valid input could be generated to verify another backend"
        if self._schedule.type is not ForwardType.ALL and too_fast_to_race(self.findings.seconds[0]):
            return "too fast for another backend to gain"
        return None

    def run(self, seconds: float) -> tuple[list[Trial], str, bool]:
        """The winners, why, and whether every candidate had its say."""
        candidates, baseline, deadline = self._challengers(), self.baseline, time.monotonic() + seconds
        tolerance = tolerance_for(self._schedule, self._tolerance)
        # On the CPU the trial itself finds out whether the engine works.
        devices = [target.backend for target in candidates if target.backend.type is not ForwardType.CPU]
        absent: Mapping[Backend, str | None] = why_unavailable(devices, self._options.cache, seconds * 0.4)
        candidates = [target for target in candidates if not absent.get(target.backend)]
        for index, target in enumerate(candidates):
            # A candidate that hangs must leave time for those after it.
            timeout = min(deadline - time.monotonic(), seconds * (1 if index == len(candidates) - 1 else 0.6))
            if timeout > _SHORTEST_TRIAL:
                self.trials.append(try_target(self._model, target, self.findings, self._options, tolerance, timeout))
            else:
                self.trials.append(Trial(target, problem="not tried: the race ran out of time", settled=False))
        best, left = fastest(self.trials[1:], baseline), deadline - time.monotonic()
        if best and is_close_win(best, baseline):
            self.trials[self.trials.index(best)] = rematch(
                self._model, best, baseline, self.findings, self._options, left
            )
        settled = all(trial.settled for trial in self.trials) and NO_ANSWER not in absent.values()
        chosen = winners(self._schedule, self.trials[1:], baseline)
        if self._schedule.type is ForwardType.ALL:
            return chosen, "the fastest verified backend of each device", settled
        if chosen == [baseline]:
            return chosen, _NO_GAIN if settled else UNFINISHED, settled
        gain = (baseline.seconds or 0) / (chosen[0].seconds or 1)
        return chosen, f"verified, and {gain:.2f} times the reference's speed", settled

    def verify(self, schedule: ScheduleConfig, seconds: float) -> tuple[list[Trial], str]:
        """For a schedule that names its backends: those that may serve, or why none may. Each gets `seconds`."""
        candidates = self._candidates(schedule)
        if not candidates:
            engine = "no engine" if schedule.engine is EngineName.AUTO else f"no build of {schedule.engine}"
            device = "" if schedule.type is ForwardType.AUTO else f" on {schedule.type}"
            return [], f"{engine} runs {self._model.format} models{device}"
        absent = why_unavailable(target.backend for target in candidates if target.backend.type is not ForwardType.CPU)
        trials = [self._verify(target, schedule, absent.get(target.backend), seconds) for target in candidates]
        self.trials += [trial for trial in trials if trial not in self.trials]
        if chosen := winners(schedule, trials, None):
            return chosen, "the schedule names it"
        return [], "; ".join(f"{trial.target.title} {trial.problem}" for trial in trials)

    def _verify(self, target: Target, schedule: ScheduleConfig, absent: str | None, seconds: float) -> Trial:
        if known := next((trial for trial in self.trials if trial.target == target), None):
            return known
        if absent:
            return Trial(target, problem=f"is unavailable: {absent}")
        if not self._probed:
            return Trial(target, problem=_UNPROBED)
        tolerance = tolerance_for(schedule, self._tolerance)
        return try_target(self._model, target, self.findings, self._options, tolerance, seconds)

    def _challengers(self) -> list[Target]:
        others = (target for target in self._candidates(self._schedule) if target != self.findings.reference)
        return [target for target in others if get_engine(target.backend.engine).version()]

    def _candidates(self, schedule: ScheduleConfig) -> list[Target]:
        readers = (each for each in all_backends() if self._model.format in get_engine(each.engine).formats)
        engine, reference = schedule.engine, self.findings.reference
        if schedule.delegates and engine is EngineName.AUTO and schedule.type in (ForwardType.AUTO, ForwardType.CPU):
            engine = reference.backend.engine
        return [
            reference
            if backend == reference.backend
            and not get_engine(backend.engine).half_float_flags
            and not schedule.delegates
            and not reference.delegates
            else Target(backend, schedule.backend_config, schedule.delegates)
            for backend in matching(readers, engine, schedule.type)
        ]


def is_open(schedule: ScheduleConfig) -> bool:
    """Whether the schedule leaves the choice to us, so that the reference is a candidate like any other."""
    any_device = schedule.type in (ForwardType.AUTO, ForwardType.ALL, ForwardType.CPU)
    return schedule.engine is EngineName.AUTO and any_device and not schedule.delegates


def matching(backends: Iterable[Backend], engine: EngineName, wanted: ForwardType) -> list[Backend]:
    types: Sequence[ForwardType]
    if wanted is ForwardType.AUTO and engine is not EngineName.AUTO:
        types = [ForwardType.CPU]
    elif wanted in (ForwardType.AUTO, ForwardType.ALL):
        types = list(ForwardType)
    else:
        types = GPU_TYPES if wanted is ForwardType.GPU else [wanted]
    return [each for each in backends if engine in (EngineName.AUTO, each.engine) and each.type in types]


def tolerance_for(schedule: ScheduleConfig, configured: float | None) -> float:
    if schedule.backend_config.precision is Level.LOW:
        return max(LOW_PRECISION_TOLERANCE, configured or 0.0)
    if configured is not None:
        return configured
    return AUTO_TOLERANCE if is_open(schedule) else NAMED_TOLERANCE


def too_fast_to_race(run_seconds: float) -> bool:
    """No engine is more than twice as fast on a run this short."""
    return run_seconds < 2 * MIN_GAIN_SECONDS


def fastest(trials: Iterable[Trial], incumbent: Trial | None = None) -> Trial | None:
    """The fastest verified trial, which must clearly beat the incumbent."""
    best = min((trial for trial in trials if trial.problem is None), key=lambda t: t.seconds or 0.0, default=None)
    if incumbent is None or best is None:
        return best or incumbent
    to_beat = incumbent.seconds or 0.0
    return best if to_beat - (best.seconds or 0.0) >= max(to_beat * MIN_GAIN_SHARE, MIN_GAIN_SECONDS) else incumbent


def is_close_win(winner: Trial, incumbent: Trial) -> bool:
    return winner is not incumbent and (winner.seconds or 0.0) > (incumbent.seconds or 0.0) * (1 - _SURE_GAIN_SHARE)


def winners(schedule: ScheduleConfig, trials: Sequence[Trial], incumbent: Trial | None) -> list[Trial]:
    """One trial, or under `all` one for each device, fastest first."""
    if schedule.type is not ForwardType.ALL:
        return [best] if (best := fastest(trials, incumbent)) else []
    per_device = (
        fastest(
            (t for t in trials if t.target.backend.type is device), incumbent if device is ForwardType.CPU else None
        )
        for device in ForwardType
    )
    return sorted(filter(None, per_device), key=lambda trial: trial.seconds or 0.0)
