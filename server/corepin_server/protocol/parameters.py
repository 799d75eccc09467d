"""Which schedule a request's parameters ask for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from corepin.errors import InvalidInputError, quote
from corepin.schedule import Level, ScheduleConfig
from corepin.settings import DEFAULT_SCHEDULE
from corepin_server.repository import describe_validation_error

_FIELDS = {
    "forward_type": "type",
    "backup_type": "backup_type",
    "engine": "engine",
    "num_threads": "num_threads",
    "mode": "mode",
    "cpu_bind_mode": "cpu_bind_mode",
}
_CONFIGURATION_ONLY = ("save_tensors", "delegates", "lanes", "reserved_cores")
SCHEDULE_PARAMETERS = frozenset({"schedule", "precision", "enable_float16", *_FIELDS, *_CONFIGURATION_ONLY})


def choose_schedule(
    model: str, named: Mapping[str, ScheduleConfig], parameters: Mapping[str, Any], overrides_allowed: bool
) -> ScheduleConfig:
    given = {key: value for key, value in parameters.items() if key in SCHEDULE_PARAMETERS}
    if refused := [key for key in _CONFIGURATION_ONLY if key in given]:
        raise InvalidInputError(
            f'"{refused[0]}" cannot be set by a request; put it in a named schedule in corepin.yaml'
        )
    name = given.pop("schedule", DEFAULT_SCHEDULE)
    if not isinstance(name, str) or name not in named:
        raise InvalidInputError(f'model "{model}" has no schedule {quote(name)}; it has {", ".join(named)}')
    if not given:
        return named[name]
    if name != DEFAULT_SCHEDULE:
        raise InvalidInputError(f'a request names a schedule or overrides the default one; "{min(given)}" does both')
    if not overrides_allowed:
        raise InvalidInputError(
            f'parameter "{min(given)}" is refused: this server runs with --no-request-overrides; '
            f'name a "schedule" instead ({", ".join(named)})'
        )
    schedule = named[name]
    for key, value in given.items():
        try:
            schedule = _overridden(schedule, key, value)
        except ValidationError as error:
            raise InvalidInputError(f'parameter "{key}" is not valid: {describe_validation_error(error)}') from None
    if {"precision", "enable_float16"} <= given.keys() and _is_true(given["enable_float16"]) != (
        Level(given["precision"]) is Level.LOW
    ):
        raise InvalidInputError('parameters "precision" and "enable_float16" contradict each other; send one')
    return schedule


def _is_true(value: Any) -> bool:
    return TypeAdapter(bool).validate_python(value)


def _overridden(schedule: ScheduleConfig, key: str, value: Any) -> ScheduleConfig:
    if key == "precision":
        return schedule.with_precision(value)
    if key != "enable_float16":
        return replace(schedule, **{_FIELDS[key]: value})
    if _is_true(value):
        return schedule.with_precision(Level.LOW)
    return schedule.with_precision(Level.NORMAL) if schedule.backend_config.precision is Level.LOW else schedule
