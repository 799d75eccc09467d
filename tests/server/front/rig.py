"""A front end with no daemon: the supervisor and the workers are scripted, and the channels to them are real."""

import asyncio
import functools
import socket
from collections import defaultdict
from pathlib import Path
from time import monotonic

import numpy as np
import uvloop

from corepin.engines import Backend
from corepin.planning.plan import Plan
from corepin.running.batch import BatchPlan
from corepin.running.target import Target
from corepin.schedule import EngineName, ForwardType
from corepin.settings import ModelSettings
from corepin.signature import Signature, TensorSpec
from corepin_server.front.router import Router
from corepin_server.ipc.contract import Generation, ModelInfo, SessionInfo, WorkerLink
from corepin_server.ipc.mailbox import HELLO, Mailbox, close_all, read_notice, write_notice
from corepin_server.ipc.parcel import socket_pair
from corepin_server.options import ServeOptions
from corepin_server.protocol.request import InferRequest
from corepin_server.repository import ModelVersion

REFERENCE = Target(Backend(EngineName.ONNXRUNTIME, ForwardType.CPU))
FAST = Target(Backend(EngineName.OPENVINO, ForwardType.CPU))
SIGNATURE = Signature((TensorSpec("x", "INT64", (-1, -1)),), (TensorSpec("y", "INT64", (-1, -1)),))


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        uvloop.run(asyncio.wait_for(test(*arguments, **named), 60))

    return run


async def until(condition):
    while not (result := condition()):
        await asyncio.sleep(0.001)
    return result


class Request(InferRequest):
    """One row of `width` copies of `value`. Awaiting it gives the value and its backend, or the error."""

    protocol = "http"
    model = "echo"
    address = "host:1"

    def __init__(self, value, width=1, **parameters):
        self.arrived, self.parameters = monotonic(), parameters
        self.heads, self.datas = (("x", "INT64", (1, width)),), [np.full(width, value).tobytes()]
        self.size = 8 * width
        self.reason, self._answer = None, asyncio.get_running_loop().create_future()

    def __await__(self):
        return self._answer.__await__()

    def respond(self, outputs, backend, fallback_reason):
        self.reason = fallback_reason
        self._answer.set_result((first_value(outputs[0][1]), backend))

    def caller(self):
        return self.address

    def respond_with_error(self, error):
        self._answer.set_result(error)


def first_value(data):
    return int(np.frombuffer(data, np.int64)[0])


class Batch:
    def __init__(self, mailbox, numbers, descriptors):
        self._mailbox, self._slot, self._number = mailbox, numbers[1], numbers[2]
        self._jobs = mailbox.receive(numbers, descriptors)
        self.values = [first_value(datas[0]) for _, datas in self._jobs]

    @property
    def withdrawn(self):
        return list(self._mailbox.withdrawn(self._slot)[: len(self.values)])

    def start(self):
        self._mailbox.mark_started(self._slot, monotonic())
        return self

    def answer(self, results=None):
        results = results or [[(form[0][0], datas[0])] for form, datas in self._jobs]
        self._mailbox.send(self._slot, self._number, (monotonic(), monotonic(), results, ()))

    def drop(self):
        self._mailbox.send_nothing(self._slot, self._number)


class Worker:
    """Hands each batch to `on_batch`, which by default keeps it for `take`."""

    def __init__(self):
        self.socket, self._inbox = socket_pair()
        self.greets, self.alive = True, True
        self.batches = asyncio.Queue()
        self.on_batch, self.take = self.batches.put_nowait, self.batches.get
        self._mailboxes, self._replies = {}, []
        self.resume()

    def pause(self):
        asyncio.get_running_loop().remove_reader(self._inbox.fileno())

    def resume(self):
        asyncio.get_running_loop().add_reader(self._inbox.fileno(), self._read)

    def die(self):
        self.pause()
        self.alive = False
        for each in (self.socket, self._inbox, *self._replies):
            each.close()

    def _read(self):
        numbers, descriptors = read_notice(self._inbox)
        if numbers[1] != HELLO:
            self.on_batch(Batch(self._mailboxes[numbers[0]], numbers, descriptors))
        elif self.greets:
            self._replies.append(reply := socket.socket(fileno=descriptors[0]))
            with open(descriptors[1], "rb"):
                notify = functools.partial(write_notice, reply)
                self._mailboxes[numbers[0]] = Mailbox(descriptors[1], notify, numbers[0], is_worker=True)
            write_notice(reply, (numbers[0], HELLO))
        else:
            close_all(descriptors)


class Supervisor:
    """Each call of a method first raises what `faults` holds under its name, or for `connect` under the target."""

    def __init__(self, backup=False, lanes=1, retry_safe=True, batches=True):
        batching = BatchPlan(batches, "", max_rows=8)
        targets = (REFERENCE, (FAST,), REFERENCE) if backup else (REFERENCE, (REFERENCE,), None)
        plan = Plan(SIGNATURE, *targets, "", None, (), {}, batching, 1e-3, None, retry_safe)
        self.session = SessionInfo(1, plan, None, lanes)
        self.faults, self.workers = defaultdict(list), {}
        self.opens = self.connects = 0
        self.going = asyncio.Event()
        """Cleared, it holds up opening and connecting."""
        self.going.set()
        self.on_batch = None

    def worker(self, target=REFERENCE):
        if target not in self.workers or not self.workers[target].alive:
            self.workers[target] = worker = Worker()
            worker.on_batch = functools.partial(self.on_batch, worker) if self.on_batch else worker.on_batch
        return self.workers[target]

    async def front_end(self, **options):
        router = Router(self, ServeOptions(**options))
        settings = ModelSettings(schedules={"default": {}})
        source = ModelVersion("echo", 1, Path("echo.onnx"), settings, None, "", False)
        await router.publish("echo", ModelInfo({1: Generation(1, source)}))
        return router

    async def open_session(self, key):
        self.opens += 1
        await self.going.wait()
        self._raise_fault("open_session")
        return self.session

    async def connect(self, session, target):
        self.connects += 1
        if target in self.session.plan.primaries:
            await self.going.wait()
        self._raise_fault(target)
        return WorkerLink(0, self.session.lanes, self.worker(target).socket.dup())

    async def start_helper(self):
        self._raise_fault("start_helper")
        return WorkerLink(0, 1, self.worker().socket.dup())

    async def check_worker(self, pid, running_seconds):
        pass

    def _raise_fault(self, name):
        if self.faults[name]:
            raise self.faults[name].pop(0)


def submit(router, *arguments, **named):
    router.submit(request := Request(*arguments, **named))
    return request
