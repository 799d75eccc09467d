"""ONNX to `.ms`, with what MindSpore Lite's converter needs spelled out first."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from corepin.cache import Cache
from corepin.engines.mindspore.process import run_command
from corepin.errors import LoadError, RunError
from corepin.graph.onnx_file import edited_copy
from corepin.model import ModelFile, read_onnx

if TYPE_CHECKING:
    import onnx

_FILE = "model.ms"


def converted(model: ModelFile, python: str, version: str | None, cache: Cache) -> Path:
    def build(folder: Path) -> None:
        proto = read_onnx(model.path)
        edited = _spell_out_defaults(proto.graph)
        source = edited_copy(model, "explicit convolutions", lambda: proto, cache) if edited else model
        optimize = "general" if _safe_to_fuse(proto.graph) else "none"
        try:
            run_command(python, "convert", str(source.path), str(folder / _FILE), optimize)
        except RunError as error:
            raise LoadError(f"MindSpore Lite cannot convert the model: its converter {error}") from None
        if not (folder / _FILE).exists():  # A failed conversion may raise nothing.
            raise LoadError("MindSpore Lite cannot convert the model: its converter wrote nothing")

    return cache.entry("mindspore", (model.digest, version), build) / _FILE


def _safe_to_fuse(graph: onnx.GraphProto) -> bool:
    """The converter folds an activation into the node before it even when others read that node's result."""
    readers = Counter(name for node in graph.node for name in node.input)
    return not any(readers[output.name] for output in graph.output) and not any(
        readers[node.input[0]] > 1 for node in graph.node if node.op_type in ("Relu", "Clip") and node.input
    )


def _spell_out_defaults(graph: onnx.GraphProto) -> bool:
    """The converter knows none of ONNX's defaults for a convolution. Says whether any was missing."""
    from onnx import helper

    kernels = {weight.name: list(weight.dims[2:]) for weight in graph.initializer}
    edited = False
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose") and len(node.input) > 1:
            given = {attribute.name: list(attribute.ints) for attribute in node.attribute}
            kernel = given.get("kernel_shape") or kernels.get(node.input[1])
            if kernel:
                defaults = {"kernel_shape": kernel, "strides": [1] * len(kernel), "dilations": [1] * len(kernel)}
                missing = [helper.make_attribute(name, value) for name, value in defaults.items() if name not in given]
                node.attribute.extend(missing)
                edited = edited or bool(missing)
    return edited
