"""Sharing the machine among sessions: which schedules need one, which gives way, and which load goes next."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Literal

import psutil

from corepin.planning.race import GPU_TYPES
from corepin.schedule import EngineName, ForwardType, ScheduleConfig

OVERRIDES_PER_MODEL = 4
OVERRIDES_PER_SERVER = 16
_LARGE_BYTES = 100 * 2**20
_LEASE_SECONDS = 5.0
_CODE_LEASE_SECONDS = 1.0

Work = Literal["copy", "engine", "code"]
"""Copying a model's files, loading one on an engine, or loading one that runs its author's code."""


def simplified(schedule: ScheduleConfig, devices: Collection[ForwardType], cores: int) -> ScheduleConfig:
    """Schedules run alike on a machine with these `devices`, besides its CPU, if this makes them equal."""
    chosen = (ForwardType.AUTO, ForwardType.ALL)
    names_engine = schedule.type is ForwardType.AUTO and schedule.engine is not EngineName.AUTO
    primary = ForwardType.CPU if names_engine or (schedule.type in chosen and not devices) else schedule.type
    backup = ForwardType.CPU if schedule.backup_type in chosen else schedule.backup_type
    used = {primary, backup, *(delegate.type for delegate in schedule.delegates)}
    # A delegate's code may hand its nodes to any device.
    any_gpu = schedule.runs_user_code or not used.isdisjoint({ForwardType.GPU, *chosen})
    on_gpu = any(any_gpu or gpu in used for gpu in GPU_TYPES if gpu in devices)
    return schedule.with_changes(
        type=primary,
        backup_type=backup,
        mode=schedule.mode if on_gpu else 0,
        num_threads=schedule.num_threads and min(schedule.num_threads, cores),
    )


@dataclass(frozen=True)
class Tenant:
    session: int
    model: str
    named: bool
    busy: bool
    last_used: float


def coldest(tenants: Iterable[Tenant]) -> Tenant | None:
    return min((each for each in tenants if not each.busy), key=lambda each: each.last_used, default=None)


def crowding(tenants: Sequence[Tenant], model: str) -> list[Tenant]:
    """The override sessions of which one must go before `model` gets another; none if there is room."""
    overrides = [each for each in tenants if not each.named]
    own = [each for each in overrides if each.model == model]
    if len(own) >= OVERRIDES_PER_MODEL:
        return own
    return overrides if len(overrides) >= OVERRIDES_PER_SERVER else []


def expired(tenants: Iterable[Tenant], idle_since: float) -> list[Tenant]:
    return [each for each in tenants if not each.named and not each.busy and each.last_used < idle_since]


class LoadPermits:
    """Bounds the loads that run at once, without letting slow ones shut out quick ones.

    Each kind of work has permits of its own, for small loads and for large. A small load that outlasts its lease goes
    on without its permit. A large one keeps it, since many of those at once would exhaust memory.
    """

    def __init__(self, small: int, large: int) -> None:
        self._small: dict[Work, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(small))
        self._large: dict[Work, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(large))

    @asynccontextmanager
    async def taken(self, work: Work, memory: int = 0) -> AsyncIterator[None]:
        large = memory >= _LARGE_BYTES
        permits = (self._large if large else self._small)[work]
        await permits.acquire()
        with ExitStack() as held:
            held.callback(permits.release)
            if not large:
                lease = _CODE_LEASE_SECONDS if work == "code" else _LEASE_SECONDS
                held.callback(asyncio.get_running_loop().call_later(lease, held.close).cancel)
            yield


def memory_of(pids: Iterable[int | None], *, shared: bool) -> int:
    """Resident bytes, with or without the pages that other processes use too."""
    total = 0
    for pid in filter(None, pids):
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            total += process.memory_info().rss if shared else process.memory_full_info().uss
    return total
