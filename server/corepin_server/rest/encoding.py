"""Outputs to an infer response's body. Pure functions, so that a large one can be encoded in another process."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import orjson
from isal import isal_zlib as zlib

from corepin.datatype import DataType
from corepin.errors import InvalidInputError
from corepin.signature import Shape
from corepin_server.ipc.contract import RawTensor
from corepin_server.ipc.mailbox import Data, sendable
from corepin_server.protocol.raw import split_strings

ENCODINGS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
Encoded = tuple[list[Data], int | None]
"""The body in parts, and the length of its JSON if binary data follows that."""
Origin = tuple[str, str, str, str | None]
"""Model, version, backend and fallback reason."""
_NUMPY = orjson.OPT_SERIALIZE_NUMPY
_BYTES, _BF16, _N = DataType.BYTES, DataType.BF16, ord("n")


def encode_response(
    origin: Origin,
    request_id: str,
    specs: Sequence[tuple[str, DataType]],
    tensors: Sequence[RawTensor],
    binary: bool | frozenset[str],
    encoding: bytes | None,
) -> Encoded:
    outputs: list[bytes] = []
    parts: list[Data] = [b""]
    for place, (shape, data) in enumerate(tensors):
        name, datatype = specs[place]
        if binary and (binary is True or name in binary):
            size = memoryview(data).nbytes
            outputs.append(b'%b,"parameters":{"binary_data_size":%d}}' % (_output_start(name, datatype, shape), size))
            parts.append(data)
        else:
            outputs.append(
                b'%b,"data":%b}' % (_output_start(name, datatype, shape), _values(name, datatype, shape, data))
            )
    with_id = b',"id":' + orjson.dumps(request_id) if request_id else b""
    parts[0] = text = b'%b%b,"outputs":[%b]}' % (_response_start(origin), with_id, b",".join(outputs))
    json_length = len(text) if len(parts) > 1 else None
    if encoding is not None:
        parts = [zlib.compress(b"".join(parts), 1, ENCODINGS[encoding])]
    return parts, json_length


def encode_for_front_end(*args: Any) -> Encoded:
    parts, json_length = encode_response(*args)
    return [sendable(part) for part in parts], json_length


@lru_cache(maxsize=64)
def preferred_encoding(accept_encoding: bytes) -> bytes | None:
    best, best_weight = None, 0.0
    for item in accept_encoding.lower().replace(b" ", b"").split(b","):
        name, _, quality = item.partition(b";q=")
        try:
            weight = float(quality or 1)
        except ValueError:
            continue
        if (name in ENCODINGS or name == b"identity") and weight > best_weight:
            best, best_weight = name, weight
    return best if best in ENCODINGS else None


@lru_cache(maxsize=1024)
def _response_start(origin: Origin) -> bytes:
    model, version, backend, fallback_reason = origin
    parameters = {"backend": backend} | ({} if fallback_reason is None else {"fallback_reason": fallback_reason})
    return orjson.dumps({"model_name": model, "model_version": version, "parameters": parameters})[:-1]


@lru_cache(maxsize=4096)
def _output_start(name: str, datatype: DataType, shape: Shape) -> bytes:
    return orjson.dumps({"name": name, "datatype": datatype, "shape": shape})[:-1]


def _values(name: str, datatype: DataType, shape: Shape, data: Any) -> bytes:
    if datatype is _BYTES:
        try:
            return orjson.dumps([item.decode() for item in split_strings(data, math.prod(shape)) or ()])
        except UnicodeDecodeError:
            raise InvalidInputError(
                f'output "{name}" is not UTF-8, so JSON cannot carry it; ask for it with "binary_data": true'
            ) from None
    values = np.frombuffer(data, datatype.dtype)
    if datatype is _BF16:
        values = values.astype(np.float32)
    text = orjson.dumps(values, None, _NUMPY)
    # orjson writes NaN and infinity as null, and nothing else in an array has that letter.
    return json.dumps(values.tolist(), separators=(",", ":")).encode() if _N in text else text
