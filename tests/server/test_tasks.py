import asyncio

import pytest

from corepin.errors import LoadError
from corepin_server.tasks import repeat, spawn


async def fail(error):
    raise error


async def logged(caplog):
    while not caplog.records:
        await asyncio.sleep(0.01)
    return caplog.messages


def test_an_error_of_ours_is_logged_only_if_nobody_waits_for_it(caplog):
    async def scenario():
        with pytest.raises(LoadError):
            await spawn(fail(LoadError("awaited")))
        with pytest.raises(LoadError):
            await asyncio.shield(spawn(fail(LoadError("shielded"))))
        kept = spawn(fail(LoadError("no such file")))
        assert await logged(caplog) == ["fail gave up: no such file"]
        assert kept.done()

    asyncio.run(scenario())


def test_any_other_error_is_logged_with_its_traceback(caplog):
    async def scenario():
        with pytest.raises(KeyError):
            await spawn(fail(KeyError("lost")))
        assert await logged(caplog) == ["a background task failed"]
        assert caplog.records[0].exc_info[0] is KeyError

    asyncio.run(scenario())


def test_a_repeated_step_that_fails_is_logged_and_runs_again(caplog):
    async def scenario():
        divisors, results = iter([0, 2]), asyncio.Queue()
        task = repeat(0, lambda: results.put_nowait(6 // next(divisors, 1)))
        assert await results.get() == 3
        task.cancel()

    asyncio.run(scenario())
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]
