"""Inputs to try a model on: the user's own, or generated from its signature."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from corepin.datatype import Array, DataType, as_bytes_array
from corepin.errors import ConfigError, InvalidInputError, summarize
from corepin.running.batch import Inputs
from corepin.signature import Signature, TensorSpec

Style = Literal["normal", "ties", "zeros", "large", "small"]
_SCALES = {"large": 100, "small": 1e-4}
_WORDS = np.array([b"the quick brown fox", b"a", b"Model Serving 101", b"stays in its lane"], dtype=object)


@dataclass(frozen=True)
class Recipe:
    """Sizes for the free dimensions: `rows` on axis 0, `side` for an image's height and width, else `length`."""

    rows: int = 1
    length: int = 16
    side: int = 224
    style: Style = "normal"
    seed: int = 0

    def variations(self) -> list[Recipe]:
        return [
            replace(self, rows=2, length=self.length + 7, side=self.side - self.side // 7, seed=1),
            replace(self, style="ties", seed=2),
            replace(self, style="zeros", seed=3),
            replace(self, style="large", seed=4),
            replace(self, style="small", seed=8),
            replace(self, rows=3, length=max(1, self.length // 4), side=max(1, self.side * 2 // 7), seed=5),
            replace(self, length=self.length * 4, seed=6),
        ]


FIRST_GUESSES = (Recipe(), Recipe(length=128, side=32), Recipe(length=3, side=28), Recipe(length=1, style="zeros"))


def is_mask(spec: TensorSpec) -> bool:
    return "mask" in spec.name.lower()


def generate(signature: Signature, bounds: Mapping[str, tuple[int, int]], recipe: Recipe) -> dict[str, Array]:
    rng = np.random.default_rng(recipe.seed)
    return {spec.name: _values(spec, bounds.get(spec.name), recipe, rng) for spec in signature.inputs}


def _shape(spec: TensorSpec, recipe: Recipe) -> tuple[int, ...]:
    declared = spec.shape if spec.shape is not None else (-1, -1)
    free = [recipe.rows, *[recipe.length] * len(declared)]
    if len(declared) == 4 and spec.datatype in (DataType.FP32, DataType.FP16, DataType.UINT8):
        if declared[3] in (1, 3):
            free[1:3] = recipe.side, recipe.side
        elif declared[1] in (-1, 1, 3):
            free[1:4] = 3, recipe.side, recipe.side
    return tuple(free[axis] if size < 0 else size for axis, size in enumerate(declared))


def _values(spec: TensorSpec, bounds: tuple[int, int] | None, recipe: Recipe, rng: np.random.Generator) -> Array:
    shape, datatype, style = _shape(spec, recipe), spec.datatype, recipe.style
    values: Array
    if datatype is DataType.BYTES:
        return np.asarray(rng.choice(_WORDS, shape), dtype=object)
    if is_mask(spec) and len(shape) == 2:
        values = np.ones(shape)
        if recipe.seed % 2:
            values[-1:, (shape[1] + 1) // 2 :] = 0
    elif style == "zeros":
        values = np.zeros(shape)
    elif datatype.is_float:
        values = rng.integers(-1, 2, shape) if style == "ties" else rng.standard_normal(shape, np.float32)
        values = values * _SCALES.get(style, 1)
    elif datatype is DataType.BOOL:
        values = rng.integers(0, 2, shape)
    else:
        # An integer of unknown meaning may be a size or a loop count, so even "large" stays modest.
        top = min(bounds[1], np.iinfo(datatype.dtype).max) if bounds else 100 if style == "large" else 3
        low = -top if style == "large" and not bounds and datatype.dtype.kind == "i" else 0
        values = rng.integers(low, min(top, 1) if style == "ties" else top, shape, endpoint=True)
    return np.asarray(values).astype(datatype.dtype)


def load_samples(path: Path, signature: Signature) -> list[Inputs]:
    """One request per index of the arrays' first axis, or a single one where the model's shapes allow no more."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(
            f"{path} is not a readable .npz file: {summarize(error)}; write one with numpy.savez(file, NAME=array)"
        ) from None
    if sorted(arrays) != sorted(signature.input_names):
        raise ConfigError(f"{path} holds {sorted(arrays)}; it needs one array per input: {list(signature.input_names)}")
    columns = {spec.name: _column(path, spec, arrays[spec.name]) for spec in signature.inputs}
    count = max(map(len, columns.values()), default=1)
    if any(len(column) not in (1, count) for column in columns.values()) or not all(columns.values()):
        raise ConfigError(f"the arrays in {path} must hold the same number of samples, and at least one")
    return [{name: column[index % len(column)] for name, column in columns.items()} for index in range(count)]


def _column(path: Path, spec: TensorSpec, array: Array) -> list[Array]:
    try:
        if spec.datatype is DataType.BYTES:
            array = as_bytes_array(array)
        else:
            # NumPy users save float64 and int64 without meaning to.
            array = array.astype(spec.datatype.dtype, order="C", casting="same_kind")
    except (TypeError, InvalidInputError):
        raise ConfigError(f'{path}: "{spec.name}" is {array.dtype}; the model takes {spec.datatype}') from None
    if array.ndim and spec.accepts((1, *array.shape[1:])):
        return [array[index : index + 1] for index in range(len(array))]
    if spec.accepts(array.shape):
        return [array]
    if array.ndim and spec.accepts(array.shape[1:]):
        return [array[index, ...] for index in range(len(array))]
    raise ConfigError(f'{path}: "{spec.name}" has shape {list(array.shape)}; the model takes {list(spec.shape or ())}')


def repeat_rows(inputs: Inputs, times: int) -> dict[str, Array]:
    return {name: np.concatenate([array] * times) for name, array in inputs.items()}
