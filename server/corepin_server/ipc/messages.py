"""Whole Python objects, sockets included, over a socket pair. For control traffic; batches use the mailbox."""

from __future__ import annotations

import io
import os
import pickle
import socket
import struct
from typing import Any

from corepin.process import memory_file
from corepin_server.errors import UndeliveredError
from corepin_server.ipc.mailbox import close_all

_INLINE_BYTES = 16 * 1024
_HEAD = struct.Struct("qq")
"""The label, and how many descriptors must come along. If nothing follows it, the last of them holds the object."""
_MOST_SOCKETS = 16


def socket_pair(kind: int = socket.SOCK_SEQPACKET) -> tuple[socket.socket, socket.socket]:
    """By default messages stay whole, so several threads or processes may share either end."""
    try:
        return socket.socketpair(socket.AF_UNIX, kind)
    except OSError:
        raise UndeliveredError from None


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.sockets: list[socket.socket] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not socket.socket:
            return None
        self.sockets.append(value)
        return len(self.sockets) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, descriptors: list[int]) -> None:
        super().__init__(io.BytesIO(data))
        self._descriptors = descriptors

    def persistent_load(self, index: int) -> socket.socket:
        return socket.socket(fileno=self._descriptors[index])


def send_object(channel: socket.socket, value: object, label: int = 0) -> None:
    """Sockets inside `value` move to the receiver: they are closed here. `label` arrives even if `value` cannot."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(value)
    descriptors = [each.fileno() for each in pickler.sockets]
    try:
        if buffer.tell() <= _INLINE_BYTES:
            socket.send_fds(channel, [_HEAD.pack(label, len(descriptors)), buffer.getvalue()], descriptors)
            return
        with open(memory_file("corepin-message"), "wb") as spill:
            spill.write(buffer.getbuffer())
            spill.seek(0)
            socket.send_fds(channel, [_HEAD.pack(label, len(descriptors) + 1)], [*descriptors, spill.fileno()])
    except ConnectionError:
        raise
    except OSError:
        channel.send(_HEAD.pack(label, -1))
    finally:
        for each in pickler.sockets:
            each.close()


def receive_object(channel: socket.socket) -> Any:
    """Blocks for the next object. Raises EOFError once the other end has gone, or UndeliveredError."""
    try:
        data, descriptors, _, _ = socket.recv_fds(channel, _HEAD.size + _INLINE_BYTES, _MOST_SOCKETS)
    except ConnectionError:
        raise EOFError from None
    if not data:
        raise EOFError
    (label, count), data = _HEAD.unpack_from(data), data[_HEAD.size :]
    if count != len(descriptors):
        close_all(descriptors)
        error = UndeliveredError()
        error.label = label
        raise error
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if not data:
        with open(descriptors.pop(), "rb") as spill:
            data = spill.read()
    return _Unpickler(data, descriptors).load()
