"""The edge of an engine that has few datatypes, trusts its indices and declares no outputs: MNN and MindSpore Lite."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from corepin.datatype import Array, DataType, is_within
from corepin.errors import InvalidInputError, LoadError, RunError, quote
from corepin.signature import Bounds, Runner, Shape, Signature, TensorSpec, check_indices

_LARGEST_TENSOR = 2**31 - 1
"""Both engines count a tensor's bytes in an int."""
_TRIAL_SIZES = (32, 96, 224, 8, 3, 1)


class ShapeError(RunError):
    """The engine cannot fit its graph to these input shapes."""


@dataclass(frozen=True)
class Narrowing:
    signature: Signature
    carriers: Mapping[str, DataType]
    """The inputs that the engine takes, each with the datatype it takes it in."""
    native: bool
    """No other engine reads a native file, so what this one cannot answer is the caller's fault."""
    index_bounds: Bounds = field(default_factory=dict)

    def around(self, engine_run: Runner) -> Runner:
        specs = {spec.name: spec for spec in self.signature.outputs}

        def run(inputs: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
            check_indices(self.index_bounds, inputs)
            try:
                outputs = engine_run({name: self._carried(name, inputs[name]) for name in self.carriers}, names)
            except ShapeError as error:
                shapes = ", ".join(f"{quote(name)} {list(array.shape)}" for name, array in inputs.items())
                raise self._refusal(f"the model cannot run on the shapes {shapes}: {error}") from None
            return [self._declared(specs[name], output) for name, output in zip(names, outputs, strict=True)]

        return run

    def _refusal(self, message: str) -> Exception:
        return InvalidInputError(message) if self.native else RunError(message)

    def _carried(self, name: str, array: Array) -> Array:
        carrier = self.carriers[name]
        if not 0 < array.size * carrier.dtype.itemsize <= _LARGEST_TENSOR:
            raise ShapeError("this engine takes no empty tensor, and none of 2 GiB or more")
        if carrier.is_integer and not np.can_cast(array.dtype, carrier.dtype):
            limits = np.iinfo(carrier.dtype)
            if not is_within(array, limits.min, limits.max):
                raise self._refusal(f"input {quote(name)} holds a value that does not fit the engine's {carrier}")
        return array.astype(carrier.dtype, copy=False)

    def _declared(self, spec: TensorSpec, output: Array) -> Array:
        if not self.native and not spec.accepts(output.shape):
            if spec.shape not in ((), (1,)) or output.size != 1:  # Neither engine keeps a scalar and [1] apart.
                raise RunError(
                    f"the engine gave {quote(spec.name)} the shape {list(output.shape)}; "
                    f"the model declares {list(spec.shape or ())}"
                )
            output = output.reshape(spec.shape)
        return output.astype(spec.datatype.dtype, copy=False)


def require_datatypes(engine: str, specs: Iterable[TensorSpec], supported: Sequence[DataType]) -> None:
    for spec in specs:
        if spec.datatype not in supported:
            raise LoadError(f"{quote(spec.name)} is {spec.datatype}; {engine} takes only {', '.join(supported)}")


def trial_runs(engine_run: Runner, inputs: Sequence[TensorSpec], names: Sequence[str]) -> list[list[Array]]:
    """The outputs of up to two runs that differ in every free dimension. The first has a batch of one."""
    results: list[list[Array]] = []
    failures: list[RunError] = []
    tried: list[list[Shape]] = []
    for size in _TRIAL_SIZES:
        shapes = [_trial_shape(spec, len(results) + 1, size) for spec in inputs]
        if len(results) == 2 or shapes in tried:
            continue
        tried.append(shapes)
        feed = {spec.name: np.ones(shape, spec.datatype.dtype) for spec, shape in zip(inputs, shapes, strict=True)}
        try:
            results.append(engine_run(feed, names))
        except RunError as error:
            failures.append(error)
    if not results:
        raise LoadError(f"the model's outputs are unknown, as it ran on none of the shapes tried: {failures[0]}")
    return results


def observed_outputs(names: Sequence[str], trials: Sequence[Sequence[Array]], settled: bool) -> tuple[TensorSpec, ...]:
    """`settled` says that a dimension which the trials agree on is the same for every input."""

    def spec(name: str, first: Array, last: Array) -> TensorSpec:
        if first.ndim != last.ndim:
            return TensorSpec(name, DataType.of(first.dtype), None)
        shape = tuple(a if settled and a == b else -1 for a, b in zip(first.shape, last.shape, strict=True))
        return TensorSpec(name, DataType.of(first.dtype), shape)

    return tuple(map(spec, names, trials[0], trials[-1]))


def is_static(inputs: Iterable[TensorSpec]) -> bool:
    return all(spec.shape is not None and -1 not in spec.shape for spec in inputs)


def _trial_shape(spec: TensorSpec, batch: int, size: int) -> Shape:
    return tuple(fixed if fixed != -1 else size if axis else batch for axis, fixed in enumerate(spec.shape or ()))
