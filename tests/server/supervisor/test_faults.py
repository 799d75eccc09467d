import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.support.daemon import Daemon, outputs_of, wait_until
from tests.support.graphs import save
from tests.support.models import Gate, save_adder, save_spinner, write
from tests.support.traffic import adder_traffic

LEAKY = """
    import numpy as np
    from corepin import TensorSpec

    class Model:
        inputs = [TensorSpec("x", "FP32", [-1])]
        outputs = [TensorSpec("y", "FP32", [-1])]
        kept = []

        def run(self, inputs):
            if inputs["x"][0] == -1:
                self.kept.append(np.ones(300 * 2**20, np.uint8))
            return {"y": inputs["x"] + np.float32(2)}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_adder(folder / "adder.onnx", 1)
    save_spinner(folder / "spinner.onnx")
    save(
        folder / "filler.onnx",
        "g (int64[2] size) => (float y) { all = ConstantOfShape(size) y = ReduceSum<keepdims=0>(all) }",
    )
    write(folder / "leaky/model.py", LEAKY)
    return folder


@pytest.fixture(scope="module")
def gates(folder):
    return {"safe": Gate(folder / "safe", retry_safe=True), "unsafe": Gate(folder / "unsafe")}


@pytest.fixture(scope="module")
def daemon(folder, gates):
    with Daemon(folder) as started:
        yield started


def restarts(daemon, model):
    return daemon.metric("corepin_worker_restarts_total", model=model)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP], ids=lambda each: each.name)
def test_callers_see_only_delay_when_a_worker_dies_or_hangs(daemon, fault):
    before = restarts(daemon, "adder")
    with adder_traffic(daemon, "adder", 1):
        pid = daemon.signal_worker("adder", fault)
        wait_until(lambda: daemon.session("adder")["pid"] not in (None, pid))
    assert restarts(daemon, "adder") == before + 1
    assert not psutil.pid_exists(pid)


def test_a_worker_that_keeps_dying_keeps_being_replaced(daemon):
    with adder_traffic(daemon, "adder", 1) as traffic:
        for _ in range(4):
            daemon.signal_worker("adder")
            traffic.goes_on()


def test_workers_outlive_the_death_of_the_process_that_starts_them(daemon):
    with adder_traffic(daemon, "adder", 1):
        starter = psutil.Process(daemon.session("adder")["pid"]).parent()
        assert starter in daemon.processes()[1:]
        starter.kill()
        wait_until(lambda: starter not in daemon.processes())


def test_a_request_that_kills_every_worker_fails_alone_after_three_tries(daemon, gates):
    gate = gates["safe"]
    with ThreadPoolExecutor(8) as threads, gate.closed():
        values = [1, -1, 2, 3, 4, 5]
        futures = []
        for value in values:
            futures.append(threads.submit(daemon.post, "safe", gate.request(value)))
            gate.wait_until_held()
        wait_until(lambda: daemon.session("safe")["queue_depth"] == 4)
    responses = dict(zip(values, (each.result() for each in futures), strict=True))
    killer = responses.pop(-1)
    assert killer.status_code == 500
    assert "made every worker" in killer.json()["error"]
    assert all(outputs_of(response)["y"].item() == value for value, response in responses.items())
    assert gate.runs.count(-1) == 3


def test_a_python_model_is_not_retried_unless_it_says_that_is_safe(daemon, gates):
    gate = gates["unsafe"]
    with ThreadPoolExecutor(2) as threads, gate.closed():
        running = threads.submit(daemon.post, "unsafe", gate.request(1))
        gate.wait_until_held()
        waiting = [threads.submit(daemon.post, "unsafe", gate.request(2))]
        daemon.signal_worker("unsafe")
        assert "retry_safe" in running.result().json()["error"]
    assert outputs_of(waiting[0].result())["y"] == 2
    assert gate.runs == [1, 2]


def test_a_run_that_never_ends_fails_alone(folder):
    with Daemon(folder / "spinner.onnx", "--run-timeout", 1) as daemon, ThreadPoolExecutor(1) as threads:
        endless = threads.submit(daemon.post, "spinner", {"steps": np.array(2**60)})
        while not endless.done():
            assert daemon.infer("spinner", {"steps": np.array(3)})["y"] == 3
        assert "die or hang" in endless.result().json()["error"]


def test_a_worker_that_has_grown_is_recycled_with_no_failed_request(daemon):
    pid = wait_until(lambda: daemon.session("leaky")["pid"])
    with adder_traffic(daemon, "leaky", 2, protocols=("http", "grpc")):
        daemon.infer("leaky", {"x": np.array([-1], "f")})
        wait_until(lambda: not psutil.pid_exists(pid))
    assert "has grown by" in daemon.log


@pytest.mark.parametrize("size", [[2**17, 2**17], [2**31, 2**31], [2**62, 2**62]])
def test_a_request_that_would_allocate_without_bound_fails_alone(daemon, size):
    daemon.infer("filler", {"size": np.array([2, 2])})
    before = restarts(daemon, "filler")
    assert daemon.post("filler", {"size": np.array(size)}).status_code in (400, 413)
    assert daemon.infer("filler", {"size": np.array([2, 2])})["y"] == 0
    assert restarts(daemon, "filler") == before


def front_ends(daemon):
    return [each for each in daemon.processes() if "daemon.front_end" in " ".join(each.cmdline())]


def test_a_dead_front_end_is_replaced_and_the_totals_hold(folder):
    with Daemon(folder / "adder.onnx", "--frontends", 2, client={"headers": {"connection": "close"}}) as daemon:
        for _ in range(2):
            before = daemon.metric("corepin_requests_total", code="OK")
            for value in range(30):
                assert daemon.infer("adder", {"x": np.array([value], "f")})["y"] == value + 1
            assert daemon.metric("corepin_requests_total", code="OK") == before + 30
            victim = front_ends(daemon)[0]
            victim.kill()
            wait_until(lambda victim=victim: not victim.is_running())
        assert daemon.metric("corepin_requests_total", code="OK") == 60
        wait_until(lambda: len(front_ends(daemon)) == 2)


def test_a_killed_daemon_leaves_no_process_socket_or_shared_memory(folder):
    def has_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with Daemon(folder / "adder.onnx", folder / "spinner.onnx", "--frontends", 2) as daemon:
        daemon.infer("adder", {"x": np.zeros(200_000, "f")})
        processes = daemon.processes()
        assert len(processes) >= 7
        for process in processes:
            # What has no name on a file system ends with its last holder, and no other user can open it.
            assert not [each for each in process.net_connections("unix") if each.laddr]
            assert not [each.path for each in process.memory_maps() if each.path.startswith("/dev/shm")]
        os.kill(daemon.process.pid, signal.SIGKILL)
        wait_until(lambda: all(map(has_gone, processes)))
