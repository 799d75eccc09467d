"""Starting, watching and ending the children of a fork server."""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
import pickle
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from corepin.errors import CorepinError, summarize
from corepin.process import describe_exit, python_command
from corepin_server.errors import UndeliveredError, WorkerDiedError
from corepin_server.ipc.fork_loop import end_group
from corepin_server.ipc.messages import receive_object, send_object, socket_pair

_ENVIRONMENT = {
    # OpenBLAS starts its threads on import, and a fork server must have none.
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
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
    """Starts again by itself if it dies."""

    def __init__(self, preload: Sequence[str]) -> None:
        self._preload = preload
        self._process: subprocess.Popen[bytes] | None = None
        self._commands: socket.socket
        self._watched = False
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
            self._process = subprocess.Popen(
                [*python_command("corepin_server.ipc.fork_loop", "main"), *self._preload],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={"GLIBC_TUNABLES": _HUGE_PAGES, **os.environ, **_ENVIRONMENT},
                # Ctrl-C must reach only the supervisor, which lets the workers finish.
                start_new_session=True,
            )

    def fork(
        self, label: str, function: Callable[..., None], sockets: Sequence[socket.socket], *args: Any, model: str = ""
    ) -> Child:
        """`sockets` move to the child. What the child prints is logged under `label` and `model`."""
        try:
            self.start()
        except OSError:
            raise UndeliveredError from None
        if not self._watched:
            asyncio.get_running_loop().add_reader(self._commands.fileno(), self._read)
            self._watched = True
        number = next(self._numbers)
        (status, their_status), (output, their_output) = socket_pair(), socket_pair(socket.SOCK_STREAM)
        about = {"source": label, "model": model}
        child = self._children[number] = Child(about, status, output, lambda: self._kill(number))
        self._send("fork", number, pickle.dumps((function, args)), [their_output, their_status, *sockets])
        return child

    def close(self) -> None:
        """Ends the server, and with it every child."""
        if self._process is None:
            return
        if self._watched:
            asyncio.get_running_loop().remove_reader(self._commands.fileno())
        self._commands.close()
        self._process.kill()
        self._process.wait()
        self._process, self._watched = None, False
        while self._children:
            _, child = self._children.popitem()
            if child.pid:
                end_group(child.pid)
            child.exited.set_result(-signal.SIGKILL)

    def _kill(self, number: int) -> None:
        if number in self._children:
            self._send("kill", number)

    def _send(self, command: str, number: int, *details: object) -> None:
        # If the server has died, `_read` is about to find out.
        with suppress(ConnectionError):
            send_object(self._commands, (command, number, *details), label=number)

    def _read(self) -> None:
        try:
            event, number, value = receive_object(self._commands)
        except (EOFError, OSError) as error:
            log.error("the fork server has died (%s); its workers will be replaced", summarize(error))
            self.close()
            return
        if event == "started":
            self._children[number].pid = value
        else:
            self._children.pop(number).exited.set_result(value)
