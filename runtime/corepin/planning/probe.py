"""Probing a model: all that is learned by running it on its reference."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING

from corepin.cache import Record
from corepin.datatype import Array
from corepin.delegates.network import PartitionedNetwork, PartitionInfo
from corepin.engines import LoadOptions, Network, Runner
from corepin.engines.base import Declaring
from corepin.errors import ConfigError, CorepinError, LoadError
from corepin.model import ModelFile
from corepin.planning.batching import Proof, plan_batching, prove, unprobed
from corepin.planning.measure import best_seconds, clock_for
from corepin.planning.samples import FIRST_GUESSES, Recipe, generate, load_samples, repeat_rows
from corepin.planning.subject import Subject
from corepin.running.batch import BatchPlan, Inputs
from corepin.running.target import Target, load_target
from corepin.schedule import Delegate
from corepin.settings import ModelSettings
from corepin.signature import Signature

if TYPE_CHECKING:
    from corepin.delegates.analysis import UserKernels

_MAX_USER_CASES = 16
_BATCH_MATES = 3
_CASE_SECONDS = 2.0
_TIMED_BATCH_ROWS = 8
_NOT_RETRY_SAFE = "a batch that fails is run again in parts, and the model does not declare itself retry_safe"


class Depth(Enum):
    NONE = auto()
    """Runs nothing, for a second try after probing crashed or hung."""
    BATCHING = auto()
    """Enough to serve on the reference."""
    TRIALS = auto()
    """Also the answers and times with which other backends are compared."""


@dataclass(frozen=True)
class _Analysis:
    proof: Proof
    index_bounds: dict[str, tuple[int, int]] = field(default_factory=dict)
    nodes: int = 0


_ANALYSES = Record("analyses", _Analysis)


@dataclass(frozen=True)
class Case:
    inputs: Inputs
    expected: list[Array]


@dataclass(frozen=True)
class Findings:
    reference: Target
    signature: Signature
    index_bounds: dict[str, tuple[int, int]]
    batching: BatchPlan
    retry_safe: bool = True
    cases: tuple[Case, ...] = ()
    """Empty where no valid input was found. The first is the one that is timed."""
    recipe: Recipe | None = None
    """Makes a typical input again, unless that was the user's."""
    timed_rows: tuple[int, ...] = (1,)
    seconds: tuple[float, ...] = ()
    """The reference's time for the typical input, repeated by each of `timed_rows`."""
    nodes: int = 0
    partitions: tuple[PartitionInfo, ...] = ()
    """The reference's."""


def probe_model(
    model: ModelFile,
    reference: Target,
    settings: ModelSettings,
    options: LoadOptions,
    depth: Depth,
    delegates: tuple[Delegate, ...] = (),
    batching: BatchPlan | None = None,
) -> Findings:
    """`batching` is what an earlier probe found, before traffic could disturb its timings."""
    reference, network, kernels = _load_reference(model, reference, options, delegates)
    signature = network.signature
    analysis = _analyze(model, network, settings, options, kernels)
    bounds, apart, reason, nodes = analysis.index_bounds, analysis.proof.apart, analysis.proof.reason, analysis.nodes
    if kernels and kernels.may_mix_rows:
        apart, reason = False, kernels.may_mix_rows
    retry_safe = network.retry_safe if isinstance(network, Declaring) else True
    if apart and not retry_safe:
        apart, reason = False, _NOT_RETRY_SAFE
    findings = Findings(reference, signature, bounds, unprobed(settings.batching, reason), retry_safe, nodes=nodes)
    whole = (PartitionInfo(str(reference), nodes),)
    findings = replace(findings, partitions=network.partitions() if isinstance(network, PartitionedNetwork) else whole)
    if depth is Depth.NONE or not retry_safe:
        return replace(findings, batching=unprobed(settings.batching, "it could not be probed" if apart else reason))
    runner = network.open_lane()
    make = partial(generate, signature, bounds)
    if path := settings.verification.samples:
        samples = load_samples(path, signature)
        try:
            runner(samples[0], signature.output_names)
        except CorepinError as error:
            raise ConfigError(f"the model refuses the first sample in {path}: {error}") from None
        recipe, trying = None, samples[:: -(-len(samples) // _MAX_USER_CASES)]
    else:
        recipe = next((guess for guess in FIRST_GUESSES if _answered(runner, signature, [make(guess)])), None)
        if recipe is None:
            why = "no valid input could be generated to probe it; add a samples.npz" if apart else reason
            return replace(findings, batching=unprobed(settings.batching, why))
        trying = list(map(make, (recipe, *recipe.variations())))
    if depth is Depth.BATCHING:
        trying = [inputs for inputs in trying if _row_shapes(inputs) == _row_shapes(trying[0])][: _BATCH_MATES + 1]
    cases = _answered(runner, signature, trying)
    typical, clock = cases[0].inputs, clock_for(reference)
    others = [case.inputs for case in cases[1:] if _row_shapes(case.inputs) == _row_shapes(typical)][:_BATCH_MATES]
    subject = Subject(runner, signature, clock, typical, recipe or Recipe(), make, others)
    batching = batching or plan_batching(
        subject, settings.batching, replace(analysis.proof, apart=apart, reason=reason)
    )
    size = sum(array.nbytes for array in typical.values()) or 1
    rows = min(_TIMED_BATCH_ROWS, batching.max_rows, batching.max_bytes // size) if batching.speeds_up else 1
    batched = (
        _answered(runner, signature, [repeat_rows(typical, rows)])
        if rows > 1 and apart and depth is Depth.TRIALS
        else []
    )
    timed_rows = (1, rows) if batched else (1,)
    seconds = time_typical(runner, signature, typical, timed_rows, reference, 0.1 if depth is Depth.TRIALS else 0.02)
    findings = replace(findings, batching=batching, cases=(*cases, *batched), recipe=recipe, timed_rows=timed_rows)
    return replace(
        findings, seconds=seconds, partitions=time_partitions(network, runner, findings, reference, seconds[0])
    )


def time_partitions(
    network: Network, runner: Runner, findings: Findings, target: Target, whole_seconds: float
) -> tuple[PartitionInfo, ...]:
    if isinstance(network, PartitionedNetwork):
        return network.partitions(partial(runner, findings.cases[0].inputs, findings.signature.output_names))
    return (PartitionInfo(str(target), findings.nodes, whole_seconds),)


def time_typical(
    runner: Runner,
    signature: Signature,
    typical: Inputs,
    timed_rows: tuple[int, ...],
    target: Target,
    budget: float = 0.1,
) -> tuple[float, ...]:
    batches = [typical if rows == 1 else repeat_rows(typical, rows) for rows in timed_rows]
    return best_seconds(runner, batches, signature.output_names, clock_for(target), budget)


def _load_reference(
    model: ModelFile, plain: Target, options: LoadOptions, delegates: tuple[Delegate, ...]
) -> tuple[Target, Network, UserKernels | None]:
    """Users' code becomes part of the reference only where the engine cannot load the model without it."""
    code = tuple(delegate for delegate in delegates if delegate.python)
    if not code or not model.is_onnx:
        return plain, load_target(model, plain, options), None
    from corepin.delegates.analysis import examine_kernels

    try:
        network = load_target(model, plain, options)
    except (LoadError, ConfigError):
        kernels = examine_kernels(model, replace(plain.split, delegates=code), options)
        reference = replace(plain, delegates=code, python_only=kernels.uses_engines)
        return reference, load_target(model, reference, options), kernels
    try:
        return plain, network, examine_kernels(model, replace(plain.split, delegates=delegates), options)
    except LoadError:
        return plain, network, None  # Its trial will fail the same way, and say why.


def _analyze(
    model: ModelFile, network: Network, settings: ModelSettings, options: LoadOptions, kernels: UserKernels | None
) -> _Analysis:
    if not model.is_onnx:
        if not isinstance(network, Declaring):
            return _Analysis(Proof(False, f"only ONNX graphs can be analysed, and this is a {model.format} file"))
        apart = network.keeps_rows_apart
        reason = f"the model {'declares' if apart else 'does not declare'} that it keeps rows apart"
        return _Analysis(Proof(apart, reason))
    rewritten = kernels.graph if kernels and isinstance(network, PartitionedNetwork) else None
    key = (model.digest, options.save_tensors, settings.batching)
    if rewritten is None and (known := _ANALYSES.recall(options.cache, key)):
        return known
    # Imported here because onnx-ir is large, and a worker that only serves never needs it.
    from corepin.graph.indices import index_bounds
    from corepin.graph.load import load_graph

    try:
        graph = load_graph(model) if rewritten is None else rewritten
    except Exception as error:
        reason = f"its graph could not be analysed ({type(error).__name__})"
        return _Analysis(Proof(False, reason))
    proof = prove(graph, options.save_tensors, settings.batching)
    found = _Analysis(proof, index_bounds(graph.graph), len(graph.graph))
    if rewritten is None:
        _ANALYSES.keep(options.cache, key, found)
    return found


def _answered(runner: Runner, signature: Signature, trying: list[Inputs]) -> list[Case]:
    cases: list[Case] = []
    start = time.process_time()
    for inputs in trying:
        if len(cases) >= 6 and time.process_time() - start > _CASE_SECONDS:
            break
        try:
            cases.append(Case(inputs, runner(inputs, signature.output_names)))
        except CorepinError:
            continue
    return cases


def _row_shapes(inputs: Inputs) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in inputs.values()]
