"""Copies a tensor from one set of blocks into another, in rounds of bounded size."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coshard.placement.ranges import count
from coshard.schedule.transfers import BATCH_BYTES, Transfer, row_cost, slabs, transfers
from coshard_torch.state.spread import Spread
from coshard_torch.transport.transport import Transport

Pair = tuple[Spread, Spread]


class _Copy(NamedTuple):
    source: Spread
    target: Spread
    transfer: Transfer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.transfer.shape[:1] if self.target.per_row else self.transfer.shape

    @property
    def row_bytes(self) -> int:
        return prod(self.shape[1:]) * self.target.dtype.itemsize

    @property
    def cost(self) -> int:
        return self.shape[0] * row_cost(self.row_bytes)

    @property
    def share(self) -> float:
        """A mean over columns is the mean of its bands' means, weighed by their widths."""
        if not self.target.per_row:
            return 1.0
        return self.transfer.shape[1] / count(self.target.blocks[self.transfer.target].ranges[1])

    def of_rows(self, rows: range) -> _Copy:
        return self._replace(transfer=self.transfer.of_rows(rows))

    def read(self) -> Tensor:
        tensor = self.source.local[self.transfer.source]
        return tensor[_index(self.transfer.source_at, tensor)]

    def write(self, values: Tensor) -> None:
        tensor = self.target.local[self.transfer.target]
        index = _index(self.transfer.target_at, tensor)
        values = values.to(tensor.device, tensor.dtype)
        if self.source.terms:
            tensor[index] += values
        elif self.share < 1:
            tensor[index] += values * self.share
        else:
            tensor[index] = values


def move(pairs: Sequence[Pair], transport: Transport, batch_bytes: int = BATCH_BYTES) -> None:
    """Fills each pair's second from its first. Every rank passes the same blocks.

    In one all-to-all a rank sends and receives about `batch_bytes` at most. There is none if every rank has
    what it needs. A target may leave out of `local` any block that is in its place already.
    """
    clear_merged(pairs, transport.group.rank)
    move_part(pairs, transport, batch_bytes)


@torch.no_grad()
def clear_merged(pairs: Iterable[Pair], rank: int) -> None:
    """Zeroes the values per row that several old bands will be added into."""
    for copy in _copies(pair for pair in pairs if pair[1].per_row):
        if copy.transfer.receiver == rank and copy.share < 1:
            tensor = copy.target.local[copy.transfer.target]
            for rows in slabs(range(copy.shape[0]), copy.row_bytes):
                tensor[_index(copy.transfer.of_rows(rows).target_at, tensor)] = 0


@torch.no_grad()
def move_part(pairs: Iterable[Pair], transport: Transport, batch_bytes: int) -> None:
    """As `move`, for sources that come a part at a time, after one `clear_merged` for the whole."""
    by_type: dict[torch.dtype, list[_Copy]] = defaultdict(list)
    for copy in _copies(pairs):
        transfer = copy.transfer
        if transfer.sender != transfer.receiver:
            by_type[copy.target.dtype].append(copy)
        elif transfer.sender == transport.group.rank and transfer.target in copy.target.local:
            _copy_within_rank(copy, batch_bytes)
    for dtype, copies in by_type.items():
        _send_in_rounds(copies, dtype, transport, batch_bytes)


def _copies(pairs: Iterable[Pair]) -> Iterable[_Copy]:
    return (
        _Copy(source, target, transfer)
        for source, target in pairs
        for transfer in transfers(source.blocks, target.blocks)
    )


def _copy_within_rank(copy: _Copy, batch_bytes: int) -> None:
    source = copy.source.local[copy.transfer.source]
    target = copy.target.local[copy.transfer.target]
    # A state dict that is loaded back holds views of its targets, and torch refuses the overlap.
    may_overlap = abs(source.data_ptr() - target.data_ptr()) < max(source.nbytes, target.nbytes)
    for rows in slabs(range(copy.shape[0]), copy.row_bytes, batch_bytes):
        part = copy.of_rows(rows)
        part.write(part.read().clone() if may_overlap else part.read())


def _send_in_rounds(copies: list[_Copy], dtype: torch.dtype, transport: Transport, batch_bytes: int) -> None:
    """Every pair of ranks sends an equal share of its rows in each round, so that all links work at once."""
    group = transport.group
    sent = Counter[int]()
    received = Counter[int]()
    queues: dict[tuple[int, int], list[_Copy]] = defaultdict(list)
    for copy in copies:
        sent[copy.transfer.sender] += copy.cost
        received[copy.transfer.receiver] += copy.cost
        queues[copy.transfer.sender, copy.transfer.receiver].append(copy)
    rounds = -(-max(*sent.values(), *received.values()) // batch_bytes)
    leaving = [_dealt(queues[group.rank, peer], rounds) for peer in range(group.size)]
    coming = [_dealt(queues[peer, group.rank], rounds) for peer in range(group.size)]
    for to_peers, from_peers in zip(zip(*leaving, strict=True), zip(*coming, strict=True), strict=True):
        _run_round(to_peers, from_peers, dtype, transport)


def _dealt(queue: list[_Copy], rounds: int) -> list[list[_Copy]]:
    """For each round, the rows that begin within its share of the queue."""
    quota = -(-sum(copy.cost for copy in queue) // rounds)
    dealt: list[list[_Copy]] = [[] for _ in range(rounds)]
    done = 0
    for copy in queue:
        rest = range(copy.shape[0])
        cost = row_cost(copy.row_bytes)
        while rest:
            rows = rest[: -(-(quota - done % quota) // cost)]
            dealt[done // quota].append(copy.of_rows(rows))
            done += len(rows) * cost
            rest = rest[len(rows) :]
    return dealt


def _run_round(
    to_peers: Sequence[list[_Copy]],
    from_peers: Sequence[list[_Copy]],
    dtype: torch.dtype,
    transport: Transport,
) -> None:
    send = [sum(copy.shape[0] * copy.row_bytes for copy in each) for each in to_peers]
    receive = [sum(copy.shape[0] * copy.row_bytes for copy in each) for each in from_peers]
    # Every back end carries bytes, and not every one carries every type.
    outgoing = transport.buffer(sum(send), torch.uint8)
    landing = transport.buffer(sum(receive), torch.uint8)
    for copy, values in _places(to_peers, outgoing.view(dtype)):
        values.copy_(copy.read())
    transport.start_exchange(outgoing, send, receive, landing).wait()
    for copy, values in _places(from_peers, landing.view(dtype)):
        copy.write(values)


def _places(by_peer: Sequence[list[_Copy]], buffer: Tensor) -> Iterable[tuple[_Copy, Tensor]]:
    start = 0
    for copy in (copy for copies in by_peer for copy in copies):
        stop = start + prod(copy.shape)
        yield copy, buffer[start:stop].view(copy.shape)
        start = stop


def _index(at: Sequence[Sequence[range]], tensor: Tensor) -> tuple[Any, ...]:
    """Slices where each dim has one range, and otherwise indices that broadcast to the same box."""
    at = at[: tensor.ndim]
    listed = sum(len(runs) > 1 for runs in at)
    index: list[Any] = []
    for dim, runs in enumerate(at):
        if len(runs) == 1 and listed <= 1:
            index.append(slice(runs[0].start, runs[0].stop, runs[0].step))
        else:
            positions = torch.from_numpy(np.concatenate([np.arange(r.start, r.stop, r.step) for r in runs]))
            index.append(positions.to(tensor.device).view(-1, *[1] * (len(at) - 1 - dim) * (listed > 1)))
    return tuple(index)
