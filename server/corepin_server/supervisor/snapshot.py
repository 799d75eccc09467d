"""A private copy of each served model.

A worker that is replaced must load the very bytes that were verified, whatever has happened to the repository since.
Engines also map weight files into memory, so overwriting one in place would change a live model's answers.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from corepin.cache import Cache, digest_files
from corepin.errors import LoadError
from corepin.model import ModelFile, open_model
from corepin.schedule import EngineName

_Stamps = tuple[tuple[int, int, int] | None, ...]


@dataclass(frozen=True)
class Snapshot:
    places: tuple[tuple[ModelFile, _Stamps], ...]
    """The copy, if there was room for one, then the original."""
    size: int

    def intact(self) -> ModelFile:
        for model, stamps in self.places:
            if model.reference_engine is EngineName.PYTHON or _stamps(model) == stamps:
                return model
        raise LoadError(f"{self.places[-1][0].path} has changed or gone since it was loaded; reload it, or restart")


def take_snapshot(path: Path, folder: Path | None) -> Snapshot:
    """Parses the model, so it runs in a child process."""
    model = open_model(path)
    original, size = (model, _stamps(model)), model.size
    # Python code may read anything around it, so it runs where it is.
    if folder is None or model.reference_engine is EngineName.PYTHON:
        return Snapshot((original,), size)
    try:
        if shutil.disk_usage(folder.parent).free < 2 * size:
            return Snapshot((original,), size)
        copy = model.copy_to(folder)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        return Snapshot((original,), size)
    if digest_files(copy.files) != model.digest:
        raise LoadError(f"{path} changed while it was being read")
    return Snapshot(((copy, _stamps(copy)), original), size)


def _stamps(model: ModelFile) -> _Stamps:
    def stamp(file: Path) -> tuple[int, int, int] | None:
        try:
            status = file.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ino

    return tuple(map(stamp, model.files))


class SnapshotFolder:
    """This daemon's folder in the cache. It is locked, so that a later daemon can clear what a killed one left."""

    def __init__(self, cache: Cache) -> None:
        self._path: Path | None = None
        for root in cache.roots():
            with suppress(OSError):
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._path = _claim(root / "serving")
                break

    def place_for(self, generation: int) -> Path | None:
        return self._path / str(generation) if self._path else None

    def remove(self, generation: int | None = None) -> None:
        if self._path:
            shutil.rmtree(self._path if generation is None else self._path / str(generation), ignore_errors=True)


def _claim(parent: Path) -> Path:
    parent.mkdir(exist_ok=True)
    guard = os.open(parent, os.O_RDONLY)
    try:
        fcntl.flock(guard, fcntl.LOCK_EX)
        for other in parent.iterdir():
            with suppress(OSError):
                os.close(_lock(other))
                shutil.rmtree(other)
        mine = Path(tempfile.mkdtemp(dir=parent))
        _lock(mine)  # Held until the process ends.
        return mine
    finally:
        os.close(guard)


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
