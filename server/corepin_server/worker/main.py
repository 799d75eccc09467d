"""The entry points of the three kinds of child: a worker, a planner, and a front end's helper."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from corepin.cpu import pin_thread, thread_ids
from corepin.delegates.network import PartitionedNetwork
from corepin.engines import Runner
from corepin.errors import CorepinError, LoadError
from corepin.guard import DivertedError
from corepin.heap import keep_heap, trim_heap
from corepin.planning.samples import generate, load_samples
from corepin.process import outcome
from corepin.running.batch import Inputs
from corepin.running.lanes import Lanes
from corepin.schedule import ForwardType
from corepin_server.ipc.contract import WorkerSpec
from corepin_server.ipc.messages import send_object
from corepin_server.worker.inference import Inference
from corepin_server.worker.lanes import Inbox
from corepin_server.worker.limits import cap_memory, volunteer_for_oom_killer
from corepin_server.worker.widening import WideLane

_HELPER_IDLE_SECONDS = 1.0


def run_worker(status: socket.socket, requests: socket.socket, spec: WorkerSpec) -> None:
    """Reports each lane's thread ids once every lane is warm, or else the LoadError."""
    pin_thread(spec.placement.cores)
    _prepare()
    worker, lane_threads = _Worker(spec, Inbox(requests)), []
    for index in range(len(spec.placement.lanes)):
        before = thread_ids()
        opened: Future[CorepinError | None] = Future()
        threading.Thread(target=worker.run_lane, args=(index, opened), name=f"lane-{index}", daemon=True).start()
        if error := opened.result():
            send_object(status, error if isinstance(error, LoadError) else LoadError(str(error)))
            return
        lane_threads.append(thread_ids() - before)
    worker.open_wide_lane()
    trim_heap()
    # Device drivers map far more than they use.
    if spec.target.backend.type is ForwardType.CPU:
        cap_memory(spec.memory_growth)
    send_object(status, lane_threads)
    threading.Event().wait()


def run_task(status: socket.socket, memory_growth: int, nice: int, function: Callable[..., Any], *args: Any) -> None:
    """Reports `function(*args)`, for work that must stay out of the front end, such as making a plan."""
    _prepare()
    os.nice(nice)
    cap_memory(memory_growth)
    send_object(status, outcome(function, *args))


def run_helper(status: socket.socket, requests: socket.socket, memory_growth: int) -> None:
    """Calls functions for one front end, for work that would stall its event loop."""

    def call_each(jobs: list[Any], withdrawn: Sequence[int]) -> list[Any]:
        results = [None if withdrawn[place] else outcome(*job) for place, job in enumerate(jobs)]
        worked.set()
        return results

    def trim_when_idle() -> None:
        while worked.wait():
            worked.clear()
            time.sleep(_HELPER_IDLE_SECONDS)
            if not worked.is_set():
                trim_heap()

    _prepare()
    keep_heap(128 * 2**20)
    worked = threading.Event()
    threading.Thread(target=trim_when_idle, daemon=True).start()
    cap_memory(memory_growth)
    send_object(status, None)
    Inbox(requests).serve(call_each)


def _prepare() -> None:
    volunteer_for_oom_killer()
    # The supervisor logs each line that a child prints.
    logging.basicConfig(format="%(message)s")


class _Worker:
    def __init__(self, spec: WorkerSpec, inbox: Inbox) -> None:
        self._spec, self._inbox = spec, inbox
        self._lanes: Lanes | None = None
        self._wide = WideLane()

    def run_lane(self, index: int, opened: Future[CorepinError | None]) -> None:
        pin_thread(self._spec.placement.lanes[index])
        runner = outcome(self._open_lane, index)
        if isinstance(runner, CorepinError):
            opened.set_result(runner)
            return
        opened.set_result(None)
        if self._spec.wide_threads:
            runner = self._wide.beside(runner)
        try:
            network = self._lanes and self._lanes.network
            totals = network.partition_seconds if isinstance(network, PartitionedNetwork) else tuple
            self._inbox.serve(Inference(self._spec, runner), totals)
        except BaseException:
            traceback.print_exc()
        # A worker short of a lane would strand that lane's batch; a dead one has its batches retried.
        os._exit(1)

    def open_wide_lane(self) -> None:
        """The model can do without it."""
        if self._spec.wide_threads and self._lanes:
            with suppress(CorepinError):
                self._wide.runner = self._warmed(self._lanes.open_wide())

    def _open_lane(self, index: int) -> Runner:
        spec = self._spec
        self._lanes = self._lanes or Lanes(
            spec.model,
            spec.target,
            spec.schedule,
            spec.placement,
            spec.threads,
            spec.cache,
            spec.plan,
            spec.wide_threads,
        )
        return self._warmed(self._lanes.open(index))

    def _warmed(self, runner: Runner) -> Runner:
        spec, plan = self._spec, self._spec.plan
        with suppress(CorepinError):
            for inputs in self._own_warmup():
                runner(inputs, plan.signature.output_names)
        for inputs in spec.triton.warmup(plan.signature) if spec.triton else ():
            try:
                runner(inputs, plan.signature.output_names)
            except DivertedError:
                continue
            except CorepinError as error:
                raise LoadError(f"model_warmup in config.pbtxt failed: {error}") from None
        return runner

    def _own_warmup(self) -> list[Inputs]:
        plan = self._spec.plan
        if plan.recipe:
            return [generate(plan.signature, plan.index_bounds, plan.recipe)]
        return load_samples(self._spec.samples, plan.signature)[:1] if self._spec.samples else []
