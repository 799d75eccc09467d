"""What passes between the daemon's processes when one of them is out of file descriptors."""

import asyncio
import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from corepin_server.errors import UndeliveredError, WorkerDiedError
from corepin_server.front.channel import Channel
from corepin_server.ipc.contract import WorkerLink
from corepin_server.ipc.fork_server import ForkServer
from corepin_server.ipc.mailbox import HELLO, Mailbox, read_notice, write_notice
from corepin_server.ipc.messages import receive_object, send_object, socket_pair
from corepin_server.ipc.peer import Peer
from tests.support.daemon import Daemon, json_request, outputs_of, triton_inputs, wait_until
from tests.support.faults import out_of_descriptors
from tests.support.graphs import save
from tests.support.models import write

LARGE = 9_000_000
"""Floats: more than a slot holds."""
FILL = "g (float[N] x, int64[1] n) => (float[M] y) { most = ReduceMax(x) y = Expand(most, n) }"
BATCHED = """
    import pathlib, time
    import numpy as np
    from corepin import TensorSpec

    HOLD = pathlib.Path(__file__).with_name("hold.log")

    class Model:
        inputs = [TensorSpec("x", "FP32", [-1, 1])]
        outputs = [TensorSpec("y", "FP32", [-1, -1])]
        retry_safe = True
        keeps_rows_apart = True
        width = 1

        def run(self, inputs):
            if HOLD.exists():
                HOLD.write_text("held")
                self.width = 4_500_000
            while HOLD.exists():
                time.sleep(0.005)
            return {"y": np.repeat(inputs["x"], self.width, axis=1)}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save(folder / "fill.onnx", FILL)
    save(folder / "unmet.onnx", FILL)
    write(folder / "batched/model.py", BATCHED)
    return folder


@pytest.fixture(scope="module")
def daemon(folder):
    with Daemon(folder, "--engine", "onnxruntime", "--cpus", 1) as started:
        yield started


def fill(client, value, sent, wanted):
    inputs = {"x": np.full(sent, value, "f"), "n": np.array([wanted])}
    y = client.infer("fill", triton_inputs(tritonclient.grpc, inputs)).as_numpy("y")
    return len(y), y.min(), y.max()


@pytest.mark.parametrize("sizes", [(LARGE, 10_000), (10_000, LARGE)], ids=["large request", "large answer"])
@pytest.mark.parametrize("short", ["front end", "worker"])
def test_a_tensor_that_cannot_cross_is_refused_and_nothing_else_suffers(daemon, short, sizes):
    worker = daemon.session("fill")["pid"]
    with daemon.grpc_client() as client:
        assert fill(client, 7, 10_000, 10_000) == (10_000, 7, 7)
        with out_of_descriptors(worker if short == "worker" else daemon.process.pid):
            with pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*file descriptors; try again"):
                fill(client, 8, *sizes)
            assert fill(client, 9, 10_000, 10_000) == (10_000, 9, 9)
        assert fill(client, 8, *sizes) == (sizes[1], 8, 8)
    assert daemon.session("fill")["pid"] == worker


def test_requests_whose_answers_cannot_cross_together_go_one_by_one(daemon, folder):
    def ask(value):
        y = client.infer("batched", triton_inputs(tritonclient.grpc, {"x": np.float32([[value]])})).as_numpy("y")
        return y.min(), y.max()

    hold = folder / "batched/hold.log"
    with daemon.grpc_client() as client, ThreadPoolExecutor(10) as threads, ExitStack() as stack:
        hold.touch()
        stack.callback(hold.unlink, missing_ok=True)
        answers = [threads.submit(ask, 0)]
        wait_until(hold.read_text)
        answers += [threads.submit(ask, value) for value in range(1, 10)]
        wait_until(lambda: daemon.metric("corepin_queue_depth", model="batched") >= 4)
        with out_of_descriptors(daemon.process.pid):
            hold.unlink()
            assert [each.result() for each in answers] == [(value, value) for value in range(10)]


def test_what_a_helper_decoded_is_never_taken_for_the_request_before(daemon):
    def ask(value, count):
        request = json_request({"x": np.zeros(1, "f"), "n": np.array([1])})
        request["inputs"][0] |= {"shape": [count], "data": "DATA"}
        body = json.dumps(request).replace('"DATA"', "[" + f"{value}," * (count - 1) + "0]").encode()
        return daemon.http.post(
            "/v2/models/fill/infer", content=gzip.compress(body, 1), headers={"content-encoding": "gzip"}
        )

    assert outputs_of(ask(7, 200_000))["y"] == 7
    with out_of_descriptors(daemon.process.pid):
        refused = ask(8, LARGE)
        assert (refused.status_code, "file descriptors" in refused.text) == (429, True)
        assert outputs_of(ask(9, 200_000))["y"] == 9


def test_a_worker_with_no_room_for_a_front_end_is_reported_and_lives_on(daemon):
    inputs, worker = {"x": np.float32([7]), "n": np.array([1])}, daemon.session("unmet")["pid"]
    with out_of_descriptors(worker):
        refused = daemon.post("unmet", inputs)
    assert (refused.status_code, "file descriptors" in refused.text) == (503, True)
    assert daemon.infer("unmet", inputs)["y"] == 7
    assert daemon.session("unmet")["pid"] == worker


@pytest.mark.parametrize("fault", ["repeats a reply", "dies before its notice"])
def test_a_reply_that_is_not_this_batchs_loses_the_worker(fault):
    async def scenario():
        events = asyncio.Queue()
        ours, theirs = socket_pair()
        channel = Channel(
            WorkerLink(0, 1, ours),
            None,
            lambda tickets, started, ended, results: events.put_nowait((tickets, results)),
            lambda _, batches: events.put_nowait(("lost", [tickets for tickets, _ in batches])),
            lambda *_: events.put_nowait("undelivered"),
        )
        (sender, _), (replies, memory) = read_notice(theirs)
        with theirs, socket.socket(fileno=replies) as reply, open(memory, "rb"):
            worker = Mailbox(memory, reply, sender, is_worker=True)
            write_notice(reply, (sender, HELLO))
            await channel.greeted.wait()
            channel.send(["first"], [None])
            _, slot, batch, _ = read_notice(theirs)[0]
            worker.send(slot, batch, (1.0, 2.0, ["answer"], ()))
            assert await events.get() == (["first"], ["answer"])
            channel.send(["second"], [None])
            if fault == "repeats a reply":
                worker.send(slot, batch, (1.0, 2.0, ["answer"], ()))
            else:
                reply.close()
            assert await events.get() == ("lost", [["second"]])

    asyncio.run(scenario())


@pytest.mark.parametrize("short", ["sender", "receiver"])
def test_a_control_message_that_cannot_cross_leaves_its_label(short):
    near, far = socket_pair()
    with near, far, ExitStack() as stack:
        if short == "sender":
            with out_of_descriptors():
                send_object(near, bytes(2**20), label=5)
        else:
            send_object(near, (bytes(2**20), socket.socket(socket.AF_UNIX)), label=5)
            stack.enter_context(out_of_descriptors())
        with pytest.raises(UndeliveredError) as lost:
            receive_object(far)
        send_object(near, "next")
        assert (lost.value.label, receive_object(far)) == (5, "next")


def test_a_lost_call_is_made_again_and_a_lost_result_is_an_error():
    class Remote:
        async def measure(self, data):
            return len(data)

        async def make(self, size):
            return bytes(size)

    async def scenario():
        near, far = socket_pair()
        caller, callee = Peer(near), Peer(far)
        callee.local = Remote()
        with out_of_descriptors():
            measured = asyncio.create_task(caller.measure(bytes(2**20)))
            await asyncio.sleep(0)
            with pytest.raises(UndeliveredError):
                await caller.make(2**20)
            assert not measured.done()
        assert await measured == 2**20
        near.shutdown(socket.SHUT_RDWR)
        await asyncio.gather(caller.closed.wait(), callee.closed.wait())

    asyncio.run(scenario())


def test_a_fork_server_that_cannot_receive_a_childs_sockets_fails_only_that_child():
    async def scenario():
        server = ForkServer([])
        try:
            assert await server.fork("first", send_object, [], "one").report() == "one"
            pid = server.pid
            with out_of_descriptors(pid), pytest.raises(WorkerDiedError):
                await server.fork("second", send_object, [], "two").report()
            assert (await server.fork("third", send_object, [], "three").report(), server.pid) == ("three", pid)
        finally:
            server.close()

    asyncio.run(scenario())
