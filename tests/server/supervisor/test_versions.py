import asyncio
import errno

import pytest

from corepin.errors import LoadError
from corepin_server.errors import UnavailableError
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
