"""A fork server and its forks, on uvloop as in the daemon."""

import asyncio
import os
import signal

import pytest
import uvloop

from corepin_server.ipc.fork_server import ForkServer
from corepin_server.ipc.messages import send_object

pytestmark = pytest.mark.timeout(120)


def run(scenario):
    async def with_server():
        server = ForkServer([__name__])
        try:
            await scenario(server)
        finally:
            server.close()

    uvloop.run(with_server())


def report_pid(status, *_):
    send_object(status, os.getpid())
    signal.pause()


def test_more_forks_than_the_socket_holds_all_start_and_know_their_pids():
    async def scenario(server):
        async def reported_and_known(fork):
            return await fork.report(), fork.pid

        forks = [server.fork("test", report_pid, [], bytes(10_000)) for _ in range(60)]
        pids = dict(await asyncio.gather(*map(reported_and_known, forks)))
        assert (len(pids), list(pids)) == (60, list(pids.values()))
        await asyncio.gather(*(fork.stop() for fork in forks))
        assert {fork.exited.result() for fork in forks} == {-signal.SIGKILL}

    run(scenario)
