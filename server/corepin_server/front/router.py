"""A front end's table of models, and the way from a decoded request to its session."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from time import monotonic
from typing import Any

from corepin.errors import InvalidInputError, quote
from corepin.running.target import Target
from corepin.schedule import ScheduleConfig
from corepin.settings import DEFAULT_SCHEDULE
from corepin_server.errors import DeadlineError, NotFoundError, SessionGoneError, visible
from corepin_server.front.admission import Admission, Spare
from corepin_server.front.scheduler import Scheduler
from corepin_server.ipc.contract import Activity, Control, Generation, ModelInfo, SessionInfo, SessionKey
from corepin_server.options import ServeOptions
from corepin_server.protocol.parameters import SCHEDULE_PARAMETERS, choose_schedule
from corepin_server.protocol.request import InferRequest, whole_number
from corepin_server.tasks import spawn
from corepin_server.telemetry.stats import UNKNOWN_MODEL, ModelLabels, ModelStats

_KEEP_STATS_SECONDS = 300.0
_LONGEST_TIMEOUT_SECONDS = 86400.0
_ALL_QUEUES_TO_ONE = 4
_MOST_ALIASES = 1024


class Route:
    """Where a model's name and version lead."""

    def __init__(self, generation: Generation, stats: ModelStats) -> None:
        self.generation, self.stats = generation, stats
        self.name, self.version = generation.labels
        self.schedules = generation.source.settings.schedules
        self.default: Admission | None = None
        self.chosen: dict[object, ScheduleConfig] = {}


class Router:
    def __init__(self, control: Control, options: ServeOptions) -> None:
        self.control, self.options = control, options
        self.ready = False
        self.models: dict[str, ModelInfo] = {}
        self._routes: dict[tuple[str, str], Route] = {}
        """By name and version; the empty version is the latest."""
        self._admissions: dict[SessionKey, Admission] = {}
        self._aliases: dict[SessionKey, Admission] = {}
        """Keys for which the supervisor gave a session that is already open under another."""
        self._draining: set[Admission] = set()
        self._stats = {UNKNOWN_MODEL: ModelStats()}
        self._spare = Spare(_ALL_QUEUES_TO_ONE * options.max_queue_bytes)

    def find(self, name: str, version: str = "") -> Route:
        if route := self._routes.get((name, version)):
            return route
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
            route = self._locate(request)
            if request.parameters:
                self._apply_parameters(request, route, request.parameters).submit(request)
            else:
                (route.default or self._default(route)).submit(request)
        except Exception as error:
            request.fail(error)

    def refuse(self, request: InferRequest, error: Exception) -> None:
        """Ends a request at whatever stage it is. If it is invalid and its model unknown too, that is the answer."""
        try:
            if request.holder is None:
                self._locate(request)
            else:
                request.holder.withdraw(request)
        except Exception as missing:
            error = missing if request.model and isinstance(error, InvalidInputError) else error
        request.fail(error)

    def check_room(self, name: str, version: str, size: int) -> None:
        """Lets a front end refuse a request before it spends anything on it, unless it may name another schedule."""
        route = self._routes.get((name, version)) or self.find(name, version)
        if route.default is not None and len(route.schedules) == 1:
            route.default.check_room(size)

    async def session(self, name: str, version: str) -> SessionInfo:
        """The default session, loaded if need be."""
        while True:
            if session := await asyncio.shield(self._default(self.find(name, version)).opening):
                return session

    def _locate(self, request: InferRequest) -> Route:
        route = self._routes.get((request.model, request.version))
        if route is None:
            request.stats, request.served_version = self._stats[UNKNOWN_MODEL], ""
            route = self.find(request.model, request.version)
        request.stats, request.served_version = route.stats, route.version
        return route

    def _apply_parameters(self, request: InferRequest, route: Route, parameters: Mapping[str, Any]) -> Admission:
        if "priority" in parameters:
            request.priority = whole_number("priority", parameters["priority"]) or request.priority
        microseconds = whole_number("timeout", parameters["timeout"]) if "timeout" in parameters else 0
        if microseconds and request.timer is None:
            left = min(microseconds / 1e6, _LONGEST_TIMEOUT_SECONDS) - (monotonic() - request.arrived)
            late = DeadlineError(f"the request's timeout of {microseconds} microseconds has passed")
            if left <= 0:
                raise late
            request.timer = asyncio.get_running_loop().call_later(left, self.refuse, request, late)
        if SCHEDULE_PARAMETERS.isdisjoint(parameters):
            return route.default or self._default(route)
        wording = repr([item for item in parameters.items() if item[0] in SCHEDULE_PARAMETERS])
        schedule = route.chosen.get(wording)
        if schedule is None:
            schedule = choose_schedule(route.name, route.schedules, parameters, self.options.request_overrides)
            if len(route.chosen) < 256 and len(wording) < 512:
                route.chosen[wording] = schedule
        return self._admission(route, schedule)

    def _default(self, route: Route) -> Admission:
        route.default = self._admission(route, route.schedules[DEFAULT_SCHEDULE])
        return route.default

    def _admission(self, route: Route, schedule: ScheduleConfig) -> Admission:
        key = SessionKey(route.generation.id, schedule)
        if key in self._aliases:
            return self._aliases[key]
        if key not in self._admissions:
            triton = route.generation.source.triton
            admission = Admission(route.name, triton.max_batch_size if triton else 0, self.options, self._spare)
            admission.opening = spawn(self._open(key, route, admission))
            self._admissions[key] = admission
        return self._admissions[key]

    async def _open(self, key: SessionKey, route: Route, admission: Admission) -> SessionInfo | None:
        """None if the session went meanwhile."""
        try:
            session = await self.control.open_session(key)
            if self._join_twin(key, admission, session):
                return session
            scheduler = Scheduler(route.name, session, self.control, route.stats, self.options.run_timeout)
            admission.open(scheduler)
        except SessionGoneError:
            self._reroute(admission, admission.take_early())
            return None
        except Exception as problem:
            self._forget(admission)
            error = visible(problem, f'opening model "{route.name}"')
            for request in admission.take_early():
                request.fail(error)
            raise error from None
        spawn(self._reroute_stranded(admission, scheduler))
        return session

    def _join_twin(self, key: SessionKey, admission: Admission, session: SessionInfo) -> bool:
        """Schedules that run alike share a session, which must have one queue, however many a client makes up."""
        for twin in self._admissions.values():
            if twin.scheduler and twin.scheduler.session.id == session.id:
                if len(self._aliases) >= _MOST_ALIASES:
                    self._aliases.clear()
                self._aliases[key] = twin
                self._reroute(admission, admission.take_early())
                return True
        return False

    async def _reroute_stranded(self, admission: Admission, scheduler: Scheduler) -> None:
        while (stranded := await scheduler.stranded.get()) is not None:
            self._reroute(admission, stranded)

    def _reroute(self, admission: Admission, requests: list[InferRequest]) -> None:
        self._forget(admission)
        spawn(admission.drain())
        for request in requests:
            if not request.done:
                admission.release(request)
                request.detour = None
                self.submit(request)

    def _forget(self, admission: Admission) -> None:
        """The next request for its session opens it afresh."""
        self._admissions = {key: each for key, each in self._admissions.items() if each is not admission}
        self._aliases = {key: each for key, each in self._aliases.items() if each is not admission}
        for route in self._routes.values():
            if route.default is admission:
                route.default = None

    def _opened(self) -> list[tuple[Admission, Scheduler]]:
        return [(each, each.scheduler) for each in (*self._draining, *self._admissions.values()) if each.scheduler]

    async def publish(self, name: str, model: ModelInfo | None) -> None:
        old = {key: self._routes.pop(key) for key in list(self._routes) if key[0] == name}
        self.models.pop(name, None)
        if model is not None:
            self.models[name] = model
            for _, generation in sorted(model.versions.items()):
                route = old.get(generation.labels)
                if route is None or route.generation.id != generation.id:
                    route = Route(generation, self._stats.setdefault(generation.labels, ModelStats()))
                self._routes[generation.labels] = self._routes[name, ""] = route
        for labels in old.keys() - self._routes.keys():
            # Late enough for a last scrape to see the final counts.
            asyncio.get_running_loop().call_later(_KEEP_STATS_SECONDS, self._drop_stats, labels)

    def _drop_stats(self, labels: ModelLabels) -> None:
        if labels not in self._routes:
            self._stats.pop(labels, None)

    async def set_ready(self, ready: bool) -> None:
        self.ready = ready

    async def retire(self, session: int) -> None:
        for admission, scheduler in self._opened():
            if scheduler.session.id == session:
                self._forget(admission)
                self._draining.add(admission)
                await admission.drain()
                self._draining.discard(admission)

    async def reconnect(self, session: int, target: Target) -> None:
        for _, scheduler in self._opened():
            if scheduler.session.id == session:
                await scheduler.reconnect(target)

    async def activity(self) -> dict[int, Activity]:
        return {scheduler.session.id: admission.activity() for admission, scheduler in self._opened()}

    async def stats(self) -> dict[ModelLabels, ModelStats]:
        return self._stats
