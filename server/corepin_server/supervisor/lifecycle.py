"""Brings what is served into line with the repository, one model at a time and never through a gap."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

from corepin.engines import get_engine
from corepin.errors import ConfigError, CorepinError, LoadError
from corepin.schedule import EngineName
from corepin.settings import DEFAULT_SCHEDULE
from corepin_server.errors import NotFoundError, OverloadedError, SessionGoneError, UnavailableError
from corepin_server.ipc.contract import Generation, IndexRow, ModelInfo, SessionInfo, SessionKey
from corepin_server.repository import ModelEntry, ModelVersion
from corepin_server.supervisor.context import Context, Failure, blames_the_model
from corepin_server.supervisor.session_host import Stock
from corepin_server.supervisor.sessions import Sessions
from corepin_server.tasks import spawn

Fingerprints = Mapping[int, str]
"""By version."""
_numbers = itertools.count(1)

log = logging.getLogger("corepin")


def wanted(entry: ModelEntry | None, serving: Fingerprints, failed: Fingerprints) -> list[int]:
    """The versions that the entry asks for, and a stand-in for each that fails: the newest that is left."""
    if entry is None:
        return []
    found = [each.version for each in entry.versions]
    spare = sorted({*(each.version for each in entry.older), *serving} - set(found))
    broken = {each.version for each in (*entry.versions, *entry.older) if failed.get(each.version) == each.fingerprint}
    for version in found:
        if version in broken and version not in serving and spare:
            found.append(spare.pop())
    return found


def to_load(entry: ModelEntry | None, serving: Fingerprints, failed: Fingerprints) -> list[ModelVersion]:
    """Those that are new or changed, but not one that has failed as it is."""
    numbers = wanted(entry, serving, failed)
    return [
        each
        for each in ((*entry.older, *entry.versions) if entry else ())
        if each.version in numbers and each.fingerprint not in (serving.get(each.version), failed.get(each.version))
    ]


def to_unload(entry: ModelEntry | None, serving: Fingerprints, failed: Fingerprints) -> list[int]:
    """A version leaves only when what replaces it works, or when the whole model was removed."""
    if entry is not None and (not entry.versions or to_load(entry, serving, failed)):
        return []
    numbers = wanted(entry, serving, failed)
    return [version for version in serving if version not in numbers]


@dataclass
class ModelState:
    entry: ModelEntry | None = None
    """What was last asked for."""
    serving: dict[int, Stock] = field(default_factory=dict)
    loading: dict[int, Stock] = field(default_factory=dict)
    failed: dict[int, tuple[ModelVersion, Failure]] = field(default_factory=dict)
    unloaded: set[int] = field(default_factory=set)
    retrying: bool = False
    reported: str = ""
    """The digest of the config.pbtxt whose ignored settings were last logged."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def problem(self) -> str | None:
        return self.entry.problem if self.entry else None

    @property
    def trouble(self) -> str | None:
        reasons = [str(failure) for _, failure in self.failed.values()]
        if reasons and self.entry:
            asked = {each.version for each in self.entry.versions}
            reasons += [f"version {version} serves instead" for version in self.serving if version not in asked]
        return self.problem or "; ".join(reasons) or None

    @property
    def can_answer(self) -> bool:
        """Whether as many versions serve as were asked for."""
        return self.entry is None or 0 < len(self.entry.versions) <= len(self.serving)

    @property
    def due(self) -> list[int]:
        """Failed versions to try again. What the scan found wrong would be wrong again."""
        return [version for version, (source, failure) in self.failed.items() if failure.is_due and not source.problem]

    def fingerprints(self, forgiven: Collection[int] = ()) -> tuple[dict[int, str], dict[int, str]]:
        """Of what works, and of what has failed."""
        return (
            {v: each.generation.source.fingerprint for v, each in self.serving.items() if each.withdrawal is None},
            {version: source.fingerprint for version, (source, _) in self.failed.items() if version not in forgiven},
        )

    def is_current(self, entry: ModelEntry) -> bool:
        serving, failed = self.fingerprints()
        return (
            self.problem == entry.problem
            and failed.keys() <= set(wanted(entry, serving, failed))
            and not to_load(entry, serving, failed)
            and not to_unload(entry, serving, failed)
        )

    def info(self, name: str) -> ModelInfo:
        refusal: CorepinError = NotFoundError(f'model "{name}" has been unloaded')
        if self.trouble:
            lasting = all(blames_the_model(failure.error) for _, failure in self.failed.values())
            kind = NotFoundError if lasting else UnavailableError
            refusal = kind(f'model "{name}" could not be loaded: {self.trouble}')
        if self.loading and not self.retrying:
            refusal = UnavailableError(f'model "{name}" is still loading')
        return ModelInfo({version: each.generation for version, each in self.serving.items()}, refusal)

    def index(self, name: str) -> list[IndexRow]:
        if not self.serving and self.problem:
            return [IndexRow(name, "", "UNAVAILABLE", self.problem)]
        reasons = {version: str(failure) for version, (_, failure) in self.failed.items()}
        rows = dict.fromkeys(self.unloaded, ("UNAVAILABLE", "unloaded"))
        rows |= {version: ("UNAVAILABLE", reason) for version, reason in reasons.items()}
        rows |= {version: ("LOADING", reasons.get(version, "") * self.retrying) for version in self.loading}
        for version in self.serving:
            stale = self.problem or reasons.get(version, "")
            rows[version] = ("READY", stale and f"still serving the earlier files: {stale}")
        return [IndexRow(name, str(version), *rows[version]) for version in sorted(rows)] or [IndexRow(name)]


class Lifecycle:
    def __init__(self, context: Context, sessions: Sessions) -> None:
        self.models: dict[str, ModelState] = {}
        self._generations: dict[int, Stock] = {}
        """Those that front ends may route to."""
        self._context, self._sessions = context, sessions

    async def apply(self, name: str, entry: ModelEntry | None, *, requested: bool = False) -> str | None:
        """Serve `entry`, or nothing. Returns when replaced versions have drained, with what failed, if anything."""
        state = self.models.setdefault(name, ModelState())
        async with self._turn(state):
            if entry and entry.problem and entry.problem != state.problem:
                self._log(logging.ERROR, name, f"cannot be loaded: {entry.problem}")
            state.entry = entry
            if requested:
                state.failed = {}
            # Under a budget a model loads on first use, but it must prove itself to replace one or to answer a load.
            await self._converge(name, state, self._context.options.memory_budget is None or requested)
            return state.trouble

    async def retry(self, name: str) -> None:
        if (state := self.models.get(name)) and not state.lock.locked():
            async with state.lock:
                state.retrying = True
                try:
                    await self._converge(name, state, True, state.due)
                finally:
                    state.retrying = False

    async def forget(self, name: str) -> None:
        await self.apply(name, None)
        if (state := self.models.get(name)) and not state.lock.locked():
            del self.models[name]
            await self._context.tell(lambda front_end: front_end.publish(name, None))

    async def open(self, key: SessionKey) -> SessionInfo:
        """A version whose default session cannot load is withdrawn, and the caller is told to route again."""
        if (stock := self._generations.get(key.generation)) is None:
            raise SessionGoneError("the version is no longer served")
        default = stock.generation.source.settings.schedules[DEFAULT_SCHEDULE]
        try:
            if stock.withdrawal is None:
                return await self._sessions.open(stock, key.schedule)
        except (SessionGoneError, OverloadedError):
            raise
        except CorepinError as error:
            if key.schedule != default:
                if not stock.proven:
                    await self.open(SessionKey(key.generation, default))
                raise
            stock.withdrawal = stock.withdrawal or spawn(self._withdraw(stock, error))
        await asyncio.shield(stock.withdrawal)
        raise SessionGoneError("the version is no longer served")

    def index(self, name: str) -> list[IndexRow]:
        return self.models.get(name, ModelState()).index(name)

    def failures(self) -> set[tuple[str, str]]:
        """By model and version. The version is empty where the fault is the whole model's."""
        whole = {(name, "") for name, state in self.models.items() if state.problem}
        return whole | {(name, str(version)) for name, state in self.models.items() for version in state.failed}

    async def _withdraw(self, stock: Stock, error: CorepinError) -> None:
        source = stock.generation.source
        state = self.models.get(source.name, ModelState())
        async with self._turn(state):
            if state.serving.get(source.version) is stock:
                self._note_failure(state, source, error)
                await self._converge(source.name, state, True)

    @asynccontextmanager
    async def _turn(self, state: ModelState) -> AsyncIterator[None]:
        # A retry may hang for minutes, and whoever comes now knows better.
        if state.retrying:
            for stock in state.loading.values():
                stock.closed = True
            await asyncio.gather(*map(self._sessions.close_all_of, state.loading.values()))
        async with state.lock:
            yield

    async def _converge(self, name: str, state: ModelState, now: bool, again: Collection[int] = ()) -> None:
        entry, before = state.entry, dict(state.serving)
        while loads := to_load(entry, *state.fingerprints(forgiven=again)):
            now = now or bool(state.serving or state.failed)
            state.loading = {each.version: Stock(self._generation(each)) for each in loads}
            await self._publish(name)
            await asyncio.gather(*(self._load(state, each, now) for each in state.loading.values()))
            state.loading, again = {}, set(again) - {each.version for each in loads}
        numbers, gone = wanted(entry, *state.fingerprints()), to_unload(entry, *state.fingerprints())
        state.failed = {version: each for version, each in state.failed.items() if version in numbers}
        gone += [version for version, each in state.serving.items() if each.withdrawal]
        state.serving = {version: each for version, each in state.serving.items() if version not in gone}
        fresh = [version for version, each in state.serving.items() if before.get(version) is not each]
        leaving = [
            each
            for each in self._generations.values()
            if each.generation.source.name == name and state.serving.get(each.generation.source.version) is not each
        ]
        state.unloaded = set(gone) or state.unloaded - set(fresh)
        await self._publish(name)
        for each in leaving:
            del self._generations[each.generation.id]
        await asyncio.gather(*map(self._sessions.close_all_of, leaving))
        for event, versions in (("now serves", fresh), ("no longer serves", gone)):
            for version in versions:
                self._log(logging.INFO, name, f"{event} version {version}")

    async def _publish(self, name: str) -> None:
        info = self.models[name].info(name)
        await self._context.tell(lambda front_end: front_end.publish(name, info))

    async def _load(self, state: ModelState, stock: Stock, now: bool) -> None:
        source = stock.generation.source
        try:
            self._check(source)
            if now:
                await self._open_named_sessions(stock)
        except Exception as error:
            if not stock.closed:
                self._note_failure(state, source, error)
            await self._sessions.close_all_of(stock)
        if stock.closed:
            return
        del state.loading[source.version]
        state.failed.pop(source.version, None)
        state.serving[source.version] = self._generations[stock.generation.id] = stock
        triton = source.triton
        if triton and triton.ignored and triton.digest != state.reported:
            state.reported = triton.digest
            log.info("%s: ignoring what only tunes Triton: %s", triton.path, ", ".join(triton.ignored))

    def _note_failure(self, state: ModelState, source: ModelVersion, error: Exception) -> None:
        last = state.failed.get(source.version)
        earlier = last[1] if last and last[0].fingerprint == source.fingerprint else None
        state.failed[source.version] = source, (failure := Failure.after(earlier, error))
        if str(failure) != str(earlier) and not (self._context.starting or isinstance(error, SessionGoneError)):
            name, about = source.name, {"model": source.name}
            log.error('version %d of model "%s" cannot be loaded: %s', source.version, name, failure, extra=about)

    def _log(self, level: int, name: str, event: str) -> None:
        # At start-up the outcome is reported as a whole.
        if not self._context.starting:
            log.log(level, 'model "%s" %s', name, event, extra={"model": name})

    def _check(self, source: ModelVersion) -> None:
        if source.problem:
            raise LoadError(source.problem)
        source.check_code_allowed(self._context.options.allow_remote_code)

    async def _open_named_sessions(self, stock: Stock) -> None:
        source = stock.generation.source
        schedules = source.settings.schedules
        await self._sessions.open(stock, schedules[DEFAULT_SCHEDULE])
        for name, schedule in schedules.items():
            try:
                await self._sessions.open(stock, schedule)
            except ConfigError as error:
                raise ConfigError(f'schedule "{name}": {error}') from None
            except SessionGoneError:
                raise
            except CorepinError as error:
                # A device that this machine lacks should not cost the model its other schedules.
                log.error('schedule "%s" of model "%s" cannot serve: %s', name, source.name, error)

    def _generation(self, source: ModelVersion) -> Generation:
        engine = self._context.options.engine
        if engine is not EngineName.AUTO and source.path.suffix.lower() in get_engine(engine).formats:
            schedules = {
                name: schedule.with_engine(engine) if schedule.engine is EngineName.AUTO else schedule
                for name, schedule in source.settings.schedules.items()
            }
            source = replace(source, settings=replace(source.settings, schedules=schedules))
        return Generation(next(_numbers), source)
