"""ONNX to `.mnn`, in a child process: the converter prints, and can crash."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from corepin.cache import Cache
from corepin.engines.mnn.graph import read_graph
from corepin.engines.mnn.library import import_extension
from corepin.engines.onnx_defaults import spell_out_defaults
from corepin.errors import LoadError, summarize
from corepin.graph.onnx_file import edited_copy
from corepin.model import ModelFile, read_onnx
from corepin.process import Child, python_command

if TYPE_CHECKING:
    import onnx

# By default the converter swaps GELU for an approximation, which moves a transformer's outputs by 1e-3.
_FLAGS = ("--framework", "ONNX", "--useGeluApproximation", "0")
_FILE = "model.mnn"
_LINES_SHOWN = 4


def converted(model: ModelFile, version: str | None, cache: Cache) -> Path:
    def build(folder: Path) -> None:
        proto = read_onnx(model.path)
        edited = spell_out_defaults(proto) | _shield_inner_outputs(proto.graph)
        source = edited_copy(model, "for MNN", lambda: proto, cache) if edited else model
        child = Child(
            [*python_command(__name__, "_convert"), str(source.path.absolute()), str(folder.absolute() / _FILE)]
        )
        failure = child.wait()
        # The converter's own status says nothing: it reports success whatever happened.
        if failure or not (folder / _FILE).exists():
            output = summarize(LoadError("\n".join(child.take_output().splitlines()[-_LINES_SHOWN:])))
            raise LoadError(f"MNN cannot convert the model: its converter {failure or 'wrote nothing'}: {output}")
        read_graph(folder / _FILE)

    return cache.entry("mnn", (model.digest, version, _FLAGS), build) / _FILE


def _shield_inner_outputs(graph: onnx.GraphProto) -> bool:
    """The converter may change the shape of an output that feeds other nodes. Says whether there was one.

    Such an output becomes a Reshape of the tensor to its own shape, which, unlike an Identity, is not optimised away.
    """
    from onnx import helper

    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return False  # A subgraph may use the old name.
    read = {name for node in graph.node for name in node.input}
    made = {name for node in graph.node for name in node.output}
    inner = {output.name: f"{output.name}/corepin:inner" for output in graph.output if output.name in read & made}
    for node in graph.node:
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
    for name, tensor in inner.items():
        graph.node.append(helper.make_node("Shape", [tensor], [f"{tensor}:shape"]))
        graph.node.append(helper.make_node("Reshape", [tensor, f"{tensor}:shape"], [name]))
    return bool(inner)


def _convert() -> None:
    source, target = sys.argv[1:]
    # Not MNN.tools, the public wrapper of this: that runs pip and uploads details of the machine.
    tools = import_extension("_tools")
    # The converter parks weights in the working folder under a fixed name. Two conversions that share the
    # folder write models with wrong weights, and report success.
    with tempfile.TemporaryDirectory(dir=Path(target).parent) as private:
        os.chdir(private)
        tools.mnnconvert(["mnnconvert", *_FLAGS, "--modelFile", source, "--MNNModel", target])
