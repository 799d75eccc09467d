"""The datatypes that ONNX Runtime's Python binding cannot carry as they are: BF16 and BYTES."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from corepin.cache import Cache
from corepin.datatype import Array, DataType
from corepin.graph.onnx_file import edited_copy
from corepin.model import ModelFile, read_onnx
from corepin.signature import Runner, Signature

if TYPE_CHECKING:
    import onnx

# The binding takes and gives only valid text. A byte that is not UTF-8 travels as the private-use character
# _ESCAPES + byte; so do the four bytes of such a character itself, which makes the mapping reversible.
_ESCAPES = 0x10FE00
_NEEDS_ESCAPE = re.compile("[\udc80-\udcff\U0010fe80-\U0010feff]")
_UNESCAPE = {_ESCAPES + byte: 0xDC00 + byte for byte in range(0x80, 0x100)}
_WIDENED = "{}/corepin:float"


def with_readable_outputs(model: ModelFile, signature: Signature, cache: Cache) -> ModelFile:
    """The binding cannot return BF16, so each such output gets a float32 twin, which holds it exactly."""
    names = [spec.name for spec in signature.outputs if spec.datatype is DataType.BF16]

    def add_twins() -> onnx.ModelProto:
        from onnx import TensorProto, helper

        proto = read_onnx(model.path)
        for name in names:
            twin = _WIDENED.format(name)
            proto.graph.node.append(helper.make_node("Cast", [name], [twin], to=TensorProto.FLOAT))
            proto.graph.output.append(helper.make_tensor_value_info(twin, TensorProto.FLOAT, None))
        return proto

    return edited_copy(model, "float twins", add_twins, cache) if names else model


def converting(run: Runner, signature: Signature) -> Runner:
    """`run` itself where the model has neither datatype."""
    feeds = {spec.name: _TO_ENGINE[spec.datatype] for spec in signature.inputs if spec.datatype in _TO_ENGINE}
    reads = {spec.name: _FROM_ENGINE[spec.datatype] for spec in signature.outputs if spec.datatype in _FROM_ENGINE}
    twins = {spec.name: _WIDENED.format(spec.name) for spec in signature.outputs if spec.datatype is DataType.BF16}

    def run_converted(inputs: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
        fed = {name: feeds[name](value) if name in feeds else value for name, value in inputs.items()}
        values = run(fed, [twins.get(name, name) for name in names])
        return [reads[name](value) if name in reads else value for name, value in zip(names, values, strict=True)]

    return run_converted if feeds or reads else run


def _escape(match: re.Match[str]) -> str:
    return "".join(chr(_ESCAPES + byte) for byte in match[0].encode(errors="surrogateescape"))


def _as_text(array: Array) -> Array:
    items = [_NEEDS_ESCAPE.sub(_escape, item.decode(errors="surrogateescape")) for item in array.flat]
    return np.array(items, dtype=object).reshape(array.shape)


def _as_bytes(array: Array) -> Array:
    items = [item.translate(_UNESCAPE).encode(errors="surrogateescape") for item in array.flat]
    return np.array(items, dtype=object).reshape(array.shape)


def _as_ort_value(array: Array) -> Any:
    from onnxruntime import OrtValue

    bits = array.view(np.uint16)
    return OrtValue.ortvalue_from_numpy_with_onnx_type(bits, DataType.BF16.onnx_code)


_TO_ENGINE: dict[DataType, Callable[[Array], Any]] = {DataType.BYTES: _as_text, DataType.BF16: _as_ort_value}
_FROM_ENGINE: dict[DataType, Callable[[Array], Array]] = {
    DataType.BYTES: _as_bytes,
    DataType.BF16: lambda array: array.astype(DataType.BF16.dtype),
}
