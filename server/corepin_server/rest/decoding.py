"""An infer request's body to tensors. Pure functions, so that a large body can be decoded in another process."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec
from isal import isal_zlib as zlib

from corepin.errors import InvalidInputError, quote, summarize
from corepin.signature import Shape
from corepin_server.errors import TooLargeError
from corepin_server.ipc.mailbox import Data
from corepin_server.ipc.pieces import Pieces
from corepin_server.protocol.raw import checked_raw
from corepin_server.protocol.request import Head, check_counts, refuse_shared_memory, requested_output, whole_number
from corepin_server.rest.json_values import from_python, from_text, parse_leniently

T = TypeVar("T")
P = TypeVar("P")
Parameters = dict[str, Any] | None
Binary = memoryview | Pieces | None
_NULL = msgspec.Raw(b"null")
_LONG_BYTES = 16 * 1024
_DATA_ARRAY = re.compile(rb'"data"\s*:\s*(?=\[)')
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Input(msgspec.Struct, Generic[T, P], gc=False):
    name: str
    shape: Shape
    datatype: str
    parameters: dict[str, P] | None = None
    data: T = None  # type: ignore[assignment]


class Output(msgspec.Struct, Generic[P], gc=False):
    name: str
    parameters: dict[str, P] | None = None


class Body(msgspec.Struct, Generic[T, P], gc=False):
    """T is the type of a tensor's data, and P of a parameter's value."""

    inputs: list[Input[T, P]]
    id: str | None = None
    parameters: dict[str, P] | None = None
    outputs: list[Output[P]] | None = None


Decoded = tuple[str, Parameters, tuple[Head, ...], list[Data], tuple[tuple[str, int], ...], bool | frozenset[str]]
"""Id, parameters, each input's head and data, the outputs wanted, and which are binary: all, none, or those named."""
_decode_strictly = msgspec.json.Decoder(Body[msgspec.Raw, str | int | float | bool | None]).decode


def decode_request(content: bytes | memoryview | Pieces, json_length: int | None) -> Decoded:
    """With Triton's binary extension, `json_length` bytes of JSON are followed by the inputs' raw data."""
    text = content
    binary: Binary = None
    if json_length is not None:
        if json_length > len(content):
            raise InvalidInputError(
                f"Inference-Header-Content-Length is {json_length}; the body has {len(content)} bytes"
            )
        whole = content if isinstance(content, Pieces) else memoryview(content)
        text, binary = whole[:json_length], whole[json_length:]
    if not isinstance(text, bytes):
        text = bytes(text)
    body: Body[Any, Any]
    convert: Callable[[str, str, Shape, Any], Data]
    try:
        body, convert = _decode_strictly(text) if len(text) < _LONG_BYTES else _decode_around_arrays(text), from_text
    except (ValueError, RecursionError):
        body, convert = _decode_leniently(text), from_python
    if body.parameters or body.outputs or body.id or len(body.inputs) > 1:
        check_counts(len(body.inputs), len(body.outputs or ()), body.parameters or {}, body.id or "")
    heads, datas = [], []
    for each in body.inputs:
        heads.append((each.name, each.datatype, each.shape))
        if each.parameters and (size := _binary_size(each, each.parameters, binary)) is not None:
            binary = binary or memoryview(b"")
            datas.append(checked_raw(each.name, each.datatype, each.shape, binary[:size]))
            binary = binary[size:]
        elif each.data is None:
            raise InvalidInputError(f'input {quote(each.name)} has neither "data" nor a "binary_data_size" parameter')
        else:
            datas.append(convert(each.name, each.datatype, each.shape, each.data))
    if binary:
        raise InvalidInputError(f"the body has {len(binary)} bytes more than the inputs' binary_data_size add up to")
    if not body.outputs and not body.parameters:
        return body.id or "", None, tuple(heads), datas, (), False
    return body.id or "", _scalars(body.parameters), tuple(heads), datas, *_wanted_outputs(body)


def inflate(content: bytes | memoryview, limit: int) -> bytes:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        plain = inflater.decompress(content, limit + 1)
    except zlib.error as error:  # type: ignore[misc]
        raise InvalidInputError(f"the body is not compressed as its Content-Encoding says: {error}") from None
    if len(plain) > limit:
        raise TooLargeError(f"decompressed, the body is larger than the limit of {limit} bytes (--max-request-bytes)")
    if not inflater.eof or inflater.unused_data:
        raise InvalidInputError("the compressed body is cut short, or has bytes after its end")
    return plain


def decode_compressed(content: bytes | memoryview, json_length: int | None, limit: int) -> Decoded:
    return decode_request(inflate(content, limit), json_length)


def _decode_around_arrays(text: bytes) -> Body[Any, Any]:
    """Long arrays are cut out first, since merely stepping over one costs as much as reading its numbers.

    The cuts are guesses. They hold if each stand-in turns up as an input's data, where the array is then parsed.
    """
    arrays: dict[bytes, memoryview] = {}
    kept, kept_to, at = [], 0, 0
    while found := _DATA_ARRAY.search(text, at):
        start, at = found.end(), len(text)
        for follower in b'"}':
            at = place if (place := text.find(follower, start, at)) >= 0 else at
        if (end := text.rfind(b"]", start, at) + 1) - start >= _LONG_BYTES:
            stand_in = b"%d" % secrets.randbits(62)
            arrays[stand_in] = memoryview(text)[start:end]
            kept += [text[kept_to:start], stand_in]
            kept_to = end
    if arrays:
        with suppress(ValueError):
            body: Body[Any, Any] = _decode_strictly(b"".join([*kept, text[kept_to:]]))
            for each in body.inputs:
                each.data = each.data and arrays.pop(bytes(each.data), each.data)
            if not arrays:
                return body
    return _decode_strictly(text)


def _decode_leniently(text: bytes) -> Body[Any, Any]:
    if not text.strip():
        raise InvalidInputError('the body is empty; expected JSON such as {"inputs": [...]}')
    plain = parse_leniently(text)
    # Tools that keep every number as a float write the shape as [1.0, 64.0].
    with suppress(TypeError, KeyError):
        for each in plain["inputs"]:
            if type(each["shape"]) is list:
                each["shape"] = [int(n) if type(n) is float and n.is_integer() else n for n in each["shape"]]
    try:
        body = msgspec.convert(plain, Body[Any, Any])
        (body.id or "").encode()
    except ValueError as error:
        raise InvalidInputError(f"the body is not an infer request: {summarize(error)}") from None
    return body


def _binary_size(each: Input[Any, Any], parameters: dict[str, Any], binary: Binary) -> int | None:
    refuse_shared_memory(each.name, parameters)
    if parameters.get("binary_data_size") is None:
        return None
    size = whole_number("binary_data_size", parameters["binary_data_size"])
    if each.data is not None and each.data != _NULL:
        raise InvalidInputError(f'input {quote(each.name)} has both "data" and a "binary_data_size" parameter')
    if size > len(binary or b""):
        problem = "no Inference-Header-Content-Length header" if binary is None else f"only {len(binary)} bytes left"
        raise InvalidInputError(
            f"input {quote(each.name)} has a binary_data_size of {size}, but the request has {problem}"
        )
    return size


def _wanted_outputs(body: Body[Any, Any]) -> tuple[tuple[tuple[str, int], ...], bool | frozenset[str]]:
    if not body.outputs:
        return (), (body.parameters or {}).get("binary_data_output") is True
    binary = frozenset(each.name for each in body.outputs if (each.parameters or {}).get("binary_data") is True)
    return tuple(requested_output(each.name, each.parameters) for each in body.outputs), binary


def _scalars(parameters: Parameters) -> Parameters:
    """Other servers' clients put whole objects here. None of ours is one, and null means unset."""
    if not parameters:
        return None
    return {key: "..." if isinstance(v, list | dict) else v for key, v in parameters.items() if v is not None}
