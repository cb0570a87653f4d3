"""A tensor as the blocks that ranks hold, and copying one arrangement into another in bounded chunks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coshard.placement.ranges import count
from coshard.schedule.transfers import Holding, Transfer, transfers
from coshard_torch.comm.group import Group

CHUNK_BYTES = 64 * 1024**2


@dataclass(frozen=True, eq=False)
class Stored:
    """`local[i]` is this rank's tensor for `blocks[i]`.

    With `per_row`, a block keeps one value for each row: row-wise Adagrad's mean over its columns.
    With `terms`, blocks overlap, and the tensor is their sum.
    """

    blocks: Sequence[Holding]
    local: dict[int, Tensor]
    dtype: torch.dtype
    per_row: bool = False
    terms: bool = False

    @classmethod
    def whole(cls, tensor: Tensor, holders: Iterable[int]) -> Stored:
        return cls(
            [Holding([[range(size)] for size in tensor.shape], tuple(holders))], {0: tensor}, tensor.dtype
        )

    @classmethod
    def allocate(cls, blocks: Sequence[Holding], like: Stored, rank: int, device: torch.device) -> Stored:
        local = {
            index: torch.zeros(
                [*map(count, block.ranges[: 1 if like.per_row else None])], dtype=like.dtype, device=device
            )
            for index, block in enumerate(blocks)
            if rank in block.holders
        }
        return cls(blocks, local, like.dtype, like.per_row)


class _Job(NamedTuple):
    source: Stored
    target: Stored
    transfer: Transfer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.transfer.shape[:1] if self.target.per_row else self.transfer.shape

    @property
    def size(self) -> int:
        return prod(self.shape) * self.target.dtype.itemsize

    @property
    def share(self) -> float:
        """A mean over columns is the mean of its bands' means, weighed by their widths."""
        if not self.target.per_row:
            return 1.0
        return self.transfer.shape[1] / count(self.target.blocks[self.transfer.target].ranges[1])

    def read(self) -> Tensor:
        tensor = self.source.local[self.transfer.source]
        return tensor[_index(self.transfer.source_at, tensor)].to(self.target.dtype)

    def write(self, values: Tensor) -> None:
        tensor = self.target.local[self.transfer.target]
        index, values = _index(self.transfer.target_at, tensor), values.to(tensor.device)
        if self.source.terms:
            tensor[index] += values
        elif self.share < 1:
            tensor[index] += values * self.share
        else:
            tensor[index] = values


@torch.no_grad()
def copy(group: Group | None, pairs: Iterable[tuple[Stored, Stored]], chunk_bytes: int = CHUNK_BYTES) -> None:
    """Fills each pair's second from its first. Every rank passes the same blocks.

    Each rank sends and receives about `chunk_bytes` at most in one all-to-all, and there is none if
    every rank has what it needs. Without a group, this rank is rank 0.
    """
    rank = group.rank if group else 0
    waiting: list[_Job] = []
    load: Counter[tuple[str, int]] = Counter()
    for job in _jobs(pairs, rank, chunk_bytes):
        sender, receiver = job.transfer.sender, job.transfer.receiver
        if sender == receiver:
            if sender == rank:
                # A state dict that is loaded back holds views of its targets, and torch refuses the overlap.
                job.write(job.read().clone())
            continue
        if waiting and max(load["out", sender], load["in", receiver]) + job.size > chunk_bytes:
            _run_round(group, waiting)
            waiting.clear()
            load.clear()
        waiting.append(job)
        load.update({("out", sender): job.size, ("in", receiver): job.size})
    if waiting:
        _run_round(group, waiting)


def _jobs(pairs: Iterable[tuple[Stored, Stored]], rank: int, chunk_bytes: int) -> Iterator[_Job]:
    for source, target in pairs:
        jobs = [_Job(source, target, transfer) for transfer in transfers(source.blocks, target.blocks)]
        for job in jobs:
            if job.transfer.receiver == rank and job.share < 1:
                tensor = target.local[job.transfer.target]
                tensor[_index(job.transfer.target_at, tensor)] = 0
        for job in jobs:
            most_rows = max(1, chunk_bytes * job.shape[0] // job.size)
            yield from (_Job(source, target, chunk) for chunk in job.transfer.in_chunks(most_rows))


def _run_round(group: Group | None, jobs: list[_Job]) -> None:
    assert group is not None, "blocks on other ranks need a group"
    leaving = sorted(
        (job for job in jobs if job.transfer.sender == group.rank), key=lambda job: job.transfer.receiver
    )
    coming = sorted(
        (job for job in jobs if job.transfer.receiver == group.rank), key=lambda job: job.transfer.sender
    )
    send, receive = [0] * group.size, [0] * group.size
    for job in leaving:
        send[job.transfer.receiver] += job.size
    for job in coming:
        receive[job.transfer.sender] += job.size
    message = torch.empty(sum(send), dtype=torch.uint8, device=group.device)
    for job, part in zip(leaving, message.split([job.size for job in leaving]), strict=False):
        part.copy_(job.read().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8))
    arrived = group.all_to_all_single(message, send, receive)
    for job, part in zip(coming, arrived.split([job.size for job in coming]), strict=False):
        # The copy aligns the bytes for their type.
        job.write(part.clone().view(job.target.dtype).view(job.shape))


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
