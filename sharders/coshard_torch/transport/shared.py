"""The transport between the CPU ranks of one host, each of which reads its messages in its peers' memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coshard_torch.comm.group import Group, Pending
from coshard_torch.transport.pool import Bytes
from coshard_torch.transport.post import MOST_IN_A_NOTE, Post
from coshard_torch.transport.transport import Transport

# gloo's all-reduce cuts a tensor into segments of at most this size, and gives each rank at least two.
_GLOO_SEGMENT_BYTES = 2**20


class SharedMemoryTransport(Transport):
    """It gives the same bits as gloo."""

    def __init__(self, group: Group, device: torch.device, post: Post) -> None:
        super().__init__(group, device)
        self._post = post
        weakref.finalize(self, post.pool.trim).atexit = False

    def for_state(self) -> Transport:
        return Transport(self.group, self.device)

    def buffer(self, count: int, dtype: torch.dtype) -> Tensor:
        if count * dtype.itemsize <= MOST_IN_A_NOTE:
            return super().buffer(count, dtype)
        return torch.from_numpy(self._post.allocate(count * dtype.itemsize)).view(dtype)

    def start_exchange(
        self, outgoing: Tensor, send: Sequence[int], receive: Sequence[int], landing: Tensor | None = None
    ) -> Pending[Tensor]:
        result = outgoing.new_empty(sum(receive)) if landing is None else landing
        sent = _parts(outgoing.contiguous(), send)
        received = _parts(result, receive)
        if (own := sent.pop(self.group.rank, None)) is not None:
            received.pop(self.group.rank)[:] = own
        return Pending([self._start(sent, received)], result)

    def start_sum(self, values: Tensor) -> Pending[Tensor]:
        """Each rank adds up one share, and hands it to the others."""
        shares = _parts(values, _gloo_shares(values, self.group.size))
        own = shares.pop(self.group.rank, None)
        # As round gloo's ring, the sum begins with the rank before this one, and ends with this one.
        others = [(self.group.rank - step) % self.group.size for step in range(1, self.group.size)]
        terms = _Arrival(self._post, shares, {} if own is None else dict.fromkeys(others, len(own)))

        def finish() -> None:
            if own is not None:
                _add_up(terms, others, own.view(np.float32))
            self._start({} if own is None else dict.fromkeys(others, own), shares).wait()

        return Pending([_Once(finish)], values)

    def _start(self, sent: Mapping[int, Bytes], received: Mapping[int, Bytes]) -> _Once:
        arrival = _Arrival(self._post, sent, {rank: len(part) for rank, part in received.items()})

        def finish() -> None:
            for rank, part in received.items():
                arrival.use(rank, partial(np.copyto, part))

        return _Once(finish)


class _Arrival:
    """Making it sends a message. If it is dropped, the peers are told that their parts are not needed."""

    def __init__(self, post: Post, sent: Mapping[int, Bytes], sizes: Mapping[int, int]) -> None:
        self._post = post
        self._sizes = dict(sizes)
        self._number = post.send(sent, list(sizes))

    def use(self, rank: int, action: Callable[[Bytes], object]) -> None:
        self._post.receive(self._number, rank, self._sizes[rank], action)
        del self._sizes[rank]

    def __del__(self) -> None:
        if self._sizes and hasattr(self, "_number"):
            self._post.unwanted.append(self._number)


class _Once:
    """Like a process group's work, it may be waited for again."""

    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish: Callable[[], None] | None = finish

    def wait(self) -> None:
        if self._finish:
            self._finish()
            self._finish = None


def _parts(tensor: Tensor, sizes: Sequence[int]) -> dict[int, Bytes]:
    """By rank, those that are not empty."""
    if not len(tensor):
        return {}
    whole = tensor.detach().view(torch.uint8).numpy()
    edges = accumulate((size * tensor.itemsize for size in sizes), initial=0)
    return {rank: whole[start:stop] for rank, (start, stop) in enumerate(pairwise(edges)) if stop > start}


def _gloo_shares(values: Tensor, ranks: int) -> list[int]:
    """How many values each rank adds up."""
    segments_each = max(-(-values.nbytes // (_GLOO_SEGMENT_BYTES * ranks)), 2)
    share = -(-len(values) // (segments_each * ranks)) * segments_each
    return [min(max(len(values) - rank * share, 0), share) for rank in range(ranks)]


def _add_up(terms: _Arrival, order: Sequence[int], own: Any) -> None:
    if len(order) == 1:
        terms.use(order[0], partial(_add, own))
        return
    total = np.empty_like(own)
    terms.use(order[0], partial(np.copyto, total.view(np.uint8)))
    for rank in order[1:]:
        terms.use(rank, partial(_add, total))
    _add(own, total)


def _add(total: Any, term: Any) -> None:
    # Under a GradScaler, gradients overflow as a matter of course.
    with np.errstate(all="ignore"):
        total += term.view(np.float32)
