"""Keeps one worker alive for one backend of a session."""

from __future__ import annotations

import asyncio
import logging
import select
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from corepin.cpu import Placement, repin
from corepin.errors import CorepinError, LoadError
from corepin.process import describe_exit
from corepin.running.target import Target
from corepin.schedule import EngineName, ForwardType
from corepin_server.errors import SessionGoneError, UndeliveredError, WorkerDiedError
from corepin_server.ipc.contract import WorkerLink, WorkerSpec
from corepin_server.ipc.fork_server import Child
from corepin_server.ipc.messages import socket_pair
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
class Process:
    child: Child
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
        self.process: Process | None = None
        self._context, self._session, self._labels, self._target, self._spec = context, session, labels, target, spec
        self._title = f'the {target} worker of model "{labels[0]}"'
        self._starting: asyncio.Task[Process] | None = None
        self._recycling: asyncio.Task[None] | None = None
        self._crashes = self._failed_starts = 0
        self._problem: CorepinError | None = None
        self._retry_at = 0.0
        self._allowed_growth = 0
        self._recycled = False
        self._stopped = False

    @property
    def memory(self) -> int:
        return self.process.first_memory + max(0, self.process.growth()) if self.process else 0

    async def ensure(self) -> Process:
        """The running worker. Raises at once while a worker that cannot start is waiting for its next try."""
        if self._stopped:
            raise SessionGoneError("the session has been closed")
        if self.process is not None:
            return self.process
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
        while (process := await self.ensure()).has_died():
            await asyncio.shield(process.child.exited)
            await asyncio.sleep(0)
        try:
            return WorkerLink(process.child.pid, len(process.lane_threads), process.requests.dup())
        except OSError:
            raise UndeliveredError from None

    def move(self, placement: Placement) -> None:
        if self.process is not None and self.process.placement != placement:
            self.process.placement = placement
            repin(self.process.child.pid, self.process.lane_threads, placement)

    def recycle_if_bloated(self) -> None:
        process = self.process
        if process is None or self._recycling is not None:
            return
        ceiling = self._context.machine.memory_limit // 4
        allowed = min(max(self._allowed_growth, process.first_memory, _LEAST_GROWTH), ceiling)
        if process.growth() > allowed:
            # A fresh worker that is soon as large again needs that much for its work: it is not leaking.
            regrown = self._recycled and time.monotonic() - process.started < _REGROWN_SECONDS
            self._allowed_growth = 2 * allowed if regrown else allowed
            self._recycling = spawn(self._recycle(process))

    async def stop(self) -> None:
        self._stopped = True
        for task in (self._starting, self._recycling):
            if task is not None:
                task.cancel()
        process, self.process = self.process, None
        if process is not None:
            await process.child.stop()

    async def _start(self) -> Process:
        try:
            await asyncio.sleep(back_off(self._crashes, _LONGEST_WAIT_AFTER_CRASH))
            self.process = await self._launch()
        except CorepinError as error:
            self._failed_starts += 1
            self._problem = error
            self._retry_at = time.monotonic() + back_off(self._failed_starts + 4, _LONGEST_WAIT_AFTER_FAILED_START)
            raise
        finally:
            self._starting = None
        self._failed_starts, self._problem = 0, None
        return self.process

    async def _launch(self, tries: int = _STARTS_PER_TRY) -> Process:
        spec = self._spec()
        ours, theirs = socket_pair()
        model = self._labels[0]
        child = self._context.forks.workers.fork(f"{model} {self._target}", run_worker, [theirs], spec, model=model)
        child.exited.add_done_callback(lambda _: ours.close())
        try:
            lane_threads = await asyncio.wait_for(child.report(), _LOAD_TIMEOUT)
        except TimeoutError:
            raise LoadError(f"{self._target} did not load the model within {_LOAD_TIMEOUT:g} s") from None
        except WorkerDiedError as error:
            if tries > 1:
                return await self._launch(tries - 1)
            raise LoadError(f"{self._target} cannot load the model: {error}") from None
        process = Process(child, ours, lane_threads, spec.placement, time.monotonic())
        process.measure()
        backend = self._target.backend
        waits = backend.type is not ForwardType.CPU or backend.engine in (EngineName.PYTHON, EngineName.MINDSPORE_LITE)
        self._context.watchdog.watch(child, computes=not waits)
        child.exited.add_done_callback(lambda exited: self._on_exit(process, exited.result()))
        return process

    def _on_exit(self, process: Process, code: int) -> None:
        if self.process is not process:
            return
        self.process = None
        log.error("%s %s; starting another", self._title, describe_exit(code), extra={"model": self._labels[0]})
        self._context.restarts[self._labels] += 1
        self._crashes = 1 + (self._crashes if time.monotonic() - process.started < STABLE_SECONDS else 0)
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

    async def _recycle(self, old: Process) -> None:
        try:
            grown = old.growth()
            new = await self._launch()
            if self.process is not old:
                await new.child.stop()
                return
            self.process, self._recycled = new, True
            log.warning("%s has grown by %d MiB; replacing it", self._title, grown >> 20)
            self._context.restarts[self._labels] += 1
            try:
                await self._context.tell(lambda front_end: front_end.reconnect(self._session, self._target))
            finally:
                old.child.kill()
        except CorepinError as error:
            log.error("%s cannot be replaced: %s", self._title, error)
            await asyncio.sleep(_LONGEST_WAIT_AFTER_FAILED_START)
        finally:
            self._recycling = None
