"""How the ranks of one host find each other, and hand each other their pools.

They meet on Unix sockets with random names that lie in no file system. A pool is handed only to a process of
the same user.
"""

from __future__ import annotations

import os
import secrets
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from coshard_torch.comm.group import Group
from coshard_torch.transport.pool import Bytes, Pool, map_pool

_RANK = struct.Struct("i")
_CREDENTIALS = struct.Struct("iII")


class Peer(NamedTuple):
    """The way to another rank, and a view of its pool that cannot be written."""

    connection: socket.socket
    memory: Bytes


def meet(group: Group, timeout: float) -> tuple[Pool, dict[int, Peer]] | None:
    """All ranks call it. All get None if any two cannot share memory, as in separate containers."""
    with ExitStack() as on_failure:
        meeting = _Meeting(group, timeout, on_failure)
        names = group.all_gather_data(meeting.name)
        stages = (meeting.listen, lambda: meeting.call(names), meeting.answer, meeting.hear_answers)
        if not all(all(group.all_gather_data(_succeeds(stage))) for stage in stages):
            return None
        on_failure.pop_all()
        return meeting.pool, dict(sorted(meeting.peers.items()))


class _Meeting:
    """Each rank calls those below it. No stage begins until all ranks have ended the one before."""

    def __init__(self, group: Group, timeout: float, sockets: ExitStack) -> None:
        self.name = f"\0coshard-{secrets.token_hex(16)}"
        self.peers: dict[int, Peer] = {}
        self._group = group
        self._timeout = timeout
        self._sockets = sockets
        self._called: list[socket.socket] = []

    def listen(self) -> None:
        if sys.platform != "linux":
            raise OSError("only Linux has files without a name")
        self.pool = Pool()
        self._listener = self._new_socket()
        self._listener.bind(self.name)
        self._listener.listen(socket.SOMAXCONN)

    def call(self, names: list[str]) -> None:
        for name in names[: self._group.rank]:
            connection = self._new_socket()
            connection.connect(name)
            if not _is_own_user(connection):
                raise PermissionError(name)
            self._greet(connection)
            self._called.append(connection)

    def answer(self) -> None:
        with self._listener:
            self._listener.setblocking(False)
            while len(self.peers) < self._group.size - self._group.rank - 1:
                connection = self._sockets.enter_context(self._listener.accept()[0])
                if _is_own_user(connection):
                    connection.settimeout(self._timeout)
                    self._hear(connection)
                    self._greet(connection)
                else:
                    connection.close()

    def hear_answers(self) -> None:
        for connection in self._called:
            self._hear(connection)

    def _new_socket(self) -> socket.socket:
        made = self._sockets.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        made.settimeout(self._timeout)
        return made

    def _greet(self, connection: socket.socket) -> None:
        socket.send_fds(connection, [_RANK.pack(self._group.rank)], [self.pool.descriptor])

    def _hear(self, connection: socket.socket) -> None:
        greeting, descriptors, _, _ = socket.recv_fds(connection, _RANK.size, 1)
        if not descriptors:
            raise ConnectionError("the peer sent no pool")
        try:
            memory = np.frombuffer(map_pool(descriptors[0]), np.uint8)
        finally:
            os.close(descriptors[0])
        self.peers[_RANK.unpack(greeting)[0]] = Peer(connection, memory)


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return bool(user == os.geteuid())


def _succeeds(stage: Callable[[], None]) -> bool:
    try:
        stage()
    except OSError:
        return False
    return True
