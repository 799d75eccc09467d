"""Which files and folders are models, and what they are called. Links are followed but never name a model."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from corepin.errors import LoadError, quote
from corepin.model import REFERENCE_ENGINES

SETTINGS_FILE = "corepin.yaml"
TRITON_FILE = "config.pbtxt"
PYTHON_MODEL = "model.py"
NETWORK_SUFFIXES = tuple(suffix for suffix in REFERENCE_ENGINES if suffix != ".py")
MODEL_FILE_NAMES = f"{PYTHON_MODEL} or a file ending in {', '.join(NETWORK_SUFFIXES)}"

_USUAL_NAMES = (PYTHON_MODEL, *(f"model{suffix}" for suffix in NETWORK_SUFFIXES))
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_HUB_EXPORT = Path("onnx", "model.onnx")


@dataclass(frozen=True)
class Place:
    """Where one model is."""

    name: str
    home: Path
    """The folder of its configuration, labels and samples."""
    file: Path | None = None
    """Set when the model is this one file, in a folder that may hold anything else."""


@dataclass(frozen=True)
class Listing:
    path: Path
    files: tuple[str, ...]
    folders: tuple[str, ...]

    @property
    def versions(self) -> list[int]:
        return sorted(int(name) for name in self.folders if _VERSION.fullmatch(name))

    @property
    def model_files(self) -> list[str]:
        # Plenty of XML is no model; OpenVINO's comes with weights.
        return [
            name
            for name in self.files
            if is_model_name(name)
            and (not name.lower().endswith(".xml") or name in _USUAL_NAMES or f"{name[:-4]}.bin" in self.files)
        ]

    @property
    def is_hub_clone(self) -> bool:
        return "config.json" in self.files and "onnx" in self.folders and (self.path / _HUB_EXPORT).is_file()


def is_model_name(name: str) -> bool:
    return name == PYTHON_MODEL or name.lower().endswith(NETWORK_SUFFIXES)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("lost+found", "__pycache__", "__MACOSX")


def list_folder(path: Path) -> Listing:
    files, folders = [], []
    with os.scandir(path) as children:
        for child in children:
            if is_hidden(child.name):
                continue
            try:
                if child.is_dir():
                    folders.append(child.name)
                elif child.is_file():
                    files.append(child.name)
            except OSError:  # A link that loops, or leads somewhere closed to us.
                continue
    return Listing(path, tuple(sorted(files)), tuple(sorted(folders)))


def find_places(path: Path, name: str | None, is_repository: bool) -> list[Place]:
    """The models of a source; `name` is the operator's name for the only one. Raises OSError and LoadError."""
    if path.is_file():
        places = [_file_place(path)]
    else:
        listing = list_folder(path)
        places = [Place(path.name, path)] if _is_model_folder(listing, is_repository) else _children(listing)
    if name is None:
        return places
    if len(places) <= 1:
        return [replace(places[0], name=name) if places else Place(name, path)]
    if chosen := [place for place in places if place.name == name]:
        return chosen
    raise LoadError(f"{path} holds {len(places)} models, so it cannot be served as {quote(name)}; point at one of them")


def version_of_file(file: Path) -> int | None:
    in_version_folder = file.stem.lower() == "model" and _VERSION.fullmatch(file.parent.name)
    return int(file.parent.name) if in_version_folder else None


def choose_model_file(listing: Listing, filename: str | None, suffixes: tuple[str, ...]) -> Path:
    """The model in one version's folder; config.pbtxt may have given its `filename` or the `suffixes` it can have."""
    if filename in listing.folders:  # Triton keeps an ONNX model with external weights in a folder of this name.
        return choose_model_file(list_folder(listing.path / filename), None, suffixes)
    if filename:
        if not (listing.path / filename).is_file():
            raise LoadError(f"{listing.path} has no {quote(filename)}, the default_model_filename of {TRITON_FILE}")
        return listing.path / filename
    found = [name for name in listing.model_files if name.lower().endswith(suffixes)]
    if usual := [name for name in _USUAL_NAMES if name in found]:
        return listing.path / usual[0]
    if len(found) == 1:
        return listing.path / found[0]
    if found:
        raise LoadError(
            f"{listing.path} holds several models ({', '.join(map(quote, found[:8]))}); "
            f"name one of them model{Path(found[0]).suffix}, or give each its own folder"
        )
    if ".onnx" in suffixes and "model.onnx" in listing.folders:
        return choose_model_file(listing, "model.onnx", suffixes)
    if ".onnx" in suffixes and listing.is_hub_clone:
        return listing.path / _HUB_EXPORT
    expected = ", ".join(name for name in _USUAL_NAMES if name.endswith(suffixes))
    raise LoadError(f"{listing.path} holds no model file: expected {expected}")


def _file_place(file: Path) -> Place:
    if file.stem.lower() != "model":
        return Place(file.stem, file.parent, file)
    home = file.parent if version_of_file(file) is None else file.parent.parent
    return Place(home.name or file.stem, home, file)


def _children(repository: Listing) -> list[Place]:
    files = [_file_place(repository.path / name) for name in repository.model_files]
    # A folder beside bare model files may hold their weights, or anything else.
    folders = [name for name in repository.folders if not files or _holds_model(_peek(repository.path / name))]
    return [*files, *(Place(name, repository.path / name) for name in folders)]


def _is_model_folder(listing: Listing, is_repository: bool) -> bool:
    if TRITON_FILE in listing.files or listing.is_hub_clone:
        return True
    has_usual_file = any(name in listing.files for name in _USUAL_NAMES)
    has_settings = SETTINGS_FILE in listing.files and len(listing.model_files) <= 1
    if not (has_usual_file or has_settings or listing.versions):
        return False
    # Models may be named by numbers, so what the folders hold has the last word.
    children = {name: _peek(listing.path / name) for name in listing.folders}
    if any(_has_triton_layout(child) for child in children.values()):
        return False
    if not is_repository and (has_usual_file or any(children[str(n)].model_files for n in listing.versions)):
        return True  # A folder such as backup/ does not make a repository of it.
    return not any(child.model_files for name, child in children.items() if not _VERSION.fullmatch(name))


def _has_triton_layout(folder: Listing) -> bool:
    return TRITON_FILE in folder.files or any(_peek(folder.path / str(n)).model_files for n in folder.versions)


def _holds_model(folder: Listing) -> bool:
    return bool(folder.model_files) or _has_triton_layout(folder)


def _peek(folder: Path) -> Listing:
    try:
        return list_folder(folder)
    except OSError:
        return Listing(folder, (), ())
