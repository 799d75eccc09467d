"""What can take the place of a run of nodes."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from corepin.datatype import Array, DataType, as_bytes_array
from corepin.engines import Backend, Runner
from corepin.errors import ConfigError, InvalidInputError, OutOfMemoryError, RunError, quote, summarize
from corepin.schedule import EngineName, ForwardType
from corepin.signature import Signature, TensorSpec


class KernelError(RunError):
    """Users' code failed. Unlike a failure of the reference engine, this does not show that the request was bad."""


@dataclass(frozen=True)
class PythonKernel:
    """`function` takes the run's inputs as read-only arrays, and returns an array or a tuple of them.

    Several lanes may call it at once.
    """

    function: Callable[..., Any]
    keeps_rows_apart: bool = False
    """A promise that row i of each output depends on no row of the inputs but row i."""
    outputs: Sequence[TensorSpec] = ()
    """For outputs that the model gives no type, and that differ from the first input in datatype or rank."""


@dataclass(frozen=True)
class EngineKernel:
    """Hands the run to a backend."""

    engine: EngineName | str
    type: ForwardType | str = ForwardType.CPU

    @property
    def backend(self) -> Backend:
        backend = Backend(EngineName(self.engine), ForwardType(self.type))
        if backend.engine in (EngineName.AUTO, EngineName.PYTHON):
            raise ConfigError(f"an EngineKernel names an engine that runs ONNX, such as openvino, not {backend.engine}")
        return backend


Kernel = PythonKernel | Backend


@dataclass(frozen=True)
class KernelNetwork:
    kernel: PythonKernel
    signature: Signature
    ran_on = ForwardType.CPU

    def open_lane(self) -> Runner:
        return _runner(self.kernel, self.signature)


def _runner(kernel: PythonKernel, signature: Signature) -> Runner:
    input_names, specs = signature.input_names, signature.outputs
    places = {spec.name: place for place, spec in enumerate(specs)}

    def run(inputs: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
        try:
            returned = kernel.function(*(_read_only(inputs[name]) for name in input_names))
            arrays = list(map(np.asarray, returned if isinstance(returned, tuple | list) else [returned]))
        except InvalidInputError as error:
            raise InvalidInputError(summarize(error)) from None
        except MemoryError:
            raise OutOfMemoryError("the kernel ran out of memory") from None
        except (Exception, SystemExit) as error:
            # Without the exception's text, which may quote a request's data.
            raise KernelError(f"the kernel raised {type(error).__name__} at {locate(error)}") from error
        if len(arrays) != len(specs):
            raise KernelError(f"the kernel returned {len(arrays)} arrays; it must return {list(places)}, in that order")
        return [_checked(arrays[places[name]], specs[places[name]]) for name in names]

    return run


def locate(error: BaseException) -> str:
    """The innermost place in the file of users' code that corepin called."""
    frames = traceback.extract_tb(error.__traceback__)
    own = frames[min(1, len(frames) - 1)].filename
    line = [frame.lineno for frame in frames if frame.filename == own][-1]
    return f"{Path(own).name}, line {line}"


def _read_only(array: Array) -> Array:
    """Later partitions may read the same tensor."""
    view = array.view()
    view.flags.writeable = False
    return view


def _checked(array: Array, spec: TensorSpec) -> Array:
    try:
        datatype = DataType.of(array.dtype)
        array = as_bytes_array(array) if datatype is DataType.BYTES else array
    except InvalidInputError:
        raise KernelError(f"the kernel's output {quote(spec.name)} is not a tensor") from None
    # NumPy widens floats at the least excuse, so their width is not held against the kernel.
    fits = datatype is spec.datatype or (datatype.is_float and spec.datatype.is_float)
    if not fits or not spec.accepts(array.shape):
        shape = "" if spec.shape is None else f" {list(spec.shape)}"
        raise KernelError(
            f"the kernel's output {quote(spec.name)} is {datatype} {list(array.shape)}; expected {spec.datatype}{shape}"
            ". If the kernel is right, declare that in PythonKernel(outputs=...)"
        )
    return np.asarray(array, spec.datatype.dtype, order="C")
