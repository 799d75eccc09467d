"""The folder that `corepin tune` writes. It is an ordinary model folder, and holds copies so that it can be moved."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from corepin.cache import Cache
from corepin.errors import ConfigError, LoadError
from corepin.model import open_model
from corepin.planning.plan import Plan
from corepin.planning.planner import make_plan
from corepin.process import call_isolated
from corepin.schedule import Delegate, DelegateFile, ScheduleConfig
from corepin.settings import DEFAULT_SCHEDULE, SAMPLES_FILE, ModelSettings
from corepin.tuning.choice import Result, Weights, tuned_settings
from corepin.tuning.search import STEP_TIMEOUT, Search
from corepin_server.cli.inspect import find_versions
from corepin_server.repository import ModelVersion
from corepin_server.repository.layout import PYTHON_MODEL, SETTINGS_FILE, TRITON_FILE, version_of_file


@dataclass(frozen=True)
class Served:
    """What the daemon makes of the new folder."""

    settings: ModelSettings
    plan: Plan


def default_output(version: ModelVersion) -> Path:
    """Not beside the model: that may be in a repository, from which a polling server would publish it."""
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    return next(path for suffix in suffixes if not os.path.lexists(path := Path(f"{version.name}-tuned{suffix}")))


def check_free(output: Path) -> None:
    if os.path.lexists(output):
        raise ConfigError(f"{output} already exists, and nothing is overwritten; give --output a new folder")
    above = next(path for path in output.absolute().parents if os.path.lexists(path))
    if not (above.is_dir() and os.access(above, os.W_OK | os.X_OK)):
        raise ConfigError(f"cannot make {output}: {above} is not a writable folder; give --output another place")


def write_folder(output: Path, source: ModelVersion, found: Search, chosen: Result) -> Served:
    """The folder appears whole, and only once the daemon's own planner has accepted it."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".corepin-tune-") as hidden:
            draft = Path(hidden, "tuned")
            _fill(draft, source, found, chosen)
            served = _verify(draft)
            check_free(output)
            draft.rename(output)
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error}") from None
    return served


def _fill(home: Path, source: ModelVersion, found: Search, chosen: Result) -> None:
    model, batching = found.files[chosen.variant.weights]
    triton = source.triton
    folder = home / str(source.version) if triton or version_of_file(source.path) is not None else home
    # Triton's default_model_filename may name a folder, which then holds the model.
    named = triton and triton.model_filename
    file = folder / (named or "model.onnx")
    if named and source.path.parts[-len(Path(named).parts) :] != Path(named).parts:
        file /= source.path.name
    copies = {file: model.path, home / SAMPLES_FILE: found.samples}
    copies |= {file.parent / name: model.path.parent / name for name in model.companions}
    schedules, code = _with_relative_code(source)
    copies |= {home / relative: original for relative, original in code.items()}
    if triton:
        names = (TRITON_FILE, *triton.label_files.values(), *triton.warmup_files)
        copies |= {home / name: triton.path.parent / name for name in names}
    for destination, original in copies.items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, destination)
    settings = replace(source.settings, schedules=schedules)
    settings = tuned_settings(settings, chosen, found.files[Weights.ORIGINAL][1], batching)
    settings = replace(settings, verification=replace(settings.verification, samples=Path(SAMPLES_FILE)))
    tree = _as_tree(settings, [key for key, _ in triton.implied] if triton else [])
    heading = (
        f"# Written by `corepin tune`: {chosen.variant}, with a mean error of {chosen.accuracy.error:.2g} "
        f"on {found.checked_on} held-out samples.\n"
    )
    (home / SETTINGS_FILE).write_text(heading + yaml.safe_dump(tree, sort_keys=False))


def _with_relative_code(source: ModelVersion) -> tuple[dict[str, ScheduleConfig], dict[Path, Path]]:
    """The schedules as corepin.yaml spells them, and their delegates' code by its place in the folder."""
    code: dict[Path, Path] = {}

    def as_written(delegate: Delegate) -> Delegate:
        if not isinstance(delegate.python, DelegateFile):
            return delegate
        file = Path(delegate.python.path)
        shared = (each for each in source.path.absolute().parents if each in file.parents)
        home = next(each for each in shared if (each / SETTINGS_FILE).exists())
        # A delegate may import the modules beside it, but a model.py would be served in place of the network.
        beside = (each for each in file.parent.glob("*.py") if each.name != PYTHON_MODEL)
        code.update({each.relative_to(home): each for each in (file, *beside)})
        return Delegate(python=DelegateFile(str(file.relative_to(home)), delegate.python.name))

    named = source.settings.schedules.items()
    return {name: each.with_delegates(list(map(as_written, each.delegates))) for name, each in named}, code


def _as_tree(settings: ModelSettings, implied: list[str]) -> dict[str, Any]:
    """Leaves defaults out, except where config.pbtxt implies something else."""
    adapter = TypeAdapter(ModelSettings)
    whole = adapter.dump_python(settings, mode="json")
    tree: dict[str, Any] = adapter.dump_python(settings, mode="json", exclude_defaults=True)
    for *parents, last in (key.split(".") for key in implied):
        branch = reduce(lambda node, key: node.setdefault(key, {}), parents, tree)
        branch[last] = reduce(getitem, parents, whole)[last]
    return tree


def _verify(folder: Path) -> Served:
    [version] = find_versions(str(folder), allow_remote_code=False)
    settings = version.settings
    arguments = open_model(version.path), settings.schedules[DEFAULT_SCHEDULE], settings, Cache()
    plan = call_isolated(make_plan, *arguments, timeout=STEP_TIMEOUT)
    if plan.fallback_reason:
        raise LoadError(f"the winner would not be served, so nothing was written: {plan.fallback_reason}")
    return Served(settings, plan)
