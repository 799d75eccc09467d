"""A worker's lanes. They all read one socket, so the kernel hands each batch to whichever is free."""

from __future__ import annotations

import mmap
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from corepin.datatype import Array
from corepin.engines import Runner
from corepin_server.errors import UndeliveredError
from corepin_server.ipc.mailbox import HELLO, Mailbox, close_all, new_memory, read_notice, write_notice

Handler = Callable[[list[Any], Sequence[int]], list[Any]]
"""Takes a batch's jobs and their live "withdrawn" flags, and returns one result for each job."""
Totals = Callable[[], Sequence[float]]
"""Running totals that go out with every reply."""
_LAST_BADGE = 255
_LONGEST_SLEEP_SECONDS = 86400.0
_CALM_RUNS = 3
"""Lanes that are all busy still finish together now and then; that is no lone caller."""


class _Guest(NamedTuple):
    mailbox: Mailbox
    reply: socket.socket
    badge: int


class Inbox:
    def __init__(self, requests: socket.socket, lanes: int = 1) -> None:
        self._requests = requests
        self._guests: dict[int, _Guest] = {}
        self._greeting = threading.Lock()
        self._alone = threading.Lock()
        """Two front ends retry at the same moment after a death, and both requests would be blamed for the next."""
        self._running: list[tuple[_Guest, int] | None] = [None] * lanes
        """By lane, whose batch it has, and that batch's number."""
        self._roster_file = new_memory(1 + lanes)
        self._roster = mmap.mmap(self._roster_file, 0)

    def serve(self, handler: Handler, totals: Totals = tuple, lane: int = 0) -> None:
        """Returns once every front end and the supervisor have closed the socket."""
        while True:
            numbers, descriptors = read_notice(self._requests)
            if not numbers:
                return
            # The front end that asked may have died since.
            with suppress(ConnectionError):
                if numbers[1] == HELLO and len(descriptors) == 2:
                    self._greet(numbers[0], *descriptors)
                elif (guest := self._guests.get(numbers[0])) is None:
                    close_all(descriptors)
                elif guest.mailbox.is_alone(numbers[1]):
                    with self._alone:
                        self._answer(guest, lane, numbers, descriptors, handler, totals)
                else:
                    self._answer(guest, lane, numbers, descriptors, handler, totals)

    def wait_for_orphan(self, seconds: float) -> None:
        """Returns once a batch has run that long for a front end that has gone, and so cannot report the hang."""
        earlier: set[tuple[_Guest, int]] = set()
        while True:
            time.sleep(min(seconds, _LONGEST_SLEEP_SECONDS))
            running = set(filter(None, self._running))
            if any(_is_closed(guest.reply) for guest, _ in running & earlier):
                return
            earlier = running

    def _greet(self, sender: int, reply_descriptor: int, memory: int) -> None:
        """A front end that we have no descriptors for sees its reply socket close."""
        reply = socket.socket(fileno=reply_descriptor)
        with self._greeting, open(memory, "rb"):
            self._guests = guests = {other: each for other, each in self._guests.items() if not _is_closed(each.reply)}
            badge = min({*range(1, _LAST_BADGE)} - {each.badge for each in guests.values()}, default=_LAST_BADGE)
            try:
                mailbox = Mailbox(memory, partial(write_notice, reply), sender, is_worker=True)
                guests[sender] = _Guest(mailbox, reply, badge)
                self._roster[0] = min(len(guests), _LAST_BADGE)
                write_notice(reply, (sender, HELLO, badge), [self._roster_file])
            except OSError:
                reply.close()

    def _answer(
        self,
        guest: _Guest,
        lane: int,
        numbers: Sequence[int],
        descriptors: Sequence[int],
        handler: Handler,
        totals: Totals,
    ) -> None:
        mailbox, slot, batch, started = guest.mailbox, numbers[1], numbers[2], time.monotonic()
        mailbox.mark_started(slot, started)
        try:
            jobs = mailbox.receive(numbers, descriptors)
        except UndeliveredError:
            mailbox.mark_started(slot, 0.0)
            mailbox.send_nothing(slot, batch)
            return
        self._roster[1 + lane], self._running[lane] = guest.badge, (guest, batch)
        results = handler(jobs, mailbox.withdrawn(slot))
        self._roster[1 + lane], self._running[lane] = 0, None
        try:
            mailbox.send(slot, batch, (started, time.monotonic(), results, totals()))
        except UndeliveredError:
            mailbox.send_nothing(slot, batch)


def _is_closed(reply: socket.socket) -> bool:
    try:
        return not reply.recv(1, socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


class WideLane:
    """Lends the idle lanes' cores to a lone caller, for the least latency, as long as runs do not overlap."""

    def __init__(self) -> None:
        self.runner: Runner | None = None
        self._running: list[None] = []
        self._runs_alone = _CALM_RUNS

    def beside(self, narrow: Runner) -> Runner:
        running = self._running

        def run(inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
            # Appending is atomic, so two lanes never both find themselves alone.
            running.append(None)
            try:
                alone = len(running) == 1
                self._runs_alone = self._runs_alone + 1 if alone else 0
                wide = self.runner if alone and self._runs_alone > _CALM_RUNS else None
                return (wide or narrow)(inputs, outputs)
            finally:
                running.pop()

        return run
