"""The methods of GRPCInferenceService."""

from __future__ import annotations

import asyncio
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError, Message

from corepin.errors import CorepinError, InvalidInputError
from corepin_server.access import Access
from corepin_server.errors import CancelledError, DeadlineError, UnavailableError, status_of
from corepin_server.front import queries
from corepin_server.front.helpers import Helpers
from corepin_server.front.router import Router
from corepin_server.grpc.infer import GrpcInfer
from corepin_server.proto import SERVICE, pb
from corepin_server.protocol.request import check_control_size
from corepin_server.tasks import spawn

Context = Any
MOST_OUTSTANDING_ON_A_STREAM = 128
_CLOCK_SLACK_SECONDS = 0.25
_PATIENCE_SECONDS = 20.0
"""For a stream's client to read one answer, beyond what its size earns at the slowest rate."""
_SLOWEST_BYTES_PER_SECOND = 2**20
_WATCH_SECONDS = 2.0

log = logging.getLogger("corepin")


class InferenceService:
    def __init__(self, router: Router, access: Access, helpers: Helpers) -> None:
        self.stopping = False
        self.unanswered = 0
        self._router, self._access, self._helpers = router, access, helpers
        self._new_future = asyncio.get_running_loop().create_future

    def handlers(self) -> dict[str, Any]:
        use, control = self._access.check_use, self._access.check_control
        unary: dict[str, tuple[Callable[[Any], Awaitable[Message]], Any]] = {
            "ServerLive": (self._server_live, None),
            "ServerReady": (self._server_ready, None),
            "ModelReady": (self._model_ready, None),
            "ServerMetadata": (self._server_metadata, use),
            "ModelMetadata": (self._model_metadata, use),
            "ModelConfig": (self._model_config, use),
            "ModelStatistics": (self._model_statistics, use),
            "RepositoryIndex": (self._index, use),
            "RepositoryModelLoad": (self._load, control),
            "RepositoryModelUnload": (self._unload, control),
        }
        return {
            **{name: self._unary(name, *entry) for name, entry in unary.items()},
            "ModelInfer": grpc.unary_unary_rpc_method_handler(self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
        }

    def _unary(self, name: str, method: Callable[[Any], Awaitable[Message]], check: Any) -> Any:
        request_type = getattr(pb, SERVICE.methods_by_name[name].input_type.name)

        async def handle(content: bytes, context: Context) -> bytes:
            self.unanswered += 1
            try:
                if check is not None:
                    check(_headers(context))
                check_control_size(len(content))
                return (await method(request_type.FromString(content))).SerializeToString()
            except DecodeError:
                error: CorepinError = InvalidInputError(f"the message is not a {request_type.__name__}")
            except CorepinError as known:
                error = known
            except Exception:
                log.exception("%s failed", name)
                error = CorepinError("internal error; the server's log has the details")
            finally:
                self.unanswered -= 1
            return await _abort(context, error)

        return grpc.unary_unary_rpc_method_handler(handle)

    def _start(self, content: bytes, context: Context, streamed: bool) -> GrpcInfer:
        call = GrpcInfer(self._new_future())
        if call.tracer is not None:
            call.traceparent = dict(_headers(context)).get(b"traceparent", b"").decode()
        if streamed:
            call.streamed = True
        elif self._access.api_keys:
            try:
                self._access.check_use(_headers(context))
            except CorepinError as error:
                self._router.refuse(call, error)
                return call
        call.start(self._router, self._helpers, content)
        return call

    async def _infer(self, content: bytes, context: Context) -> bytes:
        call = self._start(content, context, False)
        self.unanswered += 1
        try:
            answer = await call.answer
        except asyncio.CancelledError:
            self._router.refuse(call, _why_abandoned(context))
            raise
        finally:
            self.unanswered -= 1
        return answer if isinstance(answer, bytes) else await _abort(context, answer)

    async def _stream(self, _: object, context: Context) -> None:
        """Requests run side by side, and are answered in the order that they came."""
        try:
            self._access.check_use(_headers(context))
        except CorepinError as error:
            await _abort(context, error)
        calls: deque[GrpcInfer] = deque()
        arrived, room = asyncio.Event(), asyncio.Semaphore(MOST_OUTSTANDING_ON_A_STREAM)
        write_due, problem = math.inf, ""

        async def read() -> None:
            while not self.stopping and await room.acquire() and (content := await context.read()) is not grpc.aio.EOF:
                calls.append(self._start(content, context, True))
                self.unanswered += 1
                arrived.set()

        async def watch(limit: asyncio.Timeout) -> None:
            # A timer for each write would cost a tenth of a small request.
            while monotonic() < write_due:
                await asyncio.sleep(_WATCH_SECONDS)
            limit.reschedule(0)

        reader, watcher = spawn(read()), spawn(watch(limit := asyncio.timeout(None)))
        reader.add_done_callback(lambda _: arrived.set())
        try:
            async with limit:
                while calls or not reader.done():
                    if not calls:
                        arrived.clear()
                        await arrived.wait()
                        continue
                    answer = await calls[0].answer
                    message = answer if isinstance(answer, bytes) else _stream_error(calls[0], answer)
                    write_due = monotonic() + _PATIENCE_SECONDS + len(message) / _SLOWEST_BYTES_PER_SECOND
                    await context.write(message)
                    write_due = math.inf
                    calls.popleft()
                    self.unanswered -= 1
                    room.release()
        except grpc.aio.InternalError:
            return  # The write failed, so the client has gone.
        except TimeoutError:
            problem = "the client has stopped reading its answers"
            log.warning("ending a gRPC stream: %s", problem)
        finally:
            reader.cancel()
            watcher.cancel()
            self.unanswered -= len(calls)
            while calls:
                self._router.refuse(calls.pop(), _why_abandoned(context))
        if problem or self.stopping:
            await _abort(context, UnavailableError(f"{problem or 'the server is stopping'}; open a new stream"))

    async def _server_live(self, _: pb.ServerLiveRequest) -> Message:
        return pb.ServerLiveResponse(live=True)

    async def _server_ready(self, _: pb.ServerReadyRequest) -> Message:
        return pb.ServerReadyResponse(ready=self._router.ready)

    async def _model_ready(self, request: pb.ModelReadyRequest) -> Message:
        return pb.ModelReadyResponse(ready=queries.is_model_ready(self._router, request.name, request.version))

    async def _server_metadata(self, _: pb.ServerMetadataRequest) -> Message:
        return pb.ServerMetadataResponse(**queries.server_metadata())

    async def _model_metadata(self, request: pb.ModelMetadataRequest) -> Message:
        return pb.ModelMetadataResponse(**await queries.model_metadata(self._router, request.name, request.version))

    async def _model_config(self, request: pb.ModelConfigRequest) -> Message:
        return pb.ModelConfigResponse(config=await queries.configuration(self._router, request.name, request.version))

    async def _model_statistics(self, request: pb.ModelStatisticsRequest) -> Message:
        statistics = await queries.statistics(self._router, request.name, request.version)
        return ParseDict(statistics, pb.ModelStatisticsResponse())

    async def _index(self, request: pb.RepositoryIndexRequest) -> Message:
        return ParseDict({"models": await queries.index(self._router, request.ready)}, pb.RepositoryIndexResponse())

    async def _load(self, request: pb.RepositoryModelLoadRequest) -> Message:
        # KServe's client puts the model's name where Triton's puts the repository's.
        await queries.load(self._router, request.model_name or request.repository_name, request.parameters)
        return pb.RepositoryModelLoadResponse()

    async def _unload(self, request: pb.RepositoryModelUnloadRequest) -> Message:
        await self._router.control.unload(request.model_name or request.repository_name)
        return pb.RepositoryModelUnloadResponse()


def _headers(context: Context) -> list[tuple[bytes, bytes]]:
    return [(key.encode(), value.encode()) for key, value in context.invocation_metadata() if isinstance(value, str)]


def _why_abandoned(context: Context) -> CorepinError:
    # The client's timer, which cancels the call, started a little before ours.
    left = context.time_remaining()
    late = left is not None and left < _CLOCK_SLACK_SECONDS
    return DeadlineError("the call's deadline has passed") if late else CancelledError("the caller has gone")


def _stream_error(call: GrpcInfer, error: CorepinError) -> bytes:
    response = pb.ModelInferResponse(id=call.id)
    return pb.ModelStreamInferResponse(error_message=str(error), infer_response=response).SerializeToString()


async def _abort(context: Context, error: CorepinError) -> bytes:
    # Clients drop a status whose text passes their limit on metadata, 8 KiB by default.
    await context.abort(grpc.StatusCode[status_of(error).code], str(error)[:2000])
    return b""
