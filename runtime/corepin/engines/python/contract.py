"""What a Python model's class must declare, and holding its outputs to that."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from corepin.datatype import Array, DataType, as_bytes_array
from corepin.errors import LoadError, RunError, quote
from corepin.signature import Signature, TensorSpec


@dataclass(frozen=True)
class Declaration:
    signature: Signature
    keeps_rows_apart: bool
    retry_safe: bool


def read_declaration(model: type) -> Declaration:
    run = getattr(model, "run", None)
    if not callable(run) or inspect.iscoroutinefunction(run):
        raise LoadError("Model needs a method `def run(self, inputs)`, not async, that returns a dict of outputs")
    inputs, outputs = _specs(model, "inputs"), _specs(model, "outputs")
    apart = _flag(model, "keeps_rows_apart")
    for spec in (*inputs, *outputs) if apart else ():
        if not spec.shape or spec.shape[0] != -1:
            raise LoadError(f"Model.keeps_rows_apart is set, so the shape of {quote(spec.name)} must start with -1")
    return Declaration(Signature(inputs, outputs), apart, _flag(model, "retry_safe"))


def _specs(model: type, attribute: str) -> tuple[TensorSpec, ...]:
    specs = getattr(model, attribute, None)
    if not isinstance(specs, Sequence) or not specs or not all(isinstance(spec, TensorSpec) for spec in specs):
        raise LoadError(
            f"Model.{attribute} must be a class attribute that lists at least one tensor, "
            f'such as `{attribute} = [corepin.TensorSpec("x", "FP32", [-1, 4])]`'
        )
    names = [spec.name for spec in specs]
    for spec in specs:
        if not isinstance(spec.name, str) or not spec.name or names.count(spec.name) > 1:
            raise LoadError(f"Model.{attribute} has the name {quote(spec.name)}; each needs a string of its own")
        if not all(type(size) is int and size >= -1 for size in spec.shape or ()):
            raise LoadError(
                f"Model.{attribute} gives {quote(spec.name)} the shape {list(spec.shape or ())}; "
                "each size must be an int, with -1 for a free one"
            )
    return tuple(specs)


def _flag(model: type, attribute: str) -> bool:
    value = getattr(model, attribute, False)
    if not isinstance(value, bool):
        raise LoadError(f"Model.{attribute} is {quote(value)}; it must be True or False")
    return value


def checked_outputs(returned: object, specs: Sequence[TensorSpec]) -> list[Array]:
    """Copies, since the model may reuse its buffers. The errors go to clients, so they show no value."""
    if not isinstance(returned, Mapping):
        raise RunError(f"Model.run returned {type(returned).__name__}; it must return a dict of outputs by name")
    return [_checked_output(returned, spec) for spec in specs]


def _checked_output(returned: Mapping[str, Any], spec: TensorSpec) -> Array:
    name = quote(spec.name)
    if spec.name not in returned:
        raise RunError(f"Model.run returned no output {name}, which Model.outputs declares")
    value = returned[spec.name]
    try:
        if spec.datatype is DataType.BYTES:
            array = as_bytes_array(np.asarray(value, dtype=object))
        else:
            array = _as_numbers(value, spec.datatype)
    except (ValueError, TypeError, OverflowError):
        raise RunError(f"output {name} does not fit {spec.datatype}: it must hold {_holds(spec.datatype)}") from None
    if not spec.accepts(array.shape):
        raise RunError(f"output {name} has shape {list(array.shape)}; Model.outputs declares {list(spec.shape or ())}")
    return array


def _as_numbers(value: Any, datatype: DataType) -> Array:
    given = np.asarray(value)
    if given.dtype == datatype.dtype:
        return given.copy()
    if given.dtype == DataType.BF16.dtype:
        given = given.astype(np.float32)
    elif given.dtype == object and datatype.is_float:
        given = np.array(given.tolist())
    elif given.dtype.kind == "f" and not datatype.is_float and isinstance(value, list | tuple):
        # NumPy makes floats of a list that mixes very large integers with others, which rounds them.
        given = np.array(value, dtype=object)
    if given.dtype.kind not in ("biuf" if datatype.is_float else "biufO"):
        raise TypeError
    with np.errstate(all="ignore"):
        array = given.astype(datatype.dtype, order="C")
        kept = np.isfinite(array) == np.isfinite(given) if datatype.is_float else array == given
    if not np.all(kept):
        raise ValueError
    return array


def _holds(datatype: DataType) -> str:
    if datatype.is_integer:
        limits = np.iinfo(datatype.dtype)
        values = f"whole numbers from {limits.min} to {limits.max}"
    elif datatype.is_float:
        values = "real numbers within that type's range"
    else:
        values = "bytes, or str that UTF-8 can encode" if datatype is DataType.BYTES else "True and False"
    return f"only {values}, in rows of equal length"
