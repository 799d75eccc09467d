"""Probing whether rows of different lengths can be padded into one batch without a trace."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from corepin.datatype import Array
from corepin.errors import ConfigError, CorepinError, InvalidInputError, quote
from corepin.planning.samples import is_mask
from corepin.planning.subject import Subject
from corepin.running.batch import Inputs, Padding
from corepin.settings import Batching
from corepin.signature import TensorSpec

SELECTING = frozenset({"ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "TopK", "Hardmax", "MaxPool", "GlobalMaxPool"})
"""Padding that reaches one of these wins only for some data, which a probe may never try."""
_MIXED = (17, 31, 5, 22, 1, 2)
_LONGEST = (160, 64, 32)
"""The first that the model answers is probed. Longer rows gain next to nothing from a batch."""


def find_padding(subject: Subject, settings: Batching, may_select: bool) -> Padding | None:
    stretchy = {spec.name: spec for spec in subject.signature.inputs if spec.shape and spec.shape[1:2] == (-1,)}
    masks = [name for name, spec in stretchy.items() if is_mask(spec) and len(spec.shape or ()) == 2]
    mask = masks[0] if len(masks) == 1 else None
    declared = settings.padding or {}
    _check_declared(declared, stretchy)
    if not declared and (settings.padding is False or mask is None or may_select or not _probe_can_tell(subject)):
        return None
    values = {name: declared.get(name, 0) for name in stretchy}
    with suppress(CorepinError, ValueError):
        padding = _candidate(subject, values, mask)
        if all(subject.together_equals_alone(parts, padding) for parts in _probes(subject, padding)):
            return padding
    if declared:
        raise ConfigError("batching.padding changes this model's answers, or the model refuses padded inputs")
    return None


def _probe_can_tell(subject: Subject) -> bool:
    """A label or a Boolean hides a small change, until the request comes that it tips."""
    return all(spec.datatype.is_float for spec in subject.signature.outputs)


def _check_declared(declared: Mapping[str, float], stretchy: Mapping[str, TensorSpec]) -> None:
    for name, value in declared.items():
        if name not in stretchy:
            raise ConfigError(f"batching.padding may name the inputs whose axis 1 is free, which are {list(stretchy)}")
        if (datatype := stretchy[name].datatype).is_integer:
            limits = np.iinfo(datatype.dtype)
            if not (limits.min <= value <= limits.max and value == int(value)):
                raise ConfigError(f"batching.padding gives {value:g} for input {quote(name)}, which is {datatype}")


def _rows(subject: Subject, lengths: Sequence[int]) -> list[Inputs]:
    return [subject.generate(replace(subject.recipe, length=length, seed=seed)) for seed, length in enumerate(lengths)]


def _first_answered(subject: Subject, lengths: Sequence[int]) -> tuple[int, list[Array]]:
    for length, row in zip(lengths, _rows(subject, lengths), strict=True):
        with suppress(CorepinError):
            return length, subject.runner(row, subject.signature.output_names)
    raise InvalidInputError("the model refuses these lengths")


def _candidate(subject: Subject, values: dict[str, float], mask: str | None) -> Padding:
    (shortest, shorts), (longest, longs) = (_first_answered(subject, each) for each in (sorted(_MIXED), _LONGEST))
    answers = zip(subject.signature.output_names, shorts, longs, strict=True)
    trimmed = (name for name, short, long in answers if short.shape[1:2] + long.shape[1:2] == (shortest, longest))
    return Padding(values, tuple(trimmed), mask, shortest, longest)


def _probes(subject: Subject, padding: Padding) -> Iterator[list[Inputs]]:
    mixed = _rows(subject, [length for length in _MIXED if length >= padding.shortest])
    yield mixed
    inputs = subject.signature.inputs
    if floats := {spec.name for spec in inputs if spec.datatype.is_float and spec.name != padding.mask}:
        # Values all on one side of the padding, near it and far from it.
        for scale in (-1, 1, -20, 20):
            yield [row | {name: (abs(row[name]) + 1) * scale for name in floats} for row in map(dict, mixed)]
    # This crosses every threshold on the length, and every sliding window, that padding can reach.
    yield _rows(subject, (padding.longest, max(3, padding.shortest)))
