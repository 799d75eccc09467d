"""`hf://ORG/NAME[@REVISION][/FILE]`, through huggingface_hub."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from corepin.errors import CorepinError, LoadError, quote, summarize
from corepin_server.repository.downloads import (
    BusyError,
    Pacing,
    fetch_with_companions,
    log,
    retry_after,
    writable_folder,
)
from corepin_server.repository.files import inside
from corepin_server.repository.hub_cache import COMMIT, CachedRepo, Resolution
from corepin_server.repository.layout import MODEL_FILE_NAMES, PYTHON_MODEL, Listing, is_model_name

_LOCATION = re.compile(r"hf://(\w[\w.-]*)/(\w[\w.-]*)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?", re.IGNORECASE)
_PLAIN_FILES = ("onnx/model.onnx", "model.onnx")
_REDUCED = re.compile(r"quant|int[48]|fp16|bf16|bnb4|[_.-](?:q[48]|o4)", re.IGNORECASE)
_CHOICES_SHOWN = 12
_TIMEOUT = 10


@dataclass(frozen=True)
class HubLocation:
    organization: str
    name: str
    revision: str = "main"
    file: str | None = None

    @property
    def repo(self) -> str:
        return f"{self.organization}/{self.name}"


def parse_hub_location(text: str) -> HubLocation:
    parts = _LOCATION.fullmatch(text)
    if parts is None or (parts[4] and not inside(parts[4])) or not inside(unquote(parts[3] or "main")):
        raise LoadError(f"{quote(text)} is not a hub model: expected hf://ORG/NAME[@REVISION][/path/to/file.onnx]")
    return HubLocation(parts[1], parts[2], unquote(parts[3] or "main"), inside(parts[4] or ""))


def choose_file(location: HubLocation, files: Collection[str]) -> str:
    """Code, and models of reduced precision, are served only when named."""
    networks = _networks(files)
    if location.file and location.file in files:
        if not is_model_name(PurePosixPath(location.file).name):
            raise LoadError(f"{quote(location.file)} is not a model: expected {MODEL_FILE_NAMES}")
        return location.file
    plain = [name for name in _PLAIN_FILES if name in files][:1] or [n for n in networks if not _REDUCED.search(n)]
    if location.file is None and len(plain) == 1:
        return plain[0]
    if not networks:
        raise LoadError(
            f"hf://{location.repo} has no file that corepin can serve; "
            "use a repository with an ONNX export, or export one with `optimum-cli export onnx`"
        )
    problem = f"has no file {quote(location.file)}" if location.file else "has no single plain model"
    raise LoadError(f"hf://{location.repo} {problem}; name one of {_choices(networks)} as hf://{location.repo}/FILE")


def _networks(files: Collection[str]) -> list[str]:
    return [name for name in Listing(Path(), tuple(sorted(files)), ()).model_files if name != PYTHON_MODEL]


def _choices(names: list[str]) -> str:
    return ", ".join(map(quote, names[:_CHOICES_SHOWN])) + ", ..." * (len(names) > _CHOICES_SHOWN)


def fetch_from_hub(location: HubLocation, cache_dir: Path, pacing: Pacing) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants, errors

    chosen_by_user = "HF_HOME" in os.environ or "HF_HUB_CACHE" in os.environ
    cache = Path(constants.HF_HUB_CACHE).absolute() if chosen_by_user else writable_folder(cache_dir, "huggingface")
    cached, label = CachedRepo(cache, location.repo), f"hf://{location.repo}"
    try:
        # The hub limits requests by address, so all of its sources rest together.
        with pacing.asking("hub", label):
            return _refresh(location, cached)
    except errors.RepositoryNotFoundError:
        raise LoadError(f"{label} was not found; if it is private or gated, set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise LoadError(f"{label} has no revision {quote(location.revision)}") from None
    except errors.HFValidationError as error:
        raise LoadError(f"{label} is not a hub model: {summarize(error)}") from None
    except BusyError as busy:
        failure: LoadError = busy
    except CorepinError:
        raise
    except Exception as error:  # Its HTTP client's errors share no base class with its own.
        failure = LoadError(f"cannot download {label}: {summarize(error)}")
    for resolution in _known_resolutions(location, cached):
        try:
            file, _ = _fetch(resolution, cached, offline=True)
        except (OSError, ValueError, LoadError):
            continue
        log.warning("%s; using the cached copy of %s from commit %.7s", failure, resolution.model, resolution.commit)
        return file
    if (commit := cached.commit_of(location.revision)) and (held := _networks(cached.files_held(commit))):
        doubt = f"the cache holds {_choices(held)}, but nothing shows that to be this source's model, whole"
        failure.args = (f"{failure.args[0]}; {doubt}" + f" (name a file as {label}/FILE)" * (not location.file),)
    raise failure


def _refresh(location: HubLocation, cached: CachedRepo) -> Path:
    from huggingface_hub import HfApi

    with _no_waiting(location.repo):
        info = HfApi().model_info(location.repo, revision=location.revision, timeout=_TIMEOUT)
    if not (info.sha and COMMIT.fullmatch(info.sha)):
        raise OSError("the hub named no commit")
    files = [file.rfilename for file in info.siblings or () if inside(file.rfilename) == file.rfilename]
    wanted = Resolution(info.sha, choose_file(location, files), tuple(files))
    cached.keep_listing(info.sha, files)
    file, fetched = _fetch(wanted, cached, offline=False)
    cached.keep_resolution(location.revision, location.file, fetched)
    return file


def _known_resolutions(location: HubLocation, cached: CachedRepo) -> Iterator[Resolution]:
    """What the source may mean without the hub, best first. The files of any of them may be missing."""
    last, commit = cached.resolution(location.revision, location.file), cached.commit_of(location.revision)
    # Another program has filled the cache, or has moved the branch since.
    if commit and not (last and last.commit == commit):
        files = cached.listing(commit)
        if files is None and last is None and _needs_no_listing(location, held := cached.files_held(commit)):
            files = held
        if files:
            with suppress(LoadError):
                yield Resolution(commit, choose_file(location, files), tuple(files))
    if last:
        yield last


def _needs_no_listing(location: HubLocation, held: list[str]) -> bool:
    """Any other file may have been fetched by name, from a repository whose plain model is not in the cache."""
    first, second = _PLAIN_FILES
    hints_at_first = any(name.startswith("onnx/") for name in held)
    return location.file is not None or first in held or (second in held and not hints_at_first)


@contextmanager
def _no_waiting(repo: str) -> Iterator[None]:
    """huggingface_hub would sleep for as long as it is told, five times over, and it reads no date."""
    from huggingface_hub import get_session
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    def raise_if_busy(response: Any) -> None:
        limit = parse_ratelimit_headers(response.headers) if response.status_code == 429 else None
        waits = [retry_after(response.headers), limit.reset_in_seconds if limit and not limit.remaining else None]
        if response.is_error and (stated := [seconds for seconds in waits if seconds is not None]):
            raise BusyError(f"cannot download hf://{repo}: the hub answered {response.status_code}", max(stated))

    hooks = get_session().event_hooks["response"]
    hooks.append(raise_if_busy)
    try:
        yield
    finally:
        hooks.remove(raise_if_busy)


def _is_damaged(file: Path) -> bool:
    """A large file is a link to a blob that is named by its SHA-256, which huggingface_hub does not check."""
    expected = file.readlink().name if file.is_symlink() else ""
    if not re.fullmatch(r"[0-9a-f]{64}", expected):
        return False
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest() != expected


def _fetch(wanted: Resolution, cached: CachedRepo, offline: bool) -> tuple[Path, Resolution]:
    """The model file, and `wanted` with only the files that go with it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repo, fetched = cached.repo, set()

    def download(name: str, again: bool = False) -> Path:
        # By commit: given a branch, huggingface_hub moves it in the cache before the first byte arrives.
        get = partial(hf_hub_download, repo, name, revision=wanted.commit, cache_dir=cached.cache)
        with _no_waiting(repo):
            return Path(get(local_files_only=offline, force_download=again))

    def fetch(name: str) -> Path:
        if not (offline or sys.stderr.isatty()):
            disable_progress_bars()
            if not isinstance(try_to_load_from_cache(repo, name, cached.cache, wanted.commit), str):
                log.info("downloading hf://%s/%s", repo, name)
        if _is_damaged(file := download(name)):
            log.warning("the cached copy of hf://%s/%s is damaged", repo, name)
            if offline or _is_damaged(file := download(name, again=True)):
                raise OSError(f"{quote(name)} fails its checksum, and the hub gave no good copy")
        fetched.add(name)
        return file

    def siblings(prefix: str) -> list[str]:
        return [name for name in wanted.files if name.startswith(prefix)]

    file = fetch_with_companions(wanted.model, siblings, fetch)
    return file, replace(wanted, files=tuple(sorted(fetched)))
