"""Leaving a server alone for as long as it asks."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from corepin.errors import LoadError

T = TypeVar("T")
_PATIENCE_SECONDS = 60.0
_MOST_WAITS = 5
_LONGEST_REST_SECONDS = 24 * 3600.0

log = logging.getLogger("corepin")


class BusyError(LoadError):
    """A server wants no request for `seconds`."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = min(max(seconds, 1.0), _LONGEST_REST_SECONDS)

    def __str__(self) -> str:
        return f"{self.args[0]}; try again in {math.ceil(self.seconds)} s"


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that Retry-After asks for. A date is read against the server's own clock, if it sent that."""
    text = headers.get("Retry-After", "").strip()
    if text.isdecimal():
        return float(text)
    until = _timestamp(text)
    return None if until is None else until - (_timestamp(headers.get("Date", "")) or time.time())


def _timestamp(date: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(date):
            return mktime_tz(parts)
    return None


class Pacing:
    """When each server may next be asked. For one fetch at a time."""

    def __init__(self) -> None:
        self._not_before: dict[str, float] = {}

    @contextmanager
    def asking(self, server: str, label: str) -> Iterator[None]:
        """Raises BusyError without entering the block while `server` rests, and starts a rest if the block does."""
        if (left := self._not_before.get(server, -math.inf) - time.monotonic()) > 0:
            raise BusyError(f"cannot download {label}: the server has asked for a pause", left)
        try:
            yield
        except BusyError as busy:
            self._not_before[server] = time.monotonic() + busy.seconds
            raise

    def persist(self, fetch: Callable[[], T]) -> T:
        """Waits out a busy server for a bounded time. A wait that would pass the bound is not begun."""
        waited = 0.0
        for _ in range(_MOST_WAITS):
            try:
                return fetch()
            except BusyError as busy:
                if (waited := waited + busy.seconds) > _PATIENCE_SECONDS:
                    raise
                log.warning("%s; waiting", busy)
                time.sleep(busy.seconds)
        return fetch()
