"""A front end's connection to one worker. It knows nothing of its user, which sends batches and asks for replies."""

from __future__ import annotations

import asyncio
import mmap
import os
import secrets
import socket
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any, Generic, TypeVar

from corepin_server.errors import UndeliveredError, visible
from corepin_server.ipc.contract import Control, WorkerLink
from corepin_server.ipc.mailbox import HELLO, SPARE_SLOTS, Mailbox, close_all, memory_for, read_notice, write_notice
from corepin_server.ipc.parcel import socket_pair
from corepin_server.tasks import spawn

T = TypeVar("T")
_CHECK_SECONDS = 1.0


class ChannelLostError(Exception):
    def __init__(self, batches: list[tuple[list[Any], float]], shared: bool) -> None:
        self.batches = batches
        """The tickets of each batch that was not answered, with the time that a lane took it, or 0."""
        self.shared = shared
        """Whether a lane was working for another front end."""


class _Outbox:
    """Writes notices without blocking. All front ends share the worker's socket, and it holds only a few hundred."""

    def __init__(self, requests: socket.socket) -> None:
        self._requests, self._loop = requests, asyncio.get_running_loop()
        self._held: deque[tuple[Sequence[int], list[int]]] = deque()

    def write(self, numbers: Sequence[int], descriptors: Sequence[int] = ()) -> None:
        if not self._held:
            try:
                if descriptors:
                    write_notice(self._requests, numbers, descriptors, socket.MSG_DONTWAIT)
                else:
                    self._requests.send(array("Q", numbers), socket.MSG_DONTWAIT)
                return
            except BlockingIOError:
                pass
        with ExitStack() as undo:
            copies: list[int] = []
            undo.callback(close_all, copies)
            copies.extend(map(os.dup, descriptors))
            self._loop.add_writer(self._requests.fileno(), self._flush)
            undo.pop_all()
        self._held.append((numbers, copies))

    def close(self) -> None:
        if self._held:
            self._loop.remove_writer(self._requests.fileno())
        while self._held:
            close_all(self._held.pop()[1])
        self._requests.close()

    def _flush(self) -> None:
        while self._held:
            numbers, descriptors = self._held[0]
            try:
                with suppress(ConnectionError):
                    write_notice(self._requests, numbers, descriptors, socket.MSG_DONTWAIT)
            except OSError as error:
                if not isinstance(error, BlockingIOError):
                    # It goes again without its descriptors, and the worker tells us that it is undelivered.
                    self._held[0] = numbers, []
                    close_all(descriptors)
                return
            close_all(self._held.popleft()[1])
        self._loop.remove_writer(self._requests.fileno())


class Channel(Generic[T]):
    """Each batch comes back from `receive` exactly once, with the tickets that it was sent with."""

    def __init__(self, link: WorkerLink) -> None:
        self.lanes = link.lanes
        self.in_flight: dict[int, list[T]] = {}
        """By slot, oldest first."""
        self.free: list[int] = []
        self.totals: Sequence[float] = ()
        self.roster: bytes | mmap.mmap = b"\1"
        self._badge = 0
        self._pid, self._outbox, self._loop = link.pid, _Outbox(link.requests), asyncio.get_running_loop()
        self._batches = [0] * (link.lanes + min(link.lanes, SPARE_SLOTS))
        """The number of each slot's latest batch."""
        self._sent = 0
        self._heard = monotonic()
        self._idle: asyncio.Event | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def open(self, control: Control, on_readable: Callable[..., None], *args: object) -> bool:
        """False if the worker dies first, or has no room for us. Otherwise the loop tells when to `receive`."""
        self._control = control
        try:
            self._replies, theirs = socket_pair()
            sender, answered = secrets.randbits(63), asyncio.Event()
            with theirs, open(memory_for(len(self._batches)), "rb") as memory, suppress(ConnectionError):
                self._mailbox = Mailbox(memory.fileno(), self._outbox.write, sender, is_worker=False)
                self._outbox.write((sender, HELLO), (theirs.fileno(), memory.fileno()))
            self._loop.add_reader(self._replies.fileno(), answered.set)
            self._watch()
            await answered.wait()
            with suppress(ConnectionError):
                numbers, descriptors = read_notice(self._replies, socket.MSG_DONTWAIT)
                # The roster only makes batches better, so a front end that is short of descriptors does without.
                with suppress(OSError):
                    if descriptors and self.lanes > 1:
                        self.roster, self._badge = mmap.mmap(descriptors[0], 0, prot=mmap.PROT_READ), numbers[2]
                close_all(descriptors)
                if numbers:
                    self._loop.add_reader(self._replies.fileno(), on_readable, *args)
                    self.free = list(reversed(range(len(self._batches))))
            return bool(self.free)
        finally:
            if not self.free:
                self.close()

    def send(self, tickets: list[T], jobs: list[Any], alone: bool = False) -> None:
        """Needs a free slot. If this raises UndeliveredError, nothing was sent.

        Batches that are sent `alone` take turns at the worker, whichever front ends they come from.
        """
        slot = self.free[-1]
        self._mailbox.prepare(slot, len(jobs), alone)
        self._batches[slot] = self._sent = self._sent + 1
        try:
            self._mailbox.send(slot, self._sent, jobs)
        except ConnectionError:
            pass  # A dead worker also closes the reply socket, and is dealt with there.
        except Exception as error:
            raise UndeliveredError(str(visible(error, "sending a batch"))) from None
        if not self.in_flight:
            self._heard = monotonic()
        self.in_flight[self.free.pop()] = tickets
        if self._timer is None:
            self._watch()

    def receive(self) -> tuple[list[T], float, float, list[Any] | None] | None:
        """A batch's tickets, start, end and results, if one has come. Raises ChannelLostError, having closed.

        There are no results if the batch did not reach a living worker, or its reply did not reach us.
        """
        try:
            numbers, descriptors = read_notice(self._replies, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except ConnectionError:
            numbers = descriptors = ()
        if not numbers or (slot := numbers[1]) not in self.in_flight or numbers[2] != self._batches[slot]:
            # A worker that answers out of turn may yet run any batch and write to its slot.
            close_all(descriptors)
            raise self._lose(at_latest=monotonic() if numbers else 0.0)
        tickets = self.in_flight.pop(slot)
        self.free.append(slot)
        if self._idle and not self.in_flight:
            self._idle.set()
        try:
            started, self._heard, results, self.totals = self._mailbox.receive(numbers, descriptors)
        except Exception as error:
            visible(error, "reading a reply")
            started, self._heard, results = self._mailbox.started(slot), monotonic(), None
        return tickets, started, self._heard, results

    def lanes_of_others(self) -> bytes:
        """For each lane that is working for another front end, that one's badge."""
        return self.roster[1:].translate(None, bytes((0, self._badge)))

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
        # The shared memory should not wait for a collection.
        self.__dict__.pop("_mailbox", None)
        if replies := self.__dict__.pop("_replies", None):
            self._loop.remove_reader(replies.fileno())
            replies.close()
        self._outbox.close()
        self.free, self.in_flight, self.roster = [], {}, b"\1"
        if self._timer:
            self._timer.cancel()
        if self._idle:
            self._idle.set()

    def _lose(self, at_latest: float) -> ChannelLostError:
        lost = [(tickets, self._mailbox.started(slot) or at_latest) for slot, tickets in self.in_flight.items()]
        error = ChannelLostError(lost, bool(self.lanes_of_others()))
        self.close()
        return error

    def _watch(self) -> None:
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        self._timer, now = None, monotonic()
        owed = len(self.free) < len(self._batches)
        if owed or self._mailbox.swollen:
            self._watch()
        running = now - min(filter(None, map(self._mailbox.started, self.in_flight)), default=now)
        if owed and max(running, now - self._heard) >= _CHECK_SECONDS * 0.9:
            spawn(self._control.check_worker(self._pid, running))
        self._mailbox.shrink(self.free, now - _CHECK_SECONDS)
