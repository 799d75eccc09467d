"""Importing a Python model and the modules beside it, always from source and apart from other models' modules."""

from __future__ import annotations

import builtins
import itertools
import sys
import threading
import traceback
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_numbers = itertools.count(1)
_switching = threading.RLock()


class _SourceLoader(SourceFileLoader):
    """Bytecode is matched to its source by whole seconds, and writing it would look like a change to the model."""

    module_builtins: dict[str, Any]

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self.module_builtins
        super().exec_module(module)


class ModelFolder:
    """A finder on `sys.meta_path` for one load of one model.

    Sibling modules keep their plain names, which pickles refer to. Two models may both have a `helpers.py`, so only
    one folder's modules are in `sys.modules` at a time, and an import statement in a model first brings its own back.
    """

    def __init__(self, model: Path) -> None:
        self._model = model
        self._top_level = _finder(str(model.parent))
        self._builtins = {**vars(builtins), "__import__": self._import}
        self._found: set[str] = set()
        self._set_aside: dict[str, ModuleType] = {}
        self.module_name = f"corepin_model_{next(_numbers)}"

    def import_model(self) -> ModuleType:
        loader = _SourceLoader(self.module_name, str(self._model))
        loader.module_builtins = self._builtins
        spec = spec_from_file_location(self.module_name, self._model, loader=loader)
        assert spec is not None
        self.activate()
        sys.modules[self.module_name] = module = module_from_spec(spec)
        loader.exec_module(module)
        return module

    def activate(self) -> None:
        with _switching:
            if self in sys.meta_path:
                return
            for other in [finder for finder in sys.meta_path if isinstance(finder, ModelFolder)]:
                other._set_aside = {name: sys.modules.pop(name) for name in other._found if name in sys.modules}
            # A new list, since another thread may be walking the old one.
            sys.meta_path = [self, *(finder for finder in sys.meta_path if not isinstance(finder, ModelFolder))]
            sys.modules.update({name: module for name, module in self._set_aside.items() if name not in sys.modules})

    def locate(self, error: BaseException) -> str:
        """The innermost file and line of the model's own code that `error` passed through."""
        places = [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_builtins is self._builtins
        ]
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            places.append((error.filename, error.lineno))
        for file, line in reversed(places):
            if Path(file).is_relative_to(self._model.parent):
                return f"{Path(file).relative_to(self._model.parent)}, line {line}"
        return self._model.name

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is None:
            spec = self._top_level.find_spec(name)
            # The whole process asks this finder, so it must not hide what is installed.
            others = (finder for finder in sys.meta_path if not isinstance(finder, ModelFolder))
            if spec and any(finder.find_spec(name, None) for finder in others):
                return None
        elif name.rpartition(".")[0] in self._found:
            spec = next(filter(None, (_finder(entry).find_spec(name) for entry in path)), None)
        else:
            return None
        if spec:
            self._found.add(name)
            if isinstance(spec.loader, _SourceLoader):
                spec.loader.module_builtins = self._builtins
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        sibling = None if level else self._top_level.find_spec(top)
        if not level and not sibling:
            return __import__(name, globals, locals, fromlist, level)
        with _switching:
            self.activate()
            if sibling and sibling.origin:
                file = getattr(__import__(top), "__file__", None)
                if file is None or Path(file).resolve() != Path(sibling.origin).resolve():
                    raise ImportError(f'"{top}" beside the model has the name of {sys.modules[top]!r}; rename it')
            return __import__(name, globals, locals, fromlist, level)


def _finder(folder: str) -> FileFinder:
    return FileFinder(folder, (ExtensionFileLoader, EXTENSION_SUFFIXES), (_SourceLoader, [".py"]))
