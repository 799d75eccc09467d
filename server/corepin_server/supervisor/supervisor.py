"""The supervisor's face: it answers the front ends, and does the housekeeping."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from corepin.cpu import throttled_seconds
from corepin.running.target import Target
from corepin_server.errors import SessionGoneError
from corepin_server.ipc.contract import Activity, FrontEnd, IndexRow, SessionInfo, SessionKey, WorkerLink
from corepin_server.ipc.messages import socket_pair
from corepin_server.options import ControlMode
from corepin_server.supervisor.catalog import Catalog
from corepin_server.supervisor.context import Context
from corepin_server.supervisor.lifecycle import Lifecycle
from corepin_server.supervisor.repository_control import RepositoryControl
from corepin_server.supervisor.sessions import Sessions
from corepin_server.tasks import spawn
from corepin_server.telemetry.metrics import SessionGauges, Snapshot
from corepin_server.telemetry.stats import ModelLabels, ModelStats, combined
from corepin_server.worker.main import run_helper

_TIDY_SECONDS = 2.0
_PLANNERS_IDLE_SECONDS = 20.0


class Supervisor:
    def __init__(self, context: Context, catalog: Catalog) -> None:
        self._context = context
        self._sessions = Sessions(context)
        self._lifecycle = Lifecycle(context, self._sessions)
        self.repository = RepositoryControl(context, catalog, self._lifecycle)
        self._chores: list[asyncio.Task[None]] = []
        self._last_stats: dict[FrontEnd, dict[ModelLabels, ModelStats]] = {}
        self._stats_of_the_dead: dict[ModelLabels, ModelStats] = {}

    async def start(self) -> dict[str, str]:
        """Returns what is wrong with each model that is broken."""
        self._chores.append(spawn(self._tidy_forever()))
        broken = await self.repository.start()
        if self._context.options.control_mode is ControlMode.POLL:
            self._chores.append(spawn(self.repository.poll_forever()))
        elif self._context.options.control_mode is ControlMode.NONE and self._context.options.memory_budget is None:
            self._rest_planners(0.0)
        return broken

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        for host in self._sessions.hosts.values():
            host.loading.cancel()
        await asyncio.gather(*(host.stop() for host in list(self._sessions.hosts.values())))
        self._context.forks.close()
        self._sessions.folder.remove()

    async def attach(self, front_end: FrontEnd) -> None:
        self._context.front_ends.append(front_end)
        for name in list(self._lifecycle.models):
            if state := self._lifecycle.models.get(name):
                await front_end.publish(name, state.info(name))
        await front_end.set_ready(self.repository.ready)

    def detach(self, front_end: FrontEnd) -> None:
        """What it last reported stays in the totals, so that counters never fall."""
        self._context.front_ends.remove(front_end)
        self._stats_of_the_dead = combined([self._stats_of_the_dead, self._last_stats.pop(front_end, {})])

    async def open_session(self, key: SessionKey) -> SessionInfo:
        if (loaded := self._lifecycle.generations.get(key.generation)) is None:
            raise SessionGoneError("the version is no longer served")
        return await self._sessions.open(loaded, key.schedule)

    async def connect(self, session: int, target: Target) -> WorkerLink:
        if (host := self._sessions.hosts.get(session)) is None or host.stopped:
            raise SessionGoneError("the session has been closed")
        return await host.worker(target).link()

    async def check_worker(self, pid: int, running_seconds: float) -> None:
        self._context.watchdog.check(pid, running_seconds)

    async def start_helper(self) -> WorkerLink:
        context = self._context
        ours, theirs = socket_pair()
        child = context.forks.workers.fork("helper", run_helper, [theirs], context.memory_growth)
        await child.report()
        context.watchdog.watch(child, computes=True)
        context.other_pids.add(child.pid)
        child.exited.add_done_callback(lambda _: context.other_pids.discard(child.pid))
        return WorkerLink(child.pid, 1, ours)

    async def load(self, name: str) -> None:
        # A caller that hangs up must not leave a load half done.
        await asyncio.shield(spawn(self.repository.load(name)))

    async def unload(self, name: str) -> None:
        await asyncio.shield(spawn(self.repository.unload(name)))

    async def index(self) -> list[IndexRow]:
        return await self.repository.index()

    async def sessions(self) -> list[dict[str, Any]]:
        activity = await self._context.activity()
        return [host.describe(activity.get(number, Activity())) for number, host in self._sessions.hosts.items()]

    async def total_stats(self) -> dict[ModelLabels, ModelStats]:
        async def collect(front_end: FrontEnd) -> None:
            self._last_stats[front_end] = await front_end.stats()

        await self._context.tell(collect)
        totals = combined(self._last_stats.values())
        for labels in totals.keys() & self._stats_of_the_dead.keys():
            totals[labels].add(self._stats_of_the_dead[labels])
        return totals

    async def metrics(self) -> Snapshot:
        context = self._context
        stats, activity = await self.total_stats(), await context.activity()
        gauges = []
        for number, host in self._sessions.hosts.items():
            use = activity.get(number, Activity())
            lanes = host.info.lanes if host.info else 0
            backend, labels = str(host.serving(use) or ""), host.loaded.generation.labels
            gauges.append(SessionGauges(labels, host.name or "", backend, host.state, lanes, use.waiting, host.memory))
        ready, restarts, failed = self.repository.ready, dict(context.restarts), self._lifecycle.failures()
        return Snapshot(stats, restarts, gauges, failed, ready, context.machine.budget, throttled_seconds())

    async def _tidy_forever(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            await asyncio.wait([spawn(self._sessions.tidy())])
            self._rest_planners(_PLANNERS_IDLE_SECONDS)

    def _rest_planners(self, idle_seconds: float) -> None:
        planners, loading = self._context.forks.planners, self._context.tasks_running
        if not loading and time.monotonic() - self._context.last_task >= idle_seconds:
            planners.close()
