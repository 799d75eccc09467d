"""What a model takes and gives, and the one check of a caller's tensors against it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from corepin.datatype import Array, DataType, is_within
from corepin.errors import ConfigError, InvalidInputError, quote

Shape = tuple[int, ...]
Bounds = Mapping[str, tuple[int, int]]
"""For each input that indexes a table directly, the lowest and highest index in it."""
MAX_RANK = 32

Runner = Callable[[Mapping[str, Array], Sequence[str]], list[Array]]
"""Runs (inputs, output names) and returns those outputs in order. One thread uses it at a time.

Inputs already match the signature, are C-contiguous, may be read-only, and are never changed. Outputs have the
signature's datatypes and stay valid after later runs. It raises InvalidInputError where the inputs are surely at
fault, OutOfMemoryError for a refused allocation, and RunError otherwise.
"""


@dataclass(frozen=True)
class TensorSpec:
    """`shape` has -1 for a free dimension, and is None where even the rank is unknown."""

    name: str
    datatype: DataType
    shape: Shape | None

    def __post_init__(self) -> None:
        if (datatype := DataType.__members__.get(str(self.datatype).upper())) is None:
            raise ConfigError(
                f"{quote(self.name)} has datatype {quote(self.datatype)}; expected one of {', '.join(DataType)}"
            )
        object.__setattr__(self, "datatype", datatype)
        if self.shape is not None:
            object.__setattr__(self, "shape", tuple(self.shape))

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            wanted in (-1, given) for wanted, given in zip(self.shape, shape, strict=True)
        )


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.inputs)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.outputs)

    def check_inputs(self, model: str, given: Sequence[tuple[str, str, Sequence[int]]]) -> None:
        """Raise unless `given`, as (name, datatype, shape), is exactly what the model takes."""
        specs = {spec.name: spec for spec in self.inputs}
        seen: set[str] = set()
        for name, datatype, shape in given:
            spec = specs.get(name)
            if spec is None:
                raise InvalidInputError(f'model "{model}" has no input {quote(name)}; it takes {_listed(specs)}')
            if name in seen:
                raise InvalidInputError(f'input "{name}" is given twice')
            seen.add(name)
            if datatype != spec.datatype:
                raise InvalidInputError(
                    f'input "{name}" has datatype {quote(datatype)}; model "{model}" takes {spec.datatype}'
                )
            if not spec.accepts(shape):
                raise InvalidInputError(
                    f'input "{name}" has shape {list(shape)}; model "{model}" takes {list(spec.shape or ())}'
                )
        if missing := [name for name in specs if name not in seen]:
            raise InvalidInputError(f'input {_listed(missing)} is missing; model "{model}" takes {_listed(specs)}')

    def select_outputs(self, model: str, names: Sequence[str]) -> tuple[str, ...]:
        """The outputs to answer with, each once: all of them when none is named."""
        for name in names:
            if name not in self.output_names:
                raise InvalidInputError(
                    f'model "{model}" has no output {quote(name)}; it gives {_listed(self.output_names)}'
                )
        return tuple(dict.fromkeys(names)) or self.output_names


def check_indices(bounds: Bounds, inputs: Mapping[str, Array]) -> None:
    for name, (low, high) in bounds.items():
        if not is_within(inputs[name], low, high):
            raise InvalidInputError(f"input {quote(name)} holds an index out of range; the model takes {low} to {high}")


def _listed(names: Collection[str]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"
