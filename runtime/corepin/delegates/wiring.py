"""Which tensors a graph's nodes read and make."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from corepin.cache import Cache
from corepin.datatype import DataType
from corepin.errors import LoadError
from corepin.graph.load import constant_tensor, fed_inputs, load_graph, read_by
from corepin.graph.onnx_file import check_saved_names, declared_signature, engine_ready
from corepin.model import ModelFile
from corepin.signature import TensorSpec


class Wiring:
    """A graph that is about to be cut."""

    def __init__(self, model: ModelFile, save_tensors: Sequence[str], cache: Cache) -> None:
        if not model.is_onnx:
            raise LoadError(f"delegates need an ONNX graph, and {model.path.name} is a {model.format} file")
        self.declared = declared_signature(model)
        self.file = engine_ready(model, (), cache)
        self.model = load_graph(self.file)
        graph = self.model.graph
        self.places = {node: place for place, node in enumerate(graph)}
        self.operators = [node for node in graph if not is_constant_node(node)]
        made = (value for node in graph for value in made_by(node))
        named = {str(value.name): value for value in (*fed_inputs(graph), *made)}
        check_saved_names(save_tensors, named)
        self.served = list(dict.fromkeys([*graph.outputs, *(named[name] for name in save_tensors)]))
        self._last_read = {value: place for node, place in self.places.items() for value in read_by(node)}
        self._last_read |= dict.fromkeys(self.served, len(self.places))

    def inputs_of(self, run: Sequence[ir.Node]) -> list[ir.Value]:
        """What the run reads that is neither its own nor a constant, in order of first use."""
        own = set(run)
        read = dict.fromkeys(value for node in run for value in read_by(node))
        return [value for value in read if value.producer() not in own and constant_tensor(value) is None]

    def outputs_of(self, run: Sequence[ir.Node]) -> list[ir.Value]:
        """What a run of consecutive operators makes that is served or read after it."""
        end = self.places[run[-1]]
        return [value for node in run for value in made_by(node) if self._last_read.get(value, -1) > end]


def is_constant_node(node: ir.Node) -> bool:
    return node.op_type == "Constant" and constant_tensor(node.outputs[0]) is not None


def made_by(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.name]


def spec_of(value: ir.Value) -> TensorSpec | None:
    """None for an unknown type, and for sequences and the like."""
    datatype = DataType.from_onnx(value.type.dtype) if isinstance(value.type, ir.TensorType) else None
    if datatype is None:
        return None
    sizes = None if value.shape is None else tuple(max(dim, -1) if isinstance(dim, int) else -1 for dim in value.shape)
    return TensorSpec(str(value.name), datatype, sizes)


def set_type(value: ir.Value, spec: TensorSpec) -> None:
    value.type = ir.TensorType(ir.DataType(spec.datatype.onnx_code))
    value.shape = None if spec.shape is None else ir.Shape([None if size == -1 else size for size in spec.shape])
