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
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from coshard.errors import CoshardError
from coshard_torch.transport.peers import Peer
from coshard_torch.transport.pool import Bytes, Pool

LOST_PEER = "a message in shared memory did not come"
MOST_IN_A_NOTE = 2**16
# Past this many unread bytes, small parts go by the pool too. A full socket would make its sender wait.
_MOST_UNREAD = 3 * 2**15
# A note has the message's number, where its part lies in the pool, and its size. It ends with how many bytes
# its writer has read in all.
_NOTE = struct.Struct("qqqq")
# In place of an offset: the bytes follow the note, or the note says that a part has been copied.
_FOLLOWS = -1
_COPIED = -2


class Post:
    """All ranks must send their messages in the same order. They may receive them in any, or never."""

    def __init__(self, pool: Pool, peers: Mapping[int, Peer], timeout: float) -> None:
        self.pool = pool
        self._lines = {rank: _Line(rank, peer, timeout) for rank, peer in peers.items()}
        self._lock = threading.Lock()
        self._sent = 0

    def allocate(self, size: int) -> Bytes:
        """What the peers have copied by now is free again."""
        with self._lock:
            self._catch_up()
        return self.pool.allocate(size)

    def send(self, parts: Mapping[int, Bytes]) -> int:
        """Gives the message's number. A part that lies in the pool must not be written any more."""
        with self._lock:
            self._catch_up()
            self._sent += 1
            for rank, part in parts.items():
                line = self._lines[rank]
                if line.has_room_for(part):
                    line.write(self._sent, _FOLLOWS, len(part), part)
                else:
                    self._lend(line, part)
            return self._sent

    def receive(self, number: int, rank: int, landing: Bytes, put: Callable[[Bytes, Bytes], object]) -> None:
        """Waits for that rank's part, and calls `put(landing, part)`."""
        with self._lock:
            line = self._lines[rank]
            part = line.wait_for(number)
            if len(part) != len(landing):
                raise CoshardError(
                    f"rank {rank} sent {len(part):,} bytes where {len(landing):,} were expected; "
                    "every rank must call the same collections in the same order"
                )
            put(landing, part)
            line.finish(number)

    def trim(self) -> None:
        """Gives the system what memory it can. The garbage collector may call it at any moment."""
        if self._lock.acquire(blocking=False):
            try:
                self._catch_up()
            finally:
                self._lock.release()
            self.pool.trim()

    def drop(self, number: int, rank: int) -> None:
        """For a part that will not be received. The garbage collector may call it at any moment."""
        self._lines[rank].unwanted.add(number)

    def _lend(self, line: _Line, part: Bytes) -> None:
        offset = self.pool.offset_of(part)
        if offset is None:
            copy = self.pool.allocate(len(part))
            copy[:] = part
            self._lend(line, copy)
        else:
            line.lent[self._sent] = part
            line.write(self._sent, offset, len(part))

    def _catch_up(self) -> None:
        for line in self._lines.values():
            if line.lent or line.unwanted:
                line.read_all()
                for number in line.unwanted.intersection(line.arrived):
                    line.finish(number)


class _Line:
    """To one peer. `lent` has the parts that it has yet to copy, and `arrived` its own, by their numbers."""

    def __init__(self, rank: int, peer: Peer, timeout: float) -> None:
        self.lent: dict[int, Bytes] = {}
        self.arrived: dict[int, Bytes] = {}
        self.unwanted: set[int] = set()
        self._borrowed: set[int] = set()
        self._rank = rank
        self._memory = peer.memory
        self._timeout = timeout
        self._has_ended = False
        self._written = 0
        self._read = 0
        self._read_by_peer = 0
        self._connection = peer.connection
        self._connection.setblocking(False)
        self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * _MOST_UNREAD)
        self._readable = _poll_for(peer.connection, select.POLLIN)
        self._writable = _poll_for(peer.connection, select.POLLIN | select.POLLOUT)

    def has_room_for(self, part: Bytes) -> bool:
        return len(part) <= min(MOST_IN_A_NOTE, _MOST_UNREAD - self._written + self._read_by_peer)

    def wait_for(self, number: int) -> Bytes:
        while number not in self.arrived:
            if self._has_ended:
                raise _lost(f"rank {self._rank} has ended, and this rank was waiting for its message")
            self._sleep(self._readable)
            self._read_one()
        return self.arrived[number]

    def finish(self, number: int) -> None:
        del self.arrived[number]
        self.unwanted.discard(number)
        if number in self._borrowed:
            self._borrowed.remove(number)
            self.write(number, _COPIED, 0)

    def write(self, number: int, offset: int, size: int, *following: Bytes) -> None:
        note: list[Any] = [_NOTE.pack(number, offset, size, self._read), *following]
        while True:
            try:
                self._written += self._connection.sendmsg(note, (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                # The peer may itself be waiting for room to write.
                self.read_all()
                self._sleep(self._writable)
                continue
            except ConnectionError:
                # A peer that has ended may have had all that it needed, so only a wait for it is an error.
                pass
            return

    def read_all(self) -> None:
        while not self._has_ended and self._readable.poll(0):
            self._read_one()

    def _read_one(self) -> None:
        try:
            note = self._connection.recv(_NOTE.size + MOST_IN_A_NOTE)
        except ConnectionResetError:
            # If a peer ends with notes unread, this comes before the notes that it had written.
            return
        if not note:
            self._has_ended = True
            return
        self._read += len(note)
        number, offset, size, self._read_by_peer = _NOTE.unpack_from(note)
        if offset == _COPIED:
            del self.lent[number]
        elif offset == _FOLLOWS:
            self.arrived[number] = np.frombuffer(note, np.uint8, size, _NOTE.size)
        else:
            self.arrived[number] = self._memory[offset : offset + size]
            self._borrowed.add(number)

    def _sleep(self, until: select.poll) -> None:
        if not until.poll(min(1000 * self._timeout, 2**31 - 1)):
            raise _lost(
                f"rank {self._rank} has not answered within the group's timeout of {self._timeout:g} s"
            )


def _lost(how: str) -> RuntimeError:
    """Of the type that gloo raises, which scripts catch to restart."""
    return RuntimeError(f"{LOST_PEER}: {how}")


def _poll_for(connection: socket.socket, events: int) -> select.poll:
    made = select.poll()
    made.register(connection, events)
    return made
