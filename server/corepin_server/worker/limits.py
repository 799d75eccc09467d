"""Keeps a worker's appetite from harming the machine."""

from __future__ import annotations

import resource
from contextlib import suppress
from pathlib import Path

import psutil


def cap_memory(growth: int) -> None:
    """Let the heap grow by at most `growth` more bytes, so that a run past that fails instead of the machine."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + growth
    resource.setrlimit(resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))


def volunteer_for_oom_killer() -> None:
    """A worker can be replaced with no request lost; the front end cannot."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
