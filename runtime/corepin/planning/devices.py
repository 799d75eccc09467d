"""Which backends this machine has."""

from __future__ import annotations

import glob
import os
import sys
import sysconfig
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from corepin.cache import Cache, Record
from corepin.cpu import cpu_identity
from corepin.engines import Backend, engine_names, get_engine
from corepin.errors import CorepinError
from corepin.process import TimedOutError, call_isolated
from corepin.schedule import EngineName, ForwardType, ScheduleConfig

NO_ANSWER = "its engine did not say in time whether it has the device"
_DEVICE_FILES = ("/dev/dri/render*", "/dev/nvidia[0-9]*", "/dev/accel/*")
_DEVICE_VARIABLES = (
    "VK_ICD_FILENAMES",
    "CUDA_VISIBLE_DEVICES",
    "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER",
    "LD_LIBRARY_PATH",
)
_ANSWERS = Record("devices", list[str | None])


def machine_identity() -> object:
    """Changes with the engines' versions, the CPU and the devices."""
    return (
        [(name, get_engine(name).version()) for name in engine_names()],
        cpu_identity(),
        [sorted(glob.glob(pattern)) for pattern in _DEVICE_FILES],
        [os.environ.get(name) for name in _DEVICE_VARIABLES],
    )


def may_use_a_device(schedule: ScheduleConfig) -> bool:
    """Whether any of it could run elsewhere than on the CPU. Only then does `mode` mean something."""
    types = {schedule.type, schedule.backup_type, *(delegate.type for delegate in schedule.delegates)}
    open_types = {ForwardType.AUTO, ForwardType.ALL}
    if types - {ForwardType.CPU, ForwardType.NONE, *open_types} or schedule.runs_user_code:
        return True
    return bool(types & open_types) and (sys.platform != "linux" or any(map(glob.glob, _DEVICE_FILES)))


def all_backends() -> list[Backend]:
    return [Backend(name, each) for name in engine_names() for each in get_engine(name).forward_types]


def why_unavailable(
    backends: Iterable[Backend], cache: Cache | None = None, timeout: float = 60.0
) -> dict[Backend, str | None]:
    """Why each backend is unavailable, or None. Engines are asked in child processes, since asking imports them."""
    asked: dict[EngineName, list[ForwardType]] = {}
    for backend in backends:
        asked.setdefault(backend.engine, []).append(backend.type)
    machine = cache and (machine_identity(), _last_installs())
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(partial(_ask_isolated, cache, machine, timeout), asked, asked.values()))
    return {
        Backend(engine, forward_type): reason
        for (engine, types), reasons in zip(asked.items(), answers, strict=True)
        for forward_type, reason in zip(types, reasons, strict=True)
    }


def _last_installs() -> list[float]:
    """A new driver or plug-in changes no engine's version, but it touches one of these."""
    paths = ("/etc/ld.so.cache", sysconfig.get_path("platlib"))
    return [os.path.getmtime(path) for path in paths if os.path.exists(path)]


def _ask_isolated(
    cache: Cache | None, machine: object, timeout: float, name: EngineName, types: list[ForwardType]
) -> list[str | None]:
    if get_engine(name).version() is None:
        return _ask(name, types)
    key = (machine, name, types)
    if cache and (known := _ANSWERS.recall(cache, key)):
        return known
    try:
        reasons = call_isolated(_ask, name, types, timeout=timeout)
    except TimedOutError:
        return [NO_ANSWER] * len(types)
    except CorepinError as error:
        return [f"asking {name} failed: {error}"] * len(types)
    if cache:
        _ANSWERS.keep(cache, key, reasons)
    return reasons


def _ask(name: EngineName, types: list[ForwardType]) -> list[str | None]:
    return [get_engine(name).why_unavailable(forward_type) for forward_type in types]
