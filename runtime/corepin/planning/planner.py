"""Making a plan: study the model on its reference, try the candidates, and remember the verdict."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from corepin.cache import Cache, digest_files
from corepin.engines import Backend, LoadOptions, engine_names, get_engine
from corepin.errors import BackendUnavailableError, ConfigError
from corepin.model_file import ModelFile
from corepin.planning import rules
from corepin.planning.memory import Memory
from corepin.planning.plan import Plan
from corepin.planning.study import Study, study_model
from corepin.planning.survey import NO_ANSWER, machine_identity, survey
from corepin.planning.trial import Trial, rematch, seconds_per_row, try_target
from corepin.schedule import EngineName, ForwardType, ScheduleConfig
from corepin.settings import ModelSettings
from corepin.target import Target, reference_target

RACE_SECONDS_PER_100_MB = 10.0
_NAMED_TRIAL_SECONDS = 120.0
_SHORTEST_TRIAL = 1.0
_UNFINISHED = "the race is not finished"
_NO_GAIN = "no verified backend is clearly faster"
_UNPROBED = "cannot be verified: probing the model crashed or took too long"
_REFERENCE_AS_BACKUP = (ForwardType.CPU, ForwardType.AUTO, ForwardType.ALL)
_NO_LOW_PRECISION = (Backend(EngineName.ONNXRUNTIME, ForwardType.CPU), Backend(EngineName.PYTHON, ForwardType.CPU))
_PLANS = Memory("plans", Plan)
_CUT_SHORT = Memory("races-cut-short", bool)


@dataclass(frozen=True)
class Effort:
    probe: bool = True
    """False runs nothing on the model, for a second try after probing crashed or hung."""
    race_until: float | None = None
    """A `time.monotonic` deadline. A race that it cuts short leaves `Plan.race_postponed` set."""
    patience: float = 1.0
    """Stretches the race's own time limit, for a race that nobody waits for."""


def make_plan(
    model: ModelFile, schedule: ScheduleConfig, settings: ModelSettings, cache: Cache, effort: Effort | None = None
) -> Plan:
    """Loads the reference in this process and every other candidate in a child. Raises LoadError or ConfigError."""
    key = _cache_key(model, schedule, settings)
    if key and (known := _PLANS.recall(cache, key)):
        return known
    effort = effort or Effort()
    options = LoadOptions(mode=schedule.mode, save_tensors=schedule.save_tensors, cache=cache)
    study = study_model(model, reference_target(model, schedule), settings, options, effort.probe, schedule.delegates)
    plan = _Contest(model, schedule, settings.verification.tolerance, options, effort, study.reference, study).decide()
    # What made the backup stand in may be mended by the next start.
    if not key or not effort.probe or plan.fallback_reason:
        return plan
    if plan.race_postponed and effort.race_until is None:
        # Once may be a busy machine. Twice is a candidate that would cost every start its whole time limit.
        if _CUT_SHORT.recall(cache, key):
            plan = replace(plan, race_postponed=False, why=plan.why.replace(_UNFINISHED, _NO_GAIN))
        _CUT_SHORT.keep(cache, key, True)
    if not plan.race_postponed:
        _PLANS.keep(cache, key, plan)
    return plan


def named_trials_seconds(schedule: ScheduleConfig, model_bytes: int) -> float:
    """What a caller's time limit on `make_plan` must add for the backends that the schedule names."""
    named_backup = schedule.backup_type not in (*_REFERENCE_AS_BACKUP, ForwardType.NONE)
    trials = (not rules.is_open(schedule)) + named_backup
    return trials * _NAMED_TRIAL_SECONDS * _size_factor(model_bytes)


def _size_factor(model_bytes: int) -> float:
    return max(1.0, model_bytes / 100e6)


def all_backends() -> list[Backend]:
    return [Backend(name, each) for name in engine_names() for each in get_engine(name).forward_types]


def _cache_key(model: ModelFile, schedule: ScheduleConfig, settings: ModelSettings) -> object | None:
    if model.reference_engine is EngineName.PYTHON or schedule.runs_user_code:
        return None
    samples = settings.verification.samples
    try:
        samples_digest = samples and digest_files([samples])
    except OSError as error:
        raise ConfigError(f"cannot read the samples in {samples}: {error.strerror}") from None
    return (
        model.digest,
        schedule.with_changes(num_threads=None, lanes=None, cpu_bind_mode=None, reserved_cores=0),
        settings.batching,
        settings.verification.tolerance,
        samples_digest,
        machine_identity(),
    )


@dataclass
class _Contest:
    model: ModelFile
    schedule: ScheduleConfig
    tolerance: float | None
    options: LoadOptions
    effort: Effort
    reference: Target
    study: Study
    trials: list[Trial] = field(default_factory=list)
    postponed: bool = False

    def decide(self) -> Plan:
        study, schedule = self.study, self.schedule
        seconds = seconds_per_row(study, study.seconds) if study.seconds else None
        baseline = Trial(self.reference, seconds, 0.0, partitions=study.partitions)
        self.trials.append(baseline)
        if rules.is_open(schedule):
            chosen, why = self._race(baseline)
        else:
            chosen, why = self._named(schedule)
        eligible = all(trial.eligible for trial in self.trials)
        backup, no_backup = self._backup()
        if not chosen and backup is None and eligible:
            raise BackendUnavailableError(f"{why}; {no_backup}")
        return Plan(
            signature=study.signature,
            reference=self.reference,
            primaries=tuple(trial.target for trial in chosen) or (backup or self.reference,),
            backup=backup,
            why=why,
            fallback_reason=None if chosen else why,
            trials=tuple(self.trials),
            index_bounds=study.index_bounds,
            batching=study.batching,
            run_seconds=study.seconds[0] if study.seconds else None,
            recipe=study.recipe,
            retry_safe=study.retry_safe,
            race_postponed=self.postponed,
        )

    def _race(self, baseline: Trial) -> tuple[list[Trial], str]:
        candidates = [target for target in self._candidates(self.schedule) if target != self.reference]
        candidates = [target for target in candidates if get_engine(target.backend.engine).version()]
        if skipped := self._why_no_race(candidates):
            return [baseline], skipped
        own_limit = RACE_SECONDS_PER_100_MB * self._size_factor() * self.effort.patience
        start = time.monotonic()
        deadline = min(start + own_limit, self.effort.race_until or float("inf"))
        tolerance = rules.tolerance_for(self.schedule, self.tolerance)
        # On the CPU the trial itself finds out whether the engine works.
        devices = [target for target in candidates if target.backend.type is not ForwardType.CPU]
        timeout = min(deadline - start, own_limit * 0.4)
        absent: Mapping[Backend, str | None] = {target.backend: NO_ANSWER for target in devices}
        if timeout > _SHORTEST_TRIAL:
            absent = survey((target.backend for target in devices), self.options.cache, timeout)
        candidates = [target for target in candidates if not absent.get(target.backend)]
        for index, target in enumerate(candidates):
            # A candidate that hangs must leave time for those after it.
            timeout = min(deadline - time.monotonic(), own_limit * (1 if index == len(candidates) - 1 else 0.6))
            if timeout > _SHORTEST_TRIAL:
                self.trials.append(try_target(self.model, target, self.study, self.options, tolerance, timeout))
            else:
                self.trials.append(Trial(target, problem="not tried: the race ran out of time", settled=False))
        best, left = rules.fastest(self.trials[1:], baseline), deadline - time.monotonic()
        if best and rules.is_close_win(best, baseline) and left > _SHORTEST_TRIAL:
            self.trials[self.trials.index(best)] = rematch(self.model, best, baseline, self.study, self.options, left)
        finished = all(trial.settled for trial in self.trials) and NO_ANSWER not in absent.values()
        self.postponed = self.effort.patience == 1 and not finished
        chosen = rules.winners(self.schedule, self.trials[1:], baseline)
        if self.schedule.type is ForwardType.ALL:
            return chosen, "the fastest verified backend of each device"
        if chosen == [baseline]:
            return chosen, _UNFINISHED if self.postponed else _NO_GAIN
        return (
            chosen,
            f"verified, and {(baseline.seconds or 0) / (chosen[0].seconds or 1):.2f} times the reference's speed",
        )

    def _why_no_race(self, candidates: list[Target]) -> str | None:
        if not candidates:
            return "the only backend for this model"
        if not self.effort.probe:
            return f"another backend {_UNPROBED}"
        if not self.study.cases:
            return "no valid input could be generated to verify another backend"
        if self.schedule.type is not ForwardType.ALL and rules.too_fast_to_race(self.study.seconds[0]):
            return "too fast for another backend to gain"
        return None

    def _named(self, schedule: ScheduleConfig) -> tuple[list[Trial], str]:
        candidates = self._candidates(schedule)
        if not candidates:
            engine = "no engine" if schedule.engine is EngineName.AUTO else f"no build of {schedule.engine}"
            device = "" if schedule.type is ForwardType.AUTO else f" on {schedule.type}"
            return [], f"{engine} runs {self.model.format} models{device}"
        devices = [target.backend for target in candidates if target.backend.type is not ForwardType.CPU]
        absent = survey(devices)
        trials = [self._verify(target, schedule, absent.get(target.backend)) for target in candidates]
        self.trials += [trial for trial in trials if trial not in self.trials]
        if chosen := rules.winners(schedule, trials, None):
            return chosen, "the schedule names it"
        return [], "; ".join(f"{trial.target.title} {trial.problem}" for trial in trials)

    def _verify(self, target: Target, schedule: ScheduleConfig, absent: str | None) -> Trial:
        if known := next((trial for trial in self.trials if trial.target == target), None):
            return known
        if absent:
            return Trial(target, problem=f"is unavailable: {absent}")
        if not self.effort.probe:
            return Trial(target, problem=_UNPROBED)
        tolerance = rules.tolerance_for(schedule, self.tolerance)
        timeout = _NAMED_TRIAL_SECONDS * self._size_factor()
        return try_target(self.model, target, self.study, self.options, tolerance, timeout)

    def _backup(self) -> tuple[Target | None, str]:
        wanted = self.schedule.backup_type
        if wanted is ForwardType.NONE:
            return None, "backup_type is none"
        if wanted in _REFERENCE_AS_BACKUP:
            return self.reference, ""
        plain = replace(self.schedule, type=wanted, engine=EngineName.AUTO, delegates=self.reference.delegates)
        chosen, why = self._named(plain)
        return (chosen[0].target if chosen else None), f"the backup cannot serve either: {why}"

    def _candidates(self, schedule: ScheduleConfig) -> list[Target]:
        readers = (each for each in all_backends() if self.model.format in get_engine(each.engine).formats)
        engine = schedule.engine
        if schedule.delegates and engine is EngineName.AUTO and schedule.type in (ForwardType.AUTO, ForwardType.CPU):
            engine = self.reference.backend.engine
        matches = rules.matching(readers, engine, schedule.type)
        return [
            self.reference
            if backend in _NO_LOW_PRECISION and not schedule.delegates and not self.reference.delegates
            else Target(backend, schedule.backend_config, schedule.delegates)
            for backend in matches
        ]

    def _size_factor(self) -> float:
        return _size_factor(self.model.size)
