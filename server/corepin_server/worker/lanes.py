"""A lane's loop. All lanes read one socket, so the kernel hands each batch to whichever is free."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from corepin_server.errors import UndeliveredError
from corepin_server.ipc.mailbox import HELLO, Mailbox, close_all, read_notice, write_notice

Handler = Callable[[list[Any], Sequence[int]], list[Any]]
"""Takes a batch's jobs and their live "withdrawn" flags, and returns one result for each job."""
Totals = Callable[[], Sequence[float]]
"""Running totals that go out with every reply."""


class Inbox:
    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._mailboxes: dict[int, Mailbox] = {}
        self._replies: dict[int, socket.socket] = {}
        self._greeting = threading.Lock()

    def serve(self, handler: Handler, totals: Totals = tuple) -> None:
        """Returns once every front end and the supervisor have closed the socket."""
        while True:
            numbers, descriptors = read_notice(self._requests)
            if not numbers:
                return
            # The front end that asked may have died since.
            with suppress(ConnectionError):
                if numbers[1] == HELLO and len(descriptors) == 2:
                    self._greet(numbers[0], *descriptors)
                elif mailbox := self._mailboxes.get(numbers[0]):
                    _answer(mailbox, numbers, descriptors, handler, totals)
                else:
                    close_all(descriptors)

    def _greet(self, sender: int, reply_descriptor: int, memory: int) -> None:
        """A front end that we have no descriptors for sees its reply socket close."""
        reply = socket.socket(fileno=reply_descriptor)
        with self._greeting, open(memory, "rb"):
            for gone in [other for other, each in self._replies.items() if _is_closed(each)]:
                del self._replies[gone], self._mailboxes[gone]
            try:
                self._mailboxes[sender], self._replies[sender] = Mailbox(memory, reply, sender, is_worker=True), reply
            except OSError:
                reply.close()
                return
        write_notice(reply, (sender, HELLO))


def _answer(
    mailbox: Mailbox, numbers: Sequence[int], descriptors: Sequence[int], handler: Handler, totals: Totals
) -> None:
    slot, batch, started = numbers[1], numbers[2], time.monotonic()
    mailbox.mark_started(slot, started)
    try:
        jobs = mailbox.receive(numbers, descriptors)
    except UndeliveredError:
        mailbox.mark_started(slot, 0.0)
        mailbox.send_nothing(slot, batch)
        return
    results = handler(jobs, mailbox.withdrawn(slot))
    try:
        mailbox.send(slot, batch, (started, time.monotonic(), results, totals()))
    except UndeliveredError:
        mailbox.send_nothing(slot, batch)


def _is_closed(reply: socket.socket) -> bool:
    try:
        return not reply.recv(1, socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
