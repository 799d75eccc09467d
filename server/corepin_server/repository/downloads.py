"""What the remote sources share: pausing when told, a place to write, progress, and which files go with a model."""

from __future__ import annotations

import logging
import math
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path, PurePosixPath
from typing import TypeVar

from corepin.cache import Cache
from corepin.errors import ConfigError, LoadError, quote
from corepin.settings import SAMPLES_FILE
from corepin_server.repository import layout
from corepin_server.repository.files import inside, weight_files
from corepin_server.repository.settings_file import delegate_files, parse_settings
from corepin_server.repository.triton.config import parse_triton_config

T = TypeVar("T")
_PATIENCE_SECONDS = 60.0
_MOST_WAITS = 5
_LONGEST_REST_SECONDS = 24 * 3600.0

log = logging.getLogger("corepin")


class BusyError(LoadError):
    """A server wants no request for `seconds`."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = min(max(seconds, 1.0), _LONGEST_REST_SECONDS)

    def __str__(self) -> str:
        return f"{self.args[0]}; try again in {math.ceil(self.seconds)} s"


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that Retry-After asks for. A date is read against the server's own clock, if it sent that."""
    text = headers.get("Retry-After", "").strip()
    if text.isdecimal():
        return float(text)
    until = _timestamp(text)
    return None if until is None else until - (_timestamp(headers.get("Date", "")) or time.time())


def _timestamp(date: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(date):
            return mktime_tz(parts)
    return None


class Pacing:
    """When each server may next be asked. For one fetch at a time."""

    def __init__(self) -> None:
        self._not_before: dict[str, float] = {}

    @contextmanager
    def asking(self, server: str, label: str) -> Iterator[None]:
        """Raises BusyError without entering the block while `server` rests, and starts a rest if the block does."""
        if (left := self._not_before.get(server, -math.inf) - time.monotonic()) > 0:
            raise BusyError(f"cannot download {label}: the server has asked for a pause", left)
        try:
            yield
        except BusyError as busy:
            self._not_before[server] = time.monotonic() + busy.seconds
            raise

    def persist(self, fetch: Callable[[], T]) -> T:
        """Waits out a busy server for a bounded time. A wait that would pass the bound is not begun."""
        waited = 0.0
        for _ in range(_MOST_WAITS):
            try:
                return fetch()
            except BusyError as busy:
                if (waited := waited + busy.seconds) > _PATIENCE_SECONDS:
                    raise
                log.warning("%s; waiting", busy)
                time.sleep(busy.seconds)
        return fetch()


def writable_folder(cache_dir: Path, name: str) -> Path:
    for root in Cache(cache_dir.absolute()).roots():
        with suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            (root / name).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root / name).close()
            return root / name
    raise LoadError(f"cannot write to the cache at {cache_dir}; set --cache-dir to a writable folder")


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of bytes received."""
    if not sys.stderr.isatty():
        log.info("downloading %s (%.1f MB)", label, total / 1e6)
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)


def fetch_with_companions(name: str, siblings: Callable[[str], Collection[str]], fetch: Callable[[str], Path]) -> Path:
    """Fetch one model file, and what a scan would read with it if it were local.

    Names are paths in the remote store. `siblings` gives those that start with a prefix, and `fetch` a local copy.
    """
    file = fetch(name)
    path = PurePosixPath(name)
    if path.name == layout.PYTHON_MODEL:
        for other in siblings(name.removesuffix(path.name)):
            fetch(other)

    def fetch_if_there(folder: PurePosixPath, relative: str) -> Path | None:
        wanted = str(folder / relative)
        return fetch(wanted) if wanted in siblings(wanted) else None

    for weights in weight_files(file):
        if not fetch_if_there(path.parent, weights) and path.suffix.lower() == ".onnx":
            raise LoadError(f"{quote(name)} keeps weights in {quote(weights)}, which is not beside it")
    home = path.parent if layout.version_of_file(Path(name)) is None else path.parent.parent
    named = [SAMPLES_FILE]
    with suppress(ConfigError):  # The scan reports it.
        if path.stem.lower() == "model" and (local := fetch_if_there(home, layout.TRITON_FILE)):
            triton = parse_triton_config(local, local.read_bytes())
            named += [*triton.label_files.values(), *triton.warmup_files]
        if local := fetch_if_there(home, layout.SETTINGS_FILE):
            settings = parse_settings(local, local.read_bytes(), {})
            samples = settings.verification.samples
            named += [relative] if samples and (relative := inside(str(samples))) else []
            for code in filter(None, map(inside, delegate_files(settings))):
                prefix = str(home / code).removesuffix(PurePosixPath(code).name)
                # A delegate may import the modules beside it.
                for other in siblings(prefix):
                    if other.endswith(".py") and "/" not in other.removeprefix(prefix):
                        fetch(other)
    for relative in named:
        fetch_if_there(home, relative)
    return file
