"""What every adapter needs of an ONNX file: the signature it declares, and a copy that gives those outputs.

Workers import this module, so it stays clear of onnx_ir and keeps no parsed model alive.
"""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from corepin.cache import Cache, digest_files
from corepin.datatype import DataType
from corepin.errors import ConfigError, LoadError, quote
from corepin.model import ModelFile, read_onnx
from corepin.signature import Signature, TensorSpec

if TYPE_CHECKING:
    import onnx

_LARGEST_SHAPE_CONSTANT = 1024


def declared_signature(model: ModelFile, save_tensors: Sequence[str] = ()) -> Signature:
    """The file's inputs and tensor outputs, then the saved tensors.

    A ZipMap output, as scikit-learn's converter writes, is given as the table of scores that it wraps.
    Other outputs that are not tensors are left out.
    """
    return _examine(model, tuple(save_tensors))[0]


def operators_reached(model: ModelFile, save_tensors: Sequence[str]) -> Mapping[str, frozenset[str]]:
    """For each input, the types of the operators that depend on it."""
    return _examine(model, tuple(save_tensors))[2]


def engine_ready(model: ModelFile, save_tensors: Sequence[str], cache: Cache) -> ModelFile:
    """Plain files whose graph outputs are those of `declared_signature`, in its order. Its digest is its own."""
    if not _examine(model, tuple(save_tensors))[1]:
        return model.without_links(cache)

    def with_served_outputs() -> onnx.ModelProto:
        proto = read_onnx(model.path)
        _serve_tensors(proto, save_tensors, model.path)
        return proto

    return edited_copy(model, ("outputs", *save_tensors), with_served_outputs, cache)


def edited_copy(model: ModelFile, edit_key: object, edit: Callable[[], onnx.ModelProto], cache: Cache) -> ModelFile:
    """The model that `edit` returns, cached beside copies of the external weights of `model`."""

    def build(folder: Path) -> None:
        model.copy_to(folder).path.write_bytes(edit().SerializeToString())

    folder = cache.entry("edited", (model.digest, model.path.name, edit_key), build)
    copy = replace(model, path=folder / model.path.name)
    return replace(copy, digest=digest_files(copy.files))


def check_saved_names(save_tensors: Sequence[str], known: Collection[str]) -> None:
    for name in save_tensors:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=5, cutoff=0.5)
            hint = "near matches" if near else "its last tensors are"
            listed = ", ".join(map(quote, near or list(known)[-5:]))
            raise ConfigError(f"save_tensors names {quote(name)}, which is not in the model; {hint}: {listed}")


@lru_cache(maxsize=16)
def _examine(model: ModelFile, save_tensors: tuple[str, ...]) -> tuple[Signature, bool, dict[str, frozenset[str]]]:
    """The signature, whether the file needs an edit to give it, and `operators_reached`: one parse for all."""
    proto = read_onnx(model.path)
    edited = _serve_tensors(proto, save_tensors, model.path)
    return _signature(proto.graph, model.path), edited, _reached(proto)


def _reached(proto: onnx.ModelProto) -> dict[str, frozenset[str]]:
    """A body or a function counts as all the operators in it."""
    in_functions = {node.op_type for function in proto.functions for node in function.node}
    functions = {function.name for function in proto.functions}
    origins = {value.name: {value.name} for value in _fed_inputs(proto.graph)}
    reached = {name: set[str]() for name in origins}
    for node in proto.graph.node:
        inner = [node]
        for each in inner:
            inner += [nested for attribute in each.attribute for nested in attribute.g.node]
        sources = {source for each in inner for name in each.input for source in origins.get(name, ())}
        origins |= dict.fromkeys(filter(None, node.output), sources)
        types = {each.op_type for each in inner}
        for source in sources:
            reached[source] |= types | in_functions if types & functions else types
    return {name: frozenset(types) for name, types in reached.items()}


def _serve_tensors(proto: onnx.ModelProto, save_tensors: Sequence[str], path: Path) -> bool:
    """Makes the graph's outputs the ones to serve, and says whether that changed anything."""
    import onnx

    graph = proto.graph
    before = [output.SerializeToString() for output in graph.output]
    _unwrap_zip_maps(proto)
    if save_tensors:
        made = [name for node in graph.node for name in node.output if name]
        check_saved_names(save_tensors, dict.fromkeys([*(value.name for value in _fed_inputs(graph)), *made]))
    outputs = {value.name: value for value in graph.output}
    outputs |= {name: onnx.ValueInfoProto(name=name) for name in save_tensors if name not in outputs}
    if untyped := [name for name, value in outputs.items() if not _has_type(value)]:
        outputs |= _inferred(proto, untyped)
    for name in save_tensors:
        if _spec(outputs[name]) is None:
            raise ConfigError(f"save_tensors names {quote(name)}, which is {_kind(outputs[name])}; it cannot be served")
    served = [value.SerializeToString() for value in outputs.values() if _spec(value)]
    if not served:
        first = next(iter(outputs.values()))
        raise LoadError(f"{path} has no output that can be served: {quote(first.name)} is {_kind(first)}")
    del graph.output[:]
    graph.output.extend(map(onnx.ValueInfoProto.FromString, served))
    return served != before


def _unwrap_zip_maps(proto: onnx.ModelProto) -> None:
    from onnx import TensorProto, helper

    outputs = {value.name: value for value in proto.graph.output}
    consumed = {name for node in proto.graph.node for name in node.input}
    for node in proto.graph.node:
        if node.op_type == "ZipMap" and node.output[0] in outputs.keys() - consumed:
            classes = sum(len(labels.ints) + len(labels.strings) for labels in node.attribute)
            outputs[node.output[0]].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, classes]))
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]
            if not any(opset.domain in ("", "ai.onnx") for opset in proto.opset_import):
                proto.opset_import.append(helper.make_opsetid("", 13))


def _inferred(proto: onnx.ModelProto, names: list[str]) -> dict[str, onnx.ValueInfoProto]:
    import onnx

    outline = _without_weights(proto)
    graph = onnx.shape_inference.infer_shapes(outline, data_prop=True).graph
    found = {value.name: value for value in (*graph.input, *graph.value_info) if _has_type(value)}
    if missing := [name for name in names if name not in found]:
        found |= _inferred_by_onnxruntime(outline, missing)
    return {name: found[name] for name in names if name in found}


def _inferred_by_onnxruntime(outline: onnx.ModelProto, names: list[str]) -> dict[str, onnx.ValueInfoProto]:
    """ONNX itself knows no types downstream of ONNX Runtime's own operators, which optimised transformers use."""
    import onnxruntime
    from onnx import TensorProto, ValueInfoProto, helper

    outline.graph.output.extend(ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(
            outline.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception:
        return {}
    codes = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}
    return {
        output.name: helper.make_tensor_value_info(output.name, codes[output.type], output.shape or None)
        for output in session.get_outputs()
        if output.type in codes
    }


def _without_weights(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A small stand-in for type inference: it has no outputs, and its weights have become inputs."""
    from onnx import helper

    graph = proto.graph
    constants, inputs = [], _fed_inputs(graph)
    for tensor in graph.initializer:
        if tensor.external_data or math.prod(tensor.dims) > _LARGEST_SHAPE_CONSTANT:
            inputs.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        else:
            constants.append(tensor)
    known = [value for value in (*graph.value_info, *graph.output) if _has_type(value)]
    outline = helper.make_graph(graph.node, "outline", inputs, [], constants, None, known, graph.sparse_initializer)
    return helper.make_model(
        outline, ir_version=max(proto.ir_version, 4), opset_imports=proto.opset_import, functions=proto.functions
    )


def _fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in weights]


def _signature(graph: onnx.GraphProto, path: Path) -> Signature:
    def required(value: onnx.ValueInfoProto) -> TensorSpec:
        if spec := _spec(value):
            return spec
        raise LoadError(
            f"input {quote(value.name)} of {path} is {_kind(value)}; only tensors of {', '.join(DataType)} are served"
        )

    return Signature(tuple(map(required, _fed_inputs(graph))), tuple(map(required, graph.output)))


def _spec(value: onnx.ValueInfoProto) -> TensorSpec | None:
    tensor = value.type.tensor_type
    datatype = DataType.from_onnx(tensor.elem_type)
    if datatype is None:
        return None
    shape = tuple(max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
    return TensorSpec(value.name, datatype, shape if tensor.HasField("shape") else None)


def _has_type(value: onnx.ValueInfoProto) -> bool:
    return value.type.WhichOneof("value") not in (None, "tensor_type") or value.type.tensor_type.elem_type != 0


def _kind(value: onnx.ValueInfoProto) -> str:
    from onnx import TensorProto

    if not _has_type(value):
        return "of a type that cannot be worked out"
    if value.type.HasField("tensor_type"):
        code = value.type.tensor_type.elem_type
        return f"a tensor of {next((name for name, known in TensorProto.DataType.items() if known == code), code)}"
    kind = str(value.type.WhichOneof("value")).removesuffix("_type").replace("_", " ")
    return f"an ONNX {kind}"
