"""Findings that are kept in the cache, as JSON. Losing one only costs the time to find it again."""

from __future__ import annotations

import contextlib
from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from corepin.cache import Cache
from corepin.errors import LoadError

T = TypeVar("T")
_FILE = "finding.json"


class Memory(Generic[T]):
    def __init__(self, kind: str, shape: type[T]) -> None:
        self.kind, self._format = kind, TypeAdapter(shape)

    def recall(self, cache: Cache, key: object) -> T | None:
        if entry := cache.find(self.kind, key):
            with contextlib.suppress(OSError, ValidationError):
                return self._format.validate_json((entry / _FILE).read_bytes())
        return None

    def keep(self, cache: Cache, key: object, finding: T) -> None:
        content = self._format.dump_json(finding)
        with contextlib.suppress(LoadError):
            cache.entry(self.kind, key, lambda folder: (folder / _FILE).write_bytes(content))
