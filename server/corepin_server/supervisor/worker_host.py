"""Keeps one worker alive for one backend of a session."""

from __future__ import annotations

import asyncio
import logging
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from corepin.cpu import Placement, repin
from corepin.errors import CorepinError, LoadError
from corepin.process import TimedOutError, describe_exit
from corepin.running.target import Target
from corepin_server.errors import SessionGoneError, UnavailableError, UndeliveredError, WorkerDiedError, visible
from corepin_server.ipc.contract import WorkerLink, WorkerSpec
from corepin_server.ipc.forks import Fork
from corepin_server.ipc.parcel import socket_pair
from corepin_server.supervisor.context import Context
from corepin_server.tasks import spawn
from corepin_server.telemetry.stats import ModelLabels
from corepin_server.worker.main import run_worker

STABLE_SECONDS = 10.0
_LOAD_TIMEOUT = 600.0
_LONGEST_WAIT_AFTER_CRASH = 1.0
_LONGEST_WAIT_AFTER_FAILED_START = 30.0
_STARTS_PER_TRY = 3
_LEAST_GROWTH = 256 * 2**20
_REGROWN_SECONDS = 60.0

log = logging.getLogger("corepin")


def back_off(failures: int, longest: float) -> float:
    return 0.0 if failures <= 1 else float(min(0.05 * 2 ** min(failures - 2, 16), longest))


@dataclass
class Worker:
    child: Fork
    requests: socket.socket
    lane_threads: list[set[int]]
    placement: Placement
    started: float
    first_memory: int = 0
    """Its share of the pages that it used, when it became ready."""
    first_resident: int = 0

    def has_died(self) -> bool:
        if self.requests.fileno() < 0:
            return True
        poller = select.poll()
        poller.register(self.requests, select.POLLHUP)
        return bool(poller.poll(0))

    def growth(self) -> int:
        return self._resident() - self.first_resident

    def measure(self) -> None:
        try:
            self.first_memory = psutil.Process(self.child.pid).memory_full_info().pss + _children_memory(self.child.pid)
        except (psutil.Error, OSError):
            self.first_memory = 0
        self.first_resident = self._resident()

    def _resident(self) -> int:
        try:
            info = psutil.Process(self.child.pid).memory_info()
        except (psutil.Error, OSError):
            return self.first_resident
        return int(info.rss - info.shared)


def _children_memory(pid: int) -> int:
    # psutil's own `children` reads every process on the machine.
    total = 0
    for thread in psutil.Process(pid).threads():
        try:
            with open(f"/proc/{pid}/task/{thread.id}/children") as listing:
                total += sum(psutil.Process(int(child)).memory_info().rss for child in listing.read().split())
        except OSError:
            continue
    return total


class WorkerHost:
    def __init__(
        self, context: Context, session: int, labels: ModelLabels, target: Target, spec: Callable[[], WorkerSpec]
    ) -> None:
        self.worker: Worker | None = None
        self._context, self._session, self._labels, self._target, self._spec = context, session, labels, target, spec
        self._title = f'the {target} worker of model "{labels[0]}"'
        self._starting: asyncio.Task[Worker] | None = None
        self._recycling: asyncio.Task[None] | None = None
        self._crashes = self._failed_starts = 0
        self._problem: CorepinError | None = None
        self._retry_at = 0.0
        self._last_linked = time.monotonic()
        self._allowed_growth = 0
        self._recycled = False
        self._stopped = False

    @property
    def memory(self) -> int:
        return self.worker.first_memory + max(0, self.worker.growth()) if self.worker else 0

    async def ensure(self) -> Worker:
        """The running worker. Raises at once while a worker that cannot start is waiting for its next try."""
        if self._stopped:
            raise SessionGoneError("the session has been closed")
        if self.worker is not None:
            return self.worker
        if self._starting is None:
            if self._problem is not None and time.monotonic() < self._retry_at:
                raise type(self._problem)(str(self._problem))
            self._starting = spawn(self._start())
        starting = self._starting
        await asyncio.wait([starting])
        if starting.cancelled():
            raise SessionGoneError("the session has been closed")
        return starting.result()

    async def link(self) -> WorkerLink:
        # A front end can learn of a death before we do, and must not be sent back to the dead worker.
        while (worker := await self.ensure()).has_died():
            await asyncio.shield(worker.child.exited)
            await asyncio.sleep(0)
        self._last_linked = time.monotonic()
        try:
            return WorkerLink(worker.child.pid, len(worker.lane_threads), worker.requests.dup())
        except OSError:
            raise UndeliveredError from None

    def unwanted_since(self, moment: float) -> bool:
        return self._starting is None and self._last_linked < moment

    def move(self, placement: Placement) -> None:
        if self.worker is not None and self.worker.placement != placement:
            # Listing its threads takes a descriptor. The next tidying tries again.
            with suppress(OSError):
                repin(self.worker.child.pid, self.worker.lane_threads, placement)
                self.worker.placement = placement

    def recycle_if_bloated(self) -> None:
        worker = self.worker
        if worker is None or self._recycling is not None:
            return
        ceiling = self._context.machine.memory_limit // 4
        allowed = min(max(self._allowed_growth, worker.first_memory, _LEAST_GROWTH), ceiling)
        if worker.growth() > allowed:
            # A fresh worker that is soon as large again needs that much for its work: it is not leaking.
            regrown = self._recycled and time.monotonic() - worker.started < _REGROWN_SECONDS
            self._allowed_growth = 2 * allowed if regrown else allowed
            self._recycling = spawn(self._recycle(worker))

    async def stop(self) -> None:
        self._stopped = True
        for task in (self._starting, self._recycling):
            if task is not None:
                task.cancel()
        worker, self.worker = self.worker, None
        if worker is not None:
            await worker.child.stop()

    async def _start(self) -> Worker:
        try:
            await asyncio.sleep(back_off(self._crashes, _LONGEST_WAIT_AFTER_CRASH))
            self.worker = await self._launch()
        except Exception as error:
            self._failed_starts += 1
            self._problem = visible(error, "starting a worker")
            self._retry_at = time.monotonic() + back_off(self._failed_starts + 4, _LONGEST_WAIT_AFTER_FAILED_START)
            raise self._problem from None
        finally:
            self._starting = None
        self._failed_starts, self._problem, self._last_linked = 0, None, time.monotonic()
        return self.worker

    async def _launch(self, tries: int = _STARTS_PER_TRY) -> Worker:
        spec = self._spec()
        ours, theirs = socket_pair()
        model = self._labels[0]
        try:
            child = self._context.forks.workers.fork(f"{model} {self._target}", run_worker, [theirs], spec, model=model)
        except Exception:
            ours.close()
            theirs.close()
            raise
        child.exited.add_done_callback(lambda _: ours.close())
        try:
            lane_threads = await self._context.report_of(child, _LOAD_TIMEOUT)
        except TimedOutError:
            raise UnavailableError(f"{self._target} did not load the model within {_LOAD_TIMEOUT:g} s") from None
        except WorkerDiedError as error:
            if tries > 1:
                return await self._launch(tries - 1)
            raise LoadError(f"{self._target} cannot load the model: {error}") from None
        worker = Worker(child, ours, lane_threads, spec.placement, time.monotonic())
        worker.measure()
        self._context.watchdog.watch(child, computes=self._target.computes_in_thread)
        child.exited.add_done_callback(lambda exited: self._on_exit(worker, exited.result()))
        return worker

    def _on_exit(self, worker: Worker, code: int) -> None:
        if self.worker is not worker:
            return
        self.worker = None
        log.error("%s %s; starting another", self._title, describe_exit(code), extra={"model": self._labels[0]})
        self._context.restarts[self._labels] += 1
        self._crashes = 1 + (self._crashes if time.monotonic() - worker.started < STABLE_SECONDS else 0)
        spawn(self.keep_trying())

    async def keep_trying(self) -> None:
        while not self._stopped:
            try:
                await self.ensure()
            except SessionGoneError:
                return
            except CorepinError as error:
                log.error("%s cannot start: %s", self._title, error, extra={"model": self._labels[0]})
                await asyncio.sleep(max(0.0, self._retry_at - time.monotonic()) + 0.01)
            else:
                return

    async def _recycle(self, old: Worker) -> None:
        try:
            grown = old.growth()
            new = await self._launch()
            if self.worker is not old:
                await new.child.stop()
                return
            self.worker, self._recycled = new, True
            log.warning("%s has grown by %d MiB; replacing it", self._title, grown >> 20)
            self._context.restarts[self._labels] += 1
            try:
                await self._context.tell(lambda front_end: front_end.reconnect(self._session, self._target))
            finally:
                old.child.kill()
        except Exception as error:
            log.error("%s cannot be replaced: %s", self._title, visible(error, "starting a worker"))
            await asyncio.sleep(_LONGEST_WAIT_AFTER_FAILED_START)
        finally:
            self._recycling = None
