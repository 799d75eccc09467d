"""`s3://BUCKET/PREFIX`: a copy in the cache, kept equal to the bucket."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from corepin.errors import LoadError, quote, summarize
from corepin_server.repository.downloads import BusyError, Pacing, fetch_with_companions, progress, writable_folder
from corepin_server.repository.files import inside
from corepin_server.repository.layout import is_hidden, is_model_name

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import S3Store

# Triton writes a private endpoint in front of the bucket.
_LOCATION = re.compile(r"s3://(?:(https?://)?([\w.-]+:\d+)/)?(\w[\w.-]*)(?:/+(.*))?", re.IGNORECASE)
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "S3_ENDPOINT")
_NO = ("0", "false")
# obstore gives a status only as text, and no headers, so Retry-After cannot be read.
_BUSY = re.compile(r"status code: (429|503)\b")
_BUSY_SECONDS = 5.0


@dataclass(frozen=True)
class S3Location:
    bucket: str
    prefix: str
    endpoint: str | None
    # The repr names the copy in the cache, which is the same however the endpoint was given.
    endpoint_is_written: bool = field(default=False, repr=False, compare=False)


def parse_s3_location(text: str, environment: Mapping[str, str]) -> S3Location:
    parts = _LOCATION.fullmatch(text)
    if parts is None or (parts[4] and not inside(parts[4])):
        raise LoadError(f"{quote(text)} is not an S3 address: expected s3://BUCKET/PREFIX")
    endpoint = next((environment[name] for name in _ENDPOINT_VARIABLES if environment.get(name)), None)
    if parts[2]:
        endpoint = f"{parts[1] or 'http://'}{parts[2]}"
    elif endpoint and "://" not in endpoint:
        endpoint = f"{'http' if environment.get('S3_USE_HTTPS', '').lower() in _NO else 'https'}://{endpoint}"
    return S3Location(parts[3], inside(parts[4] or "") or "", endpoint and endpoint.rstrip("/"), bool(parts[2]))


def open_store(location: S3Location, environment: Mapping[str, str]) -> S3Store:
    """obstore reads credentials and region from the AWS_* variables itself; these are the ones that it does not."""
    from obstore.store import S3Store

    config: Any = {}
    # `timeout` covers a whole download, and its default of 30 s is too short for a large model.
    client: Any = {"timeout": timedelta(days=1), "read_timeout": timedelta(seconds=30)}
    if location.endpoint:
        # obstore fills both from the environment, and prefers the second.
        config["endpoint"] = config["aws_endpoint_url_s3"] = location.endpoint
        client["allow_http"] = location.endpoint.lower().startswith("http://")
    if location.endpoint_is_written:
        # Either would take the bucket out of the path, where the address puts it.
        config["virtual_hosted_style_request"] = config["s3_express"] = False
    if environment.get("awsAnonymousCredential", "").lower() == "true":
        config["skip_signature"] = True
    if environment.get("S3_VERIFY_SSL", "").lower() in _NO:
        client["allow_invalid_certificates"] = True
    if bundle := environment.get("AWS_CA_BUNDLE"):
        client["root_certificate"] = Path(bundle).read_bytes()
    return S3Store(location.bucket, config=config, client_options=client, retry_config={"max_retries": 3})


def fetch_from_s3(text: str, cache_dir: Path, may_be_empty: bool, pacing: Pacing) -> Path:
    """The local copy, whose path ends in the bucket and the prefix, so that it is named as a local source would be."""
    location = parse_s3_location(text, os.environ)
    with pacing.asking(f"{location.endpoint}/{location.bucket}", text):
        return _copy(location, text, cache_dir, may_be_empty)


def _copy(location: S3Location, text: str, cache_dir: Path, may_be_empty: bool) -> Path:
    from obstore.exceptions import BaseError

    folder = writable_folder(cache_dir, f"s3/{hashlib.sha256(ascii(location).encode()).hexdigest()[:32]}")
    try:
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            mirror = _Mirror(open_store(location, os.environ), location.bucket, folder)
            try:
                _refresh(mirror, location, text, may_be_empty)
            finally:
                shutil.rmtree(mirror.staging, ignore_errors=True)
    except (BaseError, OSError, ValueError) as error:
        cause = str(error).partition("\n\nDebug source")[0]
        if busy := _BUSY.search(cause):
            raise BusyError(f"cannot download {text}: the server answered {busy[1]}", _BUSY_SECONDS) from None
        raise LoadError(f"cannot download {text}: {summarize(OSError(cause), 600)}") from None
    return mirror.root / location.prefix


def safe_keys(keys: Collection[str], prefix: str) -> list[str]:
    """The keys that can be files below the cache: no way upwards, no dot folders and no folder markers."""
    folders = {str(parent) for key in keys for parent in PurePosixPath(key).parents}
    return [
        key
        for key in keys
        if inside(key) == key
        and key.startswith(prefix)
        and key not in folders
        and not any(map(is_hidden, key.removeprefix(prefix).split("/")))
    ]


def _refresh(mirror: _Mirror, location: S3Location, text: str, may_be_empty: bool) -> None:
    prefix = location.prefix
    if is_model_name(PurePosixPath(prefix).name) and mirror.find(prefix):
        fetch_with_companions(prefix, mirror.find, mirror.fetch)
        mirror.publish(prefix)
        return
    keys = mirror.find(f"{prefix}/" if prefix else "")
    if not keys and not may_be_empty:
        raise LoadError(f"{text} holds no model file, model folder or repository")
    mirror.fetch_all(keys, text)
    mirror.publish(prefix)
    (mirror.root / prefix).mkdir(parents=True, exist_ok=True)


class _Mirror:
    """One refresh. Downloads gather in `staging`, and `root` changes only once they have all arrived."""

    def __init__(self, store: S3Store, bucket: str, folder: Path) -> None:
        self.root = folder / "files" / bucket
        self.staging = folder / "staging"
        self._store = store
        self._bucket = bucket
        self._manifest = folder / "manifest.json"
        self._found: dict[str, ObjectMeta] = {}
        self._wanted: dict[str, Path] = {}
        try:
            self._records = dict(json.loads(self._manifest.read_bytes()))
        except (OSError, ValueError, TypeError):
            self._records = {}
        shutil.rmtree(self.staging, ignore_errors=True)

    def find(self, name: str) -> list[str]:
        """The keys below a folder, which is empty or ends in a slash; else that one key, if it exists."""
        if not name or name.endswith("/"):
            objects = {meta["path"]: meta for meta in self._store.list(name or None).collect()}
            self._found |= objects
            return safe_keys(objects, name)
        try:
            self._found[name] = self._store.head(name)
        except FileNotFoundError:
            return []
        return [name]

    def fetch(self, key: str) -> Path:
        self.fetch_all([key], f"s3://{self._bucket}/{key}")
        return self._wanted[key]

    def fetch_all(self, keys: Collection[str], label: str) -> None:
        for key in keys:
            if (record := self._record(key, self.root / key)) and record == self._records.get(key):
                self._wanted.setdefault(key, self.root / key)
        if changed := [key for key in keys if key not in self._wanted]:
            with progress(label, sum(self._found[key]["size"] for key in changed)) as advance:
                for key in changed:
                    self._wanted[key] = self._download(key, advance)

    def publish(self, prefix: str) -> None:
        records = {key: self._record(key, file) for key, file in self._wanted.items()}
        if self.staging.exists():
            self.root.parent.mkdir(exist_ok=True)
            _move_into(self.staging, self.root)
        # The prefix stays even when it is empty: a source that has vanished is not one whose models were removed.
        kept = {self.root / path for key in map(Path, (*records, prefix)) for path in (key, *key.parents)}
        for path in sorted(set(self.root.rglob("*")) - kept, reverse=True):
            if path.is_dir():
                path.rmdir()
            else:
                path.unlink()
        if records != self._records:
            self._manifest.write_text(json.dumps(records))

    def _record(self, key: str, file: Path) -> list[object] | None:
        """Ties an object's version to a local file, so that a change on either side means a new download."""
        if not file.is_file():
            return None
        meta, status = self._found[key], file.stat()
        return [meta["e_tag"] or str(meta["last_modified"]), meta["size"], status.st_size, status.st_mtime_ns]

    def _download(self, key: str, advance: Callable[[int], None]) -> Path:
        meta, file = self._found[key], self.staging / key
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as output:
            # A folder marker is listed without its last slash, so it cannot be read.
            if meta["size"]:
                for chunk in self._store.get(key, options={"if_match": meta["e_tag"]} if meta["e_tag"] else None):
                    advance(output.write(chunk))
            output.flush()
            os.fsync(output.fileno())
        if (size := file.stat().st_size) != meta["size"]:
            raise OSError(f"{quote(key)} ended after {size} of {meta['size']} bytes")
        return file


def _move_into(new: Path, target: Path) -> None:
    """A folder that is new appears in one step; in an old one, a model file moves after its weights."""
    if new.is_dir() and target.is_dir():
        for child in sorted(new.iterdir(), key=lambda child: is_model_name(child.name)):
            _move_into(child, target / child.name)
        return
    if target.is_dir():
        shutil.rmtree(target)
    elif new.is_dir():
        target.unlink(missing_ok=True)
    new.replace(target)
