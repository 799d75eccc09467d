"""The checks on each run that keep an inexact backend within what its operators are known to get right."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from corepin.datatype import Array, is_within
from corepin.errors import CorepinError, quote
from corepin.signature import Runner

EXACT_INTEGER = 2**24
"""Every integer up to this magnitude survives a trip through float32."""
LARGEST_FLOAT = 1e9
"""Its fourth power still fits float32, which leaves room for variances, attention scores and GELU's cube."""
_HIDES = -1e3
"""A bias below this swamps the score that it is added to."""
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class DivertedError(CorepinError):
    """This request needs the reference. Nothing has failed."""


@dataclass(frozen=True)
class Mask:
    """An input that can hide positions from a Softmax over its last axis."""

    name: str
    shows: bool | None = None
    """For a Boolean input, the value that leaves a position visible. None for a bias that is added to the scores."""


@dataclass(frozen=True)
class Guard:
    """For what enters and leaves one partition."""

    softmaxes: tuple[tuple[Mask, ...], ...] = ()
    """The masks that meet in each Softmax. Engines disagree on a row in which nothing is visible."""

    def around(self, runner: Runner) -> Runner:
        masks = {mask for group in self.softmaxes for mask in group}
        biases = {mask.name for mask in masks if mask.shows is None}
        shared = [group for group in self.softmaxes if len(group) > 1]

        def run(inputs: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
            for name, array in inputs.items():
                if fault := _fault(array, name in biases):
                    raise DivertedError(f"input {quote(name)} {fault}")
            for mask in masks:
                if not _visible(mask, inputs).any(axis=-1).all():
                    raise DivertedError(f"input {quote(mask.name)} masks a whole row")
            for group in shared:
                if sum(not _visible(mask, inputs).all() for mask in group) > 1:
                    raise DivertedError(f"input {quote(group[0].name)} and another may mask a whole row between them")
            outputs = runner(inputs, names)
            if not all(np.isfinite(output).all() for output in outputs if _is_float(output)):
                raise DivertedError("an output is not finite")
            return outputs

        return run


@dataclass(frozen=True)
class Axis:
    input: str
    index: int


@dataclass(frozen=True)
class Length:
    """What the choice of operators assumed of some free axes of the model's inputs: one length, within limits."""

    axes: tuple[Axis, ...]
    least: int = 1
    most: int = EXACT_INTEGER

    def check(self, inputs: Mapping[str, Array]) -> None:
        first = self.axes[0]
        length = inputs[first.input].shape[first.index]
        for axis in self.axes:
            if inputs[axis.input].shape[axis.index] != length:
                raise DivertedError(f"inputs {quote(first.input)} and {quote(axis.input)} differ in length")
        if not self.least <= length <= self.most:
            known = f"only {self.least} to {self.most} is known to be safe"
            raise DivertedError(f"axis {first.index} of input {quote(first.input)} has length {length}, and {known}")


def _fault(array: Array, is_bias: bool) -> str | None:
    if not array.size:
        return "is empty"
    if array.dtype.kind in "iu":
        exact = is_within(array, -EXACT_INTEGER, EXACT_INTEGER)
        return None if exact else f"holds an integer beyond {EXACT_INTEGER} in magnitude"
    if not _is_float(array):
        return None
    if array.itemsize > 4:
        return "is float64"
    if is_within(array.astype(np.float32, copy=False), -np.inf if is_bias else -LARGEST_FLOAT, LARGEST_FLOAT):
        return None
    return f"holds a value that is not finite or is beyond {LARGEST_FLOAT:g} in magnitude"


def _visible(mask: Mask, inputs: Mapping[str, Array]) -> Array:
    array = np.atleast_1d(inputs[mask.name])
    visible: Array = array > _HIDES if mask.shows is None else array == mask.shows
    return visible


def _is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or array.dtype == _BFLOAT16
