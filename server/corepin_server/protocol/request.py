"""One infer request, from decoding to its answer. REST and gRPC each subclass it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Mapping, Sequence, Sized
from time import monotonic
from typing import TYPE_CHECKING, Any, ClassVar

from corepin.errors import CorepinError, InvalidInputError, quote
from corepin.running.fallback import Detour
from corepin.signature import Shape
from corepin_server.errors import TooLargeError, status_of
from corepin_server.ipc.contract import RawTensor
from corepin_server.ipc.mailbox import Data, sendable
from corepin_server.tasks import spawn
from corepin_server.telemetry.stats import ModelStats
from corepin_server.telemetry.tracing import Attempt, Timeline, Tracer

if TYPE_CHECKING:
    from corepin_server.front.form import Form
    from corepin_server.front.queue import SessionQueue

Head = tuple[str, str, Shape]
"""An input's name, datatype and shape."""
Sending = Awaitable[None]
LOWEST_PRIORITY = 2**64
MAX_TENSORS = 1024
MAX_PARAMETERS = 256
MAX_ID_LENGTH = 4096
MAX_CONTROL_BYTES = 2**20

log = logging.getLogger("corepin")


class InferRequest:
    """Ends exactly once, through `succeed` or `fail`. Defaults sit on the class, since most requests keep them."""

    protocol: ClassVar[str]
    tracer: ClassVar[Tracer | None] = None

    # Set by the decoder.
    model: str = ""
    version: str = ""
    id: str = ""
    parameters: Mapping[str, Any] | None = None
    heads: tuple[Head, ...] = ()
    datas: list[Data]
    size: int = 0
    traceparent: str = ""
    outputs: tuple[tuple[str, int], ...] = ()
    """Each name with its class count, or 0."""
    arrived: float

    # Set by the pool.
    stats: ModelStats
    served_version: str = ""
    form: Form
    priority: int = LOWEST_PRIORITY
    timer: asyncio.TimerHandle | None = None
    queue: SessionQueue | None = None
    queued: float = 0.0
    detour: Detour | None = None
    attempts: tuple[Attempt, ...] = ()
    """Kept only for a tracer."""
    crashes: int = 0
    alone: bool = False
    """Suspected of killing a worker, so nothing else runs beside it."""
    done: bool = False

    def respond(self, outputs: Sequence[RawTensor], backend: str, fallback_reason: str | None) -> Sending | None:
        """Send the outputs that `form` names, or return what will. An error from either is sent instead."""
        raise NotImplementedError

    def respond_with_error(self, error: CorepinError) -> None:
        raise NotImplementedError

    def take_from_helper(self, datas: Sequence[Data]) -> None:
        """Decoded, tensors can be far larger than what was sent, and the queue counts what it holds."""
        self.datas = [sendable(data) for data in datas]
        self.size = max(self.size, sum(memoryview(data).nbytes for data in datas))

    def succeed(self, outputs: Sequence[RawTensor], backend: str, fallback_reason: str | None) -> None:
        try:
            sending = self.respond(outputs, backend, fallback_reason)
        except Exception as error:
            self.fail(error)
        else:
            if sending is None:
                self._conclude("OK", fallback_reason)
            else:
                spawn(self._succeed_after(sending, fallback_reason))

    def fail(self, problem: Exception) -> None:
        if self.done:
            return
        about = {"model": self.served_version and self.model, "request_id": self.id[:128]}
        if isinstance(problem, CorepinError):
            error = problem
        else:
            log.error("a request failed unexpectedly", exc_info=problem, extra=about)
            error = CorepinError("internal error; the server's log has the details")
        code = status_of(error).code
        if code == "INTERNAL" and error is problem:
            log.error("a request failed: %s", error, extra=about)
        if self.queue is not None:
            self.queue.withdraw(self)
        self.stats.failed_seconds += self._conclude(code)
        self.respond_with_error(error)

    async def _succeed_after(self, sending: Sending, fallback_reason: str | None) -> None:
        """Meanwhile the request keeps its deadline and its room in the queue, and can be cancelled."""
        try:
            await sending
        except Exception as error:
            self.fail(error)
        if not self.done:
            self._conclude("OK", fallback_reason)

    def _conclude(self, code: str, fallback_reason: str | None = None) -> float:
        self.done = True
        if self.timer is not None:
            self.timer.cancel()
        if self.queue is not None:
            self.queue.release(self)
        seconds = monotonic() - self.arrived
        self.stats.requests[self.protocol, code] += 1
        self.stats.request_seconds.observe(seconds)
        if self.tracer is not None:
            about = (self.protocol, self.served_version and self.model, self.served_version, self.id, self.traceparent)
            times = (self.arrived, self.queued, self.arrived + seconds)
            self.tracer.record(Timeline(*about, code, *times, self.attempts, fallback_reason))
        return seconds


def whole_number(name: str, value: object) -> int:
    """A parameter that counts something."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not 0 <= value < LOWEST_PRIORITY:
        raise InvalidInputError(f'parameter "{name}" is {quote(value)}; expected a whole number, 0 or more')
    return value


def check_counts(inputs: int, outputs: int, parameters: Sized, request_id: str) -> None:
    if inputs > MAX_TENSORS or outputs > MAX_TENSORS:
        raise InvalidInputError(f"the request names more than {MAX_TENSORS} inputs or outputs, which is the limit")
    if len(parameters) > MAX_PARAMETERS:
        raise InvalidInputError(f"the request has more than {MAX_PARAMETERS} parameters, which is the limit")
    if len(request_id) > MAX_ID_LENGTH:
        raise InvalidInputError(f"the request's id is longer than {MAX_ID_LENGTH} characters, which is the limit")


def check_control_size(size: int) -> None:
    if size > MAX_CONTROL_BYTES:
        raise TooLargeError(f"only an infer request may be larger than {MAX_CONTROL_BYTES} bytes")


def refuse_shared_memory(name: str, parameters: Mapping[str, Any]) -> None:
    if "shared_memory_region" in parameters:
        raise InvalidInputError(
            f"tensor {quote(name)} uses shared memory, which is not supported; send it in the request"
        )


def requested_output(name: str, parameters: Mapping[str, Any] | None) -> tuple[str, int]:
    if not parameters:
        return name, 0
    refuse_shared_memory(name, parameters)
    return name, whole_number("classification", 0 if (count := parameters.get("classification")) is None else count)
