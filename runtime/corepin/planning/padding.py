"""Whether rows of different lengths are padded into one batch: a proof or the user's word, and then a probe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from corepin.datatype import Array
from corepin.errors import ConfigError, CorepinError, quote
from corepin.planning.samples import Recipe, is_mask
from corepin.planning.subject import Subject
from corepin.signature import TensorSpec

_DECLARED_LENGTHS = (1, 2, 5, 17, 22, 31, 64, 160)
_LONGEST_MIXED = 31


def check_proved(subject: Subject, padding: Padding) -> str | None:
    """Why a padding that the analysis proved must not be used after all, if one mixed batch shows a reason."""
    longest = min(max(padding.length(subject.typical), 3), _LONGEST_MIXED)
    lengths = (longest, longest // 2 + 1, 1)
    rows = _rows(subject, subject.recipe, lengths)
    if not all(_answer(subject, row) for row in rows):
        # Zeros and ones are valid in a table whose size is not known.
        rows = _rows(subject, replace(subject.recipe, style="ties"), lengths)
    if mask := padding.mask:
        rows = [{**row, mask: _meeting(padding, row[mask])} for row in rows]
    try:
        if subject.together_equals_alone(rows, padding):
            return None
    except CorepinError as error:
        return f"the probe failed: {error}"
    return "a probe found that padding changes an answer"


def _meeting(padding: Padding, mask: Array) -> Array:
    """Where ids stand in for a mask, they should stay varied."""
    return np.ones_like(mask) if padding.binary else np.maximum(mask, np.ones_like(mask))


def check_declared(subject: Subject, declared: Mapping[str, float]) -> Padding:
    """The user vouches for these values, so only a probe that disagrees refuses them."""
    stretchy = {spec.name: spec for spec in subject.signature.inputs if spec.shape and spec.shape[1:2] == (-1,)}
    _check_values(declared, stretchy)
    masks = [name for name, spec in stretchy.items() if is_mask(spec) and len(spec.shape or ()) == 2]
    generated = zip(_DECLARED_LENGTHS, _rows(subject, subject.recipe, _DECLARED_LENGTHS), strict=True)
    answered = {length: (row, answer) for length, row in generated if (answer := _answer(subject, row))}
    if len(answered) < 2:
        raise ConfigError("batching.padding cannot be checked: the model refuses generated inputs of other lengths")
    short, long = min(answered), max(answered)
    trimmed = {
        name: axes
        for name, *arrays in zip(subject.signature.output_names, answered[short][1], answered[long][1], strict=True)
        if (axes := _axes_of_length(arrays, (short, long)))
    }
    values = {name: declared.get(name, 0) for name in stretchy}
    padding = Padding(values, trimmed, masks[0] if len(masks) == 1 else None)
    try:
        probes = _probes(subject, padding, {length: row for length, (row, _) in answered.items()})
        if all(subject.together_equals_alone(rows, padding) for rows in probes):
            return padding
    except CorepinError as error:
        raise ConfigError(f"the model refuses inputs padded as batching.padding says: {error}") from None
    raise ConfigError("batching.padding changes this model's answers")


def _check_values(declared: Mapping[str, float], stretchy: Mapping[str, TensorSpec]) -> None:
    for name, value in declared.items():
        if name not in stretchy:
            raise ConfigError(f"batching.padding may name the inputs whose axis 1 is free, which are {list(stretchy)}")
        if (datatype := stretchy[name].datatype).is_integer:
            limits = np.iinfo(datatype.dtype)
            if not (limits.min <= value <= limits.max and value == int(value)):
                raise ConfigError(f"batching.padding gives {value:g} for input {quote(name)}, which is {datatype}")


def _axes_of_length(arrays: Sequence[Array], lengths: tuple[int, int]) -> tuple[int, ...]:
    columns = zip(*(array.shape for array in arrays), strict=False)
    return tuple(axis for axis, dims in enumerate(columns) if axis and dims == lengths)


def _probes(subject: Subject, padding: Padding, rows: Mapping[int, Inputs]) -> Iterator[list[Inputs]]:
    # This crosses every threshold on the length, and every sliding window, that lies below the longest.
    yield [rows[max(rows)], rows[min(rows)]]
    mixed = [row for length, row in rows.items() if length <= _LONGEST_MIXED] or list(rows.values())
    yield mixed
    if floats := {spec.name for spec in subject.signature.inputs if spec.datatype.is_float} - {padding.mask}:
        # Values all on one side of the padding, near it and far from it.
        for scale in (-1, 1, -20, 20):
            yield [{**row, **{name: (abs(row[name]) + 1) * scale for name in row if name in floats}} for row in mixed]


def _rows(subject: Subject, recipe: Recipe, lengths: Sequence[int]) -> list[Inputs]:
    return [subject.generate(replace(recipe, length=length, seed=seed)) for seed, length in enumerate(lengths)]


def _answer(subject: Subject, row: Inputs) -> list[Array] | None:
    try:
        return subject.runner(row, subject.signature.output_names)
    except CorepinError:
        return None
