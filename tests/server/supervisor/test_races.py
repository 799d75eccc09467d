import asyncio

import pytest

from corepin.errors import LoadError
from corepin_server.errors import WorkerDiedError
from corepin_server.ipc.contract import Activity
from corepin_server.supervisor import sessions
from tests.server.supervisor.rig import OTHER, on_a_loop, until

WINS = {"primaries": (OTHER,)}
ON_REFERENCE, ON_WINNER = ("onnxruntime/cpu", False), ("openvino/cpu", True)


@pytest.fixture(autouse=True)
def unsettled(rig):
    rig.plan["settled"] = False
    rig.add("m")


@pytest.mark.parametrize("budget", [None, 2**40])
@on_a_loop
async def test_a_session_serves_before_its_race_and_then_moves_to_the_winner(rig, budget):
    rig.script["race", "m"].append(finish := asyncio.Event())
    rig.verdicts.append(WINS)
    await rig.start(memory_budget=budget)
    old = await rig.open("m")
    await until(lambda: rig.running("race"))
    assert (rig.ready, await rig.rows("backend", "settled")) == (True, [ON_REFERENCE])
    finish.set()
    await until(lambda: rig.shows("backend settled", ON_WINNER))
    assert ((await rig.open("m")).plan.primaries, rig.retired, rig.running("worker")) == ((OTHER,), [old.id], ["m"])


@on_a_loop
async def test_races_take_turns_and_hold_up_no_load(rig):
    rig.script["race", "m"].append(finish := asyncio.Event())
    await rig.start()
    await until(lambda: rig.running("race"))
    await rig.open("m", num_threads=1)
    assert len(rig.started("race")) == 1
    finish.set()
    await until(lambda: rig.shows("settled", (True,), (True,)))
    assert (len(rig.started("race")), rig.retired) == (2, [])


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("fault", ["crash", "bug", "timeout", "cut short", "winner cannot load"])
@on_a_loop
async def test_a_race_that_fails_says_so_and_is_run_again(rig, fault):
    first = {"crash": WorkerDiedError("it died"), "bug": KeyError(), "timeout": TimeoutError()}.get(fault)
    rig.script["race", "m"] += [first, finish := asyncio.Event()]
    rig.verdicts += {"cut short": [{"settled": False}], "winner cannot load": [WINS]}.get(fault, [])
    rig.verdicts.append(WINS)
    rig.script["worker", "m"] += [None, LoadError("no")] if fault == "winner cannot load" else []
    await rig.start()
    await until(lambda: len(rig.started("race")) == 2)
    await until(lambda: rig.shows("backend settled", ON_REFERENCE))
    assert "will be run again" in (await rig.rows("why"))[0][0]
    finish.set()
    await until(lambda: rig.shows("backend settled", ON_WINNER))


@on_a_loop
async def test_a_race_that_is_cut_short_moves_to_the_best_so_far_and_waits(rig):
    rig.verdicts.append(WINS | {"settled": False})
    await rig.start()
    await until(lambda: rig.shows("backend settled", ("openvino/cpu", False)))
    await rig.open("m", num_threads=1)
    await until(lambda: rig.shows("settled", (False,), (True,)))
    assert len(rig.started("race")) == 2


@pytest.mark.parametrize("step", ["race", "worker"])
@pytest.mark.parametrize("end", ["unload", "shutdown"])
@on_a_loop
async def test_a_race_and_its_move_stop_with_the_session(rig, step, end):
    rig.script[step, "m"] += [None] * (step == "worker") + [asyncio.Event()]
    rig.verdicts.append(WINS)
    await rig.start("explicit")
    await until(lambda: len(rig.running("race") + rig.running("worker")) == 2)
    await (rig.supervisor.unload("m") if end == "unload" else rig.supervisor.close())
    await until(lambda: not rig.running("race") + rig.running("worker"))


@pytest.mark.usefixtures("impatient")
@on_a_loop
async def test_under_a_budget_a_race_evicts_only_idle_sessions(rig, monkeypatch):
    monkeypatch.setattr(sessions, "memory_of", lambda *_, **__: 0)
    monkeypatch.setattr(sessions.SessionHost, "memory", 2**30)
    rig.add("other")
    rig.plan["settled"] = True
    await rig.start(memory_budget=int(3.5 * 2**30))
    rig.use = {(await rig.open("other")).id: Activity(pending=1)}
    rig.plan["settled"] = False
    await rig.open("m")

    async def is_put_off():
        return "--memory-budget" in (await rig.rows("why"))[-1][0]

    await until(is_put_off)
    assert (rig.started("race"), rig.retired) == ([], [])
    rig.use = {}
    await until(lambda: rig.shows("model settled", ("m", True)))


@on_a_loop
async def test_under_a_budget_a_race_gives_its_memory_to_a_load(rig, monkeypatch):
    monkeypatch.setattr(sessions, "memory_of", lambda *_, **__: 0)
    monkeypatch.setattr(sessions.SessionHost, "memory", 2**30)
    rig.add("other")
    rig.script["race", "m"].append(asyncio.Event())
    await rig.start(memory_budget=3 * 2**30 + sessions._RACE_BYTES)
    rig.use = {(await rig.open("m")).id: Activity(pending=1)}
    await until(lambda: rig.running("race"))
    rig.plan["settled"] = True
    await rig.open("other")
    await until(lambda: not rig.running("race"))
    assert (await rig.rows("model", "settled"), rig.retired) == ([("m", False), ("other", True)], [])
