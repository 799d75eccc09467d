"""The callers, the faults, and the readings taken between rounds."""

import json
import queue
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
import psutil
import tritonclient.grpc
import tritonclient.http

from tests.soak import models
from tests.support.daemon import Daemon, json_request, outputs_of, triton_inputs, wait_until

POLL = ("--model-control-mode", "poll", "--repository-poll-secs", 0.2)
BAD_BODIES = [b"", b"{", b'{"inputs": []}', json.dumps(json_request({"ids": np.array([3, 99])})).encode()]


@dataclass
class Report:
    frontends: int
    events: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)
    readings: list = field(default_factory=list)
    """After each round: MiB and descriptors of the supervisor, which holds a lone front end, then of all processes."""

    def growth(self):
        """From the end of the first round, which warms everything up, to the end of the last."""
        return tuple(last - first for first, last in zip(self.readings[0], self.readings[-1], strict=True))

    def is_flat(self):
        own_memory, own_descriptors, memory, descriptors = self.growth()
        # A front end connects to a worker only once it has a request for it, so the total wavers with their number.
        steady = own_descriptors < 16 and descriptors < 16 * self.frontends
        return steady and own_memory < 32 and memory < max(100, self.readings[0][2] / 5)


@contextmanager
def over_json(daemon):
    def call(model, inputs):
        response = daemon.post(model, inputs)
        return next(iter(outputs_of(response).values())), response.json()["model_version"]

    yield call


@contextmanager
def over_binary(daemon):
    def call(model, inputs):
        result = client.infer(model, triton_inputs(tritonclient.http, inputs))
        return result.as_numpy(result.get_response()["outputs"][0]["name"]), result.get_response()["model_version"]

    with daemon.http_client() as client:
        yield call


def _read_grpc(result):
    return result.as_numpy(result.get_response().outputs[0].name), result.get_response().model_version


@contextmanager
def over_grpc(daemon):
    with daemon.grpc_client() as client:
        yield lambda model, inputs: _read_grpc(client.infer(model, triton_inputs(tritonclient.grpc, inputs)))


@contextmanager
def over_a_stream(daemon):
    def call(model, inputs):
        client.async_stream_infer(model, triton_inputs(tritonclient.grpc, inputs))
        result, error = replies.get(timeout=120)
        assert error is None, error
        return _read_grpc(result)

    replies = queue.SimpleQueue()
    with daemon.grpc_client() as client:
        client.start_stream(lambda result, error: replies.put((result, error)))
        yield call


class Soak:
    def __init__(self, daemon, folder, cases, rng, frontends):
        self.report = Report(frontends)
        self._daemon, self._folder, self._cases, self._rng = daemon, folder, cases, rng
        self._frontends = frontends
        self._version = 1
        self._running = False

    def round(self, seconds):
        callers = [over_json, over_binary, over_grpc, over_a_stream] * 2
        if self._frontends > 1:
            self._end_a_front_end()
        self._running = True
        with ThreadPoolExecutor(len(callers) + 1) as threads:
            work = [threads.submit(self._call, each, *self._rng.spawn(1)) for each in callers]
            work.append(threads.submit(self._misbehave, *self._rng.spawn(1)))
            try:
                self._make_faults(time.monotonic() + seconds)
            finally:
                self._running = False
        for each in work:
            each.result()
        self._take_reading()

    def _end_a_front_end(self):
        """Its open connections would close, so this comes before the callers, who then meet its replacement's start.

        It is always the youngest, so that the others live long enough to show a leak.
        """
        victim = max(self._daemon.front_ends(self._frontends), key=psutil.Process.create_time)
        victim.send_signal((signal.SIGKILL, signal.SIGSTOP)[self.report.events["front ends killed"] % 2])
        wait_until(lambda: not victim.is_running())
        self.report.events["front ends killed"] += 1

    def _pick(self, rng):
        model = str(rng.choice(list(self._cases)))
        return model, *self._cases[model][rng.integers(len(self._cases[model]))]

    def _call(self, connect, rng):
        with connect(self._daemon) as call:
            while self._running:
                model, inputs, expected = self._pick(rng)
                try:
                    answer, version = call(model, inputs)
                    if model == "adder":
                        expected = expected + np.float32(version)
                    np.testing.assert_allclose(answer, expected, rtol=0, atol=2e-4 * np.ptp(expected), strict=True)
                except Exception as error:
                    self.report.problems.append(f"{model} {connect.__name__}: {error}")
                self.report.events["answers checked"] += 1

    def _misbehave(self, rng):
        with self._daemon.grpc_client() as client:
            while self._running:
                model, inputs, _ = self._pick(rng)
                call = client.async_infer(model, triton_inputs(tritonclient.grpc, inputs), lambda result, error: None)
                body = json.dumps(json_request(inputs)).encode()
                with socket.create_connection(("127.0.0.1", self._daemon.port)) as connection:
                    head = b"POST /v2/models/%b/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (
                        model.encode(),
                        len(body),
                    )
                    connection.sendall(head + body[: rng.choice([len(body), len(body) // 2])])
                call.cancel()
                refusal = self._daemon.http.post("/v2/models/lookup/infer", content=BAD_BODIES[rng.integers(4)])
                if refusal.status_code != 400:
                    self.report.problems.append(f"a bad request got {refusal.status_code}: {refusal.text}")
                self.report.events.update({"calls cancelled": 2, "bad requests": 1})
                time.sleep(0.02)

    def _make_faults(self, until):
        while time.monotonic() < until:
            time.sleep(self._rng.uniform(0.3, 1.0))
            self._version += 1
            models.publish_adder(self._folder, self._version)
            model = str(self._rng.choice(list(self._cases)))
            fault = signal.Signals(
                self._rng.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP], p=[0.5, 0.4, 0.1])
            )
            pid = wait_until(lambda model=model: self._daemon.session(model)["pid"])
            for worker in (each for each in self._daemon.processes() if each.pid == pid):
                with suppress(psutil.NoSuchProcess):
                    worker.send_signal(fault)
                wait_until(lambda worker=worker: not worker.is_running())
                self.report.events["workers killed"] += 1
            wait_until(lambda: self._daemon.http.get(f"/v2/models/adder/versions/{self._version}/ready").is_success)
            self.report.events["versions swapped"] += 1

    def _take_reading(self):
        """With the same processes each time: every model on its primary, and a backup loaded for each that has one."""
        daemon = self._daemon
        wait_until(lambda: all(row.get("settled") for row in daemon.sessions()), timeout=200)
        if self._frontends > 1:
            daemon.front_ends(self._frontends)
            # Each front end starts its own helper, when a large JSON body first reaches it.
            for _ in range(6 * self._frontends):
                daemon.infer("doubler", self._cases["doubler"][-1][0])
        with over_grpc(daemon) as call:
            for model, cases in self._cases.items():
                row = daemon.session(model)
                if row["backend"] != row["backup"]:
                    daemon.signal_worker(model)
                for inputs, _ in cases:
                    call(model, inputs)
                wait_until(
                    lambda model=model, row=row: (
                        daemon.session(model)["backend"] == row["devices"][0]
                        or call(model, self._cases[model][0][0]) is None
                    )
                )
        wait_until(lambda: len(daemon.sessions()) == len(self._cases))
        usage = []
        for process in daemon.processes():
            with suppress(psutil.NoSuchProcess):
                usage.append((process.memory_full_info().pss >> 20, process.num_fds()))
        self.report.readings.append((*usage[0], *map(sum, zip(*usage, strict=True))))


def soak(folder, seconds, rounds, seed, real_models, frontends=1):
    rng = np.random.default_rng(seed)
    cases = models.build(folder, rng, real_models)
    with Daemon(folder, *POLL, "--frontends", frontends, client={"headers": {"connection": "close"}}) as daemon:
        run = Soak(daemon, folder, cases, rng, frontends)
        for _ in range(rounds):
            run.round(seconds / rounds)
        return run.report
