"""One session as the supervisor holds it: a plan, cores, and a worker for each backend in use."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from dataclasses import dataclass, replace
from typing import Any, Literal

from corepin.cpu import Demand, Placement, fit_lanes
from corepin.errors import CorepinError, LoadError
from corepin.planning.plan import Plan
from corepin.planning.planner import RACE_SECONDS, make_plan, named_trials_seconds, settle_plan
from corepin.running.target import Target
from corepin.schedule import EngineName, ForwardType, ScheduleConfig
from corepin_server.errors import WorkerDiedError
from corepin_server.ipc.contract import Activity, Generation, SessionInfo, SessionKey, WorkerSpec
from corepin_server.supervisor.context import Context
from corepin_server.supervisor.snapshot import Snapshot
from corepin_server.supervisor.worker_host import WorkerHost
from corepin_server.tasks import spawn

State = Literal["loading", "ready", "draining", "failed"]
_LARGEST_RESPONSE = 2**30
_PLAN_SECONDS_PER_100_MB = 45.0
_numbers = itertools.count(1)

log = logging.getLogger("corepin")


@dataclass
class Loaded:
    """A generation with its files, which are copied on first need."""

    generation: Generation
    snapshot: asyncio.Task[Snapshot] | None = None
    memory: int = 0
    """What a session of it cost when last measured."""
    closed: bool = False


class SessionHost:
    def __init__(self, context: Context, loaded: Loaded, schedule: ScheduleConfig) -> None:
        self.id = next(_numbers)
        self.loaded, self.schedule, self.source = loaded, schedule, loaded.generation.source
        self.key = SessionKey(loaded.generation.id, schedule)
        self.name = next((name for name, each in self.source.settings.schedules.items() if each == schedule), None)
        self.state: State = "loading"
        self.since = time.monotonic()
        self.loading: asyncio.Task[SessionInfo]
        self.info: SessionInfo | None = None
        self.problem: CorepinError | None = None
        self.placement: Placement | None = None
        self.workers: dict[Target, WorkerHost] = {}
        self.snapshot: Snapshot
        self.demand: Demand
        self.stopped = False
        self._context = context

    @property
    def memory(self) -> int:
        return sum(worker.memory for worker in self.workers.values())

    def enter(self, state: State) -> None:
        self.state, self.since = state, time.monotonic()

    async def make_plan(self, probe: bool = True) -> Plan:
        context, model = self._context, self.snapshot.intact()
        timeout = _PLAN_SECONDS_PER_100_MB * max(1.0, self.snapshot.size / 100e6)
        # Python code may well download its weights as it loads.
        timeout *= 10 if model.reference_engine is EngineName.PYTHON else 1
        timeout += named_trials_seconds(self.schedule, self.snapshot.size)
        arguments = (model, self.schedule, self.source.settings, context.cache, probe)
        try:
            return await context.run_task(self.source.name, timeout, 0, make_plan, *arguments)
        except WorkerDiedError as error:
            if not probe:
                raise LoadError(f"{model.reference_engine} cannot load {self.source.path}: {error}") from None
            return await self.make_plan(probe=False)

    async def settle_plan(self, plan: Plan) -> Plan:
        timeout = 2 * RACE_SECONDS * max(1.0, self.snapshot.size / 100e6)
        arguments = (plan, self.snapshot.intact(), self.schedule, self.source.settings, self._context.cache)
        return await self._context.run_task(self.source.name, timeout, 0, settle_plan, *arguments)

    def adopt(self, plan: Plan) -> SessionInfo:
        # Only the operator gives cores away.
        schedule = self.schedule if self.name else self.schedule.with_reserved_cores(0)
        machine = self._context.machine
        one_lane = plan.reference.backend.engine is EngineName.PYTHON
        self.demand = fit_lanes(machine, schedule, machine.budget if one_lane else 1)
        triton = self.source.triton
        view = triton.view(plan.signature, keep=self.schedule.save_tensors) if triton else None
        self.info = SessionInfo(self.id, plan, view, self.demand.lanes)
        return self.info

    async def start_primaries(self) -> None:
        assert self.info is not None
        plan, problem = self.info.plan, None
        for target in plan.primaries:
            try:
                await self.worker(target).ensure()
            except LoadError as error:
                problem = error
                if plan.backup in (None, target):
                    raise
                spawn(self.worker(target).keep_trying())
        if problem is not None and plan.backup is not None:
            await self.worker(plan.backup).ensure()

    def worker(self, target: Target) -> WorkerHost:
        if target not in self.workers:
            labels = self.loaded.generation.labels
            self.workers[target] = WorkerHost(self._context, self.id, labels, target, lambda: self._spec(target))
        return self.workers[target]

    def move(self, placement: Placement) -> None:
        self.placement = placement
        for target, worker in self.workers.items():
            worker.move(self._placement_for(target))

    async def stop(self) -> None:
        self.stopped = True
        await asyncio.gather(*(worker.stop() for worker in self.workers.values()))

    def serving(self, activity: Activity) -> Target | None:
        if self.info is None:
            return None
        plan = self.info.plan
        order = [*plan.primaries, *filter(None, [plan.backup])]
        alive = [target for target in order if target in self.workers and self.workers[target].process]
        return alive[-1 if activity.bypassing else 0] if alive else plan.primaries[0]

    def describe(self, activity: Activity) -> dict[str, Any]:
        target, plan = self.serving(activity), self.info and self.info.plan
        process = self.workers[target].process if target in self.workers else None
        row: dict[str, Any] = {
            "model": self.source.name,
            "version": str(self.source.version),
            "schedule": self.name,
            "config": self.schedule.to_dict(),
            "state": self.state,
            "error": self.problem and str(self.problem),
            "backend": target and str(target),
            "pid": process and process.child.pid,
            "cores": list(self.placement.cores) if self.placement else [],
            "lanes": [list(lane) for lane in self.placement.lanes] if self.placement else [],
            "cpu_bind_mode": self.placement and str(self.placement.bind_mode),
            "queue_depth": activity.waiting,
            "memory_bytes": self.memory,
            "batching": None,
            "partitions": [],
        }
        if plan and target:
            row |= {"num_threads": self.demand.num_threads, **plan.describe(target)}
            if target == plan.primaries[0]:
                for partition, seconds in zip(row["partitions"], activity.partition_seconds, strict=False):
                    partition["total_seconds"] = seconds
        return row

    def _wide_threads(self, target: Target) -> int:
        """For a lone caller, where the schedule leaves the threads to us; otherwise 0."""
        assert self.info is not None
        schedule = self.schedule
        if schedule.num_threads or schedule.lanes or target.backend.type is not ForwardType.CPU or target.delegates:
            return 0
        threads = self.info.plan.useful_threads(self.demand.lanes)
        return threads if threads > 1 else 0

    def _placement_for(self, target: Target) -> Placement:
        assert self.placement is not None
        if target.backend.type is ForwardType.CPU or self.schedule.lanes:
            return self.placement
        return replace(self.placement, lanes=(self.placement.cores,))

    def _spec(self, target: Target) -> WorkerSpec:
        assert self.info is not None
        context = self._context
        return WorkerSpec(
            model=self.snapshot.intact(),
            plan=self.info.plan,
            target=target,
            schedule=self.schedule,
            placement=self._placement_for(target),
            threads=self.demand.num_threads,
            wide_threads=self._wide_threads(target),
            cache=context.cache,
            triton=self.source.triton,
            view=self.info.view,
            samples=self.source.settings.verification.samples if self.info.plan.run_seconds else None,
            memory_growth=context.memory_growth,
            max_response_bytes=min(_LARGEST_RESPONSE, context.machine.memory_limit // 8),
        )
