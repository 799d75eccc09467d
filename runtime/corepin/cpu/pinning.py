"""Setting thread affinities. Where the system has none, everything here runs unpinned."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from corepin.cpu.machine import can_pin
from corepin.cpu.placement import Placement

T = TypeVar("T")

_log = logging.getLogger(__name__)
_REPIN_PASSES = 4


def pin_thread(cores: Collection[int]) -> None:
    """Pin the calling thread. Threads that it starts afterwards inherit the affinity."""
    _set_affinity(0, cores)


def call_pinned(cores: Collection[int], function: Callable[[], T]) -> T:
    """Run `function` pinned to `cores`: on a temporary thread if need be, so the caller's affinity never changes."""
    if can_pin() and os.sched_getaffinity(0) == set(cores):
        return function()
    with ThreadPoolExecutor(1, "corepin-pinned", initializer=pin_thread, initargs=(cores,)) as executor:
        return executor.submit(function).result()


def thread_ids(pid: int | None = None) -> set[int]:
    """The kernel's ids for the threads of a process, this one by default. Empty once it has gone."""
    try:
        return {int(name) for name in os.listdir(f"/proc/{pid or 'self'}/task")}
    except (FileNotFoundError, ProcessLookupError):
        return set()


def repin(pid: int, lane_threads: Sequence[Collection[int]], placement: Placement) -> None:
    """Move each lane's threads to that lane's cores, and the process's other threads to `placement.cores`."""
    lanes = {thread: cores for threads, cores in zip(lane_threads, placement.lanes, strict=False) for thread in threads}
    all_cores = placement.cores
    moved: set[int] = set()
    # A thread started during a pass may have inherited the old cores.
    for _ in range(_REPIN_PASSES):
        waiting = thread_ids(pid) - moved
        if not waiting:
            return
        for thread in waiting:
            _set_affinity(thread, lanes.get(thread, all_cores))
        moved |= waiting


def _set_affinity(thread: int, cores: Collection[int]) -> None:
    if not can_pin():
        return
    try:
        os.sched_setaffinity(thread, cores)
    except ProcessLookupError:
        pass
    except OSError as error:
        # A sandbox may forbid the call, and a cpuset can shrink while we run. Neither should stop a model.
        _log.warning("cannot pin a thread to cores %s (%s); it stays where it was", sorted(cores), error.strerror)
