"""Making a plan that can serve at once, settling it by a race, and remembering both."""

from __future__ import annotations

from dataclasses import replace

from corepin.cache import Cache, Record, digest_files
from corepin.engines import LoadOptions, get_engine
from corepin.errors import BackendUnavailableError, ConfigError
from corepin.model import ModelFile
from corepin.planning import race
from corepin.planning.devices import machine_identity
from corepin.planning.plan import Plan
from corepin.planning.race import Race
from corepin.planning.study import study_model
from corepin.running.target import Target, reference_target
from corepin.schedule import EngineName, ForwardType, ScheduleConfig
from corepin.settings import ModelSettings

RACE_SECONDS = 600.0
"""For a race that nobody waits for, and that may have to share the cores with traffic. For each 100 MB."""
_NAMED_SECONDS = 120.0
_REFERENCE_AS_BACKUP = (ForwardType.CPU, ForwardType.AUTO, ForwardType.ALL)
_PLANS = Record("plans", Plan)


def make_plan(
    model: ModelFile, schedule: ScheduleConfig, settings: ModelSettings, cache: Cache, probe: bool = True
) -> Plan:
    """Loads the reference in this process, and verifies a named backend in a child. Raises LoadError or ConfigError.

    Where the choice is ours and no race has been run yet, the reference serves and the plan is not `settled`.
    `probe=False` runs nothing on the model, for a second try after probing crashed or hung.
    """
    key = _cache_key(model, schedule, settings)
    if key and (known := _PLANS.recall(cache, (key, True)) or _PLANS.recall(cache, (key, False))):
        return known
    entry = _enter(model, schedule, settings, cache, probe, None)
    study, seconds, settled = entry.study, _NAMED_SECONDS * _size_factor(model.size), True
    if race.is_open(schedule):
        skipped = entry.why_not_run()
        chosen, why, settled = [entry.baseline], skipped or race.UNFINISHED, skipped is not None
    else:
        chosen, why = entry.verify(schedule, seconds)
    eligible = all(trial.eligible for trial in entry.trials)
    backup, no_backup = _backup(entry, schedule, seconds)
    if not chosen and backup is None and eligible:
        raise BackendUnavailableError(f"{why}; {no_backup}")
    plan = Plan(
        signature=study.signature,
        reference=study.reference,
        primaries=tuple(trial.target for trial in chosen) or (backup or study.reference,),
        backup=backup,
        why=why,
        fallback_reason=None if chosen else why,
        trials=tuple(entry.trials),
        index_bounds=study.index_bounds,
        batching=study.batching,
        run_seconds=study.seconds[0] if study.seconds else None,
        recipe=study.recipe,
        retry_safe=study.retry_safe,
        settled=settled,
    )
    # What made the backup stand in, or be missing, may be mended by the next start.
    if key and probe and chosen and (backup or schedule.backup_type is ForwardType.NONE):
        _PLANS.keep(cache, (key, settled), plan)
    return plan


def settle_plan(
    plan: Plan,
    model: ModelFile,
    schedule: ScheduleConfig,
    settings: ModelSettings,
    cache: Cache,
    seconds: float = RACE_SECONDS,
) -> Plan:
    """Runs the race, within `seconds` for each 100 MB. One that is cut short gives the best so far, not `settled`."""
    key = _cache_key(model, schedule, settings)
    if plan.settled or (key and (plan := _PLANS.recall(cache, (key, True)) or plan).settled):
        return plan
    entry = _enter(model, schedule, settings, cache, True, plan)
    chosen, why, settled = entry.run(seconds * _size_factor(model.size))
    trials = (*entry.trials, *(trial for trial in plan.trials if trial.target == plan.backup != plan.reference))
    plan = replace(plan, primaries=tuple(trial.target for trial in chosen), why=why, trials=trials, settled=settled)
    if key and settled:
        _PLANS.keep(cache, (key, True), plan)
    return plan


def named_trials_seconds(schedule: ScheduleConfig, model_bytes: int) -> float:
    """What a caller's time limit on `make_plan` must add for the backends that the schedule names."""
    named_backup = schedule.backup_type not in (*_REFERENCE_AS_BACKUP, ForwardType.NONE)
    return ((not race.is_open(schedule)) + named_backup) * _NAMED_SECONDS * _size_factor(model_bytes)


def _enter(
    model: ModelFile, schedule: ScheduleConfig, settings: ModelSettings, cache: Cache, probe: bool, plan: Plan | None
) -> Race:
    options = LoadOptions(mode=schedule.mode, save_tensors=schedule.save_tensors, cache=cache)
    reference, batching = reference_target(model, schedule), plan.batching if plan else None
    study = study_model(model, reference, settings, options, probe, schedule.delegates, batching)
    return Race(model, schedule, settings.verification.tolerance, options, study, probe)


def _backup(entry: Race, schedule: ScheduleConfig, seconds: float) -> tuple[Target | None, str]:
    wanted, reference = schedule.backup_type, entry.study.reference
    if wanted is ForwardType.NONE:
        return None, "backup_type is none"
    if wanted in _REFERENCE_AS_BACKUP:
        return reference, ""
    plain = replace(schedule, type=wanted, engine=EngineName.AUTO, delegates=reference.delegates)
    chosen, why = entry.verify(plain, seconds)
    return (chosen[0].target if chosen else None), f"the backup cannot serve either: {why}"


def _size_factor(model_bytes: int) -> float:
    return max(1.0, model_bytes / 100e6)


def _cache_key(model: ModelFile, schedule: ScheduleConfig, settings: ModelSettings) -> object | None:
    if get_engine(model.reference_engine).runs_user_code or schedule.runs_user_code:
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
