"""A model as OpenVINO reads it, with its ports in the order of the signature."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from corepin.datatype import DataType
from corepin.engines.base import LoadOptions
from corepin.errors import LoadError, quote
from corepin.graph.onnx_file import check_saved_names, declared_signature, engine_ready
from corepin.model import ModelFile
from corepin.signature import Signature, TensorSpec

DATATYPES = {
    "boolean": DataType.BOOL,
    "u8": DataType.UINT8,
    "u16": DataType.UINT16,
    "u32": DataType.UINT32,
    "u64": DataType.UINT64,
    "i8": DataType.INT8,
    "i16": DataType.INT16,
    "i32": DataType.INT32,
    "i64": DataType.INT64,
    "f16": DataType.FP16,
    "bf16": DataType.BF16,
    "f32": DataType.FP32,
    "f64": DataType.FP64,
}
_WORTH_CONVERTING_BYTES = 8 << 20


@dataclass(frozen=True)
class Graph:
    """Ports are matched by position: OpenVINO merges and drops names as it removes nodes."""

    model: Any
    signature: Signature


@cache
def core() -> Any:
    import openvino

    return openvino.Core()


def read_graph(model: ModelFile, options: LoadOptions) -> Graph:
    graph = _read_onnx(model, options) if model.is_onnx else _read_ir(model, options)
    found = len(graph.model.inputs), len(graph.model.outputs)
    if found != (len(graph.signature.inputs), len(graph.signature.outputs)):
        raise LoadError(f"OpenVINO finds {found[0]} inputs and {found[1]} outputs, which is not what the file declares")
    _bypass_idle_conversions(graph.model)
    return graph


def _bypass_idle_conversions(model: Any) -> None:
    """One that leads from an input to an output makes OpenVINO read freed memory when the input's shape changes."""
    for node in model.get_ops():
        if node.get_type_name() == "Convert" and node.get_input_element_type(0) == node.get_output_element_type(0):
            for reader in node.output(0).get_target_inputs():
                reader.replace_source_output(node.input_value(0))


def _read_onnx(model: ModelFile, options: LoadOptions) -> Graph:
    import openvino

    signature = declared_signature(model, options.save_tensors)
    for spec in (*signature.inputs, *signature.outputs):
        if spec.datatype is DataType.BYTES:
            raise _unsupported(spec.name, spec.datatype)

    def read() -> Any:
        return _read_into_memory(engine_ready(model, options.save_tensors, options.cache).path)

    def convert(folder: Path) -> None:
        openvino.save_model(read(), folder / "model.xml", compress_to_fp16=False)

    if model.size < _WORTH_CONVERTING_BYTES:
        return Graph(read(), signature)
    folder = options.cache.entry("openvino", (model.digest, options.save_tensors, openvino.__version__), convert)
    if (scratch := options.cache.scratch(2 * model.size)) is None:
        return Graph(_read_into_memory(folder / "model.xml"), signature)
    # Mapped weights take memory only for the pages in use. They are mapped from a deleted copy, which cannot change.
    with scratch as private:
        shutil.copytree(folder, private, dirs_exist_ok=True)
        return Graph(core().read_model(Path(private, "model.xml")), signature)


def _read_ir(model: ModelFile, options: LoadOptions) -> Graph:
    import openvino

    read = _read_into_memory(model.without_links(options.cache).path)
    inputs = tuple(_spec(_port_name(port), port) for port in read.inputs)
    outputs = [_spec(_port_name(port), port) for port in read.outputs]
    ports = _named_ports(read) if options.save_tensors else {}
    saved = [name for name in options.save_tensors if name not in {spec.name for spec in outputs}]
    check_saved_names(saved, ports)
    for name in saved:
        read.add_results([openvino.op.Result(ports[name])])
        outputs.append(_spec(name, ports[name]))
    return Graph(read, Signature(inputs, tuple(outputs)))


def _read_into_memory(path: Path) -> Any:
    # A mapped file that its owner overwrites would change the weights of a model that is serving.
    return core().read_model(str(path), config={"ENABLE_MMAP": False})


def _named_ports(model: Any) -> dict[str, Any]:
    """Tensors by their own names, and by the name of their layer where it has only one."""
    nodes = [node for node in model.get_ordered_ops() if node.get_type_name() not in ("Result", "Constant")]
    layers = {node.get_friendly_name(): node.output(0) for node in nodes if node.get_output_size() == 1}
    return layers | {name: port for node in nodes for port in node.outputs() for name in sorted(port.get_names())}


def _port_name(port: Any) -> str:
    layer: str = port.get_node().get_friendly_name()
    names: set[str] = port.get_names()
    own = layer.removesuffix("/sink_port_0")
    return own if own in names else min(names, default=layer)


def _spec(name: str, port: Any) -> TensorSpec:
    element = port.get_element_type().to_string()
    if element not in DATATYPES:
        raise _unsupported(name, element)
    shape = port.get_partial_shape()
    sizes = tuple(dim.get_length() if dim.is_static else -1 for dim in shape) if shape.rank.is_static else None
    return TensorSpec(name, DATATYPES[element], sizes)


def _unsupported(name: str, datatype: str) -> LoadError:
    return LoadError(f"tensor {quote(name)} is {datatype}; on OpenVINO only {', '.join(DATATYPES.values())} are served")
