"""MNN's two ways to run a graph. Each lane loads its own copy, since an Interpreter runs one session at a time."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from corepin.datatype import Array, DataType
from corepin.engines.mnn.graph import MnnGraph
from corepin.engines.mnn.library import Printed, captured_output, load_library
from corepin.engines.narrow import ShapeError
from corepin.errors import LoadError, OutOfMemoryError, RunError, summarize
from corepin.signature import Shape
from corepin.tensor import Layout

_BACKEND_INFO, _RESIZE_INFO = 2, 3
_OUT_OF_MEMORY = 1
_WINOGRAD_LEVEL, _SMALL_TILES, _LARGE_TILES = 3, 2, 3
_LOW_PRECISION = 2


def has_device(code: int) -> bool:
    mnn = load_library()
    with captured_output():
        _, (present,) = mnn.Interpreter.createRuntime(({"backend": code, "numThread": 1},))
    return bool(present)


def _winograd_hint(config: Mapping[str, int]) -> tuple[int, int]:
    """Large tiles are about a quarter faster in batches, and put a convolution off by up to 1e-3 of its range."""
    return _WINOGRAD_LEVEL, _LARGE_TILES if config["precision"] == _LOW_PRECISION else _SMALL_TILES


class SessionLane:
    """Runs without the GIL, but must know every shape before it sees the values."""

    def __init__(self, path: Path, outputs: Sequence[str], config: Mapping[str, int]) -> None:
        self._mnn = load_library()
        try:
            with captured_output() as printed:
                self._interpreter = self._mnn.Interpreter(str(path))
                self._interpreter.setSessionHint(*_winograd_hint(config))
                self._session = self._interpreter.createSession({**config, "saveTensors": tuple(outputs)})
                self._inputs = self._interpreter.getSessionInputAll(self._session)
                self._outputs = {name: self._interpreter.getSessionOutput(self._session, name) for name in outputs}
        except Exception as error:
            raise LoadError(f"MNN cannot load the model: {_reason(printed, error)}") from None
        self.device_code: int = self._interpreter.getSessionInfo(self._session, _BACKEND_INFO)
        self._shapes: list[Shape] | None = None
        self._staged: dict[str, Any] = {}

    def __call__(self, inputs: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
        shapes = [inputs[name].shape for name in self._inputs]
        if shapes != self._shapes:
            self._resize(shapes)
        # Written before every run, since a run may overwrite its inputs.
        for name, tensor in self._inputs.items():
            self._staged[name].getNumpyData()[...] = inputs[name]
            tensor.copyFromHostTensor(self._staged[name])
        if status := self._interpreter.runSession(self._session):
            self._shapes = None
            raise (OutOfMemoryError if status == _OUT_OF_MEMORY else RunError)(f"MNN's run ended with error {status}")
        return [self._read(self._outputs[name]) for name in names]

    def _resize(self, shapes: list[Shape]) -> None:
        self._shapes = None
        with captured_output() as printed:
            for tensor, shape in zip(self._inputs.values(), shapes, strict=True):
                self._interpreter.resizeTensor(tensor, shape)
            self._interpreter.resizeSession(self._session)
        # resizeSession always says True. The real status is an int that the binding reads as a float.
        if any(struct.pack("f", self._interpreter.getSessionInfo(self._session, _RESIZE_INFO))):
            raise ShapeError(_reason(printed))
        self._staged = {name: self._host_twin(tensor) for name, tensor in self._inputs.items()}
        self._shapes = shapes

    def _host_twin(self, tensor: Any) -> Any:
        """MNN's own tensors may be packed by 4, 8 or 16 channels while they claim NCHW; only its copy undoes that."""
        return self._mnn.Tensor(tensor, tensor.getDimensionType())

    def _read(self, tensor: Any) -> Array:
        if 0 in tensor.getShape():
            return np.empty(tensor.getShape(), np.float32)
        host = self._host_twin(tensor)
        tensor.copyToHostTensor(host)
        return _owned(host.getNumpyData())


class ModuleLane:
    """Holds the GIL, but alone follows control flow and shapes that depend on values."""

    def __init__(self, path: Path, graph: MnnGraph, outputs: Sequence[str], config: Mapping[str, int]) -> None:
        mnn = load_library()
        self._expr = mnn.expr
        self._layouts, self._outputs = graph.layouts, list(outputs)
        self._datatypes = {DataType.FP32: mnn.expr.float, DataType.INT32: mnn.expr.int, DataType.UINT8: mnn.expr.uint8}
        self.device_code = config["backend"] if has_device(config["backend"]) else 0
        try:
            with captured_output() as printed:
                self._runtime = mnn.nn.create_runtime_manager((dict(config),))
                self._runtime.set_hint(*_winograd_hint(config))
                self._module = mnn.nn.load_module_from_file(
                    str(path), list(self._layouts), self._outputs, runtime_manager=self._runtime
                )
        except Exception as error:
            raise LoadError(f"MNN cannot load the model: {_reason(printed, error)}") from None

    def __call__(self, inputs: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
        try:
            with captured_output() as printed:
                results = self._module.forward([self._variable(inputs[n], each) for n, each in self._layouts.items()])
                outputs = [self._read(results[self._outputs.index(name)]) for name in names] if results else None
        except Exception as error:
            raise RunError(f"MNN's run failed: {_reason(printed, error)}") from None
        if outputs is None:
            raise ShapeError(_reason(printed))
        return outputs

    def _variable(self, array: Array, layout: Layout) -> Any:
        plain = self._expr.NHWC if layout is Layout.NHWC else self._expr.NCHW
        variable = self._expr.placeholder(list(array.shape), plain, self._datatypes[DataType.of(array.dtype)])
        variable.write(array)
        return self._expr.convert(variable, self._expr.NC4HW4) if layout is Layout.NC4HW4 else variable

    def _read(self, variable: Any) -> Array:
        if 0 in variable.shape:
            datatype = next(ours for ours, theirs in self._datatypes.items() if theirs == variable.dtype)
            return np.empty(variable.shape, datatype.dtype)
        if variable.data_format == self._expr.NC4HW4:
            variable = self._expr.convert(variable, self._expr.NCHW)
        return _owned(variable.read())


def _owned(view: Array | None) -> Array:
    """MNN's NumPy views do not keep their memory alive."""
    if view is None:
        raise RunError("an output has a datatype that MNN's Python binding cannot read")
    return np.array(view)


def _reason(printed: Printed, error: Exception | None = None) -> str:
    return summarize(RunError(printed.text.strip() or error or "MNN gave no reason"))
