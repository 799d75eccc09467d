import asyncio
import errno
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from corepin.errors import CorepinError
from corepin.schedule import Delegate
from corepin_server.errors import NotFoundError
from corepin_server.ipc.contract import Activity
from corepin_server.supervisor import room, sessions, watchdog, worker_host
from tests.server.supervisor.rig import OTHER, REFERENCE, Refused, on_a_loop, until
from tests.support.models import write


@on_a_loop
async def test_callers_who_ask_at_once_share_one_load(rig):
    rig.add("m")
    await rig.start()
    infos = await asyncio.gather(*(rig.open("m", num_threads=1) for _ in range(5)))
    assert (len({info.id for info in infos}), len(rig.started("plan"))) == (1, 2)
    assert await rig.rows("schedule", "state") == [("default", "ready"), (None, "ready")]


@on_a_loop
async def test_a_session_that_is_closed_as_it_loads_leaves_no_child(rig):
    rig.add("m")
    await rig.start("explicit")
    rig.script["worker", "m"].append(asyncio.Event())
    opening = asyncio.ensure_future(rig.open("m", num_threads=1))
    await until(lambda: rig.running("worker") == ["m", "m"])
    await rig.supervisor.unload("m")
    with pytest.raises(NotFoundError, match="unloaded"):
        await opening
    assert (rig.running("worker"), await rig.rows()) == ([], [])


CODE = {"type": "cpu", "delegates": [{"python": "code.py:Any"}]}
SHORTAGE = OSError(errno.EMFILE, "Too many open files")


@pytest.mark.parametrize("step", ["plan", "worker"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [(SHORTAGE, "file descriptors"), (Refused(SHORTAGE), "file descriptors"), (KeyError(), "KeyError")],
)
@on_a_loop
async def test_any_exception_in_a_load_shows_as_a_failed_session(rig, step, fault, words):
    rig.add("m")
    await rig.start()
    rig.script[step, "m"].append(fault)
    with pytest.raises(CorepinError, match=words):
        await rig.open("m", num_threads=1)
    _, (state, error) = await rig.rows("state", "error")
    assert (state, words in error, rig.running("worker")) == ("failed", True, ["m"])


@on_a_loop
async def test_a_dead_worker_is_replaced_whatever_the_first_tries_raise(rig, monkeypatch):
    monkeypatch.setattr(worker_host, "back_off", lambda *_: 0)
    rig.add("m")
    await rig.start()
    rig.script["worker", "m"] += [Refused(SHORTAGE), KeyError()]
    rig.started("worker")[0].kill()
    await until(lambda: len(rig.started("worker")) == 3)
    await until(lambda: rig.shows("pid", (rig.started("worker")[2].pid,)))


@on_a_loop
async def test_a_worker_that_could_not_be_repinned_is_repinned_later(rig, monkeypatch):
    def repin(*_):
        tries.append(1)
        if len(tries) < 3:
            raise SHORTAGE

    tries = []
    monkeypatch.setattr(worker_host, "repin", repin)
    rig.add("m")
    await rig.start()
    (host,) = rig.supervisor._sessions.hosts.values()
    host.move(replace(host.placement, lanes=((999,),)))
    await until(lambda: len(tries) == 3)
    assert host.worker_hosts[REFERENCE].worker.placement.cores == (999,)


@on_a_loop
async def test_an_unload_ends_its_workers_though_a_front_end_fails(rig, monkeypatch):
    async def fail(_):
        raise KeyError

    rig.add("m")
    await rig.start("explicit")
    monkeypatch.setattr(rig, "retire", fail)
    await rig.supervisor.unload("m")
    assert (rig.running("worker"), await rig.rows()) == ([], [])


@on_a_loop
async def test_polling_goes_on_after_a_poll_raises(rig, caplog):
    async def fail_once(**_):
        del rig.catalog.fetch
        raise SHORTAGE

    rig.add("m")
    await rig.start("poll")
    rig.catalog.fetch = fail_once
    await until(lambda: "file descriptors" in caplog.text)
    rig.add("m", 2)
    await until(lambda: rig.versions("m") == [2])


@pytest.mark.parametrize("budget", [None, 2**40])
@pytest.mark.parametrize("tiny", ["onnx", "python"])
@on_a_loop
async def test_models_that_are_slow_to_load_keep_no_tiny_one_waiting(rig, monkeypatch, budget, tiny):
    monkeypatch.setattr(room, "_CODE_LEASE_SECONDS", 0.01 if tiny == "python" else 3600)
    slow = [f"slow{number}" for number in range(6)]
    for name in slow:
        write(rig.folder / name / "model.py", "class Model: ...")
        rig.script["plan", name].append(asyncio.Event())
    rig.add("tiny") if tiny == "onnx" else write(rig.folder / "tiny/model.py", "class Model: ...")
    await rig.start("explicit", load_models=(), memory_budget=budget)
    loads = [asyncio.ensure_future(rig.supervisor.load(name)) for name in slow]
    await until(lambda: len(rig.started("copy")) == 6 and rig.running("plan"))
    await rig.supervisor.load("tiny")
    assert (rig.versions("tiny"), any(each.done() for each in loads)) == ([1], False)


@on_a_loop
async def test_loads_side_by_side_do_not_together_pass_the_budget(rig, monkeypatch):
    monkeypatch.setattr(sessions, "memory_of", lambda *_, **__: 0)
    write(rig.folder / "slow/model.py", "class Model: ...")
    rig.add("tiny")
    rig.script["plan", "slow"].append(loaded := asyncio.Event())
    await rig.start(memory_budget=sessions._WORKER_BYTES * 3 // 2)
    first = asyncio.ensure_future(rig.open("slow"))
    await until(lambda: rig.running("plan"))
    second = asyncio.ensure_future(rig.open("tiny"))
    await until(lambda: len(rig.started("copy")) == 2)
    await asyncio.wait([second], timeout=0.05)
    assert [child.model for child in rig.started("plan")] == ["slow"]
    loaded.set()
    await asyncio.gather(first, second)


@pytest.mark.parametrize(
    ("delegate", "spared"),
    [
        (Delegate(python="code.py:Waits"), True),
        (Delegate(engine="mnn", ops=["Add"], type="opencl"), True),
        (Delegate(engine="mindspore-lite", ops=["Add"]), True),
        (Delegate(engine="mnn", ops=["Add"]), False),
    ],
)
@on_a_loop
async def test_a_worker_whose_delegate_may_wait_is_not_hung_for_using_no_cpu(rig, monkeypatch, delegate, spared):
    rig.add("m")
    rig.plan["primaries"] = (replace(OTHER, delegates=(delegate,)),)
    await rig.start()
    (worker,) = rig.started("worker")
    asleep = SimpleNamespace(cpu_times=lambda: (1.0, 1.0), status=lambda: "sleeping")
    with monkeypatch.context() as patch:
        patch.setattr(watchdog, "STALLED_SECONDS", 0)
        patch.setattr(watchdog.psutil, "Process", lambda _: asleep)
        await rig.supervisor.check_worker(worker.pid, 11)
    assert worker.exited.done() is not spared


@on_a_loop
async def test_a_pause_of_the_whole_daemon_does_not_count_towards_the_run_timeout(rig, monkeypatch):
    async def survives(running):
        clock.monotonic = lambda: 1000.0 + running
        await rig.supervisor.check_worker(worker.pid, running)
        return not worker.exited.done()

    rig.add("m")
    await rig.start(run_timeout=8)
    (worker,), clock = rig.started("worker"), SimpleNamespace()
    busy = SimpleNamespace(cpu_times=lambda: (clock.monotonic(), 0.0), status=lambda: "running")
    with monkeypatch.context() as patch:
        patch.setattr(watchdog, "time", clock)
        patch.setattr(watchdog.psutil, "Process", lambda _: busy)
        assert [await survives(each) for each in (1, 2, 600, 602, 604, 606)] == [True] * 5 + [False]


async def use_backup(rig):
    rig.add("m")
    rig.plan |= {"primaries": (OTHER,), "backup": REFERENCE}
    await rig.start(override_idle_seconds=0.01)
    session = (await rig.open("m")).id
    rig.use = {session: Activity(pending=1, detour_used=time.monotonic() + 3600)}
    (await rig.supervisor.connect(session, REFERENCE)).requests.close()
    return session


async def tidied(rig):
    await asyncio.sleep(0.02)
    await rig.supervisor._sessions.tidy()
    await asyncio.sleep(0)


@on_a_loop
async def test_an_idle_backup_is_unloaded_from_a_busy_session_and_loads_again_on_need(rig):
    session = await use_backup(rig)
    primary, backup = rig.started("worker")
    await tidied(rig)
    assert not backup.exited.done()
    rig.use = {session: Activity(pending=1, last_used=time.monotonic() + 3600)}
    await until(backup.exited.done)
    (link := await rig.supervisor.connect(session, REFERENCE)).requests.close()
    assert (link.pid, primary.exited.done(), rig.context.restarts) == (rig.started("worker")[2].pid, False, {})


@on_a_loop
async def test_an_idle_backup_stays_while_the_primary_is_down(rig):
    await use_backup(rig)
    primary, backup = rig.started("worker")
    rig.script["worker", "m"].append(asyncio.Event())
    primary.kill()
    await until(lambda: len(rig.started("worker")) == 3)
    rig.use = {}
    await tidied(rig)
    assert not backup.exited.done()


@pytest.mark.parametrize(
    ("devices", "first", "second", "shared"),
    [
        ([], {}, {"mode": 7}, True),
        ([], {}, {"type": "cpu", "backup_type": "auto"}, True),
        ([], {"type": "opencl", "mode": 1}, {"type": "opencl", "mode": 2}, True),
        ([], {"num_threads": 8}, {"num_threads": 9, "mode": 1}, True),
        ([], {}, {"backup_type": "none"}, False),
        ([], {"type": "opencl"}, {"type": "cuda"}, False),
        (["opencl"], {}, {"mode": 7}, False),
        (["opencl"], {}, {"type": "cpu"}, False),
        (["opencl"], CODE, {**CODE, "mode": 7}, False),
        (["opencl"], {"type": "gpu"}, {"type": "gpu", "mode": 7}, False),
        (["opencl"], {"type": "cpu"}, {"type": "cpu", "mode": 7}, True),
        (["opencl"], {"engine": "mnn"}, {"engine": "mnn", "type": "cpu", "mode": 7}, True),
        (
            ["opencl"],
            {"type": "cpu", "backup_type": "opencl"},
            {"type": "cpu", "backup_type": "opencl", "mode": 7},
            False,
        ),
    ],
)
@on_a_loop
async def test_schedules_share_a_session_unless_their_difference_can_matter_here(rig, devices, first, second, shared):
    rig.add("m")
    rig.devices = devices
    await rig.start()
    one, other = await asyncio.gather(rig.open("m", **first), rig.open("m", **second))
    assert (one.id == other.id, len(rig.started("worker"))) == (shared, 1 + bool(first) + (not shared))


@on_a_loop
async def test_devices_are_looked_for_once_and_again_only_if_that_failed(rig):
    rig.add("m")
    await rig.start()
    default = await rig.open("m")
    await rig.open("m", num_threads=1)
    assert not rig.started("devices")
    rig.script["devices", ""].append(SHORTAGE)
    assert [(await rig.open("m", mode=mode)).id == default.id for mode in (1, 2, 3)] == [False, True, True]
    assert len(rig.started("devices")) == 2


@on_a_loop
async def test_an_eviction_finishes_though_the_load_that_asked_for_it_is_unloaded(rig, monkeypatch):
    async def retire(session):
        rig.retired.append(session)
        if session == victim.id:
            await drained.wait()

    drained = asyncio.Event()
    rig.add("victim"), rig.add("m")
    await rig.start("explicit", memory_budget=2**20)
    victim = await rig.open("victim")
    monkeypatch.setattr(rig, "retire", retire)
    opening = asyncio.ensure_future(rig.open("m"))
    await until(lambda: rig.retired)
    await rig.supervisor.unload("m")
    drained.set()
    await until(lambda: rig.shows("model"))
    with pytest.raises(NotFoundError):
        await opening
    assert not rig.running("worker")
