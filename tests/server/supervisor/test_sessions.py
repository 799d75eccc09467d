import asyncio

import pytest

from corepin_server.errors import NotFoundError
from tests.server.supervisor.rig import on_a_loop, until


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
