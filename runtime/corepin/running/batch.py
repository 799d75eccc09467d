"""Running several callers' rows as one batch, and giving each caller its own rows back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from corepin.datatype import Array
from corepin.engines import Runner
from corepin.errors import CorepinError, RunError

Inputs = Mapping[str, Array]
Job = tuple[Inputs, Sequence[str]]
"""One caller's inputs and the outputs it wants."""


@dataclass(frozen=True)
class Padding:
    """How rows of different lengths, on axis 1, may share a batch."""

    values: dict[str, float]
    """The inputs that are padded, and with what."""
    trimmed: tuple[str, ...]
    """The outputs whose axis 1 follows the length."""
    mask: str | None = None
    shortest: int = 0
    longest: int = 0
    """The lengths that were probed. A model may behave otherwise beyond them, so such rows are not padded."""

    def length(self, inputs: Inputs) -> int:
        return int(inputs[next(iter(self.values))].shape[1])

    def is_harmless(self, inputs: Inputs) -> bool:
        """A mask hides padding only from rows that attend to something, and only if it holds zeros and ones."""
        if self.mask is None:
            return True
        mask = inputs[self.mask]
        return bool(mask[:, 0].all() and ((mask == 0) | (mask == 1)).all())


@dataclass(frozen=True)
class BatchPlan:
    enabled: bool
    reason: str
    max_rows: int = 1
    max_bytes: int = 2**26
    """Of input, padding included. A larger batch was measured to gain nothing."""
    padding: Padding | None = None
    overhead: float = 0.0
    """What starting a run costs, counted in padded positions."""
    speeds_up: bool = True
    """If not, a batch saves only wake-ups, which is worth its delay only in a long queue."""

    def __str__(self) -> str:
        return f"{'on' if self.enabled else 'off'}: {self.reason}"


def run_jobs(
    runner: Runner, jobs: Sequence[Job], padding: Padding | None, retry_safe: bool = True
) -> list[list[Array] | CorepinError]:
    """Each job's outputs or its own error: a batch that fails is halved until the guilty job is alone."""
    try:
        if len(jobs) == 1:
            return [runner(*jobs[0])]
        if padding is None or all(padding.is_harmless(inputs) for inputs, _ in jobs) or _same_length(jobs, padding):
            return list(run_together(runner, jobs, padding))
    except CorepinError as error:
        if len(jobs) == 1:
            return [error]
        if not retry_safe:
            # The error's own text may speak of another caller's data.
            return [RunError("this request's batch failed, and the model does not declare itself retry_safe")] * len(
                jobs
            )
    half = len(jobs) // 2
    return run_jobs(runner, jobs[:half], padding, retry_safe) + run_jobs(runner, jobs[half:], padding, retry_safe)


def run_together(runner: Runner, jobs: Sequence[Job], padding: Padding | None) -> list[list[Array]]:
    first = next(iter(jobs[0][0]))
    rows = [len(inputs[first]) for inputs, _ in jobs]
    names = list(dict.fromkeys(name for _, wanted in jobs for name in wanted))
    if padding is not None and _same_length(jobs, padding):
        padding = None
    merged = {name: _merge([inputs[name] for inputs, _ in jobs], name, padding) for name in jobs[0][0]}
    outputs = dict(zip(names, runner(merged, names), strict=True))
    for name, array in outputs.items():
        if array.shape[:1] != (sum(rows),):
            raise RunError(f'output "{name}" does not have one row per input row')
    answers, start = [], 0
    for (inputs, wanted), count in zip(jobs, rows, strict=True):
        mine = slice(start, start + count)
        if padding is None:
            answers.append([outputs[name][mine] for name in wanted])
        else:
            trim = (mine, slice(padding.length(inputs)))
            answers.append([outputs[name][trim if name in padding.trimmed else mine] for name in wanted])
        start += count
    return answers


def _same_length(jobs: Sequence[Job], padding: Padding) -> bool:
    return len({padding.length(inputs) for inputs, _ in jobs}) == 1


def _merge(parts: list[Array], name: str, padding: Padding | None) -> Array:
    if padding is None or name not in padding.values:
        return np.concatenate(parts)
    shape = (sum(map(len, parts)), max(part.shape[1] for part in parts), *parts[0].shape[2:])
    merged = np.full(shape, padding.values[name], parts[0].dtype)
    start = 0
    for part in parts:
        merged[start : start + len(part), : part.shape[1]] = part
        start += len(part)
    return merged
