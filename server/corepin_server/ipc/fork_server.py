"""Starting, watching and ending the children of a fork server."""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import pickle
import signal
import socket
from collections.abc import Callable, Sequence
from typing import Any

from corepin import process
from corepin.errors import CorepinError
from corepin.process import describe_exit, python_command
from corepin_server.errors import UndeliveredError, WorkerDiedError
from corepin_server.ipc.messages import receive_object, socket_pair
from corepin_server.ipc.peer import Link, Loss
from corepin_server.tasks import repeat

_CHECK_SECONDS = 1.0
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
"""Transparent huge pages for large blocks, which makes a convolutional network a few percent faster."""

log = logging.getLogger("corepin")


class Child:
    """A process that was called as `function(status, *sockets, *args)` and reports back once on `status`."""

    def __init__(
        self, about: dict[str, str], status: socket.socket, output: socket.socket, kill: Callable[[], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.pid = 0
        self.settled = asyncio.Event()
        """Set once the pid is known, or never will be."""
        self.exited: asyncio.Future[int] = self._loop.create_future()
        self.kill = kill
        self._about, self._status, self._output = about, status, output
        self._unfinished_line = b""
        self._loop.add_reader(output.fileno(), self._log_output)

    async def report(self) -> Any:
        """What the child reports. Raises the error that it reports, or WorkerDiedError."""
        readable = asyncio.Event()
        self._loop.add_reader(self._status.fileno(), readable.set)
        try:
            await readable.wait()
            result = receive_object(self._status)
            # The report can overtake the fork server's word, which comes on another socket.
            await self.settled.wait()
        except EOFError:
            raise WorkerDiedError(f"its process {describe_exit(await asyncio.shield(self.exited))}") from None
        except asyncio.CancelledError:
            self.kill()
            raise
        finally:
            self._loop.remove_reader(self._status.fileno())
            self._status.close()
        if isinstance(result, CorepinError):
            raise result
        return result

    async def stop(self) -> None:
        self.kill()
        await asyncio.shield(self.exited)

    def _log_output(self) -> None:
        chunk = self._output.recv(16384)
        *lines, self._unfinished_line = (self._unfinished_line + chunk).split(b"\n")
        if not chunk or len(self._unfinished_line) > 16384:
            lines, self._unfinished_line = [*lines, self._unfinished_line], b""
        for line in filter(bytes.strip, lines):
            log.info("%s", line.decode(errors="replace").rstrip(), extra=self._about)
        if not chunk:
            self._loop.remove_reader(self._output.fileno())
            self._output.close()


class ForkServer:
    """Starts again by itself if it dies or is stopped."""

    def __init__(self, preload: Sequence[str]) -> None:
        self._preload = preload
        self._process: process.Child | None = None
        self._commands: socket.socket
        self._link: Link | None = None
        self._checks: asyncio.Task[None]
        self._was_stopped = False
        self._children: dict[int, Child] = {}
        self._numbers = itertools.count()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> None:
        """Needs no event loop, so that the imports there can overlap ours."""
        if self._process is not None:
            return
        self._commands, theirs = socket_pair()
        with theirs:
            command = python_command("corepin_server.ipc.fork_loop", "main")
            env = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", _HUGE_PAGES), "PYTHONUNBUFFERED": "1"}
            descriptor = theirs.fileno()
            self._process = process.Child([*command, str(descriptor), *self._preload], env, [descriptor], quiet=False)

    def fork(
        self, label: str, function: Callable[..., None], sockets: Sequence[socket.socket], *args: Any, model: str = ""
    ) -> Child:
        """`sockets` move to the child. What the child prints is logged under `label` and `model`."""
        try:
            self.start()
        except OSError:
            raise UndeliveredError from None
        if self._link is None:
            self._link = Link(self._commands, self._on_event, self._on_loss, self._on_end)
            self._checks, self._was_stopped = repeat(_CHECK_SECONDS, self._check), False
        number, call = next(self._numbers), pickle.dumps((function, args))
        (status, their_status), (output, their_output) = socket_pair(), socket_pair(socket.SOCK_STREAM)
        about = {"source": label, "model": model}
        child = self._children[number] = Child(about, status, output, lambda: self._kill(number))
        self._link.send(("fork", number, call, [their_output, their_status, *sockets]), label=number)
        return child

    def close(self) -> None:
        """Ends the server, and with it every child."""
        server, self._process = self._process, None
        if server is None:
            return
        server.close()
        if self._link is not None:
            self._checks.cancel()
            self._link.close()
        self._link = None
        self._commands.close()
        for number in list(self._children):
            self._on_event(("exited", number, -signal.SIGKILL))

    def _check(self) -> None:
        stopped = self._process is not None and self._process.is_stopped()
        if stopped and self._was_stopped:
            log.error("ending the fork server, which is stopped; its workers will be replaced")
            self.close()
        self._was_stopped = stopped

    def _kill(self, number: int) -> None:
        if self._link and number in self._children:
            self._link.send(("kill", number), label=number)

    def _on_event(self, received: tuple[str, int, int]) -> None:
        event, number, value = received
        self._children[number].settled.set()
        if event == "started":
            self._children[number].pid = value
        else:
            self._children.pop(number).exited.set_result(value)

    def _on_loss(self, loss: Loss) -> None:
        log.error("ending the fork server, since its news was lost: %s", loss)
        self.close()

    def _on_end(self) -> None:
        if self._process is not None:
            log.error("the fork server has died; its workers will be replaced")
            self.close()
