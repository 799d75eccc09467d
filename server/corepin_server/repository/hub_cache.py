"""One repository in huggingface_hub's cache, and the notes that say which of its files a source means.

That cache holds whichever files anyone asked for, so its content alone shows neither which file is the model nor that
a download was finished. The notes lie beside the files and last as long as they do, across upgrades of corepin.
"""

from __future__ import annotations

import hashlib
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")
COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Resolution:
    commit: str
    model: str
    files: tuple[str, ...]
    """Names in the commit, among which are the model and all that goes with it."""


class CachedRepo:
    def __init__(self, cache: Path, repo: str) -> None:
        self.cache, self.repo = cache, repo
        self._folder = cache / f"models--{repo.replace('/', '--')}"

    def commit_of(self, revision: str) -> str | None:
        if COMMIT.fullmatch(revision):
            return revision
        with suppress(OSError, ValueError):
            if COMMIT.fullmatch(commit := (self._folder / "refs" / revision).read_text()):
                return commit
        return None

    def files_held(self, commit: str) -> list[str]:
        snapshot = self._folder / "snapshots" / commit
        return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]

    def listing(self, commit: str) -> list[str] | None:
        """Every file that the commit has on the hub, if corepin or `hf download` has noted that."""
        from huggingface_hub import errors, get_cached_repo_tree

        if noted := _read(self._note(commit), list[str]):
            return noted
        try:
            return [file.path for file in get_cached_repo_tree(self.repo, revision=commit, cache_dir=self.cache)]
        except errors.CachedRepoTreeNotFoundError:
            return None

    def keep_listing(self, commit: str, files: list[str]) -> None:
        _write(self._note(commit), msgspec.json.encode(files))

    def resolution(self, revision: str, file: str | None) -> Resolution | None:
        return _read(self._source_note(revision, file), Resolution)

    def keep_resolution(self, revision: str, file: str | None, resolution: Resolution) -> None:
        """For a download that is whole. It moves the branch too, or `hf cache prune` would remove the commit."""
        if revision != resolution.commit:
            _write(self._folder / "refs" / revision, resolution.commit.encode())
        _write(self._source_note(revision, file), msgspec.json.encode(resolution))

    def _source_note(self, revision: str, file: str | None) -> Path:
        return self._note(hashlib.sha256(ascii((revision, file)).encode()).hexdigest()[:32])

    def _note(self, name: str) -> Path:
        return self._folder / ".corepin" / f"{name}.json"


def _read(path: Path, shape: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def _write(path: Path, content: bytes) -> None:
    """Whole or not at all. A cache that is read-only still serves what it holds."""
    with suppress(OSError):
        if path.is_file() and path.read_bytes() == content:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
