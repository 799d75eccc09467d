"""A ModelInferRequest to tensors. Pure functions, so that a large one can be decoded in another process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from corepin.datatype import DataType
from corepin.errors import CorepinError, InvalidInputError, quote
from corepin.process import outcome
from corepin.signature import MAX_RANK, Shape
from corepin_server.ipc.mailbox import Data
from corepin_server.proto import pb
from corepin_server.protocol.raw import checked_raw, describe, join_strings, narrowed, to_raw, wrong_count
from corepin_server.protocol.request import (
    MAX_PARAMETERS,
    MAX_TENSORS,
    Head,
    check_counts,
    refuse_shared_memory,
    requested_output,
)

Raws = Sequence[bytes | memoryview]
Decoded = tuple[dict[str, Any] | None, tuple[Head, ...], list[Data], tuple[tuple[str, int], ...]]
"""Parameters, each input's head and data, and the outputs wanted."""

_CONTENTS = {
    DataType.BOOL: ("bool_contents", "?"),
    **dict.fromkeys((DataType.INT8, DataType.INT16, DataType.INT32), ("int_contents", "i4")),
    DataType.INT64: ("int64_contents", "i8"),
    **dict.fromkeys((DataType.UINT8, DataType.UINT16, DataType.UINT32), ("uint_contents", "u4")),
    DataType.UINT64: ("uint64_contents", "u8"),
    DataType.FP32: ("fp32_contents", "f4"),
    DataType.FP64: ("fp64_contents", "f8"),
    DataType.BYTES: ("bytes_contents", "O"),
}
_RAW_INPUT_TAG = 7 << 3 | 2
_FIXED_SIZES = {1: 8, 5: 4}
_MOST_FIELDS = 3 * MAX_TENSORS + MAX_PARAMETERS + 16
_NOT_A_REQUEST = "the message is not a ModelInferRequest"
_parse = pb.ModelInferRequest.FromString


def parse(content: bytes | memoryview) -> pb.ModelInferRequest:
    try:
        return _parse(content)  # type: ignore[arg-type]
    except DecodeError:
        raise InvalidInputError(_NOT_A_REQUEST) from None


def split_off_raws(content: bytes) -> tuple[bytes, Raws]:
    """The message without its raw_input_contents, and views of those, which protobuf would copy twice."""
    view, at = memoryview(content), 0
    rest: list[memoryview] = []
    raws: list[memoryview] = []
    while at < len(content):
        if len(rest) + len(raws) == _MOST_FIELDS:
            raise InvalidInputError(f"the message has more than {_MOST_FIELDS} fields, which is the limit")
        tag, end = _varint(content, at)
        if tag & 7 in _FIXED_SIZES:
            end += _FIXED_SIZES[tag & 7]
        else:
            size, start = _varint(content, end)
            end = start + size if tag & 7 == 2 else start
        if end > len(content):
            raise InvalidInputError(_NOT_A_REQUEST)
        if tag == _RAW_INPUT_TAG:
            raws.append(view[start:end])
        else:
            rest.append(view[at:end])
        at = end
    return b"".join(rest) if raws else content, raws


def decode(message: pb.ModelInferRequest, raws: Raws) -> Decoded:
    inputs, outputs, parameters = message.inputs, message.outputs, message.parameters
    check_counts(len(inputs), len(outputs), parameters, message.id)
    if raws and len(raws) != len(inputs):
        raise InvalidInputError(
            f"raw_input_contents has {len(raws)} entries; it needs one for each of {len(inputs)} inputs"
        )
    heads, datas = [], []
    for place, tensor in enumerate(inputs):
        name, datatype = tensor.name, tensor.datatype
        if len(sizes := tensor.shape) > MAX_RANK:
            describe(name, datatype, sizes)
        shape = tuple(sizes[:])
        heads.append((name, datatype, shape))
        if not raws:
            refuse_shared_memory(name, tensor.parameters)
            datas.append(_typed_contents(name, datatype, shape, tensor.contents))
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise InvalidInputError(
                f"input {quote(name)} has contents beside raw_input_contents; send one or the other"
            )
        else:
            datas.append(checked_raw(name, datatype, shape, raws[place]))
    wanted = tuple(requested_output(each.name, _plain(each.parameters)) for each in outputs) if outputs else ()
    return _plain(parameters) if parameters else None, tuple(heads), datas, wanted


def decode_whole(content: bytes | memoryview) -> tuple[str, str, str, Decoded | CorepinError]:
    """With the model, version and id, which even a refusal needs."""
    message = parse(content)
    return message.model_name, message.model_version, message.id, outcome(decode, message, message.raw_input_contents)


def _varint(content: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(content[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise InvalidInputError(_NOT_A_REQUEST)


def _typed_contents(name: str, datatype: str, shape: Shape, contents: pb.InferTensorContents) -> Data:
    known, count = describe(name, datatype, shape)
    field, dtype = _CONTENTS.get(known, ("raw_input_contents", ""))
    filled = [descriptor.name for descriptor, _ in contents.ListFields()]
    if filled not in ([], [field]) or (count and not dtype):
        raise InvalidInputError(f"input {quote(name)} is {known}, so its values go in {field} and nowhere else")
    values = getattr(contents, field) if dtype else ()
    if len(values) != count:
        raise wrong_count(name, shape, len(values))
    if known is DataType.BYTES or not count:
        return join_strings(values)
    if known.is_float:
        # Packed floats are already their raw bytes, after a tag and a length.
        contents.DiscardUnknownFields()
        return checked_raw(name, datatype, shape, memoryview(contents.SerializeToString())[-count * int(dtype[1]) :])
    array = np.array(values, dtype)
    return to_raw(array) if known is DataType.BOOL else narrowed(name, array, known)


def _plain(parameters: Mapping[str, pb.InferParameter]) -> dict[str, Any]:
    kinds = ((key, value, value.WhichOneof("parameter_choice")) for key, value in parameters.items())
    return {key: getattr(value, kind) for key, value, kind in kinds if kind}
