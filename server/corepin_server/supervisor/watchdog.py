"""Telling a hung worker from a slow one."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass

import psutil

from corepin_server.ipc.fork_server import Child

STOPPED_SECONDS = 2.0
STALLED_SECONDS = 10.0
_GAP_SECONDS = 2.5

log = logging.getLogger("corepin")


@dataclass
class _Watched:
    child: Child
    computes: bool
    """Whether all its work shows as its own CPU time; Python code and devices may rightly wait."""
    cpu_seconds: float = -1.0
    progressed: float = 0.0
    checked: float = 0.0


def diagnose(running: float, stalled: float, stopped: bool, computes: bool, run_timeout: float) -> str | None:
    if running >= run_timeout:
        return f"has run one batch for longer than --run-timeout ({run_timeout:g} s)"
    if stopped and stalled >= STOPPED_SECONDS:
        return "is stopped"
    if computes and stalled >= STALLED_SECONDS:
        return f"has work but has used no CPU for {STALLED_SECONDS:g} s"
    return None


class Watchdog:
    def __init__(self, run_timeout: float) -> None:
        self._run_timeout = run_timeout
        self._watched: dict[int, _Watched] = {}

    def watch(self, child: Child, computes: bool) -> None:
        self._watched[child.pid] = _Watched(child, computes)
        child.exited.add_done_callback(lambda _: self._watched.pop(child.pid, None))

    def check(self, pid: int, running: float) -> None:
        """Called about once a second for as long as the worker owes an answer."""
        if (watched := self._watched.get(pid)) is None:
            return
        try:
            process = psutil.Process(pid)
            cpu_seconds, stopped = sum(process.cpu_times()[:2]), process.status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return
        now = time.monotonic()
        if cpu_seconds != watched.cpu_seconds or now - watched.checked > _GAP_SECONDS:
            watched.cpu_seconds, watched.progressed = cpu_seconds, now
        watched.checked = now
        if problem := diagnose(running, now - watched.progressed, stopped, watched.computes, self._run_timeout):
            log.error("ending worker %d, which %s", pid, problem)
            watched.child.kill()
