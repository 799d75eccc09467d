"""Writing each part of a graph as an ONNX file, which any engine adapter can load."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import helper
from onnx.external_data_helper import load_external_data_for_model

from corepin.cache import Cache
from corepin.delegates.kernels import KernelNetwork, PythonKernel
from corepin.delegates.model import apply_delegates
from corepin.delegates.network import CACHE_KIND, FILE, PYTHON, Division, Partition, Split
from corepin.delegates.parts import Part, crossing_spec, divide
from corepin.delegates.wiring import Wiring, is_constant_node, set_type
from corepin.engines import LoadOptions, Network
from corepin.errors import LoadError
from corepin.graph.load import nested, read_by
from corepin.graph.onnx_file import declared_signature
from corepin.model import ModelFile, open_model
from corepin.signature import Signature

_WEIGHTS = "partition.weights"
_WEIGHTS_NEED_NOT_BE_INPUTS = 4
"""The first IR version in which that holds."""


def write_division(model: ModelFile, split: Split, options: LoadOptions) -> tuple[Division, dict[int, Network]]:
    """Also gives the Python kernels, which have no file, by their place among the partitions."""
    wiring = Wiring(model, options.save_tensors, options.cache)
    edited = apply_delegates(wiring, split.delegates, model.path.parent)
    parts, lengths = divide(wiring, edited, split.rest, split.python_only)
    partitions, kernels = [], dict[int, Network]()
    for index, (part, nodes) in enumerate(zip(parts, _node_counts(parts), strict=True)):
        if isinstance(part.kernel, PythonKernel):
            ports = (tuple(map(crossing_spec, values)) for values in (part.inputs, part.outputs))
            kernels[index] = KernelNetwork(part.kernel, Signature(*ports))
            partitions.append(Partition(PYTHON, nodes, None))
        else:
            key = _write(wiring, part, options.cache)
            partitions.append(Partition(part.kernel, nodes, key, part.guard, part.work, part.reason))
    declared = wiring.declared
    saved = (crossing_spec(value) for value in wiring.served if value.name not in declared.output_names)
    return Division(Signature(declared.inputs, (*declared.outputs, *saved)), tuple(partitions), lengths), kernels


def _node_counts(parts: Sequence[Part]) -> list[int]:
    """A node that several parts have a copy of counts for the first."""
    seen: set[ir.Node] = set()
    counts = []
    for part in parts:
        producers = filter(None, (value.producer() for node in part.nodes for value in read_by(node)))
        new = {*part.nodes, *filter(is_constant_node, producers)} - seen
        counts.append(len(new))
        seen |= new
    return counts


def _write(wiring: Wiring, part: Part, cache: Cache) -> str:
    """Returns the file's key. Outputs of unknown type get the one that ONNX Runtime infers."""
    for value in part.inputs:
        crossing_spec(value)
    inputs, outputs = [list(map(ir.serde.serialize_value, values)) for values in (part.inputs, part.outputs)]

    def build(folder: Path) -> None:
        proto = _model(wiring, part, inputs, outputs)
        # Weights that were external stay so, since one file cannot pass 2 GB.
        external = bool(wiring.file.companions)
        if external:
            load_external_data_for_model(proto, str(wiring.file.path.parent))
        onnx.save_model(proto, folder / FILE, save_as_external_data=external, location=_WEIGHTS)

    places = [wiring.places[node] for node in part.nodes]
    ports = [port.SerializeToString() for port in (*inputs, *outputs)]
    key = hashlib.sha256(repr((wiring.file.digest, places, ports)).encode()).hexdigest()
    entry = cache.entry(CACHE_KIND, key, build)
    if untyped := {value.name: value for value in part.outputs if value.type is None}:
        with suppress(LoadError):
            for spec in declared_signature(open_model(entry / FILE)).outputs:
                if spec.name in untyped:
                    set_type(untyped[spec.name], spec)
    for value in part.outputs:
        crossing_spec(value)
    return key


def _model(
    wiring: Wiring, part: Part, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
) -> onnx.ModelProto:
    domains = {"", *(each.domain for node in part.nodes for each in (node, *nested(node)))}
    imports = {"" if name == "ai.onnx" else name: version for name, version in wiring.model.opset_imports.items()}
    proto = helper.make_model(
        helper.make_graph(list(map(ir.serde.serialize_node, part.nodes)), "partition", inputs, outputs),
        ir_version=max(wiring.model.ir_version, _WEIGHTS_NEED_NOT_BE_INPUTS),
        opset_imports=[helper.make_opsetid(name, version) for name, version in imports.items() if name in domains],
    )
    captured = {value for node in part.nodes for inner in nested(node) for value in inner.inputs}
    _detach(proto.graph, [str(value.name) for value in part.outputs if value in captured])
    for value in dict.fromkeys([*(value for node in part.nodes for value in read_by(node)), *part.outputs]):
        if value.is_initializer() and value.const_value is not None:
            ir.serde.serialize_tensor_into(proto.graph.initializer.add(), value.const_value)
    return proto


def _detach(graph: onnx.GraphProto, outputs: list[str]) -> None:
    """OpenVINO takes a model output that a body captures for an output of that body, and answers wrongly."""
    inner = {name: f"{name}/corepin:captured" for name in outputs}
    nodes = list(graph.node) if inner else []
    while nodes:
        node = nodes.pop()
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
        nodes += [each for attribute in node.attribute for each in attribute.g.node]
    graph.node.extend(helper.make_node("Identity", [source], [name]) for name, source in inner.items())
