"""A disposable store for what is slow to make: conversions, verdicts and staged copies.

An entry is found only by the code that made it, so no key needs a version of corepin. Downloads are not entries.
"""

from __future__ import annotations

import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Generic, TypeVar

import platformdirs
from pydantic import TypeAdapter, ValidationError

from corepin.errors import LoadError

T = TypeVar("T")
_FILE = "finding.json"
_SEAL = ".seal"
_LOCK = ".lock"
_SCRATCH = "scratch"
_LARGE_BYTES = 2**20
_IN_USE_SECONDS = 1200.0
"""Longer than any load takes, so that nothing is removed from under one."""
_OTHER_CODE_SECONDS = 7 * 24 * 3600.0
"""Two releases may share a cache, and an upgrade may be rolled back."""
_SHAPING_LIBRARIES = ("numpy", "onnx", "onnx-ir")
"""An engine's version belongs in the keys of that engine's entries."""
KEPT_BYTES = 4 * 2**30


def default_cache_dir() -> Path:
    return Path(os.environ.get("COREPIN_CACHE_DIR") or platformdirs.user_cache_dir("corepin"))


@dataclass(frozen=True)
class Cache:
    root: Path = field(default_factory=default_cache_dir)

    def roots(self) -> list[Path]:
        """Where entries may go: a root that is read-only or full leaves a private temporary folder."""
        try:
            spare = Path(tempfile.gettempdir(), f"corepin-{os.getuid()}")
        except OSError:
            return [self.root]
        # Another user may have made that name first, to plant entries in it.
        if not spare.exists() or (spare.lstat().st_uid == os.getuid() and not spare.is_symlink()):
            return [self.root, spare]
        return [self.root]

    def find(self, kind: str, key: object) -> Path | None:
        """The entry for `key`, if it is there and still holds what was written."""
        for root in self.roots():
            entry = root / kind / _name(key)
            try:
                if (entry / _SEAL).read_bytes() == _checksum(entry):
                    with suppress(OSError):
                        os.utime(entry)
                    return entry
            except OSError:
                continue
        return None

    def entry(self, kind: str, key: object, build: Callable[[Path], object]) -> Path:
        """The folder for `key` (told apart by its repr), which `build` fills if it is absent or damaged.

        An entry appears whole or not at all, so several processes may ask at once.
        """
        if found := self.find(kind, key):
            return found
        problem: OSError | None = None
        for root in self.roots():
            try:
                return self._write(root, kind, key, build)
            except OSError as error:
                problem = problem or error
        raise LoadError(f"cannot write to the cache at {self.root} ({problem}); set --cache-dir to a writable folder")

    def scratch(self, size: int) -> tempfile.TemporaryDirectory[str] | None:
        """A private folder on a disk with `size` bytes free, if there is one."""
        for root in self.roots():
            with suppress(OSError):
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
                (root / _SCRATCH).mkdir(exist_ok=True)
                _remove_abandoned((root / _SCRATCH).iterdir())
                if shutil.disk_usage(root).free > size:
                    return tempfile.TemporaryDirectory(dir=root / _SCRATCH, ignore_cleanup_errors=True)
        return None

    def _write(self, root: Path, kind: str, key: object, build: Callable[[Path], object]) -> Path:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry = root / kind / _name(key)
        entry.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".", ignore_cleanup_errors=True) as scratch:
            draft = Path(scratch, "entry")
            draft.mkdir()
            build(draft)
            (draft / _SEAL).write_bytes(_checksum(draft))
            # Without the lock, one builder could remove the whole entry that another has just put in place.
            with (entry.parent / _LOCK).open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if found := self.find(kind, key):
                    return found
                shutil.rmtree(entry, ignore_errors=True)
                draft.rename(entry)
        with suppress(OSError):
            _remove_other_code(root)
            if _size(entry) > _LARGE_BYTES:
                _prune(root)
        return entry


class Record(Generic[T]):
    """A kind of finding that is kept as JSON. Losing one only costs the time to find it again."""

    def __init__(self, kind: str, shape: type[T]) -> None:
        self.kind, self._format = kind, TypeAdapter(shape)

    def recall(self, cache: Cache, key: object) -> T | None:
        if entry := cache.find(self.kind, key):
            with suppress(OSError, ValidationError):
                return self._format.validate_json((entry / _FILE).read_bytes())
        return None

    def keep(self, cache: Cache, key: object, finding: T) -> None:
        content = self._format.dump_json(finding)
        with suppress(LoadError):
            cache.entry(self.kind, key, lambda folder: (folder / _FILE).write_bytes(content))


def _prune(root: Path) -> None:
    """Every version of every model leaves conversions behind, so the least recently used go."""
    entries = [seal.parent for seal in root.glob(f"*/*/{_SEAL}")]
    entries.sort(key=lambda entry: entry.stat().st_mtime, reverse=True)
    totals = accumulate(map(_size, entries))
    _remove_abandoned([entry for entry, total in zip(entries, totals, strict=True) if total > KEPT_BYTES])


def _remove_other_code(root: Path) -> None:
    others = [path for path in root.glob("*/*") if not path.name.startswith(_code())]
    _remove_abandoned([path for path in others if os.path.exists(path / _SEAL)], _OTHER_CODE_SECONDS)


def _remove_abandoned(folders: Iterable[Path], idle_seconds: float = _IN_USE_SECONDS) -> None:
    for folder in folders:
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > idle_seconds:
                shutil.rmtree(folder)


def _size(entry: Path) -> int:
    return sum(file.stat().st_size for file in entry.rglob("*"))


def digest_files(paths: list[Path]) -> str:
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def _checksum(entry: Path) -> bytes:
    files = sorted(p for p in entry.rglob("*") if p.is_file() and p.name != _SEAL)
    return repr(([str(file.relative_to(entry)) for file in files], digest_files(files))).encode()


def _name(key: object) -> str:
    return f"{_code()}-{_digest(key)[:32]}"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


@functools.cache
def _code() -> str:
    from importlib import metadata

    versions = [next((each.version for each in metadata.distributions(name=name)), None) for name in _SHAPING_LIBRARIES]
    return _digest((_SOURCE, versions))[:16]


def _digest_source(package: Path) -> str:
    files: list[Path] = []
    for folder, children, names in os.walk(package):
        children[:] = sorted(set(children) - {"__pycache__"})
        files += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
    return _digest(([os.path.relpath(file, package) for file in files], digest_files(files)))


# Read at import: a process that outlives an upgrade must not file its findings under the new code.
_SOURCE = _digest_source(Path(__file__).parent)
