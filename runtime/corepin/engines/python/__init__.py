"""Users' own code as an engine: a file that defines a class `Model`."""

from __future__ import annotations

import logging
import platform
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from corepin.datatype import Array
from corepin.engines.base import LoadOptions
from corepin.engines.python.contract import checked_outputs, read_declaration
from corepin.engines.python.folder import ModelFolder
from corepin.errors import CorepinError, InvalidInputError, LoadError, OutOfMemoryError, RunError, summarize
from corepin.model import ModelFile
from corepin.schedule import ForwardType
from corepin.signature import Runner

T = TypeVar("T")
_CLASSES = re.compile(rb"^class\s+(\w+)", re.MULTILINE)

log = logging.getLogger("corepin")


class PythonEngine:
    forward_types = (ForwardType.CPU,)
    formats = (".py",)
    exact = False
    operators: frozenset[str] = frozenset()
    computes_in_thread = False
    runs_user_code = True
    half_float_flags: frozenset[str] = frozenset()

    def version(self) -> str:
        return platform.python_version()

    def why_unavailable(self, forward_type: ForwardType) -> str | None:
        if forward_type is ForwardType.CPU:
            return None
        return "Python models run on cpu; ask for the device in the Session that the model opens"

    def load(self, model: ModelFile, options: LoadOptions) -> PythonNetwork:
        if options.save_tensors:
            raise LoadError("a Python model has no tensors to save; declare them in Model.outputs instead")
        return PythonNetwork(model.path)


class PythonNetwork:
    ran_on = ForwardType.CPU

    def __init__(self, path: Path) -> None:
        self._path, self._folder = path, ModelFolder(path)
        weakref.finalize(self, sys.modules.pop, self._folder.module_name, None)
        refuse_triton_model(path)
        model = vars(self._while_loading("importing it", self._folder.import_model)).get("Model")
        if not isinstance(model, type):
            raise LoadError(f"{path} must define a class named Model, with `inputs`, `outputs` and `run`")
        try:
            declared = read_declaration(model)
        except LoadError as error:
            raise LoadError(f"{path}: {error}") from None
        self._class = model
        self.signature = declared.signature
        self.keeps_rows_apart, self.retry_safe = declared.keeps_rows_apart, declared.retry_safe

    def open_lane(self) -> Runner:
        self._folder.activate()
        instance = self._while_loading("Model()", self._class)
        specs = {spec.name: spec for spec in self.signature.outputs}

        def run(inputs: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
            try:
                returned = instance.run({name: array.copy() for name, array in inputs.items()})
            except BaseException as error:
                raise self._run_failure(error) from None
            try:
                return checked_outputs(returned, [specs[name] for name in names])
            except RunError:
                raise
            except BaseException as error:  # Reading an output can run its owner's code.
                raise self._run_failure(error) from None

        return run

    def _while_loading(self, step: str, work: Callable[[], T]) -> T:
        try:
            return work()
        except BaseException as error:
            _let_interrupt_through(error)
            cause = f"{type(error).__name__} at {self._folder.locate(error)}: {summarize(error)}"
            raise LoadError(f"cannot load {self._path}: {step} raised {cause}") from error

    def _run_failure(self, error: BaseException) -> CorepinError:
        _let_interrupt_through(error)
        # Always our own classes: another process could not unpickle the model's subclass of one.
        if isinstance(error, InvalidInputError):
            return InvalidInputError(summarize(error))
        place = self._folder.locate(error)
        if isinstance(error, MemoryError | OutOfMemoryError):
            return OutOfMemoryError(f"the model ran out of memory at {place}")
        log.error("%s failed on a request:\n%s", self._path, _traceback_without_text(error))
        return RunError(f"the model raised {type(error).__name__} at {place}")


def refuse_triton_model(path: Path) -> None:
    """From the text, since such a file fails at its first import."""
    try:
        classes = _CLASSES.findall(path.read_bytes())
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    if b"TritonPythonModel" in classes and b"Model" not in classes:
        raise LoadError(
            f"{path} is written for Triton's Python backend. Rename TritonPythonModel to Model, list its `inputs` and "
            "`outputs` as corepin.TensorSpec, turn `initialize` into `__init__(self)` and `execute` into "
            "`run(self, inputs)`, which takes and returns a dict of arrays, and drop triton_python_backend_utils"
        )


def _let_interrupt_through(error: BaseException) -> None:
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error


def _traceback_without_text(error: BaseException) -> str:
    """The frames and type of the exception and of its causes. Their text may quote a request's data."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is seen for seen in chain):
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    parts = ("".join(traceback.format_tb(each.__traceback__)) + type(each).__qualname__ for each in reversed(chain))
    return "\nwhich led to:\n".join(parts)


ENGINE = PythonEngine()
