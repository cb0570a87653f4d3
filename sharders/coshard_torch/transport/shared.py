"""The transport between the CPU ranks of one host, each of which reads its messages in its peers' memory."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from coshard.schedule.channel import Message
from coshard_torch.comm.group import Group, Pending
from coshard_torch.primitives.data import array_of
from coshard_torch.transport.codecs import Codec
from coshard_torch.transport.pool import Bytes
from coshard_torch.transport.post import MOST_IN_A_NOTE, Post
from coshard_torch.transport.transport import InFlight, Transport

# gloo's all-reduce cuts a tensor into segments of at most this size, and gives each rank at least two.
_GLOO_SEGMENT_BYTES = 2**20
_OF_A_STEP = (torch.float32, torch.int64, torch.uint8)
_NO_BYTES = np.empty(0, np.uint8)


class SharedMemoryTransport(Transport):
    """It gives the same bits as gloo."""

    def __init__(self, group: Group, device: torch.device, post: Post) -> None:
        super().__init__(group, device)
        self._post = post
        weakref.finalize(self, _trim, post, os.getpid()).atexit = False

    def for_state(self) -> Transport:
        return Transport(self.group, self.device)

    def buffer(self, count: int, dtype: torch.dtype) -> Tensor:
        if count * dtype.itemsize <= MOST_IN_A_NOTE:
            return super().buffer(count, dtype)
        return torch.from_numpy(self._post.allocate(count * dtype.itemsize)).view(dtype)

    def start(self, buffer: Tensor, message: Message, codec: Codec | None = None) -> InFlight:
        if codec is not None:
            return super().start(buffer, message, codec)
        whole = _bytes_of(buffer)
        sent = _parts(whole, message.outgoing.start, message.send_sizes, buffer.itemsize)
        received = _parts(whole, message.incoming.start, message.receive_sizes, buffer.itemsize)
        return _Round(self._post, sent, received)

    def start_exchange(
        self, outgoing: Tensor, send: Sequence[int], receive: Sequence[int], landing: Tensor | None = None
    ) -> Pending[Tensor]:
        result = outgoing.new_empty(sum(receive)) if landing is None else landing
        sent = _parts(_bytes_of(outgoing), 0, send, outgoing.itemsize)
        received = _parts(_bytes_of(result), 0, receive, result.itemsize)
        if (own := sent.pop(self.group.rank, None)) is not None:
            received.pop(self.group.rank)[:] = own
        return Pending([_Round(self._post, sent, received)], result)

    def start_sum(self, values: Tensor) -> Pending[Tensor]:
        rank = self.group.rank
        ranks = self.group.size
        whole = _bytes_of(values)
        if ranks == 2 and len(whole) <= MOST_IN_A_NOTE:
            # Two terms have one sum in either order, so a single round will do.
            return Pending([_Round(self._post, {1 - rank: whole.copy()}, {1 - rank: whole}, _add)], values)
        shares = _parts(whole, 0, _gloo_shares(values, ranks), values.itemsize)
        own = shares.pop(rank, None)
        # As round gloo's ring, the sum begins with the rank before this one, and ends with this one.
        others = [] if own is None else [(rank - step) % ranks for step in range(1, ranks)]
        return Pending([_Sum(self._post, shares, whole[:0] if own is None else own, others)], values)


class _Round:
    """Making it sends a message. If it is dropped, the peers are told that their parts are not needed."""

    def __init__(
        self,
        post: Post,
        sent: Mapping[int, Bytes],
        received: Mapping[int, Bytes],
        put: Callable[[Bytes, Bytes], object] = np.copyto,
    ) -> None:
        self._post = post
        self._put = put
        self._awaited: dict[int, Bytes] = {}
        self._number = post.send(sent)
        self._awaited.update(received)

    def wait(self) -> None:
        for rank, landing in list(self._awaited.items()):
            self._post.receive(self._number, rank, landing, self._put)
            del self._awaited[rank]

    def __del__(self) -> None:
        for rank in self._awaited:
            self._post.drop(self._number, rank)


class _Sum:
    """Each rank adds up its `own` share from the `others`, in that order, and then hands it to them."""

    def __init__(self, post: Post, shares: Mapping[int, Bytes], own: Bytes, others: Sequence[int]) -> None:
        self._post = post
        self._shares = shares
        self._own = own
        self._others = others
        # Adding to minus zero changes no bit of any number.
        self._total = np.full_like(own.view(np.float32), -0.0).view(np.uint8) if len(others) > 1 else own
        self._terms = _Round(post, shares, dict.fromkeys(others, self._total), _add)
        self._sums: _Round | None = None

    def wait(self) -> None:
        if self._sums is None:
            self._terms.wait()
            if self._total is not self._own:
                _add(self._own, self._total)
            self._sums = _Round(self._post, dict.fromkeys(self._others, self._own), self._shares)
        self._sums.wait()


def _trim(post: Post, owner: int) -> None:
    """A forked worker that collects its copy of a model must leave the rank's sockets and memory alone."""
    if os.getpid() == owner:
        post.trim()


def _bytes_of(tensor: Tensor) -> Bytes:
    if not tensor.numel():
        return _NO_BYTES
    # NumPy lacks some of the types that codecs give.
    return array_of(tensor if tensor.dtype in _OF_A_STEP else tensor.view(torch.uint8)).view(np.uint8)


def _parts(whole: Bytes, first: int, sizes: Sequence[int], itemsize: int) -> dict[int, Bytes]:
    """By rank, those that are not empty. They follow each other from the value `first` on."""
    parts = {}
    start = first * itemsize
    for rank, size in enumerate(sizes):
        if size:
            stop = start + size * itemsize
            parts[rank] = whole[start:stop]
            start = stop
    return parts


def _gloo_shares(values: Tensor, ranks: int) -> list[int]:
    """How many values each rank adds up."""
    segments_each = max(-(-values.nbytes // (_GLOO_SEGMENT_BYTES * ranks)), 2)
    share = -(-len(values) // (segments_each * ranks)) * segments_each
    return [min(max(len(values) - rank * share, 0), share) for rank in range(ranks)]


def _add(total: Bytes, term: Bytes) -> None:
    floats = total.view(np.float32)
    # Under a GradScaler, gradients overflow as a matter of course.
    with np.errstate(all="ignore"):
        floats += term.view(np.float32)
