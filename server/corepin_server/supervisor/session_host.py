"""One session as the supervisor holds it: a plan, cores, and a worker for each backend in use."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from dataclasses import dataclass, replace
from typing import Any, Literal

from corepin.cpu import Demand, Placement, fit_lanes
from corepin.engines import get_engine
from corepin.errors import BackendUnavailableError, LoadError
from corepin.planning.plan import Plan
from corepin.planning.planner import RACE_SECONDS, make_plan, named_trials_seconds, settle_plan
from corepin.process import TimedOutError
from corepin.running.target import Target
from corepin.schedule import ForwardType, ScheduleConfig
from corepin_server.errors import UnavailableError, WorkerDiedError
from corepin_server.ipc.contract import Activity, Generation, SessionInfo, SessionKey, WorkerSpec
from corepin_server.supervisor.context import Context, Failure
from corepin_server.supervisor.copies import ModelCopy
from corepin_server.supervisor.worker_host import WorkerHost
from corepin_server.tasks import spawn

State = Literal["loading", "ready", "draining", "failed"]
_LARGEST_RESPONSE = 2**30
_PLAN_SECONDS_PER_100_MB = 45.0
_RETRY_ON_REQUEST_SECONDS = 10.0
_numbers = itertools.count(1)

log = logging.getLogger("corepin")


@dataclass
class Stock:
    """What the sessions of one generation are made from: its files, copied on first need."""

    generation: Generation
    copy: asyncio.Task[ModelCopy] | None = None
    memory: int = 0
    """What a session of it cost when last measured."""
    proven: bool = False
    """Whether a session of it has ever been ready."""
    withdrawal: asyncio.Task[None] | None = None
    """Set once it is found not to load. Its requests wait for this, which loads a stand-in."""
    closed: bool = False


class SessionHost:
    def __init__(self, context: Context, stock: Stock, schedule: ScheduleConfig, failure: Failure | None) -> None:
        self.id = next(_numbers)
        self.stock, self.schedule, self.source = stock, schedule, stock.generation.source
        self.key = SessionKey(stock.generation.id, schedule)
        self.name = next((name for name, each in self.source.settings.schedules.items() if each == schedule), None)
        self.state: State = "loading"
        self.since = time.monotonic()
        self.loading: asyncio.Task[SessionInfo]
        self.closing: asyncio.Task[None] | None = None
        self.info: SessionInfo | None = None
        self.failure = failure
        """Of the last try to load it, until one works."""
        self.race_failure: Failure | None = None
        self.placement: Placement | None = None
        self.worker_hosts: dict[Target, WorkerHost] = {}
        self.copy: ModelCopy
        self.demand: Demand
        self.expected_memory = 0
        """Set aside for it while it loads."""
        self.stopped = False
        self._context = context

    @property
    def memory(self) -> int:
        return sum(each.memory for each in self.worker_hosts.values())

    @property
    def runs_user_code(self) -> bool:
        return self.schedule.runs_user_code or get_engine(self.copy.intact().reference_engine).runs_user_code

    @property
    def race_is_due(self) -> bool:
        unsettled = self.state == "ready" and self.info is not None and not self.info.plan.settled
        return unsettled and (self.race_failure is None or self.race_failure.is_due)

    def put_off_race(self, error: Exception) -> None:
        earlier, self.race_failure = self.race_failure, Failure.after(self.race_failure, error, "racing")
        if str(earlier) != str(self.race_failure):
            name = self.source.name
            log.warning('the race of model "%s" will be run again: %s', name, self.race_failure, extra={"model": name})

    def enter(self, state: State) -> None:
        self.state, self.since = state, time.monotonic()

    def may_retry(self, asked: bool) -> bool:
        if self.state != "failed" or self.failure is None:
            return False
        if asked:
            return self.failure.is_due or time.monotonic() - self.since > _RETRY_ON_REQUEST_SECONDS
        return self.failure.is_due and not isinstance(self.failure.error, BackendUnavailableError)

    async def make_plan(self, probe: bool = True) -> Plan:
        context, model = self._context, self.copy.intact()
        timeout = _PLAN_SECONDS_PER_100_MB * max(1.0, self.copy.size / 100e6)
        # Python code may well download its weights as it loads.
        timeout *= 10 if get_engine(model.reference_engine).runs_user_code else 1
        timeout += named_trials_seconds(self.schedule, self.copy.size)
        arguments = (model, self.schedule, self.source.settings, context.cache, probe)
        try:
            return await context.run_task(self.source.name, timeout, make_plan, *arguments)
        except (WorkerDiedError, TimedOutError) as error:
            if probe:
                return await self.make_plan(probe=False)
            kind = UnavailableError if isinstance(error, TimedOutError) else LoadError
            raise kind(f"{model.reference_engine} cannot load {self.source.path}: {error}") from None

    async def settle_plan(self, plan: Plan) -> Plan:
        timeout = 2 * RACE_SECONDS * max(1.0, self.copy.size / 100e6)
        arguments = (plan, self.copy.intact(), self.schedule, self.source.settings, self._context.cache)
        return await self._context.run_task(self.source.name, timeout, settle_plan, *arguments)

    def adopt(self, plan: Plan) -> SessionInfo:
        # Only the operator gives cores away.
        schedule = self.schedule if self.name else self.schedule.with_reserved_cores(0)
        machine = self._context.machine
        one_lane = get_engine(plan.reference.backend.engine).runs_user_code
        self.demand = fit_lanes(machine, schedule, machine.budget if one_lane else 1)
        triton = self.source.triton
        view = triton.view(plan.signature, keep=self.schedule.save_tensors) if triton else None
        self.info = SessionInfo(self.id, plan, view, self.demand.lanes)
        return self.info

    async def start_primaries(self, backup_will_do: bool) -> None:
        assert self.info is not None
        plan, problem = self.info.plan, None
        for target in plan.primaries:
            try:
                await self.worker_host(target).ensure()
            except (LoadError, UnavailableError) as error:
                problem = error
                if not backup_will_do or plan.backup in (None, target):
                    raise
                spawn(self.worker_host(target).keep_trying())
        if problem is not None and plan.backup is not None:
            await self.worker_host(plan.backup).ensure()

    def worker_host(self, target: Target) -> WorkerHost:
        if target not in self.worker_hosts:
            labels = self.stock.generation.labels
            self.worker_hosts[target] = WorkerHost(self._context, self.id, labels, target, lambda: self._spec(target))
        return self.worker_hosts[target]

    def move(self, placement: Placement) -> None:
        self.placement = placement
        for target, each in self.worker_hosts.items():
            each.move(self._placement_for(target))

    def spare_targets(self) -> list[Target]:
        """Those that have a worker only for detours. None while a primary is down, since the next request needs one."""
        primaries = self.info.plan.primaries if self.info and self.state == "ready" else ()
        if not primaries or not all(self.worker_hosts[target].worker for target in primaries):
            return []
        return [target for target in self.worker_hosts if target not in primaries]

    def unload_spares(self, idle_since: float) -> None:
        for target in self.spare_targets():
            if self.worker_hosts[target].unwanted_since(idle_since):
                spawn(self.worker_hosts.pop(target).stop())

    async def stop(self) -> None:
        self.stopped = True
        await asyncio.gather(*(each.stop() for each in self.worker_hosts.values()))

    def serving(self, activity: Activity) -> Target | None:
        if self.info is None:
            return None
        plan = self.info.plan
        order = [*plan.primaries, *filter(None, [plan.backup])]
        alive = [target for target in order if target in self.worker_hosts and self.worker_hosts[target].worker]
        return alive[-1 if activity.bypassing else 0] if alive else plan.primaries[0]

    def describe(self, activity: Activity) -> dict[str, Any]:
        target, plan = self.serving(activity), self.info and self.info.plan
        worker = self.worker_hosts[target].worker if target in self.worker_hosts else None
        row: dict[str, Any] = {
            "model": self.source.name,
            "version": str(self.source.version),
            "schedule": self.name,
            "config": self.schedule.to_dict(),
            "state": self.state,
            "error": self.failure and str(self.failure),
            "backend": target and str(target),
            "pid": worker and worker.child.pid,
            "cores": list(self.placement.cores) if self.placement else [],
            "lanes": [list(lane) for lane in self.placement.lanes] if self.placement else [],
            "cpu_bind_mode": self.placement and str(self.placement.bind_mode),
            "queue_depth": activity.waiting,
            "memory_bytes": self.memory,
            "settled": self.state == "failed",
            "batching": None,
            "partitions": [],
        }
        if plan and target:
            row |= {"num_threads": self.demand.num_threads, **plan.describe(target)}
            if self.race_failure:
                row["why"] += f"; the race will be run again: {self.race_failure}"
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
            model=self.copy.intact(),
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
            run_timeout=context.options.run_timeout,
        )
