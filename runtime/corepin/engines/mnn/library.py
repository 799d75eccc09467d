"""Imports MNN's compiled modules quietly, also where the C library refuses their executable stack."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.machinery
import importlib.util
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from corepin.process import memory_file

_PT_LOAD, _PT_GNU_STACK, _PF_X = 1, 0x6474E551, 1
_CAPTURE_BYTES = 4096


class Printed:
    text = ""


class _CStdout:
    """Swaps the C library's `stdout` stream, not file descriptor 1, so Python's own printing goes on undisturbed."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.fmemopen.restype = ctypes.c_void_p
        self._stdout = ctypes.c_void_p.in_dll(self._libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
        self._buffer = ctypes.create_string_buffer(_CAPTURE_BYTES)
        # Never closed: another thread may be in the middle of a printf to it.
        self._stream = ctypes.c_void_p(self._libc.fmemopen(self._buffer, ctypes.c_size_t(_CAPTURE_BYTES), b"w"))
        self._lock = threading.Lock()

    @contextmanager
    def captured(self) -> Iterator[Printed]:
        printed = Printed()
        with self._lock:
            original, self._stdout.value = self._stdout.value, self._stream.value
            try:
                yield printed
            finally:
                self._stdout.value = original
                self._libc.rewind(self._stream)
                printed.text = self._buffer.value.decode(errors="replace")
                self._buffer[0] = b"\0"


captured_output = _CStdout().captured
"""MNN reports with printf. Inside this block its words are kept, for an error message. It does not nest."""


@functools.cache
def load_library() -> Any:
    with captured_output():
        import_extension("_mnncengine")
        return importlib.import_module("MNN")


def import_extension(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        # The wheel asks for an executable stack that it never uses, and glibc 2.41 refuses that.
        if "executable stack" not in str(error) or error.path is None:
            raise
        return import_without_executable_stack(name, Path(error.path))


def import_without_executable_stack(name: str, file: Path) -> ModuleType:
    """Imports a mended copy from memory, which needs no folder that is both writable and executable."""
    for bundled in file.parent.glob("mnn.libs/*.so*"):
        ctypes.CDLL(str(bundled))  # The copy cannot find them by its own location.
    # Left open, as the loader knows a library by its path and would take the next one at this number for it.
    copy = memory_file(name)
    with open(copy, "wb", closefd=False) as target:
        target.write(_mended(bytearray(file.read_bytes())))
    loader = importlib.machinery.ExtensionFileLoader(name, f"/proc/self/fd/{copy}")
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=loader.path))
    loader.exec_module(module)
    sys.modules[name] = module
    return module


def _mended(elf: bytearray) -> bytearray:
    """A 64-bit ELF library with the stack's execute flag cleared, less the debugging data that nothing loads."""
    (table,) = struct.unpack_from("<Q", elf, 0x20)
    entry_size, count = struct.unpack_from("<HH", elf, 0x36)
    end = table + entry_size * count
    for header in range(table, end, entry_size):
        kind, flags, offset, _, _, size = struct.unpack_from("<IIQQQQ", elf, header)
        if kind == _PT_GNU_STACK:
            struct.pack_into("<I", elf, header + 4, flags & ~_PF_X)
        elif kind == _PT_LOAD:
            end = max(end, offset + size)
    return elf[:end]
