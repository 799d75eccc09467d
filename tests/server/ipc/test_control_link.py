"""The control link on uvloop, which makes every socket that it watches non-blocking."""

import asyncio
import errno
import socket
import threading

import pytest
import uvloop

from corepin.errors import CorepinError
from corepin_server.errors import UnavailableError
from corepin_server.ipc import peer
from corepin_server.ipc.parcel import Parcel, receive_object, socket_pair
from corepin_server.ipc.peer import Peer
from tests.support.faults import out_of_descriptors

pytestmark = pytest.mark.timeout(60)
MANY = 700
"""Calls: over twice what a socket's buffer holds."""


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


class Remote:
    def __init__(self):
        self.heard, self.counts = [], {"requests": 0}

    async def echo(self, value, *_):
        self.heard.append(value)
        return value

    async def socket_that_says(self, word):
        near, far = socket_pair()
        with near:
            near.send(word)
        return far

    async def stats(self):
        asyncio.get_running_loop().call_soon(self.counts.update, {"requests": 1, "later": 1})
        return self.counts

    async def unpicklable(self):
        return threading.Lock()

    async def unreadable(self):
        return Unreadable()

    async def broken(self):
        raise KeyError("secret")

    async def cancelled(self):
        raise asyncio.CancelledError


def run(scenario):
    async def between_peers():
        near, far = map(Peer, socket_pair())
        near.local, far.local = Remote(), Remote()
        await scenario(near, far)
        near.hang_up()
        await far.closed.wait()

    uvloop.run(between_peers())


@pytest.mark.parametrize("padding", [0, 5000, 50_000])
def test_calls_that_overfill_both_buffers_all_arrive_in_order(padding):
    async def scenario(near, far):
        calls = [each.echo(number, bytes(padding)) for each in (near, far) for number in range(MANY)]
        assert await asyncio.gather(*calls) == 2 * list(range(MANY))
        assert near.local.heard == far.local.heard == list(range(MANY))

    run(scenario)


def test_sockets_that_wait_for_room_arrive_open():
    async def scenario(near, far):
        async def word_of(number):
            with await near.socket_that_says(b"%d" % number) as received:
                return int(received.recv(10))

        crowd = asyncio.gather(*(far.echo(bytes(5000)) for _ in range(MANY)))
        assert await asyncio.gather(*map(word_of, range(50))) == list(range(50))
        await crowd

    run(scenario)


def test_a_result_is_sent_as_it_was_when_the_method_returned():
    async def scenario(near, far):
        assert await near.stats() == {"requests": 0}

    run(scenario)


@pytest.mark.parametrize(
    ("method", "args", "error", "text"),
    [
        ("echo", [threading.Lock()], TypeError, "cannot pickle"),
        ("echo", [Unreadable()], CorepinError, "cannot be read"),
        ("unreadable", [], CorepinError, "cannot be read"),
        *((each, [], CorepinError, "^internal error") for each in ("unpicklable", "broken", "cancelled", "absent")),
    ],
)
def test_a_call_that_goes_wrong_fails_alone_and_aloud(caplog, method, args, error, text):
    async def scenario(near, far):
        with pytest.raises(error, match=text):
            await getattr(near, method)(*args)
        assert await near.echo("next") == "next"

    run(scenario)
    assert len(caplog.records) == (error is CorepinError)


def test_a_call_outlasts_a_kernel_that_is_short_of_memory(monkeypatch):
    def refuse(*_):
        monkeypatch.undo()
        raise OSError(errno.ENOBUFS, "No buffer space available")

    async def scenario(near, far):
        monkeypatch.setattr(Parcel, "_send", refuse)
        assert await asyncio.gather(near.echo(1), near.echo(2)) == far.local.heard == [1, 2]

    run(scenario)


def test_a_peer_that_a_call_can_never_reach_is_given_up(monkeypatch):
    async def scenario(near, far):
        with out_of_descriptors(), pytest.raises(UnavailableError):
            await near.echo(bytes(2**20))
        await far.closed.wait()

    monkeypatch.setattr(peer, "_MOST_RESENDS", 2)
    run(scenario)


@pytest.mark.parametrize("ending", ["it dies", "we hang up"])
def test_calls_to_a_peer_that_reads_nothing_leave_the_loop_free_and_end_with_the_link(ending):
    async def scenario():
        ours, theirs = socket_pair()
        stopped = Peer(ours)
        calls = asyncio.gather(*map(stopped.echo, range(MANY)), return_exceptions=True)
        await asyncio.sleep(0)
        with theirs:
            assert receive_object(theirs, socket.MSG_DONTWAIT) == (1, "echo", (0,))
            theirs.close() if ending == "it dies" else stopped.hang_up()
            assert {type(each) for each in await calls} == {UnavailableError}
        with pytest.raises(UnavailableError):
            await stopped.echo("later")

    uvloop.run(scenario())
