"""A front end's table of models, and the way from a decoded request to its session's queue."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from time import monotonic
from typing import Any

from corepin.errors import InvalidInputError, quote
from corepin.running.target import Target
from corepin.schedule import ScheduleConfig
from corepin.settings import DEFAULT_SCHEDULE
from corepin_server.errors import DeadlineError, NotFoundError, SessionGoneError
from corepin_server.front.queue import SessionQueue, Surroundings
from corepin_server.ipc.contract import Activity, Control, Generation, ModelInfo, SessionInfo, SessionKey
from corepin_server.options import ServeOptions
from corepin_server.protocol.parameters import SCHEDULE_PARAMETERS, choose_schedule
from corepin_server.protocol.request import InferRequest, whole_number
from corepin_server.telemetry.stats import UNKNOWN_MODEL, ModelLabels, ModelStats

_KEEP_STATS_SECONDS = 300.0
_LONGEST_TIMEOUT_SECONDS = 86400.0
_ALL_QUEUES_TO_ONE = 4


class Served:
    """One model version in the table."""

    def __init__(self, generation: Generation, stats: ModelStats) -> None:
        self.generation, self.stats = generation, stats
        self.name, self.version = generation.labels
        self.schedules = generation.source.settings.schedules
        self.default_queue: SessionQueue | None = None
        self.chosen: dict[object, ScheduleConfig] = {}


class Router:
    def __init__(self, control: Control, options: ServeOptions) -> None:
        self.control, self.options = control, options
        self.ready = False
        self.models: dict[str, ModelInfo] = {}
        self._served: dict[tuple[str, str], Served] = {}
        """By name and version; the empty version is the latest."""
        self._queues: dict[SessionKey, SessionQueue] = {}
        self._draining: set[SessionQueue] = set()
        self._stats = {UNKNOWN_MODEL: ModelStats()}
        spare_bytes = _ALL_QUEUES_TO_ONE * options.max_queue_bytes
        self._shared = Surroundings(control, options, self.submit, self._forget, spare_bytes)

    def find(self, name: str, version: str = "") -> Served:
        if served := self._served.get((name, version)):
            return served
        model = self.models.get(name)
        if model is None:
            raise NotFoundError(f"no model named {quote(name)} is loaded")
        if model.refusal is not None and not model.versions:
            raise type(model.refusal)(str(model.refusal))
        versions = ", ".join(map(str, sorted(model.versions)))
        raise NotFoundError(f'model "{name}" has no version {quote(version)}; it has {versions}')

    def submit(self, request: InferRequest) -> None:
        """Never raises: whatever happens, the request is answered."""
        try:
            served = self._locate(request)
            if request.parameters:
                self._apply_parameters(request, served, request.parameters).submit(request)
            else:
                (served.default_queue or self._default_queue(served)).submit(request)
        except Exception as error:
            request.fail(error)

    def refuse(self, request: InferRequest, error: Exception) -> None:
        """Ends a request at whatever stage it is. If it is invalid and its model unknown too, that is the answer."""
        try:
            if request.queue is None:
                self._locate(request)
        except Exception as missing:
            error = missing if request.model and isinstance(error, InvalidInputError) else error
        request.fail(error)

    def check_room(self, name: str, version: str, size: int) -> None:
        """Lets a front end refuse a request before it spends anything on it, unless it may name another schedule."""
        served = self._served.get((name, version)) or self.find(name, version)
        if served.default_queue is not None and len(served.schedules) == 1:
            served.default_queue.check_room(size)

    async def session(self, name: str, version: str) -> SessionInfo:
        """The default session, loaded if need be."""
        while True:
            try:
                return await asyncio.shield(self._default_queue(self.find(name, version)).opened)
            except SessionGoneError:
                continue

    def _locate(self, request: InferRequest) -> Served:
        served = self._served.get((request.model, request.version))
        if served is None:
            request.stats, request.served_version = self._stats[UNKNOWN_MODEL], ""
            served = self.find(request.model, request.version)
        request.stats, request.served_version = served.stats, served.version
        return served

    def _apply_parameters(self, request: InferRequest, served: Served, parameters: Mapping[str, Any]) -> SessionQueue:
        if "priority" in parameters:
            request.priority = whole_number("priority", parameters["priority"]) or request.priority
        microseconds = whole_number("timeout", parameters["timeout"]) if "timeout" in parameters else 0
        if microseconds and request.timer is None:
            left = min(microseconds / 1e6, _LONGEST_TIMEOUT_SECONDS) - (monotonic() - request.arrived)
            late = DeadlineError(f"the request's timeout of {microseconds} microseconds has passed")
            if left <= 0:
                raise late
            request.timer = asyncio.get_running_loop().call_later(left, request.fail, late)
        if SCHEDULE_PARAMETERS.isdisjoint(parameters):
            return served.default_queue or self._default_queue(served)
        wording = repr([item for item in parameters.items() if item[0] in SCHEDULE_PARAMETERS])
        schedule = served.chosen.get(wording)
        if schedule is None:
            schedule = choose_schedule(served.name, served.schedules, parameters, self.options.request_overrides)
            if len(served.chosen) < 256 and len(wording) < 512:
                served.chosen[wording] = schedule
        return self._queue(served, schedule)

    def _default_queue(self, served: Served) -> SessionQueue:
        served.default_queue = self._queue(served, served.schedules[DEFAULT_SCHEDULE])
        return served.default_queue

    def _queue(self, served: Served, schedule: ScheduleConfig) -> SessionQueue:
        key = SessionKey(served.generation.id, schedule)
        queue = self._queues.get(key)
        if queue is None:
            queue = self._queues[key] = SessionQueue(key, served.generation, served.stats, self._shared)
        return queue

    def _forget(self, queue: SessionQueue) -> None:
        if self._queues.get(queue.key) is queue:
            del self._queues[queue.key]
        for served in self._served.values():
            if served.default_queue is queue:
                served.default_queue = None

    def _queues_of(self, session: int) -> list[SessionQueue]:
        return [queue for queue in (*self._queues.values(), *self._draining) if queue.info and queue.info.id == session]

    async def publish(self, name: str, model: ModelInfo | None) -> None:
        old = {key: self._served.pop(key) for key in list(self._served) if key[0] == name}
        self.models.pop(name, None)
        if model is not None:
            self.models[name] = model
            for _, generation in sorted(model.versions.items()):
                served = old.get(generation.labels)
                if served is None or served.generation.id != generation.id:
                    served = Served(generation, self._stats.setdefault(generation.labels, ModelStats()))
                self._served[generation.labels] = self._served[name, ""] = served
        for labels in old.keys() - self._served.keys():
            # Late enough for a last scrape to see the final counts.
            asyncio.get_running_loop().call_later(_KEEP_STATS_SECONDS, self._drop_stats, labels)

    def _drop_stats(self, labels: ModelLabels) -> None:
        if labels not in self._served:
            self._stats.pop(labels, None)

    async def set_ready(self, ready: bool) -> None:
        self.ready = ready

    async def retire(self, session: int) -> None:
        for queue in self._queues_of(session):
            self._draining.add(queue)
            await queue.drain()
            self._draining.discard(queue)

    async def reconnect(self, session: int, target: Target) -> None:
        for queue in self._queues_of(session):
            for outlet in queue.dispatcher.outlets if queue.dispatcher else ():
                if outlet.target == target:
                    await outlet.reconnect()

    async def activity(self) -> dict[int, Activity]:
        return {queue.info.id: queue.activity() for queue in (*self._draining, *self._queues.values()) if queue.info}

    async def stats(self) -> dict[ModelLabels, ModelStats]:
        return self._stats
