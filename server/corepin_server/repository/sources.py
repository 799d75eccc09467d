"""Where models come from, as written on the command line."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from corepin.errors import LoadError, quote
from corepin_server.repository.downloads import Pacing
from corepin_server.repository.hub import fetch_from_hub, parse_hub_location
from corepin_server.repository.layout import MODEL_FILE_NAMES, is_model_name
from corepin_server.repository.s3 import fetch_from_s3

_NAMED = re.compile(r"(\w[\w.+@-]*)=(.*)", re.DOTALL)
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]*)://")
_HUB_REST_SECONDS = 600.0


@dataclass(frozen=True)
class Source:
    text: str
    """As the operator wrote it, with any `NAME=`."""
    location: str
    name: str | None = None
    is_repository: bool = False
    path: Path | None = None
    """Absolute, links not resolved. A remote source has none until it is fetched."""

    @property
    def remote(self) -> bool:
        return _URL.match(self.location) is not None

    @property
    def on_hub(self) -> bool:
        return self.location.lower().startswith("hf://")

    @property
    def rest_seconds(self) -> float:
        """The least time between two polls. The hub limits requests by address, and replicas share one."""
        return _HUB_REST_SECONDS if self.on_hub else 0.0

    def fetch(self, cache_dir: Path, pacing: Pacing | None = None) -> Source:
        """Check a local source, or download or refresh a remote one. Blocks, and raises LoadError.

        Only a first download waits for a busy server: later there is a copy to go on serving.
        """
        if not self.remote:
            self._check_local()
            return self
        pacing = pacing or Pacing()
        download = partial(self._download, cache_dir, pacing)
        return download() if self.path else pacing.persist(download)

    def _download(self, cache_dir: Path, pacing: Pacing) -> Source:
        if self.on_hub:
            location = parse_hub_location(self.location)
            return replace(self, name=self.name or location.name, path=fetch_from_hub(location, cache_dir, pacing))
        if self.location.lower().startswith("s3://"):
            may_be_empty = self.is_repository or (self.path is not None and self.path.is_dir())
            return replace(self, path=fetch_from_s3(self.location, cache_dir, may_be_empty, pacing))
        raise LoadError(f"{quote(self.location)} is not a source: expected a path, hf://ORG/NAME or s3://BUCKET/PREFIX")

    def _check_local(self) -> None:
        assert self.path is not None
        try:
            if self.is_repository or self.path.is_dir():
                os.scandir(self.path).close()
                return
            self.path.stat()
            if not (self.path.is_file() and is_model_name(self.path.name)):
                raise LoadError(f"{self.path} is not a model: expected a folder, or {MODEL_FILE_NAMES}")
            self.path.open("rb").close()
        except FileNotFoundError:
            raise LoadError(f"{self.path} does not exist") from None
        except OSError as error:
            raise LoadError(f"cannot read {self.path}: {error.strerror}") from None


def parse_source(text: str) -> Source:
    """`SOURCE` or `NAME=SOURCE`. Text that is an existing path, such as `epoch=3.onnx`, is never split."""
    named = _NAMED.fullmatch(text)
    if named and not os.path.lexists(text):
        return _source(text, named[2], named[1])
    return _source(text, text, None)


def repository_source(text: str) -> Source:
    return replace(_source(text, text, None), is_repository=True)


def _source(text: str, location: str, name: str | None) -> Source:
    location = location.removeprefix("file://")
    if not location:
        raise LoadError(f"source {quote(text)} names no model: expected SOURCE or NAME=SOURCE")
    # No shell expands the ~ of NAME=~/model.onnx in an environment variable.
    path = None if _URL.match(location) else Path(os.path.abspath(os.path.expanduser(location)))
    return Source(text, location, name, path=path)
