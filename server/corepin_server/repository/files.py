"""The files that a model is loaded from, found without an ONNX parser, and noticing that they have changed."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath

from corepin_server.repository.layout import NETWORK_SUFFIXES, PYTHON_MODEL, Place, list_folder

_Stamp = tuple[int, ...] | None
# On the wire, an entry of TensorProto.external_data (field 13) with the key "location", up to its value.
_LOCATION = re.compile(rb"\n\x08location\x12([\x00-\x7f]|[\x80-\xff][\x00-\x7f])")
_ENTRY_START = re.compile(rb"\x6a[\x80-\xff]?[\x00-\x7f]\Z")
_CHUNK = 1 << 22
_LONGEST_ENTRY = 1 << 15


def fingerprint(files: Iterable[Path], configuration: object) -> str:
    stamps = [(str(file), _stamp(file)) for file in files]
    return hashlib.sha256(ascii((stamps, configuration)).encode()).hexdigest()[:32]


def files_of(model: Path, place: Place) -> list[Path]:
    """The model file with whatever it may read as it loads."""
    if model.suffix != ".py":
        return [model, *(model.parent / name for name in _weights(model, _stamp(model)))]
    if place.file is not None and model.parent == place.home:
        beside = [name for name in list_folder(model.parent).files if name.endswith((".py", *NETWORK_SUFFIXES))]
        return [model, *(model.parent / name for name in beside if name != PYTHON_MODEL)]
    shared = [] if model.parent == place.home else [place.home / name for name in list_folder(place.home).files]
    # A model that logs into its own folder would otherwise be reloaded without end.
    return [file for file in (*_tree(model.parent, set()), *shared) if file.suffix not in (".log", ".pyc")]


def _stamp(file: Path) -> _Stamp:
    try:
        status = file.stat()
    except OSError:
        return None
    # ctime also catches a copy that keeps size and mtime, and a chmod that makes the file readable.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@lru_cache(maxsize=16384)
def _weights(model: Path, stamp: _Stamp) -> tuple[str, ...]:
    return weight_files(model)


def _tree(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if (target := folder.resolve()) in seen:
        return
    seen.add(target)
    try:
        listing = list_folder(folder)
    except OSError:
        return
    if "pyvenv.cfg" not in listing.files:
        yield from (folder / name for name in listing.files)
        for name in listing.folders:
            yield from _tree(folder / name, seen)


def weight_files(model: Path) -> tuple[str, ...]:
    """Names relative to the model's folder, present or not. Names that would leave that folder are left out."""
    match model.suffix.lower():
        case ".onnx":
            return tuple(sorted({name for location in _external_locations(model) if (name := inside(location))}))
        case ".xml":
            return (f"{model.stem}.bin",)
        case ".mnn":
            return (f"{model.name}.weight",)
    return ()


def inside(written: str) -> str | None:
    """A relative path in its plain form, or None if it does not stay below the folder it starts from."""
    path = PurePosixPath(written.replace("\\", "/"))
    return None if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in written else str(path)


def _external_locations(model: Path) -> set[str]:
    locations = set()
    window = b""
    with model.open("rb") as file:
        while chunk := file.read(_CHUNK):
            window = window[-_LONGEST_ENTRY:] + chunk
            for found in _LOCATION.finditer(window):
                length = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(found[1]))
                value = window[found.end() : found.end() + length]
                if len(value) == length and _ENTRY_START.search(window, max(found.start() - 3, 0), found.start()):
                    locations.add(value.decode(errors="replace"))
    return locations
