"""A tensor's JSON `data` to raw bytes.

Two shortcuts take the common cases without a Python step per element. Whatever they do not accept goes to
`from_python`, which alone refuses anything.
"""

from __future__ import annotations

import json
import math
import operator
import re
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any

import msgspec
import numpy as np
import simdjson

from corepin.datatype import Array, DataType
from corepin.errors import InvalidInputError, quote
from corepin.signature import MAX_RANK, Shape
from corepin_server.ipc.mailbox import Data
from corepin_server.protocol.raw import DATATYPES, describe, does_not_fit, join_strings, narrowed, to_raw, wrong_count

MAX_CONTAINERS = 2**21
"""Where JSON becomes Python objects: each takes three bytes to write and some seventy to hold."""
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_SHORT_BYTES = 2048
_EXACT_FLOAT = 2**53
_NUMBER_CHARACTERS = b"0123456789+-.eE \t\r\n"
_FLOATS = msgspec.json.Decoder(list[float]).decode
_INTEGERS = msgspec.json.Decoder(list[int]).decode


def from_text(name: str, datatype: str, shape: Shape, text: msgspec.Raw) -> Data:
    if len(text) < _SHORT_BYTES and len(shape) <= MAX_RANK and (shortcut := _short_and_flat(datatype, shape)):
        try:
            return shortcut[1](*shortcut[0](text))
        except (msgspec.DecodeError, struct.error, OverflowError):
            pass
    known, count = describe(name, datatype, shape)
    content = bytes(text)
    if (known.is_float or known.is_integer) and (values := _number_array(content, known, shape, count)) is not None:
        return narrowed(name, values, known)
    return from_python(name, datatype, shape, parse_leniently(content))


def parse_leniently(text: bytes) -> Any:
    """Also reads NaN and Infinity, as Triton and Python write them."""
    if _containers(text) > MAX_CONTAINERS and _containers(_STRING.sub(b"", text)) > MAX_CONTAINERS:
        raise InvalidInputError(
            f"the JSON has more than {MAX_CONTAINERS} arrays and objects, which is the limit; send the data flat"
        )
    try:
        return json.loads(text, parse_float=_finite)
    except RecursionError:
        raise InvalidInputError("the JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise InvalidInputError(f"the body is not valid JSON: {error}") from None
    except InvalidInputError:
        raise
    except ValueError:
        raise InvalidInputError("the body is not valid JSON: it is not UTF-8, or has a number far too long") from None


def from_python(name: str, datatype: str, shape: Shape, data: Any) -> Data:
    known, count = describe(name, datatype, shape)
    if type(data) is not list and shape:
        raise InvalidInputError(f'input {quote(name)} needs its "data" as an array')
    items, nesting = _flatten(name, data)
    if len(items) != count:
        raise wrong_count(name, shape, len(items))
    if not _nests_like(nesting, shape):
        raise InvalidInputError(f"input {quote(name)} is nested as {nesting}, which is unlike its shape {list(shape)}")
    kinds = set(map(type, items))
    try:
        if known is DataType.BYTES and kinds <= {str}:
            return join_strings(map(str.encode, items))
        if known is DataType.BOOL and kinds <= {bool}:
            return to_raw(np.array(items, np.bool_))
        if known.is_float and kinds <= {int, float}:
            return narrowed(name, np.array(items, np.float64), known)
        if known.is_integer and kinds <= {int, float}:
            return to_raw(np.array([_whole(item) for item in items] if float in kinds else items, known.dtype))
    except (OverflowError, UnicodeEncodeError):
        pass
    raise does_not_fit(name, known)


@lru_cache(maxsize=1024)
def _short_and_flat(datatype: str, shape: Shape) -> tuple[Callable[[Any], Any], Callable[..., bytes]] | None:
    known = DATATYPES.get(datatype)
    if known is None or known is DataType.BF16 or not (known.is_float or known.is_integer):
        return None
    if not all(0 < size < _SHORT_BYTES for size in shape) or math.prod(shape) >= _SHORT_BYTES:
        return None
    code = {"l": "q", "L": "Q"}.get(known.dtype.char, known.dtype.char)
    return _FLOATS if known.is_float else _INTEGERS, struct.Struct(f"<{math.prod(shape)}{code}").pack


def _number_array(text: bytes, datatype: DataType, shape: Shape, count: int) -> Array | None:
    kind, dtype = ("d", "f8") if datatype.is_float else ("u", "u8") if datatype is DataType.UINT64 else ("i", "i8")
    try:
        array = simdjson.Parser().parse(text)
        values = np.frombuffer(array.as_buffer(of_type=kind), dtype) if type(array) is simdjson.Array else None
    except (TypeError, ValueError, RuntimeError):
        return None
    if values is None or len(values) != count or not count:
        return None
    if text.find(b"[", 1) < 0:
        return values
    # `as_buffer` flattens ragged arrays without a word, so the brackets and commas are compared with a regular one's.
    nesting: list[int] = []
    while type(array) is simdjson.Array and len(array) and len(nesting) <= MAX_RANK:
        nesting.append(len(array))
        array = array[0]
    if math.prod(nesting) != count or len(nesting) > MAX_RANK or not _nests_like(nesting, shape):
        return None
    skeleton = b""
    for size in reversed(nesting):
        skeleton = b"[" + (skeleton + b",") * (size - 1) + skeleton + b"]"
    return values if text.translate(None, _NUMBER_CHARACTERS) == skeleton else None


def _flatten(name: str, data: Any) -> tuple[list[Any], list[int]]:
    items = [data]
    nesting: list[int] = []
    while list in (kinds := set(map(type, items))):
        if len(kinds) > 1 or len(set(map(len, items))) > 1:
            raise InvalidInputError(f"input {quote(name)} is ragged: its nested arrays differ in length or depth")
        if len(nesting) == MAX_RANK:
            raise InvalidInputError(f"input {quote(name)} is nested more than {MAX_RANK} deep, which is the limit")
        nesting.append(len(items[0]))
        items = list(chain.from_iterable(items))
    return items, nesting


def _nests_like(nesting: Sequence[int], shape: Shape) -> bool:
    """Neighbouring dimensions may be run together, so flat data suits any shape, but transposed data none."""
    strides = {1, *accumulate(reversed(shape), operator.mul)}
    return 0 in shape or strides.issuperset(accumulate(reversed(nesting), operator.mul))


def _containers(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def _finite(text: str) -> float:
    if math.isinf(value := float(text)):
        raise InvalidInputError("the body has a number that does not fit any datatype; write infinity as Infinity")
    return value


def _whole(item: float) -> int:
    if type(item) is float and not (abs(item) < _EXACT_FLOAT and item.is_integer()):
        raise OverflowError
    return int(item)
