"""The pool: exactly one session per (model version, schedule), with its cores and its share of memory."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace

from corepin.cpu import Placement, place
from corepin.errors import LoadError, RunError
from corepin.planning.plan import Plan
from corepin.running.fallback import log_fallback
from corepin.schedule import ForwardType, ScheduleConfig
from corepin_server.errors import OverloadedError, SessionGoneError, WorkerDiedError
from corepin_server.ipc.contract import Activity, SessionInfo, SessionKey
from corepin_server.supervisor.context import Context, Failure
from corepin_server.supervisor.copies import CopyFolder, ModelCopy, copy_model
from corepin_server.supervisor.room import LoadPermits, Tenant, coldest, crowding, expired, memory_of, simplified
from corepin_server.supervisor.session_host import SessionHost, Stock
from corepin_server.tasks import spawn

_FRESH_SECONDS = 0.1
"""Requests that waited for a session need a moment to reach it."""
_WAIT_FOR_IDLE_SECONDS = 2.0
_COPY_TIMEOUT = 600.0
_WORKER_BYTES = 24 * 2**20
_RACE_BYTES = 128 * 2**20
"""A trial starts a fresh interpreter, with a second engine."""

log = logging.getLogger("corepin")


@dataclass
class _Race:
    host: SessionHost
    task: asyncio.Task[None]
    memory: int = 0
    """Set aside for it."""


class Sessions:
    def __init__(self, context: Context) -> None:
        self.hosts: dict[int, SessionHost] = {}
        """Draining ones too."""
        self.folder = CopyFolder(context.cache)
        self._context = context
        self._current: dict[SessionKey, SessionHost] = {}
        self._placements: dict[Hashable, Placement] = {}
        budgeted = context.options.memory_budget is not None
        permits = min(context.machine.budget, 4)
        self._permits = LoadPermits(permits, 1 if budgeted else permits)
        self._room = asyncio.Lock()
        """Held while memory is being found."""
        self._race: _Race | None = None
        self._admission = asyncio.Lock()
        self._stopped = False

    async def open(self, stock: Stock, schedule: ScheduleConfig) -> SessionInfo:
        """However many callers ask at once, the session loads once. An override that changes nothing gets none."""
        devices: Collection[ForwardType] | None = None
        while True:
            async with self._admission:
                alike = self._alike(stock, schedule, list(ForwardType) if devices is None else devices)
                if devices is not None or alike == self._alike(stock, schedule, ()):
                    host = await self._host_for(stock, alike)
                    break
            # Only if they decide it, and with no lock held, since looking is slow.
            devices = await self._context.devices()
        await asyncio.wait([host.loading])
        if host.loading.cancelled():
            raise SessionGoneError("the session was closed as it loaded")
        return host.loading.result()

    async def close(self, host: SessionHost) -> None:
        """Returns when its requests are answered and its workers have gone."""
        if self._current.get(host.key) is host:
            del self._current[host.key]
        if host.closing is None:
            host.loading.cancel()
            if self._race and self._race.host is host:
                self._race.task.cancel()
            host.enter("draining")
            host.closing = spawn(self._drain(host))
        # A load or a race that evicts a session may itself be cancelled.
        await asyncio.shield(host.closing)

    async def close_all_of(self, stock: Stock) -> None:
        stock.closed = True
        await asyncio.gather(*(self.close(host) for host in list(self.hosts.values()) if host.stock is stock))
        if stock.copy is not None:
            stock.copy.cancel()
        # With no thread to be had, the copy stays until the daemon stops.
        with suppress(RuntimeError):
            await asyncio.to_thread(self.folder.remove, stock.generation.id)

    async def stop(self) -> None:
        """At shutdown, when nothing is left to drain."""
        self._stopped = True
        self._current.clear()
        if self._race:
            self._race.task.cancel()
        for host in self.hosts.values():
            host.loading.cancel()
        await asyncio.gather(*(host.stop() for host in list(self.hosts.values())))

    def start_race(self) -> bool:
        """Starts the next race that is due, unless one is running. Returns whether one is running now."""
        # Loads at start-up would disturb its timings, and it would slow them.
        if self._race is None and not self._context.starting:
            due = (host for host in self._current.values() if host.race_is_due)
            if host := min(due, key=lambda each: (each.race_failure is not None, each.name is None), default=None):
                self._race = _Race(host, spawn(self._settle(host)))
                self._race.task.add_done_callback(self._after_race)
        return self._race is not None

    async def tidy(self) -> None:
        self.start_race()
        for host in self.hosts.values():
            # Any other session loads only for a request.
            if host.name and self._context.options.memory_budget is None and host.may_retry(asked=False):
                spawn(self.open(host.stock, host.schedule))
            if host.placement is not None:
                host.move(host.placement)
            for each in host.worker_hosts.values():
                each.recycle_if_bloated()
        idle_since = time.monotonic() - self._context.options.override_idle_seconds
        if with_spares := [host for host in self._current.values() if host.spare_targets()]:
            activity = await self._context.activity()
            for host in with_spares:
                if activity.get(host.id, Activity()).detour_used < idle_since:
                    host.unload_spares(idle_since)
        if any(host.name is None for host in self._current.values()):
            for tenant in expired(await self._tenants(), idle_since):
                spawn(self.close(self.hosts[tenant.session]))
        if self._context.options.memory_budget is not None and not self._room.locked():
            async with self._room:
                await self._make_room(0, keep=1)

    def _alike(self, stock: Stock, schedule: ScheduleConfig, devices: Collection[ForwardType]) -> ScheduleConfig:
        """A named or open schedule that runs as `schedule` would, or else `schedule`."""
        known = [*stock.generation.source.settings.schedules.values()]
        known += [host.schedule for host in self._current.values() if host.stock is stock]
        if schedule in known:
            return schedule
        cores = self._context.machine.budget
        plain = simplified(schedule, devices, cores)
        return next((each for each in known if simplified(each, devices, cores) == plain), schedule)

    async def _host_for(self, stock: Stock, schedule: ScheduleConfig) -> SessionHost:
        if host := self._current.get(SessionKey(stock.generation.id, schedule)):
            if not host.may_retry(asked=True):
                return host
            self._forget(host)
        host = SessionHost(self._context, stock, schedule, host.failure if host else None)
        await self._admit(host)
        return host

    async def _admit(self, host: SessionHost) -> None:
        if host.name is None and (crowd := crowding(await self._tenants(), host.source.name)):
            if (victim := coldest(crowd)) is None:
                raise OverloadedError(
                    f"{len(crowd)} sessions made by request overrides are busy, which is the limit; "
                    "try again later, or name a schedule in corepin.yaml"
                )
            del self._current[self.hosts[victim.session].key]
            spawn(self.close(self.hosts[victim.session]))
        if host.stock.closed or self._stopped:
            raise SessionGoneError("the version is no longer served")
        self._current[host.key] = self.hosts[host.id] = host
        host.loading = spawn(self._load(host))

    async def _load(self, host: SessionHost) -> SessionInfo:
        try:
            host.copy = await self._copy(host.stock)
            needed = host.stock.memory or 2 * host.copy.size + _WORKER_BYTES
            async with self._permits.taken("code" if host.runs_user_code else "engine", needed):
                async with self._room:
                    await self._make_room(needed)
                    host.expected_memory = needed
                info = await self._start(host, await host.make_plan(), backup_will_do=True)
        except Exception as error:
            host.enter("failed")
            host.failure, host.info, host.placement = Failure.after(host.failure, error), None, None
            await host.stop()
            self._place()
            raise host.failure.error from None
        finally:
            host.expected_memory = 0
        if reason := info.plan.fallback_reason:
            log_fallback(host.source.name, info.plan.primaries[0], reason)
        self.start_race()
        return info

    async def _start(self, host: SessionHost, plan: Plan, backup_will_do: bool) -> SessionInfo:
        info = host.adopt(plan)
        self._place()
        await host.start_primaries(backup_will_do)
        self._place()
        host.enter("ready")
        host.failure, host.stock.proven, host.stock.memory = None, True, host.memory
        return info

    async def _copy(self, stock: Stock) -> ModelCopy:
        source, folder = stock.generation.source, self.folder.place_for(stock.generation.id)

        async def make() -> ModelCopy:
            async with self._permits.taken("copy"):
                return await self._context.run_task(source.name, _COPY_TIMEOUT, copy_model, source.path, folder)

        stock.copy = stock.copy or spawn(make())
        try:
            copy = await asyncio.shield(stock.copy)
        except Exception as error:
            stock.copy = None
            if isinstance(error, WorkerDiedError):
                raise LoadError(f"cannot read {source.path}: {error}") from None
            raise
        budget = self._context.options.memory_budget
        if budget is not None and copy.size > budget:
            raise LoadError(f"{source.path} holds {copy.size} bytes, more than the --memory-budget of {budget}")
        return copy

    async def _settle(self, host: SessionHost) -> None:
        info = host.info
        assert info is not None
        try:
            await self._make_room_for_race(host)
            plan = await host.settle_plan(info.plan)
            if plan.primaries == info.plan.primaries:
                host.info = replace(info, plan=plan)
            # A race that is cut short may not have reached the backend that won before.
            elif plan.settled or plan.primaries != (plan.reference,):
                host = await self._move(host, plan)
            if not plan.settled:
                raise RunError("it was cut short")
            host.race_failure = None
        except Exception as error:
            host.put_off_race(error)

    def _after_race(self, _: object) -> None:
        self._race = None
        self.start_race()

    async def _move(self, old: SessionHost, plan: Plan) -> SessionHost:
        """The winner loads beside the old session, in the memory that was set aside for the race."""
        new = SessionHost(self._context, old.stock, old.schedule, None)
        new.copy, new.race_failure, self.hosts[new.id] = old.copy, old.race_failure, new
        new.loading = spawn(self._start(new, plan, backup_will_do=False))
        loser = new
        try:
            await new.loading
            if self._current.get(old.key) is old:
                log.info('model "%s" moves to %s: %s', old.source.name, plan.primaries[0], plan.why)
                self._current[old.key], loser = new, old
        finally:
            spawn(self.close(loser))
        return new

    async def _make_room_for_race(self, host: SessionHost) -> None:
        """It holds the reference and a candidate. Only idle sessions give way, and only if that will be enough."""
        if (budget := self._context.options.memory_budget) is None:
            return
        needed = 2 * host.memory + _RACE_BYTES
        async with self._room:
            while (excess := self._memory_in_use() + needed - budget) > 0:
                idle = [each for each in await self._tenants() if not each.busy and each.session != host.id]
                if sum(self.hosts[each.session].memory for each in idle) < excess or not (victim := coldest(idle)):
                    raise OverloadedError(f"--memory-budget has no room for the {needed >> 20} MiB that it needs")
                await self.close(self.hosts[victim.session])
            assert self._race is not None
            self._race.memory = needed

    async def _drain(self, host: SessionHost) -> None:
        await self._context.tell(lambda front_end: front_end.retire(host.id))
        await host.stop()
        self._forget(host)

    def _forget(self, host: SessionHost) -> None:
        if self._current.get(host.key) is host:
            del self._current[host.key]
        self.hosts.pop(host.id, None)
        self._place()

    def _place(self) -> None:
        # A new version takes the cores of the one that it replaces, so reserved cores are not needed twice.
        claims = {host: (host.source.name, host.name or host.schedule) for host in self.hosts.values() if host.info}
        demands = {claim: host.demand for host, claim in claims.items()}
        self._placements = place(self._context.machine, demands, self._placements)  # type: ignore[arg-type]
        for host, claim in claims.items():
            host.move(self._placements[claim])

    async def _tenants(self) -> list[Tenant]:
        activity, now = await self._context.activity(), time.monotonic()
        tenants = []
        for host in self._current.values():
            use = activity.get(host.id, Activity())
            awaited = not use.last_used and now - host.since < _FRESH_SECONDS
            busy = bool(use.pending) or host.state == "loading" or awaited
            last_used = host.since if host.state == "failed" else max(use.last_used, host.since)
            tenants.append(Tenant(host.id, host.source.name, host.name is not None, busy, last_used))
        return tenants

    async def _make_room(self, needed: int, keep: int = 0) -> None:
        budget = self._context.options.memory_budget
        patience = time.monotonic() + _WAIT_FOR_IDLE_SECONDS
        while budget is not None and self._memory_in_use() + needed > budget:
            tenants = [each for each in await self._tenants() if self.hosts[each.session].state == "ready"]
            race = self._race
            if race and race.memory and all(each.busy or each.session == race.host.id for each in tenants):
                race.task.cancel()
                race.host.put_off_race(OverloadedError("a load or a request needed its share of --memory-budget"))
                await asyncio.wait([race.task])
                continue
            tenants = [each for each in tenants if not (race and race.memory and each.session == race.host.id)]
            if len(tenants) <= keep:
                if not (needed and any(host.expected_memory for host in self.hosts.values())):
                    return
                # Only other loads fill the budget, and what they load must get its turn before it gives way.
                await asyncio.sleep(_FRESH_SECONDS)
                patience = time.monotonic() + _WAIT_FOR_IDLE_SECONDS
                continue
            # Where every model is busy, they take turns: the one that has been loaded longest drains.
            longest = min(tenants, key=lambda each: self.hosts[each.session].since)
            if victim := coldest(tenants) or (longest if needed and time.monotonic() > patience else None):
                await self.close(self.hosts[victim.session])
            elif not needed:
                return
            else:
                await asyncio.sleep(0.02)

    def _memory_in_use(self) -> int:
        """Resident memory of the daemon's own processes counts too, so that the budget bounds the whole."""
        context, hosts = self._context, self.hosts.values()
        own = memory_of((os.getpid(), context.forks.workers.pid, context.forks.planners.pid), shared=True)
        # These share their libraries with the processes above.
        others = memory_of(context.other_pids, shared=False)
        loading = memory_of((child.pid for child in context.awaited), shared=False)
        expected = sum(host.expected_memory for host in hosts) + (self._race.memory if self._race else 0)
        return own + others + sum(host.memory for host in hosts) + max(loading, expected)
