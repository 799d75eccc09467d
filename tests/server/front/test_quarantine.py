"""Inputs that keep killing workers."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc

from corepin.errors import RunError
from corepin_server.errors import OverloadedError
from corepin_server.front.quarantine import MEMORY_SECONDS, MOST_CRASHES, MOST_HELD, Quarantine
from corepin_server.ipc.chunks import Chunks
from corepin_server.ipc.mailbox import sendable
from corepin_server.protocol.form import check_form
from tests.server.front.rig import Request, Supervisor, on_a_loop, submit, until
from tests.support.daemon import Daemon, outputs_of, triton_inputs, wait_until
from tests.support.models import write

FRAGILE = """
    import os
    from corepin import TensorSpec

    class Model:
        inputs = [TensorSpec("x", "INT64", [-1])]
        outputs = [TensorSpec("y", "INT64", [-1])]
        retry_safe = True

        def run(self, inputs):
            if len(inputs["x"]) == 7 and inputs["x"][0] < -1000:
                os.abort()
            return {"y": inputs["x"]}
"""


def test_inputs_that_keep_killing_workers_are_refused_and_others_of_their_shape_are_answered(tmp_path):
    def ask(*values):
        return daemon.post("fragile", {"x": np.array(values)})

    def keep_asking():
        for value in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            assert outputs_of(ask(value))["y"] == value

    def restarts():
        return daemon.metric("corepin_worker_restarts_total", model="fragile")

    write(tmp_path / "fragile/model.py", FRAGILE)
    stop = threading.Event()
    with Daemon(tmp_path) as daemon, ThreadPoolExecutor(1) as threads:
        bystander = threads.submit(keep_asking)
        try:
            assert "made every worker" in ask(*[-2000] * 7).json()["error"]
            wait_until(lambda: restarts() == 3)
            again = ask(*[-2000] * 7)
            assert (again.status_code, "not run again" in again.text, restarts()) == (500, True, 3)
            assert ask(*[-3000] * 7).status_code == 500
            assert outputs_of(ask(*range(7)))["y"].tolist() == list(range(7))
            with daemon.grpc_client() as client:
                result = client.infer("fragile", triton_inputs(tritonclient.grpc, {"x": np.arange(7)}))
            assert result.as_numpy("y").tolist() == list(range(7))
        finally:
            stop.set()
        bystander.result()


class Rig(Quarantine):
    now = 1000.0

    def __init__(self, *killers, answered=()):
        super().__init__("echo", lambda: self.now)
        for killer in killers:
            killer.crashes = killer.crashes or MOST_CRASHES
            self.note_killer(killer)
        for each in answered:
            self.note_answer(each)


def request(value, width=1, address="good:1"):
    made = Request(value, width)
    made.form, made.address = check_form("echo", Supervisor().session, 0, made.heads, ()), address
    return made


@on_a_loop
async def test_a_killers_content_is_refused_for_a_while_however_it_arrives():
    killer, again = request(-1, 4096), request(-1, 4096)
    killer.datas, again.datas = [sendable(killer.datas[0])], [Chunks([again.datas[0][:5], again.datas[0][5:]])]
    rig = Rig(killer)
    with pytest.raises(RunError, match="not run again"):
        rig.holds(again)
    assert not rig.holds(request(-2, 4096))
    rig.now += MEMORY_SECONDS + 1
    assert (rig.holds(again), rig.killers) == (False, 0)


@on_a_loop
async def test_one_death_is_no_proof_against_content():
    unlucky = request(1)
    unlucky.crashes = 1
    assert not Rig(unlucky).holds(request(1))


@pytest.mark.parametrize(
    ("killers", "suspect", "spared"),
    [
        ([(7, "good:2"), (7, "good:3")], (7, "good:4"), (2, "good:4")),
        ([(1, "good:2"), (1, "good:2")], (1, "good:2"), (1, "good:3")),
        ([(1, "bad:1"), (1, "bad:2")], (1, "bad:3"), (1, "other:1")),
        ([(7, "good:2"), (8, "good:3")], (9, "good:4"), (9, "good:1")),
    ],
    ids=["shape", "connection", "host", "ever new shapes"],
)
@on_a_loop
async def test_suspects_share_with_killers_what_most_answered_requests_do_not(killers, suspect, spared):
    rig = Rig(*(request(-place, *each) for place, each in enumerate(killers, 1)), answered=[request(1)])
    assert (rig.holds(request(5, *suspect)), rig.holds(request(5, *spared))) == (True, False)


@on_a_loop
async def test_suspects_run_one_at_a_time_the_least_like_a_killer_first_and_pause_after_a_death():
    rig = Rig(request(-1, 7, "bad:1"), request(-2, 7, "bad:1"), answered=[request(1)])
    worst, first, second = request(-3, 7, "bad:1"), request(1, 7), request(2, 7)
    assert all(map(rig.holds, (worst, first, second)))
    assert (rig.release(), first.alone, rig.release()) == ([first], True, [])
    first.done = True
    assert rig.release() == [second]
    rig.note_death(died := rig.now)
    rig.now += 0.5
    rig.note_recovery(died)
    rig.now += 4.4
    assert rig.release() == []
    rig.now += 0.2
    assert rig.release() == [worst]


@on_a_loop
async def test_suspects_cannot_fill_the_queue_and_all_go_once_the_deaths_stop():
    rig = Rig(request(-1, 7), request(-2, 7))
    suspects = [request(value, 7) for value in range(MOST_HELD)]
    assert all(map(rig.holds, suspects))
    with pytest.raises(OverloadedError):
        rig.holds(request(0, 7))
    rig.now += MEMORY_SECONDS + 1
    assert rig.release() == suspects


@on_a_loop
async def test_no_suspect_waits_for_ever():
    rig = Rig(request(-1, 7), request(-2, 7))
    old, new = request(1, 7), request(2, 7)
    old.queued, new.queued = rig.now - MEMORY_SECONDS - 1, rig.now
    assert all(map(rig.holds, (old, new)))
    assert (rig.overdue(), list(rig.held)) == ([old], [new])


@pytest.mark.parametrize("retry_safe", [True, False])
@on_a_loop
async def test_a_burst_of_different_killers_waits_while_others_are_answered(retry_safe, monkeypatch):
    def run(worker, batch):
        batch.start()
        if min(batch.values) < 0:
            deaths.append(batch.values)
            worker.die()
        else:
            batch.answer()

    monkeypatch.setattr("corepin_server.front.quarantine._SHORTEST_PAUSE", 30.0)
    supervisor, deaths = Supervisor(retry_safe=retry_safe, batches=False), []
    supervisor.on_batch = run
    router = await supervisor.front_end()
    killers = [submit(router, -value, width=7) for value in range(1, 21)]
    await until(lambda: sum(each.done for each in killers) == 2)
    for value in range(50):
        innocent = Request(value)
        innocent.address = "other:1"
        router.submit(innocent)
        assert (await innocent)[0] == value
    assert (len(deaths), (await router.activity())[1].waiting) == (6 if retry_safe else 2, 18)
    for each in killers:
        router.refuse(each, OverloadedError())
    assert (await router.activity())[1].waiting == 0
