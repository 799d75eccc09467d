"""Letting a schedule's delegates edit a graph, in order."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from corepin.delegates.kernels import EngineKernel, locate
from corepin.delegates.model import DelegateModel
from corepin.delegates.wiring import Wiring
from corepin.engines.python_folder import ModelFolder
from corepin.errors import LoadError, near_match, quote, summarize
from corepin.schedule import Delegate, DelegateFile, DelegateObject


def apply_delegates(wiring: Wiring, delegates: Sequence[Delegate], folder: Path) -> DelegateModel:
    """`folder` is where a relative path to users' code starts."""
    model = DelegateModel(wiring)
    for delegate in delegates:
        if delegate.python is None:
            _hand_over_runs(model, delegate)
        else:
            _build(model, delegate.python, folder)
    return model


def _hand_over_runs(model: DelegateModel, delegate: Delegate) -> None:
    known = {*(schema.name for schema in onnx.defs.get_all_schemas()), *(node.op_type for node in model)}
    if unknown := next((name for name in delegate.ops if name not in known), None):
        raise LoadError(f"a delegate names operator {quote(unknown)}{near_match(unknown, known)}, which does not exist")
    start = 0
    while start < len(model):
        end = start
        while end < len(model) and not model[end].kernel and model[end].op_type in delegate.ops:
            end += 1
        if end - start >= delegate.min_nodes:
            start = model.replace(start, end, EngineKernel(delegate.engine, delegate.type))
        else:
            start = end + 1


def _build(model: DelegateModel, code: DelegateFile | DelegateObject, folder: Path) -> None:
    found = code.value if isinstance(code, DelegateObject) else _imported(folder / code.path, code.name)
    try:
        (found() if isinstance(found, type) else found).build(model)
    except (Exception, SystemExit) as error:
        raise _failure(f"building delegate {quote(code)}", error, locate(error)) from error


def _imported(file: Path, name: str) -> Any:
    if not file.is_file():
        raise LoadError(f"a delegate names {file}, which is not a file")
    importer = ModelFolder(file)
    try:
        found = vars(importer.import_model()).get(name)
    except (Exception, SystemExit) as error:
        raise _failure(f"importing {file.name}", error, importer.locate(error)) from error
    if not callable(getattr(found, "build", None)):
        raise LoadError(f"{file.name} must define a class {quote(name)} with a method `build(self, model)`")
    return found


def _failure(step: str, error: BaseException, place: str) -> LoadError:
    return LoadError(f"{step} raised {type(error).__name__} at {place}: {summarize(error)}")
