"""Brings what is served into line with the repository, one model at a time and never through a gap."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from corepin.engines import get_engine
from corepin.errors import ConfigError, CorepinError, LoadError
from corepin.schedule import EngineName
from corepin.settings import DEFAULT_SCHEDULE
from corepin_server.errors import NotFoundError, UnavailableError
from corepin_server.ipc.contract import Generation, IndexRow, ModelInfo
from corepin_server.repository import ModelEntry, ModelVersion
from corepin_server.supervisor import policy
from corepin_server.supervisor.context import Context
from corepin_server.supervisor.session_host import Loaded
from corepin_server.supervisor.sessions import Sessions

log = logging.getLogger("corepin")
_generations = itertools.count(1)


@dataclass
class ModelState:
    serving: dict[int, Loaded] = field(default_factory=dict)
    loading: set[int] = field(default_factory=set)
    failed: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The fingerprint that failed, and why."""
    unloaded: set[int] = field(default_factory=set)
    problem: str | None = None
    reported: str = ""
    """The digest of the config.pbtxt whose ignored settings were last logged."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def fingerprints(self) -> dict[int, str]:
        return {version: each.generation.source.fingerprint for version, each in self.serving.items()}

    @property
    def trouble(self) -> str | None:
        return self.problem or "; ".join(reason for _, reason in self.failed.values()) or None

    def is_current(self, entry: ModelEntry | None) -> bool:
        failed = {version: fingerprint for version, (fingerprint, _) in self.failed.items()}
        return (
            self.problem == (entry and entry.problem)
            and failed.keys() <= {each.version for each in (entry.versions if entry else ())}
            and not policy.to_load(entry, self.fingerprints, failed)
            and not policy.to_unload(entry, self.fingerprints)
        )

    def info(self, name: str) -> ModelInfo:
        refusal: CorepinError = NotFoundError(f'model "{name}" has been unloaded')
        if self.loading:
            refusal = UnavailableError(f'model "{name}" is still loading')
        elif self.trouble:
            refusal = NotFoundError(f'model "{name}" could not be loaded: {self.trouble}')
        return ModelInfo({version: each.generation for version, each in self.serving.items()}, refusal)

    def index(self, name: str, broken: Mapping[int, str]) -> list[IndexRow]:
        rows = dict.fromkeys(self.unloaded, ("UNAVAILABLE", "unloaded"))
        rows |= {version: ("UNAVAILABLE", reason) for version, (_, reason) in self.failed.items()}
        rows |= dict.fromkeys(self.loading, ("LOADING", ""))
        for version in self.serving:
            stale = self.problem or (self.failed[version][1] if version in self.failed else "")
            rows[version] = ("READY", stale and f"still serving the earlier files: {stale}")
        rows |= {version: ("UNAVAILABLE", reason) for version, reason in broken.items()}
        if not self.serving and self.problem:
            return [IndexRow(name, "", "UNAVAILABLE", self.problem)]
        return [IndexRow(name, str(version), *rows[version]) for version in sorted(rows)] or [IndexRow(name)]


class Lifecycle:
    def __init__(self, context: Context, sessions: Sessions) -> None:
        self.models: dict[str, ModelState] = {}
        self.generations: dict[int, Loaded] = {}
        """Those that front ends may route to."""
        self.quiet = True
        """At start-up the outcome is reported as a whole."""
        self._context, self._sessions = context, sessions

    async def apply(self, name: str, entry: ModelEntry | None, *, retry: bool = False) -> str | None:
        """Serve `entry`, or nothing. Returns when replaced versions have drained, with what failed, if anything."""
        state = self.models.setdefault(name, ModelState())
        async with state.lock:
            wanted = {each.version for each in entry.versions} if entry else set()
            state.failed = {} if retry else {v: failure for v, failure in state.failed.items() if v in wanted}
            problem = entry.problem if entry else None
            if problem and problem != state.problem and not self.quiet:
                log.error('model "%s" cannot be loaded: %s', name, problem, extra={"model": name})
            state.problem = problem
            failed = {version: fingerprint for version, (fingerprint, _) in state.failed.items()}
            broken = self._failed_on_first_use(state) if retry else {}
            loads = policy.to_load(
                entry, {v: mark for v, mark in state.fingerprints.items() if v not in broken}, failed
            )
            state.loading = {source.version for source in loads}
            await self._publish(name)
            # Under a budget a model loads on first use, but it must prove itself to replace one or to answer a load.
            now = self._context.options.memory_budget is None or retry or bool(state.serving)
            outcomes = await asyncio.gather(*(self._load(state, source, now) for source in loads))
            fresh = {each.generation.source.version: each for each in outcomes if each is not None}
            leaving = [state.serving[version] for version in fresh if version in state.serving]
            state.serving |= fresh
            state.loading = set()
            self.generations |= {each.generation.id: each for each in fresh.values()}
            gone = policy.to_unload(entry, state.fingerprints)
            leaving += [state.serving.pop(version) for version in gone]
            state.unloaded = set(gone) or state.unloaded - fresh.keys()
            await self._publish(name)
            for each in leaving:
                del self.generations[each.generation.id]
            await asyncio.gather(*map(self._sessions.close_all_of, leaving))
            if not self.quiet:
                for event, versions in (("now serves", fresh), ("no longer serves", gone)):
                    for version in versions:
                        log.info('model "%s" %s version %d', name, event, version, extra={"model": name})
            return state.trouble

    async def forget(self, name: str) -> None:
        await self.apply(name, None)
        if (state := self.models.get(name)) and not state.lock.locked():
            del self.models[name]
            await self._context.tell(lambda front_end: front_end.publish(name, None))

    def index(self, name: str) -> list[IndexRow]:
        state = self.models.get(name, ModelState())
        return state.index(name, self._failed_on_first_use(state))

    def failures(self) -> set[tuple[str, str]]:
        """By model and version. The version is empty where the fault is the whole model's."""
        return {(name, "") for name, state in self.models.items() if state.problem} | {
            (name, str(version))
            for name, state in self.models.items()
            for version in (*state.failed, *self._failed_on_first_use(state))
        }

    def _failed_on_first_use(self, state: ModelState) -> dict[int, str]:
        """Such a version stays routable, so that a later request tries it again."""
        return {
            host.source.version: str(host.problem)
            for host in self._sessions.hosts.values()
            if host.problem and host.name == DEFAULT_SCHEDULE and state.serving.get(host.source.version) is host.loaded
        }

    async def _publish(self, name: str) -> None:
        info = self.models[name].info(name)
        await self._context.tell(lambda front_end: front_end.publish(name, info))

    async def _load(self, state: ModelState, source: ModelVersion, now: bool) -> Loaded | None:
        loaded = Loaded(Generation(next(_generations), self._with_default_engine(source)))
        try:
            self._check(source)
            if now:
                await self._open_named_sessions(loaded)
        except CorepinError as error:
            state.failed[source.version] = (source.fingerprint, str(error))
            if not self.quiet:
                about = {"model": source.name}
                log.error(
                    'version %d of model "%s" cannot be loaded: %s', source.version, source.name, error, extra=about
                )
            await self._sessions.close_all_of(loaded)
            return None
        state.failed.pop(source.version, None)
        triton = source.triton
        if triton and triton.ignored and triton.digest != state.reported:
            state.reported = triton.digest
            log.info("%s: ignoring what only tunes Triton: %s", triton.path, ", ".join(triton.ignored))
        return loaded

    def _check(self, source: ModelVersion) -> None:
        if source.problem:
            raise LoadError(source.problem)
        source.check_code_allowed(self._context.options.allow_remote_code)

    async def _open_named_sessions(self, loaded: Loaded) -> None:
        source = loaded.generation.source
        schedules = source.settings.schedules
        await self._sessions.open(loaded, schedules[DEFAULT_SCHEDULE])
        for name, schedule in schedules.items():
            try:
                await self._sessions.open(loaded, schedule)
            except ConfigError as error:
                raise ConfigError(f'schedule "{name}": {error}') from None
            except LoadError as error:
                # A device that this machine lacks should not cost the model its other schedules.
                log.error('schedule "%s" of model "%s" cannot serve: %s', name, source.name, error)

    def _with_default_engine(self, source: ModelVersion) -> ModelVersion:
        engine = self._context.options.engine
        if engine is EngineName.AUTO or source.path.suffix.lower() not in get_engine(engine).formats:
            return source
        schedules = {
            name: schedule.with_engine(engine) if schedule.engine is EngineName.AUTO else schedule
            for name, schedule in source.settings.schedules.items()
        }
        return replace(source, settings=replace(source.settings, schedules=schedules))
