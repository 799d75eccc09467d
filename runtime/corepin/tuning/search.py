"""The order in which candidates are tried. Every engine runs in a child process, one at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from corepin.cache import Cache
from corepin.cpu import Machine, cpu_identity
from corepin.engines import LoadOptions, get_engine
from corepin.errors import ConfigError, CorepinError, LoadError
from corepin.graph.onnx_file import declared_signature
from corepin.model import ONNX, ModelFile
from corepin.planning.devices import all_backends, why_unavailable
from corepin.planning.probe import Depth, probe_model
from corepin.planning.samples import load_samples
from corepin.process import call_isolated
from corepin.running.batch import BatchPlan
from corepin.running.target import reference_target
from corepin.schedule import EngineName, ForwardType, ScheduleConfig
from corepin.settings import DEFAULT_SCHEDULE, SAMPLES_FILE, ModelSettings
from corepin.tuning import choice
from corepin.tuning.accuracy import Answers, compare
from corepin.tuning.choice import Limits, Result, Variant, Weights
from corepin.tuning.quantize import quantize
from corepin.tuning.samples import save_samples, split_samples, spread
from corepin.tuning.timing import Setup, Sweep, answer_and_time

REFERENCE = Variant(EngineName.ONNXRUNTIME)
STEP_TIMEOUT = 3600.0
_MAX_BATCH = 128
_VERIFYING_SAMPLES = 16


@dataclass(frozen=True)
class Task:
    model: ModelFile
    settings: ModelSettings
    """Has a `default` schedule, which is the one that is tuned."""
    samples: Path
    limits: Limits
    machine: Machine
    seconds: float
    """How long each setting is timed."""

    @property
    def schedule(self) -> ScheduleConfig:
        return self.settings.schedules[DEFAULT_SCHEDULE]


@dataclass
class Search:
    calibrated_on: int
    checked_on: int
    samples: Path
    """Some of those that were checked on, for the daemon to verify with."""
    files: dict[Weights, tuple[ModelFile, BatchPlan]] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """Why, by what."""


def search(task: Task, scratch: Path, progress: Callable[[str], None]) -> Search:
    """The files that it makes are in `scratch`. Raises ConfigError or LoadError where the model cannot be tuned."""
    if not task.model.is_onnx:
        raise LoadError(f"{task.model.path} is not an ONNX model, and only those can be tuned; give the {ONNX} file")
    if task.schedule.delegates:
        raise ConfigError("the default schedule has delegates, which cannot be tuned; move them to a named schedule")
    return _Searcher(task, scratch, progress).run()


class _Searcher:
    def __init__(self, task: Task, scratch: Path, progress: Callable[[str], None]) -> None:
        self._task, self._scratch, self._progress = task, scratch, progress
        signature = declared_signature(task.model, ())
        self._calibrating, self._checking = split_samples(task.samples, load_samples(task.samples, signature))
        self._found = Search(len(self._calibrating), len(self._checking), scratch / SAMPLES_FILE)
        save_samples(self._found.samples, spread(self._checking, _VERIFYING_SAMPLES), signature)
        self._cache = Cache(scratch / "cache")
        self._references: dict[Weights, Answers] = {}

    def run(self) -> Search:
        task, found = self._task, self._found
        self._progress("checking the model on the samples")
        engines, half_floats = _cpu_engines(), choice.half_float_engines(cpu_identity())
        try:
            self._probe(Weights.ORIGINAL, task.model)
            self._measure(REFERENCE)
        except CorepinError as error:
            reason = str(error).replace(f"the first sample in {found.samples}", "a sample")
            raise ConfigError(f"cannot run {task.model.path.name} on {task.samples}: {reason}") from None
        if not half_floats:
            found.left_out["16-bit floats"] = "this CPU has no instructions for them"
        for variant in choice.variants(engines, Weights.ORIGINAL, half_floats):
            if variant != REFERENCE:
                self._try(variant)
        self._try_quantized(Weights.INT8, choice.variants(engines, Weights.INT8, half_floats))
        if retries := choice.worth_quantizing_partly(found.results, task.limits):
            self._try_quantized(Weights.PARTLY_INT8, retries)
        cores = min(task.schedule.reserved_cores or task.machine.budget, task.machine.budget)
        for contender in choice.contenders(found.results, task.limits):
            self._try_threads(contender, choice.thread_counts(cores))
        return found

    def _probe(self, weights: Weights, model: ModelFile) -> None:
        task = self._task
        settings = replace(task.settings, verification=replace(task.settings.verification, samples=self._found.samples))
        options = LoadOptions(save_tensors=task.schedule.save_tensors, cache=self._cache)
        reference = reference_target(model, task.schedule)
        findings = call_isolated(probe_model, model, reference, settings, options, Depth.BATCHING, timeout=STEP_TIMEOUT)
        self._found.files[weights] = model, findings.batching

    def _try_quantized(self, weights: Weights, variants: Sequence[Variant]) -> None:
        schedules = self._task.settings.schedules.values()
        if any(each.delegates for each in schedules):
            self._found.left_out[weights] = "a schedule has delegates, which are written for the original graph"
            return
        self._progress(f"calibrating {weights} on {len(self._calibrating)} samples")
        destination = self._scratch / f"{weights.name.lower()}{ONNX}"
        how = weights is Weights.PARTLY_INT8, any(each.save_tensors for each in schedules)
        try:
            model = call_isolated(
                quantize, self._task.model, self._calibrating, destination, *how, timeout=STEP_TIMEOUT
            )
            self._probe(weights, model)
            self._measure(reference := replace(REFERENCE, weights=weights))
        except CorepinError as error:
            self._found.left_out[weights] = str(error)
            return
        for variant in variants:
            if variant != reference:
                self._try(variant)

    def _try(self, variant: Variant) -> None:
        try:
            self._measure(variant)
        except CorepinError as error:
            self._found.left_out[str(variant)] = str(error)

    def _measure(self, variant: Variant) -> None:
        """A file's first variant must be onnxruntime, whose answers the others are verified against."""
        self._progress(f"timing {variant}")
        answers, speeds = self._run(variant, threads=1, answer=True)
        drift = compare(self._references.setdefault(variant.weights, answers), answers).worst
        accuracy = compare(self._references[Weights.ORIGINAL], answers)
        if math.isinf(accuracy.worst):
            raise LoadError("it changes a shape, a NaN or an infinity")
        if drift > choice.MAX_DRIFT:
            raise LoadError(f"it differs from onnxruntime on the same file by {drift:.2g}, too much to verify")
        self._found.results += [Result(variant, accuracy, drift, speed) for speed in speeds]

    def _try_threads(self, result: Result, counts: Sequence[int]) -> None:
        limits = self._task.limits
        for threads in counts:
            self._progress(f"timing {result.variant} with {threads} threads a lane")
            try:
                tried = [replace(result, speed=each) for each in self._run(result.variant, threads, answer=False)[1]]
            except CorepinError as error:
                self._found.left_out[f"{result.variant} with {threads} threads"] = str(error)
                return
            self._found.results += tried
            best = choice.best_of([each for each in self._found.results if each.variant == result.variant], limits)
            if best not in tried and limits.p99_ms is None:
                return

    def _run(self, variant: Variant, threads: int, answer: bool) -> tuple[Answers, list[choice.Speed]]:
        task = self._task
        model, _ = self._found.files[variant.weights]
        schedule = variant.schedule(task.schedule).with_changes(num_threads=threads, lanes=None)
        batches = self._found.files[Weights.ORIGINAL][1].enabled
        max_batch = (task.settings.batching.max_batch_size or _MAX_BATCH) if batches else 1
        setup = Setup(model, schedule, task.machine, self._cache)
        sweep = Sweep(max_batch, task.seconds, task.limits.p99_ms)
        return call_isolated(answer_and_time, setup, self._checking, sweep, answer, timeout=STEP_TIMEOUT)


def _cpu_engines() -> list[EngineName]:
    readers = [each for each in all_backends() if ONNX in get_engine(each.engine).formats]
    absent = why_unavailable(each for each in readers if each.type is ForwardType.CPU)
    return [backend.engine for backend, reason in absent.items() if reason is None]
