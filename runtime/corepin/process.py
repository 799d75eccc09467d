"""Starting child processes, and calling a function in one, since engines segfault, hang and print."""

from __future__ import annotations

import ctypes
import fcntl
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, TypeVar

from corepin.errors import CorepinError, OutOfMemoryError, RunError, summarize

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360, "s390x": 350, "riscv64": 279}
_LOG_LIMIT = 1 << 20
_libc = ctypes.CDLL(None, use_errno=True)


class TimedOutError(RunError):
    pass


def memory_file(name: str) -> int:
    """The descriptor of a file that needs no folder. A Python built for an old glibc has no `os.memfd_create`."""
    if sys.platform != "linux":
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    descriptor: int = _libc.syscall(ctypes.c_long(_MEMFD_CREATE[os.uname().machine]), name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Child:
    """Has the affinity of the thread that makes it. It ends when closed or dropped, and with this process."""

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        *,
        quiet: bool = True,
    ) -> None:
        """What a quiet child prints is kept for `take_output`. Any other shares our standard output and error."""
        watched, lifeline = os.pipe()
        with open(watched, "rb") as their_end:
            ours: list[IO[bytes]] = [open(lifeline, "wb")]  # noqa: SIM115
            try:
                ours += [open(memory_file("corepin-child-output"), "r+b", buffering=0)] if quiet else []  # noqa: SIM115
                self._log = ours[-1] if quiet else None
                self._process = subprocess.Popen(
                    argv,
                    stdin=their_end,
                    stdout=self._log,
                    stderr=self._log,
                    # OpenBLAS starts a thread for each core on import, and no child of ours has use for them.
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **(env or {})},
                    pass_fds=pass_fds,
                    # Ctrl-C must reach only the parent, which may still have requests to finish.
                    start_new_session=True,
                )
            except OSError:
                for file in ours:
                    file.close()
                raise
            self.close = weakref.finalize(self, _end, self._process, ours)
            if sys.platform == "linux":
                _kill_at_hangup(watched, self._process.pid)

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait(self, timeout: float | None = None) -> str | None:
        """None if it ended well; otherwise how it ended."""
        try:
            code = self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimedOutError(f"gave no answer within {max(timeout or 0, 0):.1f} s") from None
        return describe_exit(code) if code else None

    def take_output(self) -> str:
        """What it has printed since the last call."""
        assert self._log is not None
        self._log.seek(0)
        text = self._log.read(_LOG_LIMIT).decode(errors="replace")
        self._log.seek(0)
        self._log.truncate()
        return text


def _kill_at_hangup(pipe: int, pid: int) -> None:
    """Has the kernel kill `pid` when the pipe's writing end closes, however busy or stuck it is.

    PR_SET_PDEATHSIG will not do: it fires when the thread that made the child ends, not the process.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _end(process: subprocess.Popen[bytes], files: Sequence[IO[bytes]]) -> None:
    process.kill()
    process.wait()
    for file in files:
        file.close()


def die_with_parent(parent: int) -> None:
    """For a fork. The kernel sends the signal when the *thread* that started this process ends."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def python_command(module: str, function: str) -> list[str]:
    """Starts `function` with this process's import path, and without the working folder on it."""
    path = [entry for entry in sys.path if entry]
    return [sys.executable, "-P", "-c", f"import sys; sys.path[:] = {path!r}; import {module}; {module}.{function}()"]


def describe_exit(code: int) -> str:
    return f"was ended by {signal.Signals(-code).name}" if -code in set(signal.Signals) else f"exited with {code}"


def call_isolated(function: Callable[..., T], *args: Any, timeout: float, nice: int = 0) -> T:
    """The function's result. Raises its CorepinError, or RunError if it fails otherwise, crashes or is too slow."""
    with open(memory_file("corepin-call"), "r+b") as exchange:
        pickle.dump((function, args), exchange, 5)
        start = exchange.tell()
        exchange.flush()
        command = [*python_command(__name__, "_answer"), str(exchange.fileno()), str(nice)]
        child = Child(command, pass_fds=[exchange.fileno()])
        try:
            failure = child.wait(timeout)
        finally:
            child.close()
        exchange.seek(start)
        answer = exchange.read()
    if failure or not answer:
        raise RunError(f"its process {failure or describe_exit(0)}")
    result: T = pickle.loads(answer)
    if isinstance(result, CorepinError):
        raise result
    return result


def outcome(function: Callable[..., T], *args: Any) -> T | CorepinError:
    """The result or an error that is safe to send to another process."""
    try:
        return function(*args)
    except CorepinError as error:
        return error
    except MemoryError:
        return OutOfMemoryError("it needs more memory than it may have")
    except Exception as error:
        return RunError(f"{type(error).__name__}: {summarize(error)}")


def _answer() -> None:
    descriptor, nice = map(int, sys.argv[1:])
    os.nice(nice)
    with open(descriptor, "r+b") as exchange:
        exchange.seek(0)
        function, args = pickle.load(exchange)
        result = outcome(function, *args)
        exchange.seek(0, os.SEEK_END)
        pickle.dump(result, exchange, 5)
    # Engines can crash or hang in their destructors.
    os._exit(0)
