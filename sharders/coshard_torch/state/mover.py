"""Copies a tensor from one set of blocks into another, in rounds of bounded size."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from coshard.placement.ranges import count
from coshard.schedule.transfers import BATCH_BYTES, Transfer, slabs, transfers
from coshard_torch.state.memory import ReusedBuffer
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
    def nbytes(self) -> int:
        return self.shape[0] * self.row_bytes

    @property
    def share(self) -> float:
        """A mean over columns is the mean of its bands' means, weighed by their widths."""
        if not self.target.per_row:
            return 1.0
        return self.transfer.shape[1] / count(self.target.blocks[self.transfer.target].ranges[1])

    def of_rows(self, rows: range) -> _Copy:
        return self._replace(transfer=self.transfer.of_rows(rows))

    def read_into(self, packed: Tensor) -> None:
        for box, place in _boxes(self.source.local[self.transfer.source], self.transfer.source_at):
            packed[place].copy_(box)

    def write(self, packed: Tensor) -> None:
        for box, place in _boxes(self.target.local[self.transfer.target], self.transfer.target_at):
            if self.source.terms:
                box.add_(packed[place].to(box.device))
            elif self.share < 1:
                box.add_(packed[place].to(box.device), alpha=self.share)
            else:
                box.copy_(packed[place])


class Mover:
    """It keeps its buffers from one batch to the next, so make one for a task and then let go of it.

    In one all-to-all a rank sends and receives about `batch_bytes` at most.
    """

    def __init__(self, transport: Transport, batch_bytes: int = BATCH_BYTES) -> None:
        self.rank = transport.group.rank
        self.batch_bytes = batch_bytes
        self._transport = transport
        self._outgoing = ReusedBuffer(partial(transport.buffer, dtype=torch.uint8))
        self._local: dict[torch.device, ReusedBuffer] = {}
        self._landing = ReusedBuffer(partial(transport.buffer, dtype=torch.uint8))

    def move(self, pairs: Sequence[Pair]) -> None:
        """Fills each pair's second from its first. Every rank passes the same blocks.

        Nothing is sent if every rank has what it needs. A target may leave out of `local` any block that is
        in its place already.
        """
        self.clear_merged(pairs)
        self.move_part(pairs)

    @torch.no_grad()
    def clear_merged(self, pairs: Iterable[Pair]) -> None:
        """Zeroes the values per row that several old bands will be added into."""
        for copy in _copies(pair for pair in pairs if pair[1].per_row):
            if copy.transfer.receiver == self.rank and copy.share < 1:
                for box, _ in _boxes(copy.target.local[copy.transfer.target], copy.transfer.target_at):
                    box.zero_()

    @torch.no_grad()
    def move_part(self, pairs: Iterable[Pair]) -> None:
        """As `move`, for sources that come a part at a time, after one `clear_merged` for the whole."""
        by_type: dict[torch.dtype, list[_Copy]] = defaultdict(list)
        for copy in _copies(pairs):
            transfer = copy.transfer
            if transfer.sender != transfer.receiver:
                by_type[copy.target.dtype].append(copy)
            elif transfer.sender == self.rank and transfer.target in copy.target.local:
                self._copy_within_rank(copy)
        for dtype, copies in by_type.items():
            self._send_in_rounds(copies, dtype)

    def _copy_within_rank(self, copy: _Copy) -> None:
        source = copy.source.local[copy.transfer.source]
        target = copy.target.local[copy.transfer.target]
        # A state dict that is loaded back holds views of its targets, and torch refuses the overlap.
        may_overlap = abs(source.data_ptr() - target.data_ptr()) < max(source.nbytes, target.nbytes)
        is_one_box = all(len(runs) == 1 for runs in copy.transfer.source_at)
        buffer = self._local.setdefault(source.device, ReusedBuffer.on(source.device))
        for rows in slabs(range(copy.shape[0]), copy.row_bytes, self.batch_bytes):
            part = copy.of_rows(rows)
            if is_one_box and not may_overlap:
                ((packed, _),) = _boxes(source, part.transfer.source_at)
            else:
                part.read_into(packed := buffer.take(part.shape, copy.target.dtype))
            part.write(packed)

    def _send_in_rounds(self, copies: list[_Copy], dtype: torch.dtype) -> None:
        """Every pair of ranks sends an equal share of its rows in each round, so all links work at once."""
        sent = Counter[int]()
        received = Counter[int]()
        queues: dict[tuple[int, int], list[_Copy]] = defaultdict(list)
        for copy in copies:
            sent[copy.transfer.sender] += copy.nbytes
            received[copy.transfer.receiver] += copy.nbytes
            queues[copy.transfer.sender, copy.transfer.receiver].append(copy)
        rounds = -(-max(*sent.values(), *received.values()) // self.batch_bytes)
        peers = range(self._transport.group.size)
        leaving = [_dealt(queues[self.rank, peer], rounds) for peer in peers]
        coming = [_dealt(queues[peer, self.rank], rounds) for peer in peers]
        for number in range(rounds):
            self._run_round([each[number] for each in leaving], [each[number] for each in coming], dtype)

    def _run_round(
        self, to_peers: list[list[_Copy]], from_peers: list[list[_Copy]], dtype: torch.dtype
    ) -> None:
        send = [sum(copy.nbytes for copy in each) for each in to_peers]
        receive = [sum(copy.nbytes for copy in each) for each in from_peers]
        # Every back end carries bytes, and not every one carries every type.
        outgoing = self._outgoing.take([sum(send)], torch.uint8)
        landing = self._landing.take([sum(receive)], torch.uint8)
        for copy, values in _places(to_peers, outgoing.view(dtype)):
            copy.read_into(values)
        self._transport.start_exchange(outgoing, send, receive, landing).wait()
        for copy, values in _places(from_peers, landing.view(dtype)):
            copy.write(values)


def _copies(pairs: Iterable[Pair]) -> Iterable[_Copy]:
    return (
        _Copy(source, target, transfer)
        for source, target in pairs
        for transfer in transfers(source.blocks, target.blocks)
    )


def _dealt(queue: list[_Copy], rounds: int) -> list[list[_Copy]]:
    """For each round, the rows that begin within its share of the queue."""
    quota = -(-sum(copy.nbytes for copy in queue) // rounds)
    dealt: list[list[_Copy]] = [[] for _ in range(rounds)]
    done = 0
    for copy in queue:
        rest = range(copy.shape[0])
        while rest:
            rows = rest[: -(-(quota - done % quota) // copy.row_bytes)]
            dealt[done // quota].append(copy.of_rows(rows))
            done += len(rows) * copy.row_bytes
            rest = rest[len(rows) :]
    return dealt


def _places(by_peer: Sequence[list[_Copy]], buffer: Tensor) -> Iterable[tuple[_Copy, Tensor]]:
    start = 0
    for copy in (copy for copies in by_peer for copy in copies):
        stop = start + prod(copy.shape)
        yield copy, buffer[start:stop].view(copy.shape)
        start = stop


def _boxes(tensor: Tensor, at: Sequence[Sequence[range]]) -> Iterator[tuple[Tensor, tuple[slice, ...]]]:
    """Views of the tensor at these positions, each with its place among all of them packed together."""
    by_dim = [zip(runs, accumulate(map(len, runs)), strict=True) for runs in at[: tensor.ndim]]
    for corner in product(*by_dim):
        box = tensor[tuple(slice(run.start, run.stop, run.step) for run, _ in corner)]
        yield box, tuple(slice(end - len(run), end) for run, end in corner)
