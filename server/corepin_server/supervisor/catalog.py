"""The sources as the running daemon reads them: off the event loop, and only once they hold still."""

from __future__ import annotations

import asyncio
import logging
import time

from corepin.errors import CorepinError
from corepin_server.options import DEMO, ServeOptions
from corepin_server.repository import Pacing, Scan, Source, parse_source, repository_source, scan

SETTLE_SECONDS = 0.2

log = logging.getLogger("corepin")


class Catalog:
    def __init__(self, options: ServeOptions) -> None:
        self._cache_dir = options.cache_dir
        self._sources = [*map(parse_source, options.sources), *map(repository_source, options.repositories)]
        if options.demo:
            self._sources.append(parse_source(str(DEMO)))
        self._fetching = asyncio.Lock()
        self._pacing = Pacing()
        self._fetched_at: dict[str, float] = {}
        self._complaints: dict[str, str] = {}

    def check_local(self) -> None:
        for source in self._sources:
            if not source.remote:
                source.fetch(self._cache_dir)

    async def fetch(self, only: str | None = None, *, strict: bool = False, polling: bool = False) -> None:
        """Download what has changed in the remote sources that may hold the model `only`, or in all of them.

        Unless `strict`, one that fails keeps its last good copy.
        """
        async with self._fetching:
            for place, source in enumerate(self._sources):
                elsewhere = only is not None and source.name not in (None, only)
                resting = polling and time.monotonic() < self._fetched_at.get(source.text, 0) + source.rest_seconds
                if source.remote and not (elsewhere or resting):
                    self._fetched_at[source.text] = time.monotonic()
                    self._sources[place] = await self._fetch(source, strict)

    async def _fetch(self, source: Source, strict: bool) -> Source:
        try:
            fetched = await asyncio.to_thread(source.fetch, self._cache_dir, self._pacing)
        except CorepinError as error:
            if strict:
                raise
            self.complain(source.location, str(error))
            return source
        self._complaints.pop(source.location, None)
        return fetched

    async def scan(self, only: str | None = None) -> Scan:
        return await asyncio.to_thread(scan, list(self._sources), only)

    def complain(self, source: str, reason: str) -> None:
        if self._complaints.get(source) != reason:
            log.warning("%s; its models keep serving", reason)
        self._complaints[source] = reason
