"""Trying one candidate against the reference's answers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import TypeVar

from corepin.delegates.network import PartitionedNetwork, PartitionInfo
from corepin.engines import LoadOptions
from corepin.errors import CorepinError, IneligibleError, quote
from corepin.guard import DivertedError
from corepin.model import ModelFile
from corepin.planning.measure import difference, has_evidence
from corepin.planning.probe import Findings, time_partitions, time_typical
from corepin.process import TimedOutError, call_isolated, outcome
from corepin.running.target import Target, checked, load_target
from corepin.schedule import DelegateObject, Level

T = TypeVar("T")
_NICE = 3
_REMATCH_TURNS = 5
_NO_CASES = "cannot be verified: no valid input could be generated; add a samples.npz"


@dataclass(frozen=True)
class Trial:
    target: Target
    seconds: float | None = None
    """Per row of the typical input on one core, averaged over running it alone and in a batch."""
    error: float | None = None
    """The largest `difference` from the reference."""
    problem: str | None = None
    """Why it may not serve."""
    settled: bool = True
    """False where another try could well end differently."""
    partitions: tuple[PartitionInfo, ...] = ()
    eligible: bool = True
    """False where the backend may run too little of the model, which is no failure."""


def seconds_per_row(findings: Findings, seconds: tuple[float, ...]) -> float:
    return fmean(each / rows for each, rows in zip(seconds, findings.timed_rows, strict=True))


def try_target(
    model: ModelFile, target: Target, findings: Findings, options: LoadOptions, tolerance: float, timeout: float
) -> Trial:
    """Runs in a child process at low priority: a candidate that crashes or hangs just loses."""
    if not findings.cases:
        return Trial(target, problem=_NO_CASES)
    try:
        return call_for(target, _try, model, target, findings, options, tolerance, timeout=timeout)
    except TimedOutError as error:
        return Trial(target, problem=str(error), settled=False)
    except IneligibleError as error:
        return Trial(target, problem=str(error), eligible=False)
    except CorepinError as error:
        return Trial(target, problem=f"failed: {error}")


def rematch(
    model: ModelFile, trial: Trial, baseline: Trial, findings: Findings, options: LoadOptions, timeout: float
) -> Trial:
    """Times a close winner again, in turns with the reference: a machine's speed drifts by as much as the margin."""
    try:
        ratio = call_for(trial.target, _time_in_turns, model, trial.target, findings, options, timeout=timeout)
    except TimedOutError:
        return replace(trial, settled=False)
    except DivertedError:
        return trial
    except CorepinError as error:
        return replace(trial, problem=f"failed: {error}")
    return replace(trial, seconds=ratio * (baseline.seconds or 0.0))


def call_for(target: Target, function: Callable[..., T], *args: object, timeout: float) -> T:
    """In a child process, unless the target holds an object of the caller's, which a child could not import."""
    if not any(isinstance(delegate.python, DelegateObject) for delegate in target.delegates):
        return call_isolated(function, *args, timeout=timeout, nice=_NICE)
    if isinstance(result := outcome(function, *args), CorepinError):
        raise result
    return result


def _try(model: ModelFile, target: Target, findings: Findings, options: LoadOptions, tolerance: float) -> Trial:
    network = load_target(model, target, options)
    if isinstance(network, PartitionedNetwork):
        target = replace(target, busiest=network.division.busiest(target.backend))
    runner, names = checked(network, network.open_lane(), False, {}), findings.signature.output_names
    worst, answered, diverted = 0.0, [], ""
    # The first case runs again at the end, since engines that resize in place can go wrong on the way back.
    for case in (*findings.cases, findings.cases[0]):
        try:
            worst = max(
                worst, difference(case.expected, runner(case.inputs, names), target.config.precision is Level.LOW)
            )
        except DivertedError as error:
            diverted = str(error)
            continue
        answered.append(case)
        if math.isinf(worst):
            return Trial(target, problem="disagrees with the reference on a shape, a NaN or an infinity")
        if worst > tolerance:
            problem = f"differs from the reference by {worst:.1e}; the limit is {tolerance:.1e}"
            return Trial(target, error=worst, problem=problem)
    if not answered:
        return Trial(target, problem=f"cannot be verified, as it may be given none of the inputs tried: {diverted}")
    for index, name in enumerate(names):
        if not any(has_evidence(case.expected[index]) for case in answered):
            return Trial(target, problem=f"cannot be verified: {quote(name)} had no finite value; add a samples.npz")
    timed = replace(findings, cases=tuple(answered))
    seconds = time_typical(runner, findings.signature, answered[0].inputs, findings.timed_rows, target)
    partitions = time_partitions(network, runner, timed, target, seconds[0])
    return Trial(target, seconds_per_row(findings, seconds), worst, partitions=partitions)


def _time_in_turns(model: ModelFile, target: Target, findings: Findings, options: LoadOptions) -> float:
    runners = {each: load_target(model, each, options).open_lane() for each in (target, findings.reference)}

    def seconds(each: Target) -> float:
        laps = time_typical(
            runners[each], findings.signature, findings.cases[0].inputs, findings.timed_rows, each, budget=0.02
        )
        return seconds_per_row(findings, laps)

    return median(seconds(target) / seconds(findings.reference) for _ in range(_REMATCH_TURNS))
