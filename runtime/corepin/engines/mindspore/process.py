"""This side of the bridge to the interpreter that has MindSpore Lite."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from corepin.datatype import Array, DataType
from corepin.engines.base import LoadOptions
from corepin.engines.mindspore import bridge
from corepin.engines.narrow import ShapeError
from corepin.errors import LoadError, RunError, summarize
from corepin.process import Child
from corepin.schedule import CpuBindMode, Level
from corepin.signature import TensorSpec

_ENVIRONMENT = {"GLOG_v": "3", "GLOG_logtostderr": "1"}
_LOGGED_ERROR = re.compile(r"^\[(?:ERROR|CRITICAL)\].*?:\d+\] \S+\] (?!prim is nullptr)(.*)$", re.MULTILINE)
"""The converter logs "prim is nullptr" for healthy models too."""


def run_command(python: str, *arguments: str) -> str:
    """What a command of the bridge prints. Raises RunError if it fails."""
    child = _start(python, arguments)
    if failure := child.wait():
        raise RunError(f"{failure}: {_reason(child)}")
    return child.take_output()


@dataclass(frozen=True)
class Description:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[str, ...]


class Bridge:
    """One lane's process, on the cores of the thread that makes it. After it dies, the next run starts another."""

    def __init__(self, python: str, path: Path, options: LoadOptions) -> None:
        self._python = python
        self._cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
        bound = options.cpu_bind_mode is not CpuBindMode.NO_BIND and len(self._cores) == options.num_threads
        self._settings = {
            "path": str(path),
            "threads": options.num_threads,
            "cores": self._cores if bound else [],
            "float16": options.backend_config.precision is Level.LOW,
        }
        self._ready = False
        try:
            reply = self._load()
        except RunError as error:
            raise LoadError(f"MindSpore Lite cannot load the model: {error}") from None
        self.description = Description(tuple(_spec(*each) for each in reply["inputs"]), tuple(reply["outputs"]))

    def run(self, inputs: list[Array], outputs: list[int], afresh: bool) -> list[Array]:
        """Inputs and outputs go by their place in the description. `afresh` rebuilds the model first."""
        if not self._ready:
            self._load()
        return self._ask({"outputs": outputs, "afresh": afresh}, inputs)[1]

    def _load(self) -> dict[str, Any]:
        self._connection, theirs = Pipe()
        with theirs:
            self._child = _start(self._python, ["serve", str(theirs.fileno())], [theirs.fileno()])
        if self._cores:
            os.sched_setaffinity(self._child.pid, self._cores)  # A restart may come from another thread.
        try:
            return self._ask(self._settings, [])[0]
        except RunError:
            self._ready = False
            self._child.close()
            raise

    def _ask(self, message: dict[str, Any], arrays: list[Array]) -> tuple[dict[str, Any], list[Array]]:
        self._ready = False  # Until the reply is read: an interrupted exchange would leave it for the next caller.
        try:
            bridge.send(self._connection, message, arrays)
            reply, arrays = bridge.receive(self._connection)
        except (EOFError, OSError):
            self._connection.close()
            raise RunError(
                f"MindSpore Lite's process {self._child.wait() or 'ended'}: {_reason(self._child)}"
            ) from None
        self._ready = True
        if "error" in reply:
            reason = _reason(self._child, reply["error"])
            # Some shapes are checked only during the run, and then only the log tells that they were the cause.
            bad_shape = reply["error"].startswith("resize") or "InferShape" in reason
            raise (ShapeError if bad_shape else RunError)(reason)
        return reply, arrays


def _start(python: str, arguments: Sequence[str], pass_fds: Sequence[int] = ()) -> Child:
    # Another interpreter must not see our PYTHONPATH; ours needs only the script's folder kept off its path.
    isolation = "-P" if python == sys.executable else "-I"
    try:
        return Child([python, isolation, bridge.__file__, *arguments], _ENVIRONMENT, pass_fds)
    except OSError as error:
        raise RunError(f"cannot be started: {error.strerror}") from None


def _reason(child: Child, otherwise: str = "") -> str:
    """The engine's exceptions say only that it failed. Why is in the first errors that it logs."""
    output = child.take_output()
    last_line = output.strip().rpartition("\n")[2]
    return summarize(RunError("; ".join(_LOGGED_ERROR.findall(output)[:3]) or otherwise or last_line or "no message"))


def _spec(name: str, dtype: str, shape: list[int]) -> TensorSpec:
    if dtype in ("unknown", "invalid"):
        raise LoadError("the model has an input of a datatype that MindSpore Lite's Python binding cannot fill")
    return TensorSpec(name, DataType.of(dtype), tuple(max(size, -1) for size in shape))
