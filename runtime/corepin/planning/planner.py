"""Making a plan that can serve at once, settling it by a race, and remembering both."""

from __future__ import annotations

from dataclasses import replace

from corepin.cache import Cache, Record, digest_files
from corepin.engines import LoadOptions, get_engine
from corepin.errors import BackendUnavailableError, ConfigError
from corepin.model import ModelFile
from corepin.planning.devices import machine_identity, may_use_a_device
from corepin.planning.plan import Plan
from corepin.planning.probe import Depth, probe_model
from corepin.planning.race import UNFINISHED, Race, is_open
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
    alone = is_open(schedule) and not _names_backup(schedule)
    depth = Depth.NONE if not probe else Depth.BATCHING if alone else Depth.TRIALS
    race = _prepare_race(model, schedule, settings, cache, depth, None)
    findings, seconds, settled = race.findings, _NAMED_SECONDS * _size_factor(model.size), True
    if is_open(schedule):
        skipped = race.why_not_run()
        chosen, why, settled = [race.baseline], skipped or UNFINISHED, skipped is not None
    else:
        chosen, why = race.verify(schedule, seconds)
    eligible = all(trial.eligible for trial in race.trials)
    backup, no_backup = _backup(race, schedule, seconds)
    if not chosen and backup is None and eligible:
        raise BackendUnavailableError(f"{why}; {no_backup}")
    plan = Plan(
        signature=findings.signature,
        reference=findings.reference,
        primaries=tuple(trial.target for trial in chosen) or (backup or findings.reference,),
        backup=backup,
        why=why,
        fallback_reason=None if chosen else why,
        trials=tuple(race.trials),
        index_bounds=findings.index_bounds,
        batching=findings.batching,
        run_seconds=findings.seconds[0] if findings.seconds else None,
        recipe=findings.recipe,
        retry_safe=findings.retry_safe,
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
    race = _prepare_race(model, schedule, settings, cache, Depth.TRIALS, plan)
    chosen, why, settled = race.run(seconds * _size_factor(model.size))
    trials = (*race.trials, *(trial for trial in plan.trials if trial.target == plan.backup != plan.reference))
    plan = replace(plan, primaries=tuple(trial.target for trial in chosen), why=why, trials=trials, settled=settled)
    if key and settled:
        _PLANS.keep(cache, (key, True), plan)
    return plan


def named_trials_seconds(schedule: ScheduleConfig, model_bytes: int) -> float:
    """What a caller's time limit on `make_plan` must add for the backends that the schedule names."""
    return ((not is_open(schedule)) + _names_backup(schedule)) * _NAMED_SECONDS * _size_factor(model_bytes)


def _names_backup(schedule: ScheduleConfig) -> bool:
    return schedule.backup_type not in (*_REFERENCE_AS_BACKUP, ForwardType.NONE)


def _prepare_race(
    model: ModelFile, schedule: ScheduleConfig, settings: ModelSettings, cache: Cache, depth: Depth, plan: Plan | None
) -> Race:
    options = LoadOptions(mode=schedule.mode, save_tensors=schedule.save_tensors, cache=cache)
    reference, batching = reference_target(model, schedule), plan.batching if plan else None
    findings = probe_model(model, reference, settings, options, depth, schedule.delegates, batching)
    return Race(model, schedule, settings.verification.tolerance, options, findings, depth is not Depth.NONE)


def _backup(race: Race, schedule: ScheduleConfig, seconds: float) -> tuple[Target | None, str]:
    wanted, reference = schedule.backup_type, race.findings.reference
    if wanted is ForwardType.NONE:
        return None, "backup_type is none"
    if wanted in _REFERENCE_AS_BACKUP:
        return reference, ""
    plain = replace(schedule, type=wanted, engine=EngineName.AUTO, delegates=reference.delegates)
    chosen, why = race.verify(plain, seconds)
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
    mode = schedule.mode if may_use_a_device(schedule) else 0
    return (
        model.digest,
        schedule.with_changes(num_threads=None, lanes=None, cpu_bind_mode=None, reserved_cores=0, mode=mode),
        settings.batching,
        settings.verification.tolerance,
        samples_digest,
        machine_identity(),
    )
