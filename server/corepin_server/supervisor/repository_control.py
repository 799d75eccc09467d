"""The control modes: when the repository is read, and what that means for readiness."""

from __future__ import annotations

import asyncio
from collections import Counter

from corepin.errors import LoadError, quote
from corepin_server.errors import NotFoundError, UnavailableError
from corepin_server.ipc.contract import IndexRow
from corepin_server.options import ControlMode
from corepin_server.repository import ModelEntry, Scan
from corepin_server.supervisor.catalog import SETTLE_SECONDS, Catalog
from corepin_server.supervisor.context import Context
from corepin_server.supervisor.lifecycle import Lifecycle, ModelState
from corepin_server.tasks import spawn


class RepositoryControl:
    def __init__(self, context: Context, catalog: Catalog, lifecycle: Lifecycle) -> None:
        self.ready = False
        self._context, self._catalog, self._lifecycle = context, catalog, lifecycle
        self._options = context.options
        self._awaited: set[str] | None = None
        """Models asked for at start that cannot answer yet; None until start-up ends, and once stopping."""
        self._sources_of: dict[str, str] = {}
        self._applying: set[str] = set()

    async def start(self) -> dict[str, str]:
        """Loads the models asked for at start, and returns what is wrong with those that are broken."""
        await self._catalog.fetch(strict=True)
        found = await self._catalog.scan()
        if found.unreachable:
            raise LoadError(next(iter(found.unreachable.values())))
        entries = self._asked_for(found)
        self._sources_of = {name: entry.source for name, entry in entries.items()}
        self._context.starting = True
        troubles = await asyncio.gather(*map(self._lifecycle.apply, entries, entries.values()))
        self._context.starting, self._lifecycle.quiet = False, False
        broken = {name: trouble for name, trouble in zip(entries, troubles, strict=True) if trouble}
        if broken and (self._options.exit_on_error or self._is_hopeless()):
            name, others = next(iter(broken)), len(broken) - 1
            raise LoadError(f'model "{name}": {broken[name]}' + (f" ({others} more failed too)" if others else ""))
        self._awaited = set(broken) if self._options.strict_readiness else set()
        await self._update_readiness()
        return broken

    async def stop(self) -> None:
        self._awaited = None
        await self._update_readiness()

    async def load(self, name: str) -> None:
        self._require_explicit()
        await self._catalog.fetch(name)
        found = await self._catalog.scan(name)
        if name not in found.models:
            raise NotFoundError(
                "; ".join([f"the repository has no model named {quote(name)}", *found.unreachable.values()])
            )
        if trouble := await self._apply(name, found.models[name], retry=True):
            raise LoadError(f'model "{name}" cannot be loaded: {trouble}')

    async def unload(self, name: str) -> None:
        self._require_explicit()
        if name in self._lifecycle.models:
            await self._apply(name, None)

    async def index(self) -> list[IndexRow]:
        found, models = (await self._catalog.scan()).models, self._lifecycle.models
        names = sorted({*found, *(name for name, state in models.items() if state.serving)})
        return [row for name in names for row in self._lifecycle.index(name)]

    async def poll_forever(self) -> None:
        while True:
            await asyncio.sleep(self._options.poll_seconds)
            await self._catalog.fetch(polling=True)
            if not (changes := self._changes(await self._catalog.scan())):
                continue
            # A file that is still being copied looks different a moment later.
            await asyncio.sleep(SETTLE_SECONDS)
            for name, entry in self._changes(await self._catalog.scan()).items():
                if name in changes and changes[name] == entry:
                    self._applying.add(name)
                    spawn(self._follow(name, entry))

    def _changes(self, found: Scan) -> dict[str, ModelEntry | None]:
        # A mount that has dropped leaves an empty folder, and nobody removes every model at once on purpose.
        serving = Counter(
            self._sources_of.get(name, "") for name, each in self._lifecycle.models.items() if each.serving
        )
        filled = {entry.source for entry in found.models.values()}
        emptied = (source for source, count in serving.items() if count > 1 and source not in filled)
        unreachable = {source: f"{source} has suddenly no models; still serving them" for source in emptied}
        unreachable |= found.unreachable
        for source, reason in unreachable.items():
            self._catalog.complain(source, reason)
        changes: dict[str, ModelEntry | None] = {}
        for name in {*found.models, *self._lifecycle.models} - self._applying:
            entry, state = found.models.get(name), self._lifecycle.models.get(name, ModelState())
            removed = entry is None and self._sources_of.get(name) not in unreachable
            if removed or (entry is not None and not state.is_current(entry)):
                changes[name] = entry
        return changes

    async def _follow(self, name: str, entry: ModelEntry | None) -> None:
        try:
            await self._apply(name, entry)
            if entry is None:
                await self._lifecycle.forget(name)
        finally:
            self._applying.discard(name)

    async def _apply(self, name: str, entry: ModelEntry | None, *, retry: bool = False) -> str | None:
        if entry is not None:
            self._sources_of[name] = entry.source
        trouble = await self._lifecycle.apply(name, entry, retry=retry)
        if not trouble and self._awaited:
            self._awaited.discard(name)
            await self._update_readiness()
        return trouble

    async def _update_readiness(self) -> None:
        self.ready = self._awaited == set()
        await self._context.tell(lambda front_end: front_end.set_ready(self.ready))

    def _asked_for(self, found: Scan) -> dict[str, ModelEntry]:
        options = self._options
        if options.control_mode is ControlMode.NONE and not found.models:
            raise LoadError(f"no model found in {', '.join((*options.sources, *options.repositories))}")
        if options.control_mode is not ControlMode.EXPLICIT or "*" in options.load_models:
            return found.models
        for name in options.load_models:
            if name not in found.models:
                raise LoadError(
                    f"--load-model {quote(name)} is not in the repository; it has {', '.join(found.models)}"
                )
        return {name: found.models[name] for name in options.load_models}

    def _is_hopeless(self) -> bool:
        fixed = self._options.control_mode is ControlMode.NONE
        return fixed and not any(state.serving for state in self._lifecycle.models.values())

    def _require_explicit(self) -> None:
        if self._options.control_mode is not ControlMode.EXPLICIT:
            raise UnavailableError("loading and unloading on request need --model-control-mode explicit")
