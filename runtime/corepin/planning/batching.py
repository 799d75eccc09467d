"""Whether a model is batched and padded, by proof and then by probe, and how large a batch pays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from corepin.datatype import Array
from corepin.engines import Runner
from corepin.errors import ConfigError, CorepinError, quote
from corepin.planning.measure import Clock, best_seconds, difference
from corepin.planning.samples import Recipe, is_mask, repeat_rows
from corepin.running.batch import BatchPlan, Inputs, Padding, run_together
from corepin.settings import Batching
from corepin.signature import Signature, TensorSpec

if TYPE_CHECKING:
    import onnx_ir as ir

DEFAULT_MAX_ROWS = 128
_DISPATCH_SECONDS = 100e-6
"""Roughly what it costs to hand any batch to a worker and get it back."""
_LONGEST_PROBE = 0.15
_WORTHWHILE = 0.95
_HARMLESS = 1.1
_FEW_ROWS = 4
_LARGEST_PADDED_INPUT = 1e9
"""The proof takes ordinary values not to overflow, so a caller's floats must leave room to be squared."""
_DECLARED_LENGTHS = (1, 2, 5, 17, 22, 31, 64, 160)
_LONGEST_MIXED = 31
_TOLERANCE = 1e-4
_NOT_APART = "its proof needs rows that are shown to stay apart"


@dataclass(frozen=True)
class Proof:
    """What analysis shows of a model's rows."""

    apart: bool
    reason: str
    """Why rows do or do not stay apart."""
    padding: Padding | None = None
    padding_reason: str = "only ONNX graphs can be analysed for it; declare batching.padding if it is harmless"


@dataclass(frozen=True)
class Probe:
    """A model on its reference, with one input that it is known to answer."""

    runner: Runner
    signature: Signature
    clock: Clock
    typical: Inputs
    recipe: Recipe
    generate: Callable[[Recipe], Inputs]
    others: Sequence[Inputs]
    """Inputs that it answers, shaped like `typical` but for the number of rows."""

    def together_equals_alone(self, parts: Sequence[Inputs], padding: Padding | None) -> bool:
        names = self.signature.output_names
        together = run_together(self.runner, [(inputs, names) for inputs in parts], padding)
        return all(
            difference(self.runner(inputs, names), answer) <= _TOLERANCE
            for inputs, answer in zip(parts, together, strict=True)
        )


def prove(graph: ir.Model, saved: Sequence[str], settings: Batching) -> Proof:
    # Imported here because onnx-ir is large, and a worker that only serves never needs it.
    from corepin.graph.rows import analyze_rows
    from corepin.graph.tokens import analyze_tokens

    rows = analyze_rows(graph, saved)
    unpadded = Proof(True, rows.reason) if rows.apart else Proof(False, rows.reason, None, _NOT_APART)
    if settings.enabled is False or settings.padding or settings.padding is False:
        return unpadded
    # Torch's newer exporter reshapes one input by another's length. Only padding checks that the two are equal.
    even = rows if rows.apart else analyze_rows(graph, saved, one_length=True)
    if not even.apart:
        return unpadded
    tokens = analyze_tokens(graph, saved)
    if not tokens.holds:
        return replace(unpadded, padding_reason=tokens.reason)
    trimmed = {name: axes for name, axes in tokens.outputs.items() if axes}
    padding = Padding(
        dict.fromkeys(tokens.inputs, 0), trimmed, largest=_LARGEST_PADDED_INPUT, one_length=not rows.apart
    )
    if premise := tokens.premise:
        padding = replace(padding, mask=premise.mask, binary=premise.binary, full=premise.full)
    return Proof(True, even.reason, padding, tokens.reason)


def unprobed(settings: Batching, reason: str) -> BatchPlan:
    if settings.enabled is True:
        rows = settings.max_batch_size or 32
        return BatchPlan(True, "corepin.yaml enables it", rows, padding_reason=f"off: no probe has passed ({reason})")
    return BatchPlan(False, "corepin.yaml disables it" if settings.enabled is False else reason)


def plan_batching(probe: Probe, settings: Batching, proof: Proof) -> BatchPlan:
    apart, reason = proof.apart, proof.reason
    if settings.enabled is False or (not apart and settings.enabled is not True):
        return unprobed(settings, reason)
    try:
        if settings.enabled is True:
            reason = "corepin.yaml enables it"
        elif not probe.together_equals_alone([probe.typical, *(probe.others or [probe.typical])], None):
            return BatchPlan(False, "a probe found that a row's answer changes with the other rows")
        plan = _sized(probe, BatchPlan(True, reason), settings.max_batch_size)
    except CorepinError as error:
        return unprobed(settings, f"the probe failed: {error}")
    padding, why = _padding(probe, settings, proof)
    if not padding and proof.padding and proof.padding.one_length and settings.enabled is not True:
        return BatchPlan(False, f"rows stay apart only in a model that is padded, and {why}")
    return replace(plan, padding=padding, padding_reason=f"{'on' if padding else 'off'}: {why}")


def _padding(probe: Probe, settings: Batching, proof: Proof) -> tuple[Padding | None, str]:
    if settings.padding is False:
        return None, "corepin.yaml disables it"
    if settings.padding:
        return _check_declared(probe, settings.padding), "corepin.yaml declares it"
    if proof.padding is None:
        return None, proof.padding_reason
    problem = _check_proved(probe, proof.padding) if proof.apart else _NOT_APART
    return (None, problem) if problem else (proof.padding, proof.padding_reason)


def _sized(probe: Probe, plan: BatchPlan, max_rows: int | None) -> BatchPlan:
    def per_row(rows: int) -> float:
        inputs = repeat_rows(probe.typical, rows)
        (seconds,) = best_seconds(probe.runner, [inputs], probe.signature.output_names, probe.clock, budget=0.03)
        return (seconds + _DISPATCH_SECONDS) / rows

    rows, alone = 1, per_row(1)
    best = alone
    while rows < DEFAULT_MAX_ROWS and (rows == 1 or best * rows < _LONGEST_PROBE):
        step = 2 if best * rows > _LONGEST_PROBE / 10 or rows * 4 > DEFAULT_MAX_ROWS else 4
        cost = per_row(rows * step)
        if cost > best * _WORTHWHILE:
            if rows == 1 and max_rows is None and cost < alone * _HARMLESS and alone * _FEW_ROWS < _LONGEST_PROBE:
                rows, plan = _FEW_ROWS, replace(plan, speeds_up=False)
            break
        rows, best = rows * step, cost
    first = next(iter(probe.typical.values()))
    length = first.shape[1] if first.ndim > 1 else 1
    plan = replace(plan, overhead=(alone / best - 1) * length)
    if max_rows is not None:
        return replace(plan, max_rows=max_rows)
    if any(array.dtype == object for array in probe.typical.values()):
        return replace(plan, max_rows=rows)
    # Rows shorter than the probe's fit more to a batch, and longer ones fewer.
    fixed = all(spec.shape and -1 not in spec.shape[1:] for spec in probe.signature.inputs)
    size = rows * sum(array.nbytes for array in probe.typical.values())
    return replace(plan, max_rows=rows if fixed else DEFAULT_MAX_ROWS, max_bytes=size)


def _check_proved(probe: Probe, padding: Padding) -> str | None:
    """Why a padding that the analysis proved must not be used after all, if one mixed batch shows a reason."""
    longest = min(max(padding.length(probe.typical), 3), _LONGEST_MIXED)
    lengths = (longest, longest // 2 + 1, 1)
    rows = _rows(probe, probe.recipe, lengths)
    if not all(_answer(probe, row) for row in rows):
        # Zeros and ones are valid in a table whose size is not known.
        rows = _rows(probe, replace(probe.recipe, style="ties"), lengths)
    if mask := padding.mask:
        rows = [{**row, mask: _meeting(padding, row[mask])} for row in rows]
    try:
        if probe.together_equals_alone(rows, padding):
            return None
    except CorepinError as error:
        return f"the probe failed: {error}"
    return "a probe found that padding changes an answer"


def _meeting(padding: Padding, mask: Array) -> Array:
    """Where ids stand in for a mask, they should stay varied."""
    return np.ones_like(mask) if padding.binary else np.maximum(mask, np.ones_like(mask))


def _check_declared(probe: Probe, declared: Mapping[str, float]) -> Padding:
    """The user vouches for these values, so only a probe that disagrees refuses them."""
    stretchy = {spec.name: spec for spec in probe.signature.inputs if spec.shape and spec.shape[1:2] == (-1,)}
    _check_values(declared, stretchy)
    masks = [name for name, spec in stretchy.items() if is_mask(spec) and len(spec.shape or ()) == 2]
    generated = zip(_DECLARED_LENGTHS, _rows(probe, probe.recipe, _DECLARED_LENGTHS), strict=True)
    answered = {length: (row, answer) for length, row in generated if (answer := _answer(probe, row))}
    if len(answered) < 2:
        raise ConfigError("batching.padding cannot be checked: the model refuses generated inputs of other lengths")
    short, long = min(answered), max(answered)
    trimmed = {
        name: axes
        for name, *arrays in zip(probe.signature.output_names, answered[short][1], answered[long][1], strict=True)
        if (axes := _axes_of_length(arrays, (short, long)))
    }
    values = {name: declared.get(name, 0) for name in stretchy}
    padding = Padding(values, trimmed, masks[0] if len(masks) == 1 else None)
    try:
        mixes = _mixes(probe, padding, {length: row for length, (row, _) in answered.items()})
        if all(probe.together_equals_alone(rows, padding) for rows in mixes):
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


def _mixes(probe: Probe, padding: Padding, rows: Mapping[int, Inputs]) -> Iterator[list[Inputs]]:
    # This crosses every threshold on the length, and every sliding window, that lies below the longest.
    yield [rows[max(rows)], rows[min(rows)]]
    mixed = [row for length, row in rows.items() if length <= _LONGEST_MIXED] or list(rows.values())
    yield mixed
    if floats := {spec.name for spec in probe.signature.inputs if spec.datatype.is_float} - {padding.mask}:
        # Values all on one side of the padding, near it and far from it.
        for scale in (-1, 1, -20, 20):
            yield [{**row, **{name: (abs(row[name]) + 1) * scale for name in row if name in floats}} for row in mixed]


def _rows(probe: Probe, recipe: Recipe, lengths: Sequence[int]) -> list[Inputs]:
    return [probe.generate(replace(recipe, length=length, seed=seed)) for seed, length in enumerate(lengths)]


def _answer(probe: Probe, row: Inputs) -> list[Array] | None:
    try:
        return probe.runner(row, probe.signature.output_names)
    except CorepinError:
        return None
