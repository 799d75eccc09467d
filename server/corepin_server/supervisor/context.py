"""What the parts of the supervisor share."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from corepin.cache import Cache
from corepin.cpu import Machine
from corepin_server.errors import UnavailableError, WorkerDiedError
from corepin_server.ipc.contract import Activity, FrontEnd
from corepin_server.ipc.forks import Forks
from corepin_server.options import ServeOptions
from corepin_server.supervisor.watchdog import Watchdog
from corepin_server.telemetry.stats import ModelLabels
from corepin_server.worker.main import run_task

T = TypeVar("T")


class Context:
    def __init__(self, options: ServeOptions, machine: Machine, forks: Forks) -> None:
        self.options, self.machine, self.forks = options, machine, forks
        self.cache = Cache(options.cache_dir)
        self.front_ends: list[FrontEnd] = []
        self.watchdog = Watchdog(options.run_timeout)
        self.restarts: Counter[ModelLabels] = Counter()
        self.memory_growth = machine.memory_limit // 2
        """How far one child's heap may grow."""
        self.starting = False
        self.other_pids: set[int] = set()
        """Front ends and their helpers."""
        self.tasks_running = 0
        self.last_task = time.monotonic()

    async def tell(self, call: Callable[[FrontEnd], Awaitable[T]]) -> list[T]:
        """Calls every front end, and returns the answers of those that are still alive."""

        async def one(front_end: FrontEnd) -> list[T]:
            try:
                return [await call(front_end)]
            except UnavailableError:
                return []

        return [answer for answers in await asyncio.gather(*map(one, self.front_ends)) for answer in answers]

    async def activity(self) -> dict[int, Activity]:
        totals: dict[int, Activity] = {}
        for report in await self.tell(lambda front_end: front_end.activity()):
            for session, new in report.items():
                old = totals.get(session, Activity())
                totals[session] = Activity(
                    old.pending + new.pending,
                    old.waiting + new.waiting,
                    max(old.last_used, new.last_used),
                    old.bypassing or new.bypassing,
                    max(old.partition_seconds, new.partition_seconds),
                )
        return totals

    async def run_task(self, model: str, timeout: float, nice: int, function: Callable[..., T], *args: Any) -> T:
        """`function(*args)` in a child that may crash or hang, which raises WorkerDiedError here."""
        child = self.forks.planners.fork(model, run_task, [], self.memory_growth, nice, function, *args, model=model)
        self.tasks_running += 1
        try:
            result: T = await asyncio.wait_for(child.report(), timeout)
        except TimeoutError:
            raise WorkerDiedError(f"its process gave no answer within {timeout:.0f} s") from None
        finally:
            self.tasks_running -= 1
            self.last_task = time.monotonic()
        return result
