"""ONNX to `.ms`, with what MindSpore Lite's converter needs spelled out first."""

from __future__ import annotations

from pathlib import Path

from corepin.cache import Cache
from corepin.engines.mindspore.process import run_command
from corepin.engines.onnx_defaults import spell_out_defaults
from corepin.errors import LoadError, RunError
from corepin.graph.onnx_file import edited_copy
from corepin.model import ModelFile, read_onnx

_FILE = "model.ms"
_FUSIONS = "none"
"""They swap GELU for an approximation, and fold an activation into a node whose result others read."""


def converted(model: ModelFile, python: str, version: str | None, cache: Cache) -> Path:
    def build(folder: Path) -> None:
        proto = read_onnx(model.path)
        edited = spell_out_defaults(proto)
        source = edited_copy(model, "explicit defaults", lambda: proto, cache) if edited else model
        try:
            run_command(python, "convert", str(source.path), str(folder / _FILE), _FUSIONS)
        except RunError as error:
            raise LoadError(f"MindSpore Lite cannot convert the model: its converter {error}") from None
        if not (folder / _FILE).exists():  # A failed conversion may raise nothing.
            raise LoadError("MindSpore Lite cannot convert the model: its converter wrote nothing")

    return cache.entry("mindspore", (model.digest, version), build) / _FILE
