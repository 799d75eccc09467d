"""Eight front ends on a worker of 64 lanes."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from corepin_server.ipc.parcel import socket_pair
from corepin_server.worker.lanes import Inbox
from tests.server.front.rig import REFERENCE, Supervisor, on_a_loop, submit, until
from tests.support.daemon import Daemon
from tests.support.models import save_adder, write

FRONT_ENDS, LANES = 8, 64
PLAIN = str(REFERENCE)


class Lanes:
    """A worker's real lanes, which echo and can be held up."""

    alive = True

    def __init__(self):
        self.socket, inbox = socket_pair()
        self.going, self.running = threading.Event(), []
        self.going.set()
        self.inbox = Inbox(inbox, LANES)

    def run(self, jobs, withdrawn):
        self.running.append(None)
        self.going.wait()
        self.running.pop()
        return [[(form[0][0], datas[0])] for form, datas in jobs]

    @contextmanager
    def serving(self):
        with self.socket, self.inbox._requests, ThreadPoolExecutor(LANES) as threads:
            for lane in range(LANES):
                threads.submit(self.inbox.serve, self.run, tuple, lane)
            try:
                yield
            finally:
                self.going.set()
                self.socket.shutdown(socket.SHUT_WR)


async def connected(supervisor):
    routers = [await supervisor.front_end() for _ in range(FRONT_ENDS)]
    assert await asyncio.gather(*(submit(router, 0) for router in routers)) == [(0, PLAIN)] * FRONT_ENDS
    return routers


async def sent(router):
    await asyncio.sleep(0)
    activity = (await router.activity())[1]
    return activity.pending - activity.waiting


@on_a_loop
async def test_front_ends_see_each_others_lanes_and_one_that_dies_keeps_none():
    supervisor = Supervisor(lanes=LANES, batches=False)
    supervisor.workers[REFERENCE] = lanes = Lanes()
    with lanes.serving():
        routers = await connected(supervisor)
        lanes.going.clear()
        for router in routers[:7]:
            for value in range(9):
                submit(router, value)
        await until(lambda: len(lanes.running) == 63)
        requests = [submit(routers[7], value) for value in range(100)]
        assert await sent(routers[7]) == LANES // FRONT_ENDS + 2
        for router in routers[:7]:
            router.find("echo").default.scheduler.close()
        lanes.going.set()
        assert await asyncio.gather(*requests) == [(value, PLAIN) for value in range(100)]
        await until(lambda: not any(lanes.inbox._roster[1:]))
        lanes.going.clear()
        for value in range(100):
            submit(routers[7], value)
        assert await sent(routers[7]) == LANES + 2


@on_a_loop
async def test_requests_that_met_a_death_take_turns_even_from_different_front_ends():
    supervisor = Supervisor(lanes=LANES)
    supervisor.workers[REFERENCE] = lanes = Lanes()
    with lanes.serving():
        routers = await connected(supervisor)
        lanes.going.clear()
        requests = [submit(router, value) for value, router in enumerate(routers)]
        for request in requests[:-1]:
            request.alone = True
        channels = [router.find("echo").default.scheduler._primaries[0].channel for router in routers]
        # The last one is no suspect, and is behind all the others on the worker's socket.
        await until(lambda: len(lanes.running) >= 2 and channels[-1]._mailbox.started(0))
        assert sum(bool(channel._mailbox.started(0)) for channel in channels) == 2
        lanes.going.set()
        assert await asyncio.gather(*requests) == [(value, PLAIN) for value in range(FRONT_ENDS)]


@on_a_loop
async def test_a_full_socket_holds_up_no_loop_and_loses_no_batch_and_no_hello():
    supervisor = Supervisor(lanes=LANES, batches=False)
    supervisor.on_batch = lambda _, batch: batch.answer()
    routers = await connected(supervisor)
    supervisor.worker().pause()
    requests = [submit(routers[value % FRONT_ENDS], value) for value in range(FRONT_ENDS * LANES)]
    assert [await sent(router) for router in routers] == [LANES] * FRONT_ENDS
    requests.append(submit(await supervisor.front_end(), len(requests)))
    await until(lambda: supervisor.connects > FRONT_ENDS)
    supervisor.worker().resume()
    assert await asyncio.gather(*requests) == [(value, PLAIN) for value in range(len(requests))]


@on_a_loop
async def test_batches_behind_a_full_socket_go_to_the_next_worker_if_that_one_dies():
    supervisor = Supervisor(lanes=LANES, batches=False, retry_safe=False)
    supervisor.on_batch = lambda _, batch: batch.answer()
    routers = await connected(supervisor)
    supervisor.worker().pause()
    requests = [submit(routers[value % FRONT_ENDS], value) for value in range(FRONT_ENDS * LANES)]
    assert await sent(routers[-1]) == LANES
    supervisor.worker().die()
    assert await asyncio.gather(*requests) == [(value, PLAIN) for value in range(len(requests))]


@pytest.mark.slow
def test_a_daemon_gives_each_caller_its_own_answer(tmp_path):
    save_adder(tmp_path / "adder/model.onnx", 1)
    write(tmp_path / "adder/corepin.yaml", f"schedules: {{default: {{lanes: {LANES}, engine: onnxruntime}}}}")
    with Daemon(tmp_path, "--frontends", FRONT_ENDS) as daemon, ThreadPoolExecutor(LANES) as threads:
        answers = threads.map(lambda value: daemon.infer("adder", {"x": np.float32([value])})["y"][0], range(512))
        assert list(answers) == list(range(1, 513))
        assert len(daemon.session("adder")["lanes"]) == LANES
