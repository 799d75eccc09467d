import os
import socket
import time

import numpy as np
import pytest

from corepin_server.errors import UndeliveredError
from corepin_server.ipc.mailbox import Mailbox, memory_for, read_notice, sendable
from tests.support.faults import out_of_descriptors

MIB = 2**20


class Pair:
    def __init__(self):
        self.memory = memory_for(slots=2)
        self.near, self.far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.front = Mailbox(self.memory, self.near, 0, is_worker=False)
        self.worker = Mailbox(self.memory, self.far, 0, is_worker=True)

    def cross(self, slot, data):
        self.front.send(slot, 1, ("before", sendable(data), "after"))
        return self.worker.receive(*read_notice(self.far))

    @property
    def held_mib(self):
        return os.fstat(self.memory).st_blocks * 512 // MIB


@pytest.fixture
def pair():
    made = Pair()
    with made.near, made.far, open(made.memory, "rb"):
        yield made


@pytest.mark.parametrize("size", [0, 100, MIB + 1, 40 * MIB], ids=["empty", "pickled", "in the slot", "spilled"])
def test_a_message_of_any_size_arrives_whole(pair, size):
    data = np.random.default_rng(0).bytes(size)
    before, arrived, after = pair.cross(1, data)
    assert (before, bytes(arrived) == data, after) == ("before", True, "after")


@pytest.mark.parametrize("earlier", [100, MIB], ids=["after a pickled one", "after one in parts"])
@pytest.mark.parametrize("direction", ["request", "reply"])
def test_a_message_whose_descriptor_is_dropped_is_never_taken_for_the_one_before(pair, direction, earlier):
    ways = {"request": (pair.front, pair.worker, pair.far), "reply": (pair.worker, pair.front, pair.near)}
    sender, receiver, end = ways[direction]
    sender.send(0, 1, sendable(b"a" * earlier))
    assert bytes(receiver.receive(*read_notice(end))) == b"a" * earlier
    sender.send(0, 2, sendable(bytes(36 * MIB)))
    with out_of_descriptors():
        notice = read_notice(end)
    with pytest.raises(UndeliveredError):
        receiver.receive(*notice)
    sender.send(0, 3, "next")
    assert receiver.receive(*read_notice(end)) == "next"


@pytest.mark.parametrize("size", [100, MIB, 36 * MIB], ids=["pickled", "in the slot", "spilled"])
def test_a_message_is_read_only_under_its_own_batch_number(pair, size):
    pair.worker.send(0, 1, sendable(bytes(size)))
    numbers, descriptors = read_notice(pair.near)
    numbers[2] = 2
    with pytest.raises(UndeliveredError):
        pair.front.receive(numbers, descriptors)


def test_a_descriptor_that_arrives_but_cannot_be_mapped_is_closed(pair):
    pair.worker.send(0, 1, sendable(bytes(36 * MIB)))
    numbers, descriptors = read_notice(pair.near)
    with out_of_descriptors(), pytest.raises(UndeliveredError):
        pair.front.receive(numbers, descriptors)
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptors[0])


def test_only_a_free_and_idle_slot_gives_back_what_a_large_message_took(pair):
    data = b"x" * (20 * MIB)
    started = time.monotonic()
    pair.cross(0, data)
    _, in_use, _ = pair.cross(1, data)
    pair.front.shrink([0], unused_since=started)
    assert pair.held_mib == 40
    pair.front.shrink([0], unused_since=time.monotonic())
    assert pair.held_mib == 24
    assert bytes(in_use) == data
