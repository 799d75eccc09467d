"""ONNX to `.ms`, with what MindSpore Lite's converter needs spelled out first."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from corepin.cache import Cache
from corepin.engines.mindspore.process import run_command
from corepin.engines.onnx_defaults import spell_out_defaults
from corepin.errors import LoadError, RunError
from corepin.graph.onnx_file import edited_copy
from corepin.model import ModelFile, read_onnx

if TYPE_CHECKING:
    import onnx

_FILE = "model.ms"
_SHARE_MEMORY = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Identity")
_FUSIONS = "none"
"""They swap GELU for an approximation, and fold an activation into a node whose result others read."""


def converted(model: ModelFile, python: str, version: str | None, cache: Cache) -> Path:
    def build(folder: Path) -> None:
        proto = read_onnx(model.path)
        edited = spell_out_defaults(proto) | _copy_reshaped_inputs(proto.graph)
        source = edited_copy(model, "for MindSpore Lite", lambda: proto, cache) if edited else model
        try:
            run_command(python, "convert", str(source.path), str(folder / _FILE), _FUSIONS)
        except RunError as error:
            raise LoadError(f"MindSpore Lite cannot convert the model: its converter {error}") from None
        if not (folder / _FILE).exists():  # A failed conversion may raise nothing.
            raise LoadError("MindSpore Lite cannot convert the model: its converter wrote nothing")

    return cache.entry("mindspore", (model.digest, version), build) / _FILE


def _copy_reshaped_inputs(graph: onnx.GraphProto) -> bool:
    """A reshape shares its operand's memory, and frees an input's while it is in use. Says whether there was one."""
    from onnx import TensorProto, helper

    floats = {each.name for each in graph.input if each.type.tensor_type.elem_type == TensorProto.FLOAT}
    floats -= {weight.name for weight in graph.initializer}
    copies: dict[str, str] = {}
    for node in graph.node:
        if node.op_type in _SHARE_MEMORY and node.input[0] in floats:
            node.input[0] = copies.setdefault(node.input[0], f"{node.input[0]}/corepin:copy")
    for name, copy in copies.items():
        graph.node.insert(0, helper.make_node("Max", [name, name], [copy]))
    return bool(copies)
