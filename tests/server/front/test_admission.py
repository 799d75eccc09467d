import asyncio

import pytest

from corepin.errors import InvalidInputError, LoadError
from corepin_server.errors import CancelledError, DeadlineError, OverloadedError, SessionGoneError, UnavailableError
from tests.server.front.rig import REFERENCE, Request, Supervisor, on_a_loop, submit, until

PLAIN = str(REFERENCE)


def echoing():
    supervisor = Supervisor()
    supervisor.on_batch = lambda _, batch: batch.answer()
    return supervisor


@on_a_loop
async def test_requests_wait_for_their_session_and_are_checked_once_it_is_open():
    supervisor = echoing()
    supervisor.going.clear()
    router = await supervisor.front_end()
    good, bad, gone = submit(router, 1), Request(2), submit(router, 3)
    bad.heads = (("z", "INT64", (1, 1)),)
    router.submit(bad)
    router.refuse(gone, CancelledError())
    supervisor.going.set()
    assert (await good, type(await bad), type(await gone)) == ((1, PLAIN), InvalidInputError, CancelledError)
    assert (supervisor.opens, (await router.activity())[1].pending) == (1, 0)


@on_a_loop
async def test_a_full_queue_refuses_and_has_room_again_once_a_request_ends():
    router = await echoing().front_end(max_queue_size=2)
    first, second, third = (submit(router, value) for value in (1, 2, 3))
    assert "2 requests queued" in str(await third)
    assert [await first, await second, await submit(router, 4)] == [(1, PLAIN), (2, PLAIN), (4, PLAIN)]


@on_a_loop
async def test_an_empty_queue_takes_one_request_of_any_size():
    router = await echoing().front_end(max_queue_bytes=100)
    large, small = submit(router, 1, width=100), submit(router, 2)
    assert (await large, type(await small)) == ((1, PLAIN), OverloadedError)


@on_a_loop
async def test_a_timeout_fires_while_the_session_loads():
    supervisor = echoing()
    supervisor.going.clear()
    assert type(await submit(await supervisor.front_end(), 1, timeout=1000)) is DeadlineError


@on_a_loop
async def test_a_failed_load_fails_its_requests_and_the_next_one_tries_again():
    supervisor = echoing()
    supervisor.faults["open_session"] = [LoadError("no weights")]
    router = await supervisor.front_end()
    assert [str(each) for each in await asyncio.gather(submit(router, 1), submit(router, 2))] == ["no weights"] * 2
    assert await submit(router, 3) == (3, PLAIN)


@on_a_loop
async def test_requests_for_a_session_that_has_gone_find_its_successor():
    supervisor = echoing()
    supervisor.faults |= {"open_session": [SessionGoneError()], REFERENCE: [SessionGoneError()]}
    router = await supervisor.front_end(max_queue_size=1)
    assert (await submit(router, 1), supervisor.opens) == ((1, PLAIN), 3)


@on_a_loop
async def test_retiring_waits_for_what_the_session_was_given():
    supervisor = Supervisor()
    router = await supervisor.front_end()
    request, batch = submit(router, 1), await supervisor.worker().take()
    retiring = asyncio.create_task(router.retire(1))
    await until(lambda: router.find("echo").default is None)
    assert (retiring.done(), (await router.activity())[1].pending) == (False, 1)
    batch.answer()
    await retiring
    assert (await request, await router.activity()) == ((1, PLAIN), {})


@on_a_loop
async def test_any_exception_while_a_session_opens_is_answered_and_logged_and_the_next_request_tries_again(caplog):
    supervisor = echoing()
    supervisor.faults["open_session"] = [KeyError("bug")]
    router = await supervisor.front_end()
    request = submit(router, 1)
    with pytest.raises(UnavailableError, match=r'opening model "echo" failed.*KeyError'):
        await router.session("echo", "")
    assert (type(await request), "KeyError: 'bug'" in caplog.text) == (UnavailableError, True)
    assert await submit(router, 2) == (2, PLAIN)


@on_a_loop
async def test_schedules_that_share_a_session_share_its_queue_and_retire_with_it():
    supervisor = echoing()
    router = await supervisor.front_end()
    for _ in range(2):
        requests = [submit(router, mode, mode=mode) for mode in range(20)]
        assert [await each for each in requests] == [(mode, PLAIN) for mode in range(20)]
    assert (supervisor.opens, supervisor.connects) == (20, 1)
    last = submit(router, 7, mode=7)
    assert (await router.activity())[1].pending == 1
    await router.retire(1)
    assert (last.done, await router.activity()) == (True, {})
    assert (await submit(router, 7, mode=7), supervisor.opens) == ((7, PLAIN), 21)


@on_a_loop
async def test_a_session_that_goes_as_it_opens_is_no_error():
    supervisor = echoing()
    supervisor.faults["open_session"] = [SessionGoneError(), SessionGoneError()]
    router = await supervisor.front_end()
    request, opening = submit(router, 1), router.find("echo").default.opening
    assert (await router.session("echo", ""), await request) == (supervisor.session, (1, PLAIN))
    assert opening.exception() is None
