"""Several front ends, of which some die, stop, hang or cannot start again."""

import os
import socket
from contextlib import contextmanager

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc
import uvloop

from corepin.process import Child
from corepin_server.daemon import fleet
from corepin_server.errors import UnavailableError
from corepin_server.ipc.parcel import socket_pair
from tests.support.daemon import FREE_PORTS, Daemon, outputs_of, run_cli, triton_inputs, wait_until
from tests.support.faults import out_of_descriptors
from tests.support.models import save_adder, write

NEW_CONNECTIONS = {"headers": {"connection": "close"}}
X = {"x": np.float32([2])}
DIES_AT_START = """
    import os, sys
    if "daemon.front_end" in " ".join(sys.orig_argv) and os.path.exists(__file__ + ".on"):
        os._exit(3)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    save_adder(folder / "adder.onnx", 1)
    write(folder / "sitecustomize.py", DIES_AT_START)
    return folder


@pytest.fixture(scope="module")
def daemon(folder):
    arguments = folder / "adder.onnx", "--engine=onnxruntime", "--frontends=2"
    with Daemon(*arguments, env=finding(folder), client=NEW_CONNECTIONS) as started:
        yield started


def finding(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@contextmanager
def dying_at_start(folder):
    (switch := folder / "sitecustomize.py.on").touch()
    try:
        yield
    finally:
        switch.unlink()


def readiness(daemon):
    return httpx.get(daemon.metrics_url.replace("/metrics", "/v2/health/ready"), trust_env=False).status_code


def assert_new_connections_are_served(daemon):
    for _ in range(20):
        assert daemon.infer("adder", X)["y"] == 3
        with daemon.grpc_client(channel_args=[("grpc.use_local_subchannel_pool", 1)]) as client:
            assert client.infer("adder", triton_inputs(tritonclient.grpc, X)).as_numpy("y") == 3


def test_a_stopped_front_end_is_ended_and_holds_up_neither_metrics_nor_connections(daemon):
    victim = daemon.front_ends(2)[0]
    victim.suspend()
    assert daemon.metric("corepin_ready") == 1
    wait_until(lambda: f"front end {victim.pid} was stopped; 1 of 2 are serving; starting another" in daemon.log)
    assert_new_connections_are_served(daemon)


def test_while_a_front_end_cannot_be_launched_the_others_take_its_connections(daemon):
    victim = daemon.front_ends(2)[0]
    assert_new_connections_are_served(daemon)
    with out_of_descriptors(daemon.process.pid):
        victim.kill()
        wait_until(lambda: "cannot start a front end" in daemon.log)
        assert [daemon.http.get("/v2/health/ready").status_code for _ in range(20)] == [200] * 20
    assert victim not in daemon.front_ends(2)


def test_with_no_front_end_the_daemon_is_unready_and_refuses_connections_until_one_starts(daemon, folder):
    first, second = daemon.front_ends(2)
    with dying_at_start(folder):
        first.kill()
        wait_until(lambda: "exited with 3; 1 of 2 are serving" in daemon.log)
        assert_new_connections_are_served(daemon)
        assert readiness(daemon) == 200
        answered = daemon.metric("corepin_requests_total", code="OK")
        second.kill()
        wait_until(lambda: readiness(daemon) == 503)
        assert (daemon.metric("corepin_ready"), daemon.metric("corepin_requests_total", code="OK")) == (0, answered)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", daemon.port))
    wait_until(lambda: readiness(daemon) == 200)
    assert_new_connections_are_served(daemon)
    assert daemon.metric("corepin_requests_total", code="OK") == answered + 40


def test_a_front_end_that_cannot_start_at_all_ends_the_daemon(folder):
    with dying_at_start(folder):
        result = run_cli("serve", "--demo", "--frontends=2", *FREE_PORTS, env=os.environ | finding(folder))
    assert (result.returncode, result.stderr.strip().endswith("exited with 3")) == (1, True), result.stderr


def test_a_front_end_that_runs_but_never_answers_is_ended(monkeypatch):
    async def scenario():
        ours, theirs = socket_pair()
        with theirs:
            process = fleet.FrontEndProcess(Child(["sleep", "120"]), ours)
            process.greeted = True
            with pytest.raises(UnavailableError):
                await process.peer.stats()
        assert await process.cause() == "was silent for 0.1 s"
        assert not psutil.pid_exists(process.child.pid)

    monkeypatch.setattr(fleet, "_CHECK_SECONDS", 0.01)
    uvloop.run(scenario())


@pytest.mark.tools
def test_three_front_ends_serve_hundreds_of_models(tmp_path):
    for number in range(320):
        save_adder(tmp_path / f"m{number}.onnx", number)
    flags = "--engine=onnxruntime", "--frontends=3", "--memory-budget=1GiB"
    with Daemon(tmp_path, *flags, client=NEW_CONNECTIONS) as daemon:
        assert {daemon.http.get(f"/v2/models/m{number}/ready").status_code for number in range(320)} == {200}
        assert [outputs_of(daemon.post(f"m{number}", X))["y"] for number in (0, 150, 319)] == [2, 152, 321]
        assert daemon.metric("corepin_requests_total", code="OK") == 3
