"""What the parts of the supervisor share: the machine, its processes, and one way to treat a failure."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from corepin.cache import Cache
from corepin.cpu import Machine
from corepin.errors import ConfigError, CorepinError, LoadError
from corepin.planning.devices import NO_ANSWER, all_backends, why_unavailable
from corepin.process import TimedOutError
from corepin.schedule import ForwardType
from corepin_server.errors import UnavailableError, visible
from corepin_server.ipc.contract import Activity, FrontEnd
from corepin_server.ipc.forks import Fork, Forks
from corepin_server.options import ServeOptions
from corepin_server.supervisor.watchdog import Watchdog
from corepin_server.telemetry.stats import ModelLabels
from corepin_server.worker.main import run_task

T = TypeVar("T")
_DEVICES_TIMEOUT = 90.0

log = logging.getLogger("corepin")


def blames_the_model(error: CorepinError) -> bool:
    return isinstance(error, LoadError | ConfigError)


def retry_seconds(error: CorepinError, count: int) -> float:
    """Even a fault of the model may pass: its disk or device was busy, or its code could not reach a server."""
    return (30.0 if blames_the_model(error) else 1.0) * (1 << min(count - 1, 7))


@dataclass(frozen=True)
class Failure:
    error: CorepinError
    count: int
    retry_at: float

    @staticmethod
    def after(earlier: Failure | None, error: Exception, doing: str = "loading") -> Failure:
        count, error = earlier.count + 1 if earlier else 1, visible(error, doing)
        return Failure(error, count, time.monotonic() + retry_seconds(error, count))

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.retry_at

    def __str__(self) -> str:
        return str(self.error)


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
        self.awaited: set[Fork] = set()
        """Planners, and workers that are still loading."""
        self.last_awaited = time.monotonic()
        self._devices: set[ForwardType] | None = None
        self._looking = asyncio.Lock()

    async def tell(self, call: Callable[[FrontEnd], Awaitable[T]]) -> list[T]:
        """Calls every front end, and returns the answers of those that gave one. Never raises."""

        async def one(front_end: FrontEnd) -> list[T]:
            try:
                return [await call(front_end)]
            except UnavailableError:
                return []
            except Exception as error:
                log.error("a call to a front end failed: %s", visible(error, "a call to a front end"))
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
                    max(old.detour_used, new.detour_used),
                )
        return totals

    async def devices(self) -> set[ForwardType]:
        """Those besides the CPU that some engine may have. Asking the engines takes seconds, once."""
        backends = [each for each in all_backends() if each.type is not ForwardType.CPU]
        async with self._looking:
            if self._devices is None:
                try:
                    absent = await self.run_task("", _DEVICES_TIMEOUT, why_unavailable, backends, self.cache)
                except Exception as error:
                    log.warning(
                        "cannot tell which devices there are, and will ask again: %s", visible(error, "looking")
                    )
                    return {each.type for each in backends}
                self._devices = {each.type for each in backends if absent[each] in (None, NO_ANSWER)}
        return self._devices

    async def run_task(self, model: str, timeout: float, function: Callable[..., T], *args: Any) -> T:
        """`function(*args)` in a child. Its crash raises WorkerDiedError here, and its hang TimedOutError."""
        child = self.forks.planners.fork(model, run_task, [], self.memory_growth, function, *args, model=model)
        result: T = await self.report_of(child, timeout)
        return result

    async def report_of(self, child: Fork, timeout: float) -> Any:
        """Ends the child if it gives no report."""
        self.awaited.add(child)
        try:
            # Python 3.11's `wait_for` drops a cancellation that comes together with the result.
            async with asyncio.timeout(timeout):
                return await child.report()
        except BaseException as error:
            child.kill()
            if isinstance(error, TimeoutError):
                raise TimedOutError(f"its process gave no answer within {timeout:.0f} s") from None
            raise
        finally:
            self.awaited.discard(child)
            self.last_awaited = time.monotonic()
