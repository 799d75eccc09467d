"""A model loaded in the caller's process."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import numpy.typing as npt

from corepin.cache import Cache
from corepin.cpu import detect_machine, fit_lanes, place
from corepin.datatype import Array, DataType
from corepin.engines import Runner
from corepin.errors import ConfigError, CorepinError, InvalidInputError
from corepin.model import open_model
from corepin.planning.planner import make_plan, settle_plan
from corepin.running.fallback import Detour, Fallback, log_fallback
from corepin.running.lanes import Lanes
from corepin.running.target import Target
from corepin.schedule import MSConfig, ScheduleConfig
from corepin.settings import SAMPLES_FILE, ModelSettings, Verification
from corepin.tensor import Tensor

_RACE_SECONDS = 30.0
"""For each 100 MB. The caller waits for it."""


@dataclass(frozen=True)
class Answer:
    outputs: dict[str, Array]
    backend: str
    fallback_reason: str | None


class Session:
    """Safe to share between threads. Runs happen on the calling thread, whose affinity is never changed."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        config: ScheduleConfig | MSConfig | None = None,
        *,
        settings: ModelSettings | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(config, ScheduleConfig | MSConfig | None):
            raise ConfigError(f"config is a {type(config).__name__}; give a ScheduleConfig or an MSConfig")
        self.config = config.to_schedule() if isinstance(config, MSConfig) else config or ScheduleConfig()
        self._model = open_model(path)
        self._name = self._model.path.stem
        self._cache = Cache(Path(cache_dir)) if cache_dir else Cache()
        if settings is None:
            samples = self._model.path.with_name(SAMPLES_FILE)
            settings = ModelSettings(verification=Verification(samples=samples if samples.is_file() else None))
        plan = make_plan(self._model, self.config, settings, self._cache)
        self.plan = plan = settle_plan(plan, self._model, self.config, settings, self._cache, _RACE_SECONDS)
        self.signature = plan.signature
        if plan.fallback_reason:
            log_fallback(self._name, plan.primaries[0], plan.fallback_reason)
        machine = detect_machine()
        demand = fit_lanes(machine, self.config, plan.useful_threads(machine.budget))
        self._placement, self._threads = place(machine, {0: demand}, {})[0], demand.num_threads
        self._fallback = Fallback(self._name, plan)
        self._loading = threading.Lock()
        self._loaded: dict[Target, _Runners] = {}
        self._checked: set[object] = set()
        self._closed = False
        self._primary, self._backend = plan.primaries[0], str(plan.primaries[0])
        self._primary_runners: _Runners | None = None
        try:
            self._primary_runners = self._runners(self._primary)
        except CorepinError as error:
            if isinstance(detour := self._fallback.after(self._primary, error), CorepinError):
                raise
            self._runners(detour.target)

    @property
    def backend(self) -> str:
        """The backend that serves when nothing goes wrong, such as `openvino/cpu`."""
        return self._backend

    @property
    def fallback_reason(self) -> str | None:
        """Why that is not the backend that the schedule asked for."""
        return self.plan.fallback_reason

    def run(self, inputs: Mapping[str, npt.ArrayLike], outputs: Sequence[str] | None = None) -> dict[str, Array]:
        return self._run(inputs, outputs)[0]

    def infer(self, inputs: Mapping[str, npt.ArrayLike], outputs: Sequence[str] | None = None) -> Answer:
        """Like `run`, and also says which backend answered."""
        results, detour = self._run(inputs, outputs)
        if detour is None:
            return Answer(results, self._backend, self.fallback_reason)
        return Answer(results, str(detour.target), detour.reason)

    def close(self) -> None:
        self._closed, self._primary_runners = True, None
        self._loaded.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self, inputs: Mapping[str, npt.ArrayLike], outputs: Sequence[str] | None
    ) -> tuple[dict[str, Array], Detour | None]:
        arrays = self._checked_arrays(inputs)
        names = self.signature.select_outputs(self._name, outputs) if outputs else self.signature.output_names
        fallback = self._fallback
        detour = fallback.bypass() if fallback.failures else None
        while True:
            target = detour.target if detour else self._primary
            try:
                runners = (None if detour else self._primary_runners) or self._runners(target)
                results = runners.run(arrays, names)
            except CorepinError as error:
                step = fallback.after(target, error)
                if isinstance(step, CorepinError) or self._closed:
                    raise (step if isinstance(step, CorepinError) else error) from None
                detour = step
            else:
                if detour or fallback.failures:
                    fallback.answered(detour)
                return dict(zip(names, results, strict=True)), detour

    def _checked_arrays(self, inputs: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InvalidInputError(f"give the inputs as a dict with the keys {list(self.signature.input_names)}")
        arrays, form = {}, []
        for name, value in inputs.items():
            if type(value) is np.ndarray and value.dtype.kind in "fiub" and value.dtype.isnative:
                array = value if value.flags.c_contiguous else value.copy()
            else:
                array = (value if isinstance(value, Tensor) else Tensor(value)).numpy()
            arrays[name] = array
            form.append((name, array.dtype, array.shape))
        if (key := tuple(form)) not in self._checked:
            self.signature.check_inputs(self._name, [(name, DataType.of(dtype), shape) for name, dtype, shape in form])
            if len(self._checked) > 1024:
                self._checked.clear()
            self._checked.add(key)
        return arrays

    def _runners(self, target: Target) -> _Runners:
        with self._loading:
            if self._closed:
                raise CorepinError(f'the session of model "{self._name}" is closed')
            if target not in self._loaded:
                lanes = Lanes(self._model, target, self.config, self._placement, self._threads, self._cache, self.plan)
                self._loaded[target] = _Runners(lanes, len(self._placement.lanes))
            return self._loaded[target]


class _Runners:
    """One target's. A further lane opens only when callers overlap."""

    def __init__(self, lanes: Lanes, count: int) -> None:
        self._lanes, self._unopened = lanes, list(range(count - 1, 0, -1))
        self._opening = threading.Lock()
        self._idle: queue.SimpleQueue[Runner] = queue.SimpleQueue()
        self._idle.put(lanes.open(0))

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        if self._unopened and self._idle.empty():
            with self._opening:
                if self._unopened:
                    self._idle.put(self._lanes.open(self._unopened.pop()))
        runner = self._idle.get()
        try:
            return runner(inputs, outputs)
        finally:
            self._idle.put(runner)
