"""Which requests are taken for killers."""

import pytest

from corepin_server.errors import DeadlineError
from tests.server.front.rig import Supervisor, on_a_loop, submit, until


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
