"""The daemon's front ends: one inside the supervisor's process, or several beside it that are kept alive.

Each has a seat: its own of the REST port's listeners, over which the kernel spreads connections whether or not anyone
accepts them. So every front end holds all the listeners, and also accepts on those of empty seats.
"""

from __future__ import annotations

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import suppress
from typing import cast

from corepin.errors import CorepinError, summarize
from corepin.process import Child, describe_exit, python_command
from corepin_server.daemon.front_end import Assignment, FrontEndServers
from corepin_server.daemon.ports import BACKLOG
from corepin_server.errors import UnavailableError
from corepin_server.ipc.parcel import send_object, socket_pair
from corepin_server.ipc.peer import Peer
from corepin_server.supervisor.context import Context
from corepin_server.supervisor.supervisor import Supervisor
from corepin_server.supervisor.worker_host import STABLE_SECONDS, back_off
from corepin_server.tasks import repeat, spawn

CORES_PER_FRONT_END = 4
MOST_CHOSEN_FRONT_ENDS = 8
_START_SECONDS = 120.0
_LONGEST_WAIT = 5.0
_CHECK_SECONDS = 1.0
# Counted in checks and not by the clock, so that a pause of the whole daemon condemns nobody.
_STOPPED_CHECKS = 2
_SILENT_CHECKS = 10

log = logging.getLogger("corepin")


def chosen_front_ends(budget: int) -> int:
    return max(1, min(budget // CORES_PER_FRONT_END, MOST_CHOSEN_FRONT_ENDS))


class FrontEndProcess:
    """Hangs up on a front end that is stopped or no longer answers, which ends every call that waits for it."""

    def __init__(self, child: Child, channel: socket.socket) -> None:
        self.child, self.peer = child, Peer(channel)
        self.greeted = False
        """Until then it is importing, and rightly silent."""
        self._trouble = ""
        self._stopped = self._silent = 0
        self._ping: asyncio.Task[None] | None = None
        self._checks = repeat(_CHECK_SECONDS, self._check)

    def end(self) -> None:
        self._checks.cancel()
        self.child.kill()
        self.peer.hang_up()

    async def cause(self) -> str:
        """Of its end."""
        ending = await asyncio.to_thread(self.child.wait)
        return self._trouble or ending or describe_exit(0)

    def _check(self) -> None:
        self._stopped = self._stopped + 1 if self.child.is_stopped() else 0
        if self._ping is not None and not self._ping.done():
            self._silent += 1
        elif self.greeted:
            self._ping, self._silent = spawn(_unless_gone([self.peer.ping()])), 0
        if self._stopped >= _STOPPED_CHECKS or self._silent >= _SILENT_CHECKS:
            self._trouble = "was stopped" if self._stopped else f"was silent for {self._silent * _CHECK_SECONDS:g} s"
            self.end()


class Fleet:
    def __init__(
        self, context: Context, supervisor: Supervisor, assignment: Assignment, listeners: Sequence[socket.socket]
    ) -> None:
        self._context, self._supervisor, self._assignment, self._listeners = context, supervisor, assignment, listeners
        self.serving: dict[int, FrontEndServers] = {}
        """By seat."""
        self._keepers: list[asyncio.Task[None]] = []
        self._processes: set[FrontEndProcess] = set()
        self._last: FrontEndServers | None = None
        """The last to go stays attached until another serves, since the totals list only what a front end knows."""
        self._retiring = False

    async def start(self) -> None:
        """Raises if any front end fails to start. One that fails later is tried again and again."""
        if len(self._listeners) == 1:
            front_end = FrontEndServers(self._supervisor, self._assignment, self._listeners)
            await self._supervisor.attach(front_end)
            await self._seat(0, front_end)
            return
        seated = [asyncio.get_running_loop().create_future() for _ in self._listeners]
        self._keepers = [spawn(self._keep(*each)) for each in enumerate(seated)]
        if problem := next(filter(None, await asyncio.gather(*seated)), ""):
            raise CorepinError(problem)

    async def retire_connections(self) -> None:
        """From now on no front end is started."""
        self._retiring = True
        for seat, keeper in enumerate(self._keepers):
            if seat not in self.serving:
                keeper.cancel()
        await _unless_gone(each.retire_connections() for each in self.serving.values())

    async def stop(self) -> None:
        if self._keepers:
            for listener in self._listeners:
                listener.close()
        await _unless_gone(each.stop() for each in self.serving.values())

    def kill(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        for process in self._processes:
            process.child.close()

    async def _keep(self, seat: int, seated: asyncio.Future[str]) -> None:
        """`seated` gets what went wrong with the first try, or nothing."""
        failures = 0
        while not self._retiring:
            born = time.monotonic()
            try:
                problem = await self._run(seat, seated)
            except Exception as error:
                if not isinstance(error, CorepinError | OSError):
                    log.exception("a background task failed, and will run again")
                problem = f"cannot start a front end: {summarize(error)}"
            if not seated.done():
                seated.set_result(problem)
                return
            plan = "" if self._retiring else "; starting another"
            log.error("%s; %d of %d are serving%s", problem, len(self.serving), len(self._listeners), plan)
            failures = 1 + (failures if time.monotonic() - born < STABLE_SECONDS else 0)
            await asyncio.sleep(back_off(failures, _LONGEST_WAIT))

    async def _run(self, seat: int, seated: asyncio.Future[str]) -> str:
        """One process from its launch to its end, which this describes. Nothing of it is left, even on an error."""
        process, attached = self._launch(), False
        front_end, pid = cast(FrontEndServers, process.peer), process.child.pid
        self._processes.add(process)
        self._context.other_pids.add(pid)
        try:
            async with asyncio.timeout(_START_SECONDS):
                # The supervisor waits for whatever is attached, and should not wait for imports.
                await front_end.ping()
                process.greeted = attached = True
                await self._supervisor.attach(front_end)
                await self._seat(seat, front_end)
            if not seated.done():
                seated.set_result("")
            await process.peer.closed.wait()
        except UnavailableError:
            pass
        except TimeoutError:
            return f"front end {pid} did not start within {_START_SECONDS:g} s"
        finally:
            process.end()
            if self.serving.pop(seat, None) is not None:
                self._share_listeners()
                self._last = None if self.serving else front_end
            if attached and front_end is not self._last:
                self._supervisor.detach(front_end)
            self._processes.remove(process)
            self._context.other_pids.discard(pid)
        return f"front end {pid} {await process.cause()}"

    def _launch(self) -> FrontEndProcess:
        ours, theirs = socket_pair()
        with theirs:
            # The socket is empty, so this cannot block.
            send_object(ours, self._assignment)
            descriptors = [each.fileno() for each in (theirs, *self._listeners)]
            command = [*python_command("corepin_server.daemon.front_end", "main"), *map(str, descriptors)]
            process = FrontEndProcess(Child(command, pass_fds=descriptors, quiet=False), ours)
        process.peer.local = self._supervisor
        return process

    async def _seat(self, seat: int, front_end: FrontEndServers) -> None:
        await front_end.start()
        for listener in self._listeners:
            listener.listen(BACKLOG)
        self.serving[seat] = front_end
        self._share_listeners()
        if self._last is not None:
            self._supervisor.detach(self._last)
            self._last = None

    def _share_listeners(self) -> None:
        empty = [seat for seat in range(len(self._listeners)) if seat not in self.serving]
        spawn(_unless_gone([each.accept_on([seat, *empty]) for seat, each in self.serving.items()]))
        if not self.serving:
            for listener in self._listeners:
                # Connections are then refused, and the port stays ours.
                with suppress(OSError):
                    listener.shutdown(socket.SHUT_RD)


async def _unless_gone(calls: Iterable[Awaitable[None]]) -> None:
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, Exception) and not isinstance(result, UnavailableError):
            log.error("a call to a front end failed", exc_info=result)
