"""The supervisor's side of the two fork servers: starting, watching and ending their forks."""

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

from corepin.errors import CorepinError
from corepin.process import Child, describe_exit, python_command
from corepin_server.errors import UndeliveredError, WorkerDiedError
from corepin_server.ipc.parcel import receive_object, socket_pair
from corepin_server.ipc.peer import ControlLink, Loss
from corepin_server.tasks import repeat

_FOR_WORKERS = ("corepin_server.worker.main", "corepin.engines.onnxruntime", "onnxruntime", "onnx", "numpy.random")
_FOR_PLANNING = (
    *_FOR_WORKERS,
    *(f"corepin.engines.{adapter}" for adapter in ("openvino", "mnn", "mindspore")),
    *("corepin.planning.planner", "corepin.graph.eligibility", "corepin.graph.rows", "corepin.graph.tokens"),
    "corepin_server.supervisor.copies",
)
_CHECK_SECONDS = 1.0
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
"""Transparent huge pages for large blocks, which makes a convolutional network a few percent faster."""

log = logging.getLogger("corepin")


class Fork:
    """A process that was called as `function(status, *sockets, *args)` and reports back once on `status`."""

    def __init__(
        self, about: dict[str, str], status: socket.socket, output: socket.socket, kill: Callable[[], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.pid = 0
        self.announced = asyncio.Event()
        """Set once the pid is known, or never will be."""
        self.exited: asyncio.Future[int] = self._loop.create_future()
        self.kill = kill
        self._about, self._status, self._output = about, status, output
        self._unfinished_line = b""
        self._loop.add_reader(output.fileno(), self._log_output)

    async def report(self) -> Any:
        """What the fork reports. Raises the error that it reports, or WorkerDiedError."""
        readable = asyncio.Event()
        self._loop.add_reader(self._status.fileno(), readable.set)
        try:
            await readable.wait()
            result = receive_object(self._status)
            # The report can overtake the fork server's word, which comes on another socket.
            await self.announced.wait()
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
        self._process: Child | None = None
        self._commands: socket.socket
        self._link: ControlLink | None = None
        self._checks: asyncio.Task[None]
        self._was_stopped = False
        self._forks: dict[int, Fork] = {}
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
            command = python_command("corepin_server.ipc.fork_server", "main")
            env = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", _HUGE_PAGES), "PYTHONUNBUFFERED": "1"}
            descriptor = theirs.fileno()
            self._process = Child([*command, str(descriptor), *self._preload], env, [descriptor], quiet=False)

    def fork(
        self, label: str, function: Callable[..., None], sockets: Sequence[socket.socket], *args: Any, model: str = ""
    ) -> Fork:
        """`sockets` move to the fork. What the fork prints is logged under `label` and `model`."""
        try:
            self.start()
        except OSError:
            raise UndeliveredError from None
        if self._link is None:
            self._link = ControlLink(self._commands, self._on_event, self._on_loss, self._on_end)
            self._checks, self._was_stopped = repeat(_CHECK_SECONDS, self._check), False
        number, call = next(self._numbers), pickle.dumps((function, args))
        (status, their_status), (output, their_output) = socket_pair(), socket_pair(socket.SOCK_STREAM)
        about = {"source": label, "model": model}
        fork = self._forks[number] = Fork(about, status, output, lambda: self._kill(number))
        self._link.send(("fork", number, call, [their_output, their_status, *sockets]), label=number)
        return fork

    def close(self) -> None:
        """Ends the server, and with it every fork."""
        server, self._process = self._process, None
        if server is None:
            return
        server.close()
        if self._link is not None:
            self._checks.cancel()
            self._link.close()
        self._link = None
        self._commands.close()
        for number in list(self._forks):
            self._on_event(("exited", number, -signal.SIGKILL))

    def _check(self) -> None:
        stopped = self._process is not None and self._process.is_stopped()
        if stopped and self._was_stopped:
            log.error("ending the fork server, which is stopped; its workers will be replaced")
            self.close()
        self._was_stopped = stopped

    def _kill(self, number: int) -> None:
        if self._link and number in self._forks:
            self._link.send(("kill", number), label=number)

    def _on_event(self, received: tuple[str, int, int]) -> None:
        event, number, value = received
        self._forks[number].announced.set()
        if event == "started":
            self._forks[number].pid = value
        else:
            self._forks.pop(number).exited.set_result(value)

    def _on_loss(self, loss: Loss) -> None:
        log.error("ending the fork server, since its news was lost: %s", loss)
        self.close()

    def _on_end(self) -> None:
        if self._process is not None:
            log.error("the fork server has died; its workers will be replaced")
            self.close()


class Forks:
    """Planning needs large libraries that serving does not, so it has its own server, which stops when idle."""

    def __init__(self) -> None:
        self.planners = ForkServer(_FOR_PLANNING)
        self.workers = ForkServer(_FOR_WORKERS)

    def start(self) -> None:
        self.planners.start()
        self.workers.start()

    def close(self) -> None:
        self.planners.close()
        self.workers.close()
