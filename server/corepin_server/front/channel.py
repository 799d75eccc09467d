"""A front end's connection to one worker."""

from __future__ import annotations

import asyncio
import secrets
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, Generic, TypeVar

from corepin_server.errors import UndeliveredError
from corepin_server.ipc.contract import Control, WorkerLink
from corepin_server.ipc.mailbox import HELLO, Mailbox, close_all, memory_for, read_notice, write_notice
from corepin_server.ipc.messages import socket_pair
from corepin_server.tasks import spawn

T = TypeVar("T")
_SPARE_SLOTS = 2
_CHECK_SECONDS = 1.0


class Channel(Generic[T]):
    """Each batch sent comes back through exactly one callback, with the tickets that it was sent with.

    `on_reply` gets (tickets, started, ended, results). `on_lost` gets, when the worker dies, each unanswered batch's
    tickets with the time that a lane took it, or 0. `on_undelivered` gets the same of a batch that did not reach a
    living worker, or whose reply did not reach us.
    """

    def __init__(
        self,
        link: WorkerLink,
        control: Control,
        on_reply: Callable[[list[T], float, float, list[Any]], None],
        on_lost: Callable[[Channel[T], list[tuple[list[T], float]]], None],
        on_undelivered: Callable[[list[T], float], None],
    ) -> None:
        self.lanes = link.lanes
        self.in_flight: dict[int, list[T]] = {}
        self.totals: Sequence[float] = ()
        self.free: list[int] = []
        """Empty until the worker has answered our hello."""
        self._link, self._control, self._on_reply, self._on_lost = link, control, on_reply, on_lost
        self._on_undelivered = on_undelivered
        self._loop = asyncio.get_running_loop()
        self._slots = link.lanes + min(link.lanes, _SPARE_SLOTS)
        self._batches = [0] * self._slots
        """The number of each slot's latest batch."""
        self._sent = 0
        self._idle: asyncio.Event | None = None
        self._heard = monotonic()
        self._watchdog: asyncio.TimerHandle | None = None
        self.greeted = asyncio.Event()
        """Also set if the worker dies first, or has no room for us."""
        self.accepted = False
        sender = secrets.randbits(63)
        self._replies, theirs = socket_pair()
        with theirs, open(memory_for(self._slots), "rb") as memory:
            self._mailbox = Mailbox(memory.fileno(), link.requests, sender, is_worker=False)
            with suppress(ConnectionError):
                write_notice(link.requests, (sender, HELLO), (theirs.fileno(), memory.fileno()))
        self._loop.add_reader(self._replies.fileno(), self._read)
        self._watch()

    def send(self, tickets: list[T], jobs: list[Any]) -> None:
        """Needs a free slot. If this raises UndeliveredError, nothing was sent."""
        slot = self.free[-1]
        self._mailbox.clear(slot, len(jobs))
        self._batches[slot] = self._sent = self._sent + 1
        try:  # noqa: SIM105
            self._mailbox.send(slot, self._sent, jobs)
        except ConnectionError:
            pass  # A dead worker also closes the reply socket, and is dealt with there.
        if not self.in_flight:
            self._heard = monotonic()
        self.in_flight[self.free.pop()] = tickets
        if self._watchdog is None:
            self._watch()

    def withdraw(self, ticket: T) -> None:
        for slot, tickets in self.in_flight.items():
            if ticket in tickets:
                self._mailbox.withdraw(slot, tickets.index(ticket))

    async def close_when_idle(self) -> None:
        if self.in_flight:
            self._idle = self._idle or asyncio.Event()
            await self._idle.wait()
        self.close()

    def close(self) -> None:
        if self._replies.fileno() >= 0:
            self._loop.remove_reader(self._replies.fileno())
        self._replies.close()
        self._link.requests.close()
        self.free.clear()
        self.greeted.set()
        if self._watchdog:
            self._watchdog.cancel()
        if self._idle:
            self._idle.set()
        # The callbacks tie this object into a cycle, and the shared memory should not wait for a collection.
        self.__dict__.pop("_mailbox", None)

    def _read(self) -> None:
        try:
            numbers, descriptors = read_notice(self._replies, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except ConnectionError:
            numbers = ()
        if not numbers:
            self._lose()
        elif (slot := numbers[1]) == HELLO:
            self.free, self.accepted = list(range(self._slots - 1, -1, -1)), True
            self.greeted.set()
        elif slot not in self.in_flight or numbers[2] != self._batches[slot]:
            # The worker may yet run any batch and write to its slot, so this memory is of no more use.
            close_all(descriptors)
            self._lose(at_latest=monotonic())
        else:
            tickets = self.in_flight.pop(slot)
            self.free.append(slot)
            if self._idle and not self.in_flight:
                self._idle.set()
            try:
                started, self._heard, results, self.totals = self._mailbox.receive(numbers, descriptors)
            except UndeliveredError:
                self._heard = monotonic()
                self._on_undelivered(tickets, self._mailbox.started(slot))
            else:
                self._on_reply(tickets, started, self._heard, results)

    def _lose(self, at_latest: float = 0.0) -> None:
        lost = [(tickets, self._mailbox.started(slot) or at_latest) for slot, tickets in self.in_flight.items()]
        self.in_flight = {}
        self.close()
        self._on_lost(self, lost)

    def _watch(self) -> None:
        self._watchdog = self._loop.call_later(_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        self._watchdog = None
        now = monotonic()
        self._mailbox.shrink(self.free, now - _CHECK_SECONDS)
        if not self.in_flight and self.greeted.is_set():
            if self._mailbox.swollen:
                self._watch()
            return
        running = now - min(filter(None, map(self._mailbox.started, self.in_flight)), default=now)
        if max(running, now - self._heard) >= _CHECK_SECONDS * 0.9:
            spawn(self._control.check_worker(self._link.pid, running))
        self._watch()
