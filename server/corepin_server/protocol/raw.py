"""Tensors as the protocol's raw bytes: little-endian elements, and for BYTES each string after its 4-byte length."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from corepin.datatype import Array, DataType
from corepin.errors import InvalidInputError, quote
from corepin.signature import MAX_RANK, Shape
from corepin_server.ipc.mailbox import Data, sendable
from corepin_server.ipc.pieces import Pieces

MAX_ELEMENTS = 2**31 - 1
MAX_STRINGS = 2**20
DATATYPES = {datatype.value: datatype for datatype in DataType}
_LENGTH = struct.Struct("<I")
_SMALL_BYTES = 4096


def describe(name: str, datatype: str, shape: Sequence[int]) -> tuple[DataType, int]:
    """An input's datatype and element count, checked against the limits before anything is allocated."""
    known = DATATYPES.get(datatype)
    if known is None:
        raise InvalidInputError(
            f"input {quote(name)} has datatype {quote(datatype)}; expected one of {', '.join(DataType)}"
        )
    if len(shape) > MAX_RANK:
        raise InvalidInputError(f"input {quote(name)} has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise InvalidInputError(f"input {quote(name)} has shape {list(shape)}; a dimension cannot be negative")
    limit = MAX_STRINGS if known is DataType.BYTES else MAX_ELEMENTS
    # An empty tensor's other dimensions still size what the model computes.
    if math.prod(filter(None, shape)) > limit:
        raise InvalidInputError(
            f"input {quote(name)} has shape {quote(list(shape))}, past the limit of {limit} elements"
        )
    return known, math.prod(shape)


def wrong_count(name: str, shape: Sequence[int], found: int) -> InvalidInputError:
    return InvalidInputError(
        f"input {quote(name)} has {found} values; its shape {list(shape)} needs {math.prod(shape)}"
    )


def checked_raw(name: str, datatype: str, shape: Sequence[int], data: bytes | memoryview | Pieces) -> Data:
    """Strings are counted later, by the worker, since that takes a step for each."""
    known, count = describe(name, datatype, shape)
    if known is not DataType.BYTES and len(data) != (needed := count * known.dtype.itemsize):
        raise InvalidInputError(
            f"input {quote(name)} has {len(data)} bytes; {known} with shape {list(shape)} needs {needed}"
        )
    if known is DataType.BOOL and np.frombuffer(bytes(data), np.uint8).max(initial=0) > 1:
        raise InvalidInputError(f"input {quote(name)} is BOOL, so each byte must be 0 or 1")
    return data if type(data) is bytes and len(data) < _SMALL_BYTES else sendable(data)


def narrowed(name: str, values: Array, datatype: DataType) -> Data:
    """Numbers in the datatype's own width. One that does not fit is refused, never wrapped or made infinite."""
    dtype = datatype.dtype
    if datatype.is_integer and values.dtype != dtype and values.size:
        limits = np.iinfo(dtype)
        if int(values.min()) < limits.min or int(values.max()) > limits.max:
            raise does_not_fit(name, datatype)
    with np.errstate(over="ignore"):
        result = values.astype(dtype, copy=False)
    may_overflow = result is not values and datatype.is_float and not np.isfinite(result).all()
    if may_overflow and np.isfinite(values[~np.isfinite(result)]).any():
        raise does_not_fit(name, datatype)
    return to_raw(result)


def does_not_fit(name: str, datatype: DataType) -> InvalidInputError:
    if datatype.is_integer:
        expected = f"whole numbers from {np.iinfo(datatype.dtype).min} to {np.iinfo(datatype.dtype).max}"
    else:
        expected = {DataType.BOOL: "true or false", DataType.BYTES: "strings"}.get(datatype, "numbers within its range")
    return InvalidInputError(f"input {quote(name)} has a value that does not fit {datatype}; expected {expected}")


def join_strings(items: Iterable[bytes]) -> Data:
    return sendable(b"".join([_LENGTH.pack(len(item)) + item for item in items]))


def split_strings(data: Data, most: int) -> list[bytes] | None:
    """None if the lengths do not add up, or there are more than `most` strings."""
    content, at = bytes(data), 0
    items: list[bytes] = []
    while at + 4 <= len(content) and len(items) < most:
        end = at + 4 + _LENGTH.unpack_from(content, at)[0]
        items.append(content[at + 4 : end])
        at = end
    return items if at == len(content) else None


def to_raw(array: Array) -> Data:
    if array.dtype.hasobject:
        return join_strings(array.flat)
    if array.nbytes < _SMALL_BYTES:
        return array.tobytes()
    return sendable(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def from_raw(name: str, datatype: DataType, shape: Shape, data: Any) -> Array:
    if datatype is not DataType.BYTES:
        return np.ndarray(shape, datatype.dtype, data)
    items = split_strings(data, math.prod(shape))
    if items is None or len(items) != math.prod(shape):
        raise InvalidInputError(
            f"input {quote(name)} does not hold the {math.prod(shape)} strings that its shape {list(shape)} needs, "
            "each after its length as 4 little-endian bytes"
        )
    return np.array(items, dtype=object).reshape(shape)
