"""A tensor as the blocks that ranks hold of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

import torch
from torch import Tensor

from coshard.placement.ranges import count
from coshard.schedule.transfers import Block

# torch checks a ShardedTensor's shards against each other, in a time that grows with their square.
_MOST_BOXES = 512


@dataclass(frozen=True, eq=False)
class Spread:
    """Every rank knows all `blocks`, and `local[i]` is this rank's tensor for `blocks[i]`.

    With `per_row`, `shape` is a table's, and a block keeps one value for each row: a mean over its columns.
    With `terms`, blocks overlap, and the tensor is their sum. `device` is where buffers for it belong.
    The last `repeats` blocks have only what the others have too, so they are filled but need not be read.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    blocks: Sequence[Block]
    local: dict[int, Tensor]
    per_row: bool = False
    terms: bool = False
    repeats: int = 0

    @classmethod
    def whole(cls, tensor: Tensor, holders: Iterable[int]) -> Spread:
        block = Block([[range(size)] for size in tensor.shape], tuple(holders))
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device, [block], {0: tensor})

    @property
    def bands(self) -> list[range]:
        """Of a table: its columns, cut wherever a block begins."""
        return bands_between((block.ranges[1][0].start for block in self.blocks), self.shape[1])

    @property
    def flat_shape(self) -> tuple[int, ...]:
        """In state dicts and files, a value per row has every row of the first band, and then of the next."""
        return (len(self.bands) * self.shape[0],) if self.per_row else self.shape

    @property
    def has_copies(self) -> bool:
        return any(len(block.holders) > 1 for block in self.blocks)

    @property
    def has_few_boxes(self) -> bool:
        """State dicts and files list a tensor as boxes, and rows that are dealt one by one need one each."""
        runs = (run for block in self.blocks for rows in block.ranges[:1] for run in rows)
        return sum(len(run) if run.step > 1 else 1 for run in runs) <= max(_MOST_BOXES, len(self.blocks))

    def shape_of(self, block: Block) -> tuple[int, ...]:
        """That of its local tensor."""
        return tuple(map(count, block.ranges[: 1 if self.per_row else None]))

    def row_bytes(self, block: Block) -> int:
        return prod(self.shape_of(block)[1:]) * self.dtype.itemsize

    def with_blocks(self, blocks: Sequence[Block], rank: int) -> Spread:
        """The same tensor in other blocks, in new memory that holds any values."""
        local = {
            index: torch.empty(self.shape_of(block), dtype=self.dtype, device=self.device)
            for index, block in enumerate(blocks)
            if rank in block.holders
        }
        return replace(self, blocks=blocks, local=local)

    def is_repeat(self, block: int) -> bool:
        return block >= len(self.blocks) - self.repeats

    def without_repeats(self) -> Spread:
        if not self.repeats:
            return self
        local = {index: tensor for index, tensor in self.local.items() if not self.is_repeat(index)}
        return replace(self, blocks=self.blocks[: -self.repeats], local=local, repeats=0)

    def first_copies(self, rank: int) -> Spread:
        """With each value on the first of its holders alone."""
        once = self.without_repeats()
        blocks = [Block(block.ranges, block.holders[:1]) for block in once.blocks]
        local = {index: tensor for index, tensor in once.local.items() if rank in blocks[index].holders}
        return replace(once, blocks=blocks, local=local)


def bands_between(edges: Iterable[int], width: int) -> list[range]:
    return [range(*pair) for pair in pairwise(sorted({0, width, *edges}))]


def as_runs(blocks: Sequence[Block]) -> list[Block]:
    """Gives each block's first holder as many rows in one run, so that together they cover the same rows.

    Two ranks that have the rows 0, 2, 4 and 1, 3 get the rows 0, 1, 2 and 3, 4.
    """
    runs = []
    next_row: dict[range, int] = {}
    for block in sorted(blocks, key=lambda block: block.ranges[0][0].start):
        rows, (columns,) = block.ranges
        start = max(next_row.get(columns, 0), rows[0].start)
        next_row[columns] = start + count(rows)
        runs.append(Block(([range(start, next_row[columns])], [columns]), block.holders[:1]))
    return runs
