"""One infer request over HTTP: its headers, its body, and its response."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

import orjson

from corepin.datatype import DataType
from corepin.errors import CorepinError, InvalidInputError, quote
from corepin_server.access import Access
from corepin_server.errors import OverloadedError, TooLargeError, UnsupportedEncodingError, status_of
from corepin_server.front.helpers import INLINE_BYTES, Helpers
from corepin_server.front.router import Router
from corepin_server.ipc.contract import RawTensor
from corepin_server.ipc.mailbox import Data, sendable
from corepin_server.ipc.pieces import Pieces
from corepin_server.protocol.raw import checked_raw, join_strings
from corepin_server.protocol.request import InferRequest, Sending
from corepin_server.rest.decoding import Decoded, decode_compressed, decode_request
from corepin_server.rest.encoding import ENCODINGS, Encoded, encode_for_front_end, encode_response, preferred_encoding
from corepin_server.tasks import spawn

ExtraHeaders = tuple[tuple[bytes, bytes], ...]
JSON: ExtraHeaders = ((b"content-type", b"application/json"),)
_ERROR_HEADERS = {
    401: (*JSON, (b"www-authenticate", b"Bearer")),
    415: (*JSON, (b"accept-encoding", b"gzip, deflate")),
    429: (*JSON, (b"retry-after", b"1")),
}
_INLINE_COMPRESSION_BYTES = 64 * 1024
_UNCOUNTED_BYTES = 64 * 1024
_SMALL_CHUNK_BYTES = 4096
_READ_HEADERS = frozenset(
    {b"content-length", b"content-encoding", b"accept-encoding", b"inference-header-content-length", b"traceparent"}
)


@dataclass
class Service:
    router: Router
    access: Access
    helpers: Helpers
    max_request_bytes: int
    spare_bytes: int
    """For bodies that are still arriving or being decoded."""


class Responder(Protocol):
    def send_response(self, status: int, headers: ExtraHeaders, parts: Sequence[Data]) -> None: ...


def error_response(error: CorepinError) -> tuple[int, ExtraHeaders, bytes]:
    status = status_of(error).http
    return (
        status,
        _ERROR_HEADERS.get(status, JSON),
        orjson.dumps({"error": str(error).encode(errors="replace").decode()}),
    )


class HttpInfer(InferRequest):
    """Call `begin`, then `feed` for each piece of the body, then `finish`. It may respond at any of them."""

    protocol = "http"
    _json_length: int | None = None
    _compressed = False
    _encoding: bytes | None = None
    _binary_outputs: bool | frozenset[str] = False
    _declared_size = 0
    _counted = 0

    def __init__(self, service: Service, responder: Responder, model: str, version: str) -> None:
        self.arrived = monotonic()
        self.model, self.version = model, version
        self._service, self._responder = service, responder
        self._chunks: list[bytes] = []

    def begin(self, headers: Sequence[tuple[bytes, bytes]]) -> None:
        service = self._service
        try:
            if service.access.api_keys:
                service.access.check_use(headers)
            for name, value in headers:
                # A length of four digits is within every limit, and is all that most requests have of these.
                if name in _READ_HEADERS and (name != b"content-length" or len(value) > 4):
                    self._read_header(name, value)
            service.router.check_room(self.model, self.version, self._declared_size)
        except CorepinError as error:
            service.router.refuse(self, error)

    def feed(self, chunk: bytes) -> None:
        if self.done:
            return
        chunks = self._chunks
        # A sender of tiny chunks would otherwise cost an object for every few bytes.
        if chunks and len(chunks[-1]) + len(chunk) < _SMALL_CHUNK_BYTES:
            chunks[-1] += chunk
        else:
            chunks.append(chunk)
        self.size += len(chunk)
        service = self._service
        if self.size > service.max_request_bytes:
            service.router.refuse(self, self._too_large())
        elif self.size > _UNCOUNTED_BYTES:
            self._counted += len(chunk)
            service.spare_bytes -= len(chunk)
            if service.spare_bytes < 0:
                service.router.refuse(self, OverloadedError("too many large requests are arriving; try again later"))

    def finish(self) -> None:
        if self.done:
            return
        content = b"".join(self._chunks) if self.size <= _UNCOUNTED_BYTES else Pieces(self._chunks)
        json_length = self._json_length
        self._chunks = []
        if self._compressed or json_length == 0 or (json_length or len(content)) > INLINE_BYTES:
            spawn(self._decode_slowly(content))
            return
        try:
            decoded = decode_request(content, json_length)
        except Exception as error:
            self._service.router.refuse(self, error)
        else:
            self._submit(decoded)

    def give_up(self, error: Exception) -> None:
        self._service.router.refuse(self, error)

    def respond(self, outputs: Sequence[RawTensor], backend: str, fallback_reason: str | None) -> Sending | None:
        origin = (self.model, self.served_version, backend, fallback_reason)
        specs, binary, encoding = self.form.outputs, self._binary_outputs, self._encoding
        work = 0
        for place, (_, data) in enumerate(outputs):
            if encoding or not (binary and (binary is True or specs[place][0] in binary)):
                work += len(data)  # type: ignore[arg-type]
        if work > (_INLINE_COMPRESSION_BYTES if encoding else INLINE_BYTES):
            tensors = [(shape, sendable(data)) for shape, data in outputs]
            assert self.queue is not None
            self.queue.hold(self, work)
            return self._encode_slowly(origin, self.id, specs, tensors, binary, encoding)
        self._send(encode_response(origin, self.id, specs, outputs, binary, encoding))
        return None

    def respond_with_error(self, error: CorepinError) -> None:
        self._release_body()
        status, headers, body = error_response(error)
        self._responder.send_response(status, headers, [body])

    def _read_header(self, name: bytes, value: bytes) -> None:
        if name == b"accept-encoding":
            self._encoding = preferred_encoding(value[:256])
        elif name == b"content-length":
            self._declared_size = int(value)
            if self._declared_size > self._service.max_request_bytes:
                raise self._too_large()
        elif name == b"content-encoding":
            self._compressed = value.lower() in ENCODINGS
            if not self._compressed and value.lower() not in (b"identity", b""):
                shown = quote(value.decode("latin-1"))
                raise UnsupportedEncodingError(f"Content-Encoding {shown} is not supported; use gzip or deflate")
        elif name == b"traceparent":
            self.traceparent = value.decode("latin-1")
        elif value.isdigit() and len(value) < 20:
            self._json_length = int(value)
        else:
            raise InvalidInputError("Inference-Header-Content-Length must be the JSON's length in bytes")

    def _too_large(self) -> TooLargeError:
        limit = self._service.max_request_bytes
        return TooLargeError(f"the body is larger than the limit of {limit} bytes (--max-request-bytes)")

    def _release_body(self) -> None:
        self._service.spare_bytes += self._counted
        self._chunks, self._counted = [], 0

    def _submit(self, decoded: Decoded, from_helper: bool = False) -> None:
        self.id, self.parameters, self.heads, self.datas, self.outputs, self._binary_outputs = decoded
        if from_helper:
            self.take_from_helper(self.datas)
        if self._counted:
            self._release_body()
        self._service.router.submit(self)

    async def _decode_slowly(self, content: bytes | Pieces) -> None:
        service = self._service
        try:
            if self._json_length == 0:
                decoded = await self._decode_bare_tensor(bytes(content))
            elif self._compressed:
                arguments = (sendable(content), self._json_length, service.max_request_bytes)
                decoded = await service.helpers.decode(self, decode_compressed, *arguments)
            else:
                decoded = await service.helpers.decode(self, decode_request, sendable(content), self._json_length)
        except Exception as error:
            self.give_up(error)
        else:
            if not self.done:
                self._submit(decoded, from_helper=True)

    async def _decode_bare_tensor(self, content: bytes) -> Decoded:
        """Triton's raw request: the body is the one input's data, and its size gives the one free dimension."""
        inputs = (await self._service.router.session(self.model, self.version)).signature.inputs
        if len(inputs) != 1 or self._compressed:
            raise InvalidInputError(
                f"a raw binary request is uncompressed, and for one input; this model has {len(inputs)}"
            )
        spec = inputs[0]
        shape = [-1] if spec.shape is None else list(spec.shape)
        if spec.datatype is DataType.BYTES:
            heads = ((spec.name, str(spec.datatype), tuple(1 for _ in shape)),)
            return "", None, heads, [join_strings([content])], (), True
        if shape.count(-1) > 1:
            shape[shape.index(-1)] = 1
        if shape.count(-1) == 1:
            shape[shape.index(-1)] = len(content) // (abs(math.prod(shape)) * spec.datatype.dtype.itemsize or 1)
        data = checked_raw(spec.name, spec.datatype, shape, content)
        return "", None, ((spec.name, str(spec.datatype), tuple(shape)),), [data], (), True

    async def _encode_slowly(self, *arguments: object) -> None:
        encoded = await self._service.helpers.call(self, encode_for_front_end, *arguments)
        if not self.done:
            self._send(encoded)

    def _send(self, encoded: Encoded) -> None:
        parts, json_length = encoded
        headers = JSON
        if json_length is not None:
            length = (b"inference-header-content-length", b"%d" % json_length)
            headers = ((b"content-type", b"application/octet-stream"), length)
        if self._encoding is not None:
            headers = (*headers, (b"content-encoding", self._encoding))
        self._responder.send_response(200, headers, parts)
