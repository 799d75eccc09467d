"""The pool: exactly one session per (model version, schedule), with its cores and its share of memory."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace

import psutil

from corepin.cpu import Placement, place
from corepin.errors import CorepinError, LoadError
from corepin.planning.plan import Plan
from corepin.running.fallback import log_fallback
from corepin.schedule import ScheduleConfig
from corepin_server.errors import OverloadedError, SessionGoneError, WorkerDiedError
from corepin_server.ipc.contract import Activity, SessionInfo, SessionKey
from corepin_server.supervisor import eviction
from corepin_server.supervisor.context import Context
from corepin_server.supervisor.session_host import Loaded, SessionHost
from corepin_server.supervisor.snapshot import Snapshot, SnapshotFolder, take_snapshot
from corepin_server.tasks import spawn

_RETRY_FAILED_SECONDS = 10.0
_FRESH_SECONDS = 0.1
"""Requests that waited for a session need a moment to reach it."""
_WAIT_FOR_IDLE_SECONDS = 2.0
_SNAPSHOT_TIMEOUT = 600.0
_WORKER_BYTES = 24 * 2**20

log = logging.getLogger("corepin")


class Sessions:
    def __init__(self, context: Context) -> None:
        self.hosts: dict[int, SessionHost] = {}
        """Draining ones too."""
        self.folder = SnapshotFolder(context.cache)
        self._context = context
        self._current: dict[SessionKey, SessionHost] = {}
        self._placements: dict[Hashable, Placement] = {}
        budgeted = context.options.memory_budget is not None
        self._loads = asyncio.Semaphore(1 if budgeted else min(context.machine.budget, 4))
        self._races = asyncio.Lock()
        self._admission = asyncio.Lock()

    async def open(self, loaded: Loaded, schedule: ScheduleConfig) -> SessionInfo:
        """However many callers ask at once, the session loads once."""
        key = SessionKey(loaded.generation.id, schedule)
        host = self._current.get(key)
        if host is not None and host.state == "failed" and time.monotonic() - host.since > _RETRY_FAILED_SECONDS:
            self._forget(host)
        if key not in self._current:
            async with self._admission:
                if key not in self._current:
                    await self._admit(SessionHost(self._context, loaded, schedule))
        host = self._current[key]
        await asyncio.wait([host.loading])
        if host.loading.cancelled():
            raise SessionGoneError("the session was closed as it loaded")
        return host.loading.result()

    async def close(self, host: SessionHost) -> None:
        """Returns when its requests are answered and its workers have gone."""
        if self._current.get(host.key) is host:
            del self._current[host.key]
        if host.state == "draining":
            return
        host.loading.cancel()
        host.enter("draining")
        await self._context.tell(lambda front_end: front_end.retire(host.id))
        await host.stop()
        self._forget(host)

    async def close_all_of(self, loaded: Loaded) -> None:
        loaded.closed = True
        await asyncio.gather(*(self.close(host) for host in list(self.hosts.values()) if host.loaded is loaded))
        if loaded.snapshot is not None:
            loaded.snapshot.cancel()
        await asyncio.to_thread(self.folder.remove, loaded.generation.id)

    async def tidy(self) -> None:
        for host in self.hosts.values():
            for worker in host.workers.values():
                worker.recycle_if_bloated()
        if any(host.name is None for host in self._current.values()):
            idle_since = time.monotonic() - self._context.options.override_idle_seconds
            for tenant in eviction.expired(await self._tenants(), idle_since):
                spawn(self.close(self.hosts[tenant.session]))
        if self._context.options.memory_budget is not None and not self._loads.locked():
            async with self._loads:
                await self._make_room(0, keep=1)

    async def _admit(self, host: SessionHost) -> None:
        if host.name is None and (crowd := eviction.crowding(await self._tenants(), host.source.name)):
            if (victim := eviction.coldest(crowd)) is None:
                raise OverloadedError(
                    f"{len(crowd)} sessions made by request overrides are busy, which is the limit; "
                    "try again later, or name a schedule in corepin.yaml"
                )
            del self._current[self.hosts[victim.session].key]
            spawn(self.close(self.hosts[victim.session]))
        if host.loaded.closed:
            raise SessionGoneError("the version is no longer served")
        self._current[host.key] = self.hosts[host.id] = host
        host.loading = spawn(self._load(host))

    async def _load(self, host: SessionHost, plan: Plan | None = None) -> SessionInfo:
        try:
            async with self._loads:
                host.snapshot = await self._snapshot(host.loaded)
                await self._make_room(host.loaded.memory or 2 * host.snapshot.size + _WORKER_BYTES)
                info = host.adopt(plan or await host.make_plan())
                self._place()
                await host.start_primaries()
                host.loaded.memory = host.memory
        except CorepinError as error:
            host.enter("failed")
            host.problem, host.info, host.placement = error, None, None
            self._place()
            await host.stop()
            raise
        host.enter("ready")
        self._place()
        if reason := info.plan.fallback_reason:
            log_fallback(host.source.name, info.plan.primaries[0], reason)
        if not info.plan.settled and host.name is not None and self._context.options.memory_budget is None:
            spawn(self._race_later(host, info))
        return info

    async def _snapshot(self, loaded: Loaded) -> Snapshot:
        source, folder = loaded.generation.source, self.folder.place_for(loaded.generation.id)
        if loaded.snapshot is None:
            task = self._context.run_task(source.name, _SNAPSHOT_TIMEOUT, 0, take_snapshot, source.path, folder)
            loaded.snapshot = spawn(task)
        try:
            snapshot = await asyncio.shield(loaded.snapshot)
        except CorepinError as error:
            loaded.snapshot = None
            raise (
                LoadError(f"cannot read {source.path}: {error}") if isinstance(error, WorkerDiedError) else error
            ) from None
        budget = self._context.options.memory_budget
        if budget is not None and snapshot.size > budget:
            raise LoadError(f"{source.path} holds {snapshot.size} bytes, more than the --memory-budget of {budget}")
        return snapshot

    async def _race_later(self, old: SessionHost, info: SessionInfo) -> None:
        async with self._races:
            while self._context.starting:
                await asyncio.sleep(0.5)
            if self._current.get(old.key) is not old:
                return
            plan = await old.settle_plan(info.plan)
            if self._current.get(old.key) is not old:
                return
            if plan.primaries == info.plan.primaries:
                old.info = replace(info, plan=plan)
                return
            new = SessionHost(self._context, old.loaded, old.schedule)
            self.hosts[new.id] = new
            new.loading = spawn(self._load(new, plan))
            await asyncio.wait([new.loading])
            if new.state == "ready" and self._current.get(old.key) is old:
                log.info('model "%s" moves to %s: %s', old.source.name, plan.primaries[0], plan.why)
                self._current[old.key] = new
                await self.close(old)
            else:
                await self.close(new)

    def _forget(self, host: SessionHost) -> None:
        if self._current.get(host.key) is host:
            del self._current[host.key]
        self.hosts.pop(host.id, None)
        self._place()

    def _place(self) -> None:
        # A new version takes the seat of the one that it replaces, so reserved cores are not needed twice.
        seats = {host: (host.source.name, host.name or host.schedule) for host in self.hosts.values() if host.info}
        demands = {seat: host.demand for host, seat in seats.items()}
        self._placements = place(self._context.machine, demands, self._placements)  # type: ignore[arg-type]
        for host, seat in seats.items():
            host.move(self._placements[seat])

    async def _tenants(self) -> list[eviction.Tenant]:
        activity, now = await self._context.activity(), time.monotonic()
        tenants = []
        for host in self._current.values():
            use = activity.get(host.id, Activity())
            awaited = not use.last_used and now - host.since < _FRESH_SECONDS
            busy = bool(use.pending) or host.state == "loading" or awaited
            last_used = host.since if host.state == "failed" else max(use.last_used, host.since)
            tenants.append(eviction.Tenant(host.id, host.source.name, host.name is not None, busy, last_used))
        return tenants

    async def _make_room(self, needed: int, keep: int = 0) -> None:
        budget = self._context.options.memory_budget
        patience = time.monotonic() + _WAIT_FOR_IDLE_SECONDS
        while budget is not None and self._memory_in_use() + needed > budget:
            tenants = [each for each in await self._tenants() if self.hosts[each.session].state == "ready"]
            if len(tenants) <= keep:
                return
            # Where every model is busy, they take turns: the one that has been loaded longest drains.
            longest = min(tenants, key=lambda each: self.hosts[each.session].since)
            if victim := eviction.coldest(tenants) or (longest if needed and time.monotonic() > patience else None):
                await self.close(self.hosts[victim.session])
            elif not needed:
                return
            else:
                await asyncio.sleep(0.02)

    def _memory_in_use(self) -> int:
        """Resident memory of the daemon's own processes counts too, so that the budget bounds the whole."""
        forks, total = self._context.forks, sum(host.memory for host in self.hosts.values())
        for pid in (os.getpid(), forks.workers.pid, forks.planners.pid):
            with suppress(psutil.Error):
                total += psutil.Process(pid).memory_info().rss if pid else 0
        # These share their libraries with the processes above.
        for pid in self._context.other_pids:
            with suppress(psutil.Error):
                total += psutil.Process(pid).memory_full_info().uss
        return total
