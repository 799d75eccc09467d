"""Whole Python objects, sockets included, over a socket pair. For control traffic; batches use the mailbox."""

from __future__ import annotations

import io
import pickle
import socket
import struct
from array import array
from contextlib import closing
from typing import Any

from corepin.errors import CorepinError, summarize
from corepin.process import memory_file
from corepin_server.errors import UndeliveredError
from corepin_server.ipc.mailbox import close_all

_INLINE_BYTES = 16 * 1024
_HEAD = struct.Struct("qq")
"""The label, and how many descriptors must come along. If nothing follows it, the last of them holds the object."""
_MOST_SOCKETS = 16


class UnreadableError(CorepinError):
    """An object arrived and cannot be unpickled. Sending it again would not help."""

    label = 0


def socket_pair(kind: int = socket.SOCK_SEQPACKET) -> tuple[socket.socket, socket.socket]:
    """By default what is sent stays whole, so several threads or processes may share either end."""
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
    def __init__(self, data: bytes, sockets: list[socket.socket]) -> None:
        super().__init__(io.BytesIO(data))
        self._sockets = sockets

    def persistent_load(self, index: int) -> socket.socket:
        return self._sockets[index]


class Parcel:
    """An object as it was when packed. Sockets inside it move to the receiver, so `close` closes them here."""

    def __init__(self, value: object, label: int = 0) -> None:
        """`label` arrives even if `value` cannot."""
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        pickler.dump(value)
        self._label, self._data, self._sockets = label, buffer.getvalue(), pickler.sockets

    def send(self, channel: socket.socket, flags: int = 0) -> None:
        """If this raises OSError, nothing was sent."""
        descriptors = [each.fileno() for each in self._sockets]
        try:
            if len(self._data) <= _INLINE_BYTES:
                self._send(channel, self._data, descriptors, flags)
                return
            with open(memory_file("corepin-object"), "wb") as spill:
                spill.write(self._data)
                spill.seek(0)
                self._send(channel, b"", [*descriptors, spill.fileno()], flags)
        except OSError as error:
            plain = not descriptors and len(self._data) <= _INLINE_BYTES
            if plain or isinstance(error, ConnectionError | BlockingIOError):
                raise
            channel.send(_HEAD.pack(self._label, -1), flags)

    def close(self) -> None:
        for each in self._sockets:
            each.close()

    def _send(self, channel: socket.socket, data: bytes, descriptors: list[int], flags: int) -> None:
        # `socket.send_fds` ignores its flags.
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))]
        channel.sendmsg([_HEAD.pack(self._label, len(descriptors)), data], rights, flags)


def send_object(channel: socket.socket, value: object, label: int = 0) -> None:
    """Waits for room, so it is not for an event loop, which has `ControlLink`."""
    with closing(Parcel(value, label)) as parcel:
        parcel.send(channel)


def receive_object(channel: socket.socket, flags: int = 0) -> Any:
    """The next object. Raises EOFError once the other end has gone, UndeliveredError, or UnreadableError."""
    descriptors = array("i")
    room = socket.CMSG_LEN(_MOST_SOCKETS * descriptors.itemsize)
    try:
        data, rights, _, _ = channel.recvmsg(_HEAD.size + _INLINE_BYTES, room, flags | socket.MSG_CMSG_CLOEXEC)
    except ConnectionError:
        raise EOFError from None
    if not data:
        raise EOFError
    for _, _, numbers in rights:
        descriptors.frombytes(numbers)
    (label, count), data = _HEAD.unpack_from(data), data[_HEAD.size :]
    if count != len(descriptors):
        close_all(descriptors)
        lost = UndeliveredError()
        lost.label = label
        raise lost
    spill = None if data else descriptors.pop()
    sockets = [socket.socket(fileno=each) for each in descriptors]
    try:
        if spill is not None:
            with open(spill, "rb") as file:
                data = file.read()
        return _Unpickler(data, sockets).load()
    except Exception as error:
        for each in sockets:
            each.close()
        unreadable = UnreadableError(f"what another process sent cannot be read: {summarize(error)}")
        unreadable.label = label
        raise unreadable from error
