"""From sources to the model versions that should be loaded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from corepin.engines.python import refuse_triton_model
from corepin.errors import ConfigError, CorepinError, LoadError, quote
from corepin.model import REFERENCE_ENGINES
from corepin.schedule import Delegate, DelegateFile
from corepin.settings import SAMPLES_FILE, ModelSettings
from corepin_server.repository import layout
from corepin_server.repository.entries import ModelEntry, ModelVersion, Scan
from corepin_server.repository.fingerprint import files_of, fingerprint
from corepin_server.repository.layout import SETTINGS_FILE, TRITON_FILE, Place
from corepin_server.repository.settings_file import delegate_files, parse_settings
from corepin_server.repository.sources import Source
from corepin_server.repository.triton_config import TritonConfig, read_triton_config
from corepin_server.repository.weights import inside


@dataclass(frozen=True)
class _Configuration:
    settings: ModelSettings
    triton: TritonConfig | None
    contents: object

    @property
    def files(self) -> list[Path]:
        samples = self.settings.verification.samples
        warmup = self.triton.warmup_paths if self.triton else []
        folders = {Path(file).parent for file in delegate_files(self.settings)}
        # A delegate may import the modules beside it.
        code = sorted(file for folder in folders for file in folder.glob("*.py"))
        return [*([samples] if samples else []), *warmup, *code]


def scan(sources: Sequence[Source], only: str | None = None) -> Scan:
    """Blocks, and never raises. `only` may come from a client: it is compared with names, never used as a path."""
    claims: dict[str, dict[Place, Source]] = {}
    unreachable: dict[str, str] = {}
    for source in sources:
        if source.path is None:
            unreachable[source.text] = f"{source.location} has not been downloaded"
            continue
        try:
            places = layout.find_places(source.path, source.name, source.is_repository)
        except (OSError, CorepinError) as error:
            unreachable[source.text] = _reason(error)
            continue
        for place in places:
            # A file name need not be UTF-8, but a name on the wire must.
            name = place.name.encode(errors="replace").decode()
            if only in (None, name):
                claims.setdefault(name, {}).setdefault(place, source)
    return Scan({name: _entry(name, claims[name]) for name in sorted(claims)}, unreachable)


def _entry(name: str, claims: dict[Place, Source]) -> ModelEntry:
    place, source = next(iter(claims.items()))
    try:
        if len(claims) > 1:
            paths = " and ".join(str(claim.file or claim.home) for claim in claims)
            raise LoadError(f"{paths} are both named {quote(name)}; rename one, or serve it as NAME=SOURCE")
        if not name.isprintable() or name != place.name:
            raise LoadError(f"the name {quote(place.name)} is not printable text; rename it")
        configuration = _configuration(place)
        folders = _version_folders(place)
        triton = configuration.triton if place.file is None else None
        wanted = triton.wanted_versions(list(folders)) if triton else [max(folders)]
        if not wanted:
            raise ConfigError(f"{place.home / TRITON_FILE}: version_policy selects no version")
    except (OSError, CorepinError) as error:
        return ModelEntry(name, source.text, problem=_reason(error))

    def version(number: int) -> ModelVersion:
        return _version(place, number, folders.get(number, place.home / str(number)), configuration, source.remote)

    older = tuple(version(number) for number in folders if number not in wanted)
    return ModelEntry(name, source.text, tuple(map(version, wanted)), older=older)


def _version_folders(place: Place) -> dict[int, Path]:
    if place.file is not None:
        number = layout.version_of_file(place.file)
        return {1 if number is None else number: place.file.parent}
    listing = layout.list_folder(place.home)
    if listing.versions:
        return {number: place.home / str(number) for number in listing.versions}
    if not (listing.model_files or listing.is_hub_clone or TRITON_FILE in listing.files):
        raise LoadError(
            f"{place.home} holds no model: expected {layout.MODEL_FILE_NAMES}, there or in a folder 1/ (not 01/)"
        )
    return {1: place.home}


def _version(place: Place, number: int, folder: Path, configuration: _Configuration, remote: bool) -> ModelVersion:
    triton = configuration.triton
    path, files, problem = folder, [], None
    try:
        path = place.file or layout.choose_model_file(
            layout.list_folder(folder),
            triton.model_filename if triton else None,
            triton.suffixes if triton else tuple(REFERENCE_ENGINES),
        )
        files = files_of(path, place)
        if path.suffix == ".py":
            refuse_triton_model(path)
    except (OSError, CorepinError) as error:
        problem = _reason(error)
    mark = fingerprint([*files, *configuration.files], (configuration.contents, problem))
    return ModelVersion(place.name, number, path, configuration.settings, triton, mark, remote, problem)


def _configuration(place: Place) -> _Configuration:
    has_own_folder = place.file is None or place.file.stem.lower() == "model"
    triton_text = _read(place.home / TRITON_FILE) if has_own_folder else None
    settings_text = _read(place.home / SETTINGS_FILE)
    triton = None if triton_text is None else read_triton_config(place.home / TRITON_FILE, triton_text)
    settings = _settings(place.home / SETTINGS_FILE, settings_text or b"", triton.implied if triton else ())
    if settings_text is None and (misnamed := place.home / "corepin.yml").exists():
        raise ConfigError(f"{misnamed} would not be read; rename it to {SETTINGS_FILE}")
    settings = _with_delegate_files(settings, place.home)
    return _Configuration(_with_samples(settings, place.home), triton, (triton and triton.digest, settings_text))


@lru_cache(maxsize=4096)
def _settings(path: Path, text: bytes, implied: tuple[tuple[str, object], ...]) -> ModelSettings:
    return parse_settings(path, text, dict(implied))


def _with_samples(settings: ModelSettings, home: Path) -> ModelSettings:
    written = settings.verification.samples
    relative = SAMPLES_FILE if written is None else inside(str(written))
    where = f"{home / SETTINGS_FILE}: verification.samples"
    if relative is None:
        raise ConfigError(f"{where}: {quote(written)} must be a relative path inside the model's folder")
    if (home / relative).is_file():
        return replace(settings, verification=replace(settings.verification, samples=home / relative))
    if written is not None:
        raise ConfigError(f"{where}: there is no file {quote(written)} in the model's folder")
    return settings


def _with_delegate_files(settings: ModelSettings, home: Path) -> ModelSettings:
    """With absolute paths, since a worker loads the model from a copy elsewhere."""

    def located(name: str, delegate: Delegate) -> Delegate:
        if not isinstance(code := delegate.python, DelegateFile):
            return delegate
        relative, where = inside(code.path), f"{home / SETTINGS_FILE}: schedules.{name}.delegates"
        if relative is None:
            raise ConfigError(f"{where}: {quote(code.path)} must be a relative path inside the model's folder")
        if not (home / relative).is_file():
            raise ConfigError(f"{where}: there is no file {quote(code.path)} in the model's folder")
        return Delegate(python=DelegateFile(str((home / relative).absolute()), code.name))

    with_code = {
        name: schedule.with_delegates([located(name, each) for each in schedule.delegates])
        for name, schedule in settings.schedules.items()
        if schedule.runs_user_code
    }
    return replace(settings, schedules={**settings.schedules, **with_code}) if with_code else settings


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _reason(error: Exception) -> str:
    text = f"cannot read {error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
    return text.encode(errors="replace").decode()
