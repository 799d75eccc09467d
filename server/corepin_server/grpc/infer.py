"""One infer request over gRPC: its message to tensors, and its outputs to a message."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import lru_cache
from time import monotonic
from typing import Any

from corepin.datatype import DataType
from corepin.errors import CorepinError
from corepin.signature import Shape
from corepin_server.front.helpers import INLINE_BYTES, Helpers
from corepin_server.front.router import Router
from corepin_server.grpc.decoding import Raws, decode, decode_whole, parse, split_off_raws
from corepin_server.ipc.contract import RawTensor
from corepin_server.ipc.mailbox import sendable
from corepin_server.proto import pb
from corepin_server.protocol.request import InferRequest
from corepin_server.tasks import spawn

_RAW_OUTPUT_FIELD = 6
_ID_FIELD = 3
_STREAM_RESPONSE_FIELD = 2
_SPLIT_BYTES = 64 * 1024
_NO_RAWS: Raws = ()


class GrpcInfer(InferRequest):
    """`answer` gives the serialised response, or the error."""

    protocol = "grpc"
    streamed = False

    def __init__(self, answer: asyncio.Future[bytes | CorepinError]) -> None:
        self.arrived = monotonic()
        self.answer = answer

    def start(self, router: Router, helpers: Helpers, content: bytes) -> None:
        self.size = len(content)
        rest, raws = content, _NO_RAWS
        try:
            if self.size > _SPLIT_BYTES:
                rest, raws = split_off_raws(content)
                # Parsed, a message can be fifty times its size, and a helper's memory is capped.
                if len(rest) > INLINE_BYTES:
                    spawn(self._decode_slowly(router, helpers, content))
                    return
            message = parse(rest)
            self.model, self.version, self.id = message.model_name, message.model_version, message.id
            self.parameters, self.heads, self.datas, self.outputs = decode(message, raws or message.raw_input_contents)
        except Exception as error:
            router.refuse(self, error)
        else:
            router.submit(self)

    def respond(self, outputs: Sequence[RawTensor], backend: str, fallback_reason: str | None) -> None:
        # Serialised protobuf fields may simply be joined, so the part that seldom changes is built once.
        shapes = tuple([shape for shape, _ in outputs])
        parts: list[Any] = [
            _head(self.model, self.served_version, backend, fallback_reason, self.form.outputs, shapes, self.streamed)
        ]
        if self.id:
            parts += (_field_start(_ID_FIELD, len(encoded := self.id.encode())), encoded)
        for _, data in outputs:
            parts += (_field_start(_RAW_OUTPUT_FIELD, len(data)), data)  # type: ignore[arg-type]
        if self.streamed:
            parts.insert(0, _field_start(_STREAM_RESPONSE_FIELD, sum(map(len, parts))))
        # The future of a call that was cancelled is already done.
        if not self.answer.done():
            self.answer.set_result(b"".join(parts))

    def respond_with_error(self, error: CorepinError) -> None:
        if not self.answer.done():
            self.answer.set_result(error)

    async def _decode_slowly(self, router: Router, helpers: Helpers, content: bytes) -> None:
        try:
            self.model, self.version, self.id, decoded = await helpers.decode(self, decode_whole, sendable(content))
            if isinstance(decoded, CorepinError):
                raise decoded
        except Exception as error:
            router.refuse(self, error)
        else:
            self.parameters, self.heads, datas, self.outputs = decoded
            self.take_from_helper(datas)
            if not self.done:
                router.submit(self)


@lru_cache(maxsize=4096)
def _head(
    model: str,
    version: str,
    backend: str,
    fallback_reason: str | None,
    specs: tuple[tuple[str, DataType], ...],
    shapes: tuple[Shape, ...],
    streamed: bool,
) -> bytes:
    message = pb.ModelInferResponse(model_name=model, model_version=version)
    message.parameters["backend"].string_param = backend
    if fallback_reason is not None:
        message.parameters["fallback_reason"].string_param = fallback_reason
    if streamed:
        message.parameters["triton_final_response"].bool_param = True
    for (name, datatype), shape in zip(specs, shapes, strict=True):
        message.outputs.add(name=name, datatype=datatype, shape=shape)
    return message.SerializeToString()


@lru_cache(maxsize=1024)
def _field_start(number: int, length: int) -> bytes:
    """The tag and the varint length of a length-delimited field."""
    start = bytearray([number << 3 | 2])
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*start, length])
