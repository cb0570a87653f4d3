"""Numbered messages between the ranks of one host.

A small part travels through the socket. A large one stays in its sender's pool, and the socket carries only
a note of where it lies. The sender holds that memory until the receiver has copied it and said so. So a rank
waits only for its peers to have sent, and never for them to have received.
"""

from __future__ import annotations

import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from coshard.errors import CoshardError
from coshard_torch.transport.peers import Peer
from coshard_torch.transport.pool import Bytes, Pool

MOST_IN_A_NOTE = 8192
# A note has the message's number, where its part lies in the pool, and its size.
_NOTE = struct.Struct("qqq")
# In place of an offset: the bytes follow the note, or the note says that a part has been copied.
_FOLLOWS = -1
_COPIED = -2
# Waking a process that sleeps takes longer than most peers do to arrive.
_SECONDS_BEFORE_SLEEPING = 2e-4


class Post:
    """All ranks must send their messages in the same order. They may receive them in any, or never."""

    def __init__(self, pool: Pool, peers: Mapping[int, Peer], timeout: float) -> None:
        self.pool = pool
        self._lines = {rank: _Line(rank, peer, timeout) for rank, peer in peers.items()}
        self._lock = threading.Lock()
        self._sent = 0
        # The garbage collector may add to this at any moment, even while the lock is held.
        self.unwanted: list[int] = []

    def allocate(self, size: int) -> Bytes:
        """What the peers have copied by now is free again."""
        with self._lock:
            self._catch_up()
        return self.pool.allocate(size)

    def send(self, parts: Mapping[int, Bytes], senders: list[int]) -> int:
        """Gives the message's number. A part that lies in the pool must not be written any more.

        `senders` are the ranks that have a part for this one.
        """
        with self._lock:
            self._catch_up()
            self._sent += 1
            for rank in senders:
                self._lines[rank].expected.add(self._sent)
            for rank, part in parts.items():
                self._send_part(self._lines[rank], part)
            return self._sent

    def receive(self, number: int, rank: int, size: int, use: Callable[[Bytes], object]) -> None:
        """Waits for that rank's part, and lends it to `use`."""
        with self._lock:
            line = self._lines[rank]
            part = line.wait_for(number)
            if len(part) != size:
                raise CoshardError(
                    f"rank {rank} sent {len(part):,} bytes where {size:,} were expected; "
                    "every rank must call the same collections in the same order"
                )
            use(part)
            line.finish(number)

    def _send_part(self, line: _Line, part: Bytes) -> None:
        if len(part) <= MOST_IN_A_NOTE:
            line.write(_NOTE.pack(self._sent, _FOLLOWS, len(part)) + part.tobytes())
            return
        if self.pool.offset_of(part.ctypes.data) is None:
            copy = self.pool.allocate(len(part))
            copy[:] = part
            part = copy
        line.lent[self._sent] = part
        line.write(_NOTE.pack(self._sent, self.pool.offset_of(part.ctypes.data), len(part)))

    def _catch_up(self) -> None:
        while self.unwanted:
            number = self.unwanted.pop()
            for line in self._lines.values():
                line.expected.discard(number)
        for line in self._lines.values():
            line.read_all()
            for number in [each for each in line.arrived if each <= self._sent and each not in line.expected]:
                line.finish(number)


class _Line:
    """To one peer. `lent` has the parts that it has yet to copy, and `arrived` its own, by their numbers."""

    def __init__(self, rank: int, peer: Peer, timeout: float) -> None:
        self.lent: dict[int, Bytes] = {}
        self.arrived: dict[int, Bytes] = {}
        self.expected: set[int] = set()
        self._rank = rank
        self._memory = peer.memory
        self._timeout = timeout
        self._has_ended = False
        self._connection = peer.connection
        self._connection.setblocking(False)
        self._readable = _poll_for(peer.connection, select.POLLIN)
        self._writable = _poll_for(peer.connection, select.POLLIN | select.POLLOUT)

    def wait_for(self, number: int) -> Bytes:
        began = time.monotonic()
        while number not in self.arrived:
            if self._has_ended:
                raise CoshardError(f"rank {self._rank} has ended, and this rank was waiting for its message")
            if time.monotonic() - began > _SECONDS_BEFORE_SLEEPING:
                self._sleep(self._readable, began)
            self.read_all()
        return self.arrived[number]

    def finish(self, number: int) -> None:
        self.expected.discard(number)
        if len(self.arrived.pop(number)) > MOST_IN_A_NOTE:
            self.write(_NOTE.pack(number, _COPIED, 0))

    def write(self, note: bytes) -> None:
        """A peer that has ended may have had all that it needed, so only a wait for it is an error."""
        began = time.monotonic()
        with suppress(ConnectionError):
            while not self._tries_to_write(note):
                # The peer may itself be waiting for room to write.
                self.read_all()
                self._sleep(self._writable, began)

    def read_all(self) -> None:
        while not self._has_ended and self._readable.poll(0):
            # If a peer ends with notes unread, a reset comes before the notes that it had written.
            with suppress(ConnectionResetError):
                self._take(self._connection.recv(_NOTE.size + MOST_IN_A_NOTE))

    def _take(self, note: bytes) -> None:
        if not note:
            self._has_ended = True
            return
        number, offset, size = _NOTE.unpack_from(note)
        if offset == _COPIED:
            del self.lent[number]
        elif offset == _FOLLOWS:
            self.arrived[number] = np.frombuffer(note, np.uint8, offset=_NOTE.size)
        else:
            self.arrived[number] = self._memory[offset : offset + size]

    def _tries_to_write(self, note: bytes) -> bool:
        try:
            self._connection.send(note, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return False
        return True

    def _sleep(self, until: select.poll, began: float) -> None:
        left = began + self._timeout - time.monotonic()
        if left <= 0 or not until.poll(min(1000 * left, 2**31 - 1)):
            raise CoshardError(
                f"rank {self._rank} has not answered within the group's timeout of {self._timeout:g} s"
            )


def _poll_for(connection: socket.socket, events: int) -> select.poll:
    made = select.poll()
    made.register(connection, events)
    return made
