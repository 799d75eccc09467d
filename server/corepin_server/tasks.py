"""Background work on the event loop. None of it fails in silence."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from corepin.errors import CorepinError

T = TypeVar("T")
_CLAIM_SECONDS = 0.1

log = logging.getLogger("corepin")
# The loop holds tasks only weakly.
_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Its failure is logged, unless that is a CorepinError which reaches someone who waits for the task."""
    task = asyncio.get_running_loop().create_task(work, name=getattr(work, "__qualname__", None))
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def repeat(seconds: float, step: Callable[[], None]) -> asyncio.Task[None]:
    """Calls `step` until cancelled, however often it fails."""

    async def forever() -> None:
        while True:
            await asyncio.sleep(seconds)
            try:
                step()
            except Exception:
                log.exception("a background task failed, and will run again")

    return spawn(forever())


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if task.cancelled():
        return
    # `exception()` would clear asyncio's own note that nobody has seen the error. asyncio itself acts on that note
    # only when the task is collected, which may be never.
    error = task._exception
    if isinstance(error, CorepinError):
        task.get_loop().call_later(_CLAIM_SECONDS, _log_if_unclaimed, task)
    elif error is not None:
        log.error("a background task failed", exc_info=task.exception())


def _log_if_unclaimed(task: asyncio.Task[Any]) -> None:
    if task._log_traceback:
        log.error("%s gave up: %s", task.get_name(), task.exception())
