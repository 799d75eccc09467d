"""The shared memory between one front end and one worker.

It is cut into slots, one per batch in flight. A slot has a header that both sides watch, a region for the batch and
a region for the reply. The socket carries only a few numbers, and a memory file for a message too large for a region.

A region still holds its last message, and the kernel drops a descriptor that the receiver has no room for. So every
message starts with the number of its batch, and is read only if its notice names the same one.
"""

from __future__ import annotations

import mmap
import os
import pickle
import socket
import struct
from array import array
from collections.abc import Sequence
from itertools import accumulate
from time import monotonic
from typing import Any, cast

from corepin.process import memory_file
from corepin_server.errors import UndeliveredError
from corepin_server.ipc.pieces import Pieces, views_of

Data = bytes | memoryview | pickle.PickleBuffer

MOST_JOBS = 1024
HELLO = 2**32
"""In place of a slot: a front end introduces itself, with its reply socket and its memory."""

_REGION = 32 * 2**20
_KEPT_BYTES = 4 * 2**20
"""Of a region. Pages past this are kept only while large messages keep coming: fresh ones cost ten times a copy."""
_HEADER = max(4096, mmap.PAGESIZE)
_SLOT = _HEADER + 2 * _REGION
_ALIGNMENT = 64
_OUT_OF_BAND_BYTES = 16 * 1024
_STARTED = struct.Struct("d")
_BATCH = struct.Struct("Q")
_NOTICE_BYTES = 64
_CONTROL_BYTES = socket.CMSG_SPACE(2 * array("i").itemsize)
_CLEAR = bytes(_STARTED.size + MOST_JOBS)


def sendable(data: Any) -> Data:
    """A contiguous buffer in the form that crosses fastest: a large one is copied once, straight into the slot."""
    if type(data) is Pieces:
        # Only a mailbox reads an input's data from here on, and it takes pieces.
        return cast(Data, data) if len(data) >= _OUT_OF_BAND_BYTES else bytes(data)
    view = memoryview(data)
    return pickle.PickleBuffer(view) if view.nbytes >= _OUT_OF_BAND_BYTES else view.tobytes()


def read_notice(channel: socket.socket, flags: int = 0) -> tuple[Sequence[int], Sequence[int]]:
    """The next numbers (sender, slot, batch, size, parts) and descriptors; both empty if the peer has gone."""
    data, control, _, _ = channel.recvmsg(_NOTICE_BYTES, _CONTROL_BYTES, flags | socket.MSG_CMSG_CLOEXEC)
    return array("Q", data), array("i", control[0][2]) if control else ()


def write_notice(channel: socket.socket, numbers: Sequence[int], descriptors: Sequence[int] = ()) -> None:
    if descriptors:
        socket.send_fds(channel, [array("Q", numbers)], descriptors)
    else:
        channel.send(array("Q", numbers))


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def new_memory(size: int) -> int:
    """Pages are only allocated once touched."""
    descriptor = memory_file("corepin")
    os.ftruncate(descriptor, size)
    return descriptor


def memory_for(slots: int) -> int:
    return new_memory(slots * _SLOT)


class Mailbox:
    """One side's view. The mapping lasts as long as this object or any array made over it."""

    def __init__(self, memory: int, channel: socket.socket, sender: int, *, is_worker: bool) -> None:
        self._memory = mmap.mmap(memory, 0)
        self._view = memoryview(self._memory)
        self.swollen: dict[int, float] = {}
        """The slots that hold more than they keep, each with when it last needed that."""
        self._channel, self._sender, self._is_worker = channel, sender, is_worker
        self._out, self._in = (_HEADER + _REGION, _HEADER) if is_worker else (_HEADER, _HEADER + _REGION)

    def send(self, slot: int, batch: int, message: object) -> None:
        """`batch` counts from 1, and a reply repeats it. After an UndeliveredError, nothing has been sent."""
        try:
            buffers: list[Any] = []
            pickled = pickle.dumps(message, 5, buffer_callback=buffers.append)
            if buffers or len(pickled) > _KEPT_BYTES:
                self._send_parts(slot, batch, [[pickled], *map(views_of, buffers)])
                return
            start, size = slot * _SLOT + self._out, _BATCH.size + len(pickled)
            _BATCH.pack_into(self._view, start, batch)
            self._view[start + _BATCH.size : start + size] = pickled
            write_notice(self._channel, (self._sender, slot, batch, size))
        except ConnectionError:
            raise
        except (OSError, MemoryError):
            raise UndeliveredError from None

    def send_nothing(self, slot: int, batch: int) -> None:
        """In place of a reply; it needs neither memory nor a descriptor."""
        write_notice(self._channel, (self._sender, slot, batch, 0))

    def _send_parts(self, slot: int, batch: int, parts: list[Sequence[Any]]) -> None:
        start = slot * _SLOT + self._out
        sizes = array("Q", [sum(map(len, views)) for views in parts])
        offsets = _offsets(sizes)
        placed = [
            each
            for offset, views in zip((0, *offsets), ([_BATCH.pack(batch) + sizes.tobytes()], *parts), strict=False)
            for each in zip(accumulate(map(len, views), initial=offset), views, strict=False)
        ]
        numbers = (self._sender, slot, batch, offsets[-1], len(sizes))
        if offsets[-1] <= _REGION:
            self._note_size(slot, offsets[-1])
            for offset, view in placed:
                self._view[start + offset : start + offset + len(view)] = view
            write_notice(self._channel, numbers)
            return
        with open(new_memory(offsets[-1]), "wb") as spill:
            for offset, view in placed:
                spill.seek(offset)
                spill.write(view)
            spill.flush()
            write_notice(self._channel, numbers, [spill.fileno()])

    def receive(self, numbers: Sequence[int], descriptors: Sequence[int]) -> Any:
        """The message that the notice is about, or else UndeliveredError.

        A worker gets views into the slot. A front end gets copies, since it reuses the slot at once.
        """
        slot, size = numbers[1], numbers[3]
        try:
            if descriptors:
                with open(descriptors[0], "rb") as spill:
                    view = memoryview(mmap.mmap(spill.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
            else:
                start = slot * _SLOT + self._in
                view = self._view[start : start + size]
            if not 0 < size == len(view) or _BATCH.unpack_from(view)[0] != numbers[2]:
                raise UndeliveredError
            if len(numbers) == 4:
                return pickle.loads(view[_BATCH.size :])
            sizes = view[_BATCH.size : _BATCH.size + 8 * numbers[4]].cast("Q").tolist()
            self._note_size(slot, size)
            pickled, *buffers = (view[at : at + each] for at, each in zip(_offsets(sizes), sizes, strict=False))
            return pickle.loads(pickled, buffers=buffers if self._is_worker or descriptors else map(bytes, buffers))
        except (OSError, MemoryError):
            raise UndeliveredError from None

    def shrink(self, free_slots: Sequence[int], unused_since: float) -> None:
        for slot in free_slots:
            if self.swollen.get(slot, unused_since) < unused_since:
                del self.swollen[slot]
                for region in (self._in, self._out):
                    self._memory.madvise(mmap.MADV_REMOVE, slot * _SLOT + region + _KEPT_BYTES, _REGION - _KEPT_BYTES)

    def clear(self, slot: int, jobs: int) -> None:
        size = _STARTED.size + jobs
        self._view[slot * _SLOT : slot * _SLOT + size] = _CLEAR[:size]

    def mark_started(self, slot: int, now: float) -> None:
        _STARTED.pack_into(self._view, slot * _SLOT, now)

    def started(self, slot: int) -> float:
        """When a lane took the batch, on the monotonic clock; 0 if none has."""
        return float(_STARTED.unpack_from(self._view, slot * _SLOT)[0])

    def withdraw(self, slot: int, job: int) -> None:
        self._view[slot * _SLOT + _STARTED.size + job] = 1

    def withdrawn(self, slot: int) -> memoryview:
        """A live flag for each job, set once its caller no longer waits."""
        start = slot * _SLOT + _STARTED.size
        return self._view[start : start + MOST_JOBS]

    def _note_size(self, slot: int, size: int) -> None:
        if size > _KEPT_BYTES:
            self.swollen[slot] = monotonic()


def _offsets(sizes: Sequence[int]) -> list[int]:
    """Where each part starts, after the batch's number and the table of their sizes, and where the last one ends."""
    return list(accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in (_BATCH.size + 8 * len(sizes), *sizes)))
