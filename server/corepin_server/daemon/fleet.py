"""The daemon's front ends: one inside the supervisor's process, or several beside it that are kept alive."""

from __future__ import annotations

import asyncio
import logging
import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from corepin.errors import CorepinError
from corepin.process import describe_exit, python_command
from corepin_server.daemon.front_end import Assignment, FrontEndServers
from corepin_server.errors import UnavailableError
from corepin_server.ipc.messages import send_object, socket_pair
from corepin_server.ipc.peer import Peer
from corepin_server.supervisor.context import Context
from corepin_server.supervisor.supervisor import Supervisor
from corepin_server.supervisor.worker_host import STABLE_SECONDS, back_off
from corepin_server.tasks import spawn

CORES_PER_FRONT_END = 4
MOST_CHOSEN_FRONT_ENDS = 8

log = logging.getLogger("corepin")


def chosen_front_ends(budget: int) -> int:
    return max(1, min(budget // CORES_PER_FRONT_END, MOST_CHOSEN_FRONT_ENDS))


class Fleet:
    def __init__(self, context: Context, supervisor: Supervisor, assignments: Sequence[Assignment]) -> None:
        self._context, self._supervisor, self._assignments = context, supervisor, assignments
        self.members: list[FrontEndServers] = []
        self._keepers: list[asyncio.Task[None]] = []
        self._processes: list[subprocess.Popen[bytes]] = []

    async def start(self) -> None:
        if len(self._assignments) == 1:
            await self._join(FrontEndServers(self._supervisor, self._assignments[0]))
            return
        started = await asyncio.gather(*map(self._launch, self._assignments))
        self._keepers = [
            spawn(self._keep(each, *first)) for each, first in zip(self._assignments, started, strict=True)
        ]

    async def retire_connections(self) -> None:
        await asyncio.gather(*(each.retire_connections() for each in self.members), return_exceptions=True)

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        if self._keepers:
            for assignment in self._assignments:
                assignment.listener.close()
        await asyncio.gather(*(each.stop() for each in self.members), return_exceptions=True)

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()

    async def _join(self, member: FrontEndServers) -> None:
        await self._supervisor.attach(member)
        await member.start()
        self.members.append(member)

    async def _launch(self, assignment: Assignment) -> tuple[Peer, subprocess.Popen[bytes]]:
        ours, theirs = socket_pair()
        with theirs:
            command = [*python_command("corepin_server.daemon.front_end", "main"), str(os.getpid())]
            process = subprocess.Popen(command, stdin=theirs.fileno(), env={**os.environ, "OPENBLAS_NUM_THREADS": "1"})
        self._processes.append(process)
        self._context.other_pids.add(process.pid)
        # We keep the listening socket, so connections that arrive while a front end is replaced only wait.
        send_object(ours, replace(assignment, listener=assignment.listener.dup()))
        peer = Peer(ours)
        peer.local = self._supervisor
        with suppress(UnavailableError):
            await self._join(cast(FrontEndServers, peer))
        return peer, process

    async def _keep(self, assignment: Assignment, peer: Peer, process: subprocess.Popen[bytes]) -> None:
        deaths = 0
        while True:
            born, member = time.monotonic(), cast(FrontEndServers, peer)
            await peer.closed.wait()
            process.kill()
            log.error(
                "front end %d %s; starting another", process.pid, describe_exit(await asyncio.to_thread(process.wait))
            )
            self._processes.remove(process)
            self._context.other_pids.discard(process.pid)
            self._supervisor.detach(member)
            with suppress(ValueError):
                self.members.remove(member)
            deaths = 1 + (deaths if time.monotonic() - born < STABLE_SECONDS else 0)
            while peer is cast(Peer, member):
                await asyncio.sleep(back_off(deaths, longest=5.0))
                try:
                    peer, process = await self._launch(assignment)
                except (CorepinError, OSError) as error:
                    log.error("cannot start a front end: %s", error)
                    deaths += 1
