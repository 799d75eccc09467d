"""The rule for falling back. The library's Session and the daemon both follow it."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from corepin.engines import is_exact
from corepin.errors import CorepinError, InvalidInputError, RefusedError, RunError, without_values
from corepin.guard import DivertedError
from corepin.running.target import Route, Target

FAILURES_TO_BYPASS = 3
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 16.0

log = logging.getLogger("corepin")


@dataclass(frozen=True)
class Detour:
    """Where a request goes instead of the primary."""

    target: Target
    reason: str
    failed: Target | None = None
    """Takes the blame if the detour answers. If it does not, the request was at fault."""
    inexact: bool = False
    """Nothing failed: the primary's shortcuts could have got this request wrong."""


def log_fallback(model: str, backup: Target, reason: str) -> None:
    log.warning('model "%s" fell back to %s: %s', model, backup, reason, extra={"model": model})


class Fallback:
    """Tracks one session's failures. It holds no lock: a lost update only shifts a retry."""

    def __init__(self, name: str, route: Route, clock: Callable[[], float] = time.monotonic) -> None:
        self._name, self._route, self._clock = name, route, clock
        self._retry_at = 0.0
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._last: Detour | None = None
        self.failures = 0

    @property
    def bypassing(self) -> bool:
        return self.failures >= FAILURES_TO_BYPASS

    def bypass(self) -> Detour | None:
        """The detour for a new request after repeated failures. Now and then one tries the primary instead."""
        if not self.bypassing or self._last is None or self._last.failed is None:
            return None
        if self._clock() < self._retry_at:
            # Not the failure's own reason, which speaks of another caller's request.
            return Detour(self._last.target, f"{self._last.failed.title} is bypassed after repeated failures")
        self._retry_at = self._clock() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)
        return None

    def after(self, target: Target, error: CorepinError) -> Detour | CorepinError:
        """Where a request goes after `error` on `target`, or the error that its caller gets."""
        route = self._route
        if isinstance(error, DivertedError):
            return Detour(route.reference, f"{target.title} could answer this request wrongly: {error}", inexact=True)
        if isinstance(error, InvalidInputError):
            return error
        on_reference = target == route.reference and type(error) is RunError and is_exact(target.backend)
        if on_reference or isinstance(error, RefusedError):
            return InvalidInputError(f'model "{self._name}" cannot run on these inputs: {error}')
        if route.backup is None or target in (route.backup, route.reference):
            return error
        return Detour(route.backup, f"{target.title} failed: {without_values(str(error))}", failed=target)

    def answered(self, detour: Detour | None) -> None:
        if detour is None:
            if self.bypassing:
                log.info(
                    'model "%s": %s answers again', self._name, self._route.primaries[0], extra={"model": self._name}
                )
            self.failures, self._retry_seconds = 0, FIRST_RETRY_SECONDS
        elif detour.failed is not None:
            if not self.failures:
                log_fallback(self._name, detour.target, detour.reason)
            self.failures += 1
            self._last = detour
            if self.failures == FAILURES_TO_BYPASS:
                self._retry_at = self._clock() + self._retry_seconds
