"""Deaths and hangs that outlast their callers, or are not their fault."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc

from corepin_server.errors import DeadlineError
from tests.server.front.rig import Supervisor, on_a_loop, submit, until
from tests.support.daemon import Daemon, triton_inputs, wait_until
from tests.support.models import write

DIES_WHEN_TOLD = """
    import os, pathlib, time
    from corepin import TensorSpec

    class Model:
        inputs = [TensorSpec("x", "INT64", [1])]
        outputs = [TensorSpec("y", "INT64", [1])]

        def run(self, inputs):
            if inputs["x"][0] < -1000:
                (running := pathlib.Path(__file__).with_name("running")).touch()
                while running.exists():
                    time.sleep(0.01)
                os.abort()
            return {"y": inputs["x"]}
"""


async def die_under(supervisor):
    """Returns once the front end has noticed."""
    connects = supervisor.connects
    supervisor.worker().die()
    await until(lambda: supervisor.connects > connects)


@on_a_loop
async def test_inputs_that_are_answered_between_deaths_are_not_refused(monkeypatch):
    monkeypatch.setattr("corepin_server.front.quarantine._SHORTEST_PAUSE", 0.0)
    supervisor = Supervisor(retry_safe=False)
    router = await supervisor.front_end()
    for _ in range(3):
        unlucky = submit(router, 1)
        (await supervisor.worker().take()).start()
        await die_under(supervisor)
        assert "retry_safe" in str(await unlucky)
        again = submit(router, 1)
        assert not again.done
        (await supervisor.worker().take()).answer()
        assert (await again)[0] == 1


@pytest.mark.parametrize("leaves", ["before the death", "after it"])
@on_a_loop
async def test_a_killer_is_known_though_its_caller_never_waits_for_three_deaths(leaves, monkeypatch):
    monkeypatch.setattr("corepin_server.front.quarantine._SHORTEST_PAUSE", 0.0)
    supervisor = Supervisor()
    router = await supervisor.front_end()
    for _ in range(3):
        killer = submit(router, -1, width=7)
        (await supervisor.worker().take()).start()
        if leaves != "after it":
            router.refuse(killer, DeadlineError())
        supervisor.going.clear()
        await die_under(supervisor)
        router.refuse(killer, DeadlineError())
        supervisor.going.set()
    assert "not run again" in str(await submit(router, -1, width=7))


def test_a_worker_may_die_under_a_grpc_call_that_has_ended(tmp_path):
    write(tmp_path / "m/model.py", DIES_WHEN_TOLD)
    with Daemon(tmp_path) as daemon, daemon.grpc_client() as client:
        call = client.async_infer("m", triton_inputs(tritonclient.grpc, {"x": np.array([-2000])}), lambda **_: None)
        wait_until((running := tmp_path / "m/running").exists)
        call.cancel()
        wait_until(lambda: any(each.labels.get("code") == "CANCELLED" for each in daemon.samples()))
        running.unlink()
        assert daemon.infer("m", {"x": np.array([1])})["y"] == 1


def test_a_batch_that_hangs_is_ended_though_its_front_end_has_died(tmp_path):
    write(tmp_path / "m/model.py", DIES_WHEN_TOLD)
    with Daemon(tmp_path, "--frontends", 2, "--run-timeout", 2) as daemon, ThreadPoolExecutor(1) as threads:
        front_ends, worker = daemon.front_ends(2), daemon.session("m")["pid"]
        threads.submit(daemon.post, "m", {"x": np.array([-2000])})
        wait_until((tmp_path / "m/running").exists)
        for each in front_ends:
            each.kill()
        wait_until(lambda: not psutil.pid_exists(worker))
        health = daemon.metrics_url.replace("/metrics", "/v2/health/ready")
        wait_until(lambda: httpx.get(health, trust_env=False).is_success)
        assert daemon.infer("m", {"x": np.array([1])})["y"] == 1
