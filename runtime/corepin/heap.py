"""When glibc hands freed memory back to the system."""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def trim_heap() -> None:
    """glibc keeps freed blocks for reuse, which after a load can be as much again as the weights."""
    _call("malloc_trim", 0)


def keep_heap(spare_bytes: int) -> None:
    """For a process that frees megabytes after each job: faulting them in again can take as long as the job."""
    _call("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
    _call("mallopt", _M_TRIM_THRESHOLD, spare_bytes)


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
