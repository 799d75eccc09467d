"""A fork server and its forks, on uvloop as in the daemon."""

import asyncio
import os
import signal
import subprocess
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import uvloop

from corepin_server.errors import WorkerDiedError
from corepin_server.ipc.forks import Forks, ForkServer
from corepin_server.ipc.parcel import send_object
from corepin_server.worker.main import run_task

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


def start_a_program(status):
    send_object(status, subprocess.Popen(["sleep", "120"]).pid)
    signal.pause()


async def until_gone(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(0.01)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stopped_server_takes_its_forks_and_their_programs_along_and_is_replaced(monkeypatch, fault):
    async def scenario(server):
        forks = [server.fork("test", start_a_program, []) for _ in range(2)]
        programs = [psutil.Process(await fork.report()) for fork in forks]
        processes = [*programs, *(psutil.Process(fork.pid) for fork in forks)]
        os.kill(server.pid, fault)
        with pytest.raises(WorkerDiedError, match="SIGKILL"):
            await server.fork("test", report_pid, []).report()
        await until_gone(processes)
        assert [fork.exited.result() for fork in forks] == [-signal.SIGKILL] * 2
        assert await server.fork("test", send_object, [], "again").report() == "again"

    monkeypatch.setattr(f"{ForkServer.__module__}._CHECK_SECONDS", 0.05)
    run(scenario)


def test_a_fork_has_only_its_own_lifeline_and_no_input():
    async def scenario(server):
        forks = [server.fork("test", report_pid, []) for _ in range(3)]
        *_, pid = [await fork.report() for fork in forks]
        held = {each.name: str(each.readlink()) for each in Path(f"/proc/{pid}/fd").iterdir()}
        assert (held["0"], sum(each.startswith("pipe:") for each in held.values())) == (os.devnull, 1)

    run(scenario)


def test_the_workers_server_has_not_imported_the_network_libraries():
    async def scenario():
        forks = Forks()
        try:
            modules = "sorted({'asyncio', 'grpc', 'uvloop'} & __import__('sys').modules.keys())"
            assert await forks.workers.fork("test", run_task, [], 2**40, eval, modules, {}).report() == []
        finally:
            forks.close()

    uvloop.run(scenario())


def test_every_module_that_a_server_preloads_exists():
    """A server skips one that it cannot import, and every fork would then import it for itself."""
    assert [name for name in Forks().planners._preload if find_spec(name) is None] == []
