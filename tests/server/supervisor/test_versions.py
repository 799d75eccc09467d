import asyncio
import errno

import pytest

from corepin.errors import LoadError
from corepin_server.errors import NotFoundError, OverloadedError, UnavailableError
from corepin_server.supervisor import session_host
from tests.server.supervisor.rig import on_a_loop, until
from tests.support.models import write

MODES = ["none", "explicit", "poll"]
SHORTAGE = OSError(errno.EMFILE, "Too many open files")


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("step", "fault"), [("copy", SHORTAGE), ("plan", KeyError()), ("worker", LoadError("the device is busy"))]
)
@on_a_loop
async def test_a_failed_load_is_tried_again_until_it_works(rig, mode, step, fault):
    rig.add("m"), rig.add("other")
    rig.script[step, "m"] += [fault] * 3
    assert list(await rig.start(mode)) == ["m"]
    await until(lambda: rig.ready)
    assert (rig.versions("m"), await rig.index("m")) == ([1], {"1": ("READY", "")})


@pytest.mark.usefixtures("impatient")
@on_a_loop
async def test_a_load_that_timed_out_is_unavailable_until_another_try_works(rig, monkeypatch):
    monkeypatch.setattr(session_host, "_PLAN_SECONDS_PER_100_MB", 0.02)
    rig.add("m")
    rig.script["plan", "m"] += [asyncio.Event(), asyncio.Event()]
    assert "no answer" in (await rig.start("poll"))["m"]
    assert isinstance(rig.models["m"].refusal, UnavailableError)
    monkeypatch.setattr(session_host, "_PLAN_SECONDS_PER_100_MB", 30)
    await until(lambda: rig.versions("m") == [1])


@pytest.mark.usefixtures("impatient")
@on_a_loop
async def test_a_retry_that_hangs_shows_the_last_reason_and_gives_way_to_the_operator(rig):
    rig.add("m")
    rig.script["plan", "m"] += [SHORTAGE, asyncio.Event()]
    await rig.start("explicit")
    await until(lambda: rig.running("plan"))
    state, reason = (await rig.index("m"))["1"]
    assert (state, "file descriptors" in reason) == ("LOADING", True)
    await rig.supervisor.unload("m")
    assert (rig.running("plan"), await rig.rows(), rig.ready) == ([], [], True)


@pytest.mark.usefixtures("impatient")
@on_a_loop
async def test_a_named_schedule_that_failed_costs_only_itself_and_comes_back(rig):
    rig.add("m")
    write(rig.folder / "m/corepin.yaml", "schedules: {one: {lanes: 1}}")
    rig.script["plan", "m"] += [None, SHORTAGE, SHORTAGE]
    assert await rig.start() == {}
    await until(lambda: rig.shows("schedule state", ("default", "ready"), ("one", "ready")))


@pytest.mark.parametrize("mode", MODES)
@on_a_loop
async def test_the_newest_version_that_works_serves_at_start(rig, mode):
    for version in (1, 2, 3, 4):
        rig.add("m", version, broken=version > 2)
    assert "version 2 serves" in (await rig.start(mode))["m"]
    index = await rig.index("m")
    assert (rig.versions("m"), rig.ready, list(index), index["2"]) == ([2], True, ["2", "3", "4"], ("READY", ""))
    assert all("not an ONNX model" in index[version][1] for version in "34")


@on_a_loop
async def test_a_stand_in_leaves_with_the_failures_once_a_newer_version_works(rig):
    rig.add("m", 1), rig.add("m", 2, broken=True)
    await rig.start("poll")
    assert rig.versions("m") == [1]
    rig.add("m", 3)
    await until(lambda: rig.shows("version", ("3",)))
    assert await rig.index("m") == {"1": ("UNAVAILABLE", "unloaded"), "3": ("READY", "")}


@pytest.mark.parametrize(
    ("policy", "served", "ready"),
    [("latest {num_versions: 2}", [1, 2], True), ("specific {versions: 3}", [], False), ("all {}", [1, 2], False)],
)
@on_a_loop
async def test_only_the_latest_versions_have_stand_ins(rig, policy, served, ready):
    rig.add("m", 1), rig.add("m", 2), rig.add("m", 3, broken=True)
    write(rig.folder / "m/config.pbtxt", f"version_policy {{ {policy} }}")
    await rig.start("poll")
    assert (rig.versions("m"), rig.ready) == (served, ready)


@pytest.mark.parametrize("overrides", [{}, {"num_threads": 1}])
@on_a_loop
async def test_under_a_budget_a_model_that_fails_on_first_use_is_no_longer_ready(rig, overrides):
    rig.add("m", broken=True)
    await rig.start(memory_budget=2**40)
    assert rig.versions("m") == [1]
    with pytest.raises(NotFoundError, match="not an ONNX model"):
        await rig.open("m", **overrides)
    assert (rig.versions("m"), (await rig.index("m"))["1"][0], rig.ready) == ([], "UNAVAILABLE", True)


@on_a_loop
async def test_under_a_budget_the_first_requests_are_answered_by_the_newest_version_that_works(rig):
    rig.add("m", 1), rig.add("m", 2, broken=True)
    await rig.start("poll", memory_budget=2**40)
    assert len({info.id for info in await asyncio.gather(rig.open("m"), rig.open("m"))}) == 1
    assert await rig.rows("version", "state") == [("1", "ready")]
    assert "not an ONNX model" in (await rig.index("m"))["2"][1]
    rig.add("m", 2)
    await until(lambda: rig.versions("m") == [2])


@pytest.mark.usefixtures("impatient")
@on_a_loop
async def test_under_a_budget_a_shortage_fails_the_request_and_not_the_version(rig):
    rig.add("m", 1), rig.add("m", 2)
    rig.script["plan", "m"].append(SHORTAGE)
    await rig.start(memory_budget=2**40)
    with pytest.raises(OverloadedError):
        await rig.open("m")
    await rig.open("m")
    assert await rig.rows("version", "state") == [("2", "ready")]


@pytest.mark.usefixtures("impatient")
@on_a_loop
async def test_polls_and_retries_do_not_wait_for_a_model_that_is_slow_to_start(rig):
    write(rig.folder / "slow/model.py", "class Model: ...")
    rig.add("unlucky")
    rig.script["plan", "slow"].append(loaded := asyncio.Event())
    rig.script["plan", "unlucky"].append(SHORTAGE)
    starting = rig.begin("poll")
    await until(lambda: "slow" in rig.running("plan"))
    rig.add("new")
    await until(lambda: rig.versions("new") == rig.versions("unlucky") == [1])
    assert not rig.ready
    loaded.set()
    assert (await starting, rig.ready) == ({}, True)


@on_a_loop
async def test_a_load_that_shutdown_cuts_short_starts_no_stand_in(rig, caplog):
    rig.add("m", 1), rig.add("m", 2)
    rig.script["plan", "m"].append(asyncio.Event())
    await rig.start("explicit", load_models=())
    load = asyncio.ensure_future(rig.supervisor.load("m"))
    await until(lambda: rig.running("plan"))
    await rig.supervisor.close()
    with pytest.raises(LoadError):
        await load
    assert ([child.step for child in rig.children], caplog.text) == (["copy", "plan"], "")
