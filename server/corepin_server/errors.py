"""The daemon's errors, and the one table of their HTTP statuses and gRPC codes."""

from __future__ import annotations

from typing import NamedTuple

from corepin.errors import ConfigError, CorepinError, InvalidInputError, LoadError, OutOfMemoryError, RunError


class NotFoundError(CorepinError):
    pass


class OverloadedError(CorepinError):
    pass


class UndeliveredError(OverloadedError):
    """Something could not pass between two of our processes. Neither the request nor the engine is at fault."""

    label = 0
    """Of the control message that was lost."""

    def __init__(self, message: str = "the server is out of memory or file descriptors; try again later") -> None:
        super().__init__(message)


class TooLargeError(CorepinError):
    pass


class UnsupportedEncodingError(CorepinError):
    pass


class SlowSenderError(CorepinError):
    pass


class UnavailableError(CorepinError):
    pass


class DeadlineError(CorepinError):
    pass


class CancelledError(CorepinError):
    pass


class UnauthenticatedError(CorepinError):
    pass


class ForbiddenError(CorepinError):
    pass


class WorkerDiedError(RunError):
    pass


class SessionGoneError(UnavailableError):
    """The session was replaced or evicted meanwhile; routing the request again finds its successor."""


class Status(NamedTuple):
    http: int
    code: str
    """The gRPC status name, which also labels the metrics."""


_INTERNAL = Status(500, "INTERNAL")
_STATUSES: dict[type, Status] = {
    InvalidInputError: Status(400, "INVALID_ARGUMENT"),
    ConfigError: Status(400, "INVALID_ARGUMENT"),
    LoadError: Status(400, "INVALID_ARGUMENT"),
    UnauthenticatedError: Status(401, "UNAUTHENTICATED"),
    ForbiddenError: Status(403, "PERMISSION_DENIED"),
    NotFoundError: Status(404, "NOT_FOUND"),
    SlowSenderError: Status(408, "DEADLINE_EXCEEDED"),
    TooLargeError: Status(413, "RESOURCE_EXHAUSTED"),
    OutOfMemoryError: Status(413, "RESOURCE_EXHAUSTED"),
    UnsupportedEncodingError: Status(415, "INVALID_ARGUMENT"),
    OverloadedError: Status(429, "RESOURCE_EXHAUSTED"),
    CancelledError: Status(499, "CANCELLED"),
    UnavailableError: Status(503, "UNAVAILABLE"),
    DeadlineError: Status(504, "DEADLINE_EXCEEDED"),
    CorepinError: _INTERNAL,
}


def status_of(error: CorepinError) -> Status:
    return _STATUSES.get(type(error)) or next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
