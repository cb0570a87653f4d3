"""A spread tensor as batches of rows, on their way to a file or back from one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from coshard.placement.ranges import indices_at
from coshard.schedule.transfers import BATCH_BYTES, Block, slabs
from coshard_torch.state.memory import ReusedBuffer
from coshard_torch.state.mover import Mover
from coshard_torch.state.spread import Spread, as_runs

T = TypeVar("T")
# Each row that is marked becomes an int64 position, and then an id.
_MARKS_AT_ONCE = BATCH_BYTES // 16


class RowBatch(NamedTuple):
    """The values of a box of a tensor, which has a range for each dim. They take at most `BATCH_BYTES`.

    With `ids`, it has only those rows of the box. They rise, and are on the host.
    """

    box: tuple[range, ...]
    values: Tensor
    ids: Tensor | None = None


def export(spread: Spread, mover: Mover) -> Iterator[RowBatch]:
    """This rank's share of the batches, which hold each value once. All ranks go through theirs together.

    Rows that are dealt one by one are first brought together into runs, a batch for each rank at a time.
    A batch is valid only until the next is asked for.
    """
    spread = spread.first_copies(mover.rank)
    if spread.has_few_boxes:
        yield from _local_batches(spread)
        return
    for runs in _runs_in_turn(spread, None, mover.rank):
        mover.move([(spread, runs)])
        yield from _local_batches(runs)


@dataclass(frozen=True)
class MarkedRows:
    """Batches of those of this rank's rows that are true in `marks`, which go with `spread.local`."""

    spread: Spread
    marks: Mapping[int, Tensor]

    def __iter__(self) -> Iterator[RowBatch]:
        for index, tensor in self.spread.local.items():
            rows, *others = self.spread.blocks[index].ranges
            for first in range(0, len(tensor), _MARKS_AT_ONCE):
                marked = self.marks[index][first : first + _MARKS_AT_ONCE].cpu().nonzero()[:, 0].add_(first)
                for slab in slabs(range(len(marked)), tensor[0].nbytes):
                    positions = marked[slab.start : slab.stop]
                    ids = torch.from_numpy(indices_at(rows, positions.numpy()))
                    box = range(int(ids[0]), int(ids[-1]) + 1), *(runs[0] for runs in others)
                    yield RowBatch(box, tensor.index_select(0, positions.to(tensor.device)), ids)

    @property
    def nbytes(self) -> int:
        return sum(
            int(self.marks[index].count_nonzero()) * (tensor[0].nbytes + torch.int64.itemsize)
            for index, tensor in self.spread.local.items()
        )


def ingest(spread: Spread, mover: Mover, rows: int | None) -> Iterator[RowBatch]:
    """Batches for the caller to fill, which then become the tensor's first `rows` rows, or all of it.

    All ranks go through theirs together, as in `export`.
    """
    if spread.has_few_boxes:
        yield from _local_batches(spread, rows)
        return
    for runs in _runs_in_turn(spread, rows, mover.rank):
        yield from _local_batches(runs)
        mover.move([(runs, spread)])


def for_each(batches: Iterable[T], action: Callable[[T], object]) -> None:
    """If `action` fails, the batches are still gone through before that is raised, as other ranks wait."""
    failure = None
    for batch in batches:
        try:
            if failure is None:
                action(batch)
        except Exception as error:
            failure = error
    if failure:
        raise failure


def _local_batches(spread: Spread, below_row: int | None = None) -> Iterator[RowBatch]:
    """Views of all that this rank holds, for a tensor that has few boxes."""
    for index, tensor in spread.local.items():
        block = spread.blocks[index]
        if not block.ranges:
            yield RowBatch((), tensor)
            continue
        others = [runs[0] for runs in block.ranges[1:]]
        row_bytes = spread.row_bytes(block)
        for first, run in block.boxes():
            for rows in slabs(_below(run, below_row), row_bytes):
                start = first + rows.start - run.start
                yield RowBatch((rows, *others), tensor[start : start + len(rows)])


def flattened(batch: RowBatch, spread: Spread) -> Iterator[RowBatch]:
    """The batch where `spread.flat_shape` has it. A value per row stands in each band that it covers."""
    if not spread.per_row:
        yield batch
        return
    rows, columns = batch.box
    for number, band in enumerate(spread.bands):
        if band.start in columns:
            shift = number * spread.shape[0]
            ids = None if batch.ids is None else batch.ids + shift
            yield RowBatch((range(rows.start + shift, rows.stop + shift),), batch.values, ids)


def _runs_in_turn(spread: Spread, below_row: int | None, rank: int) -> Iterator[Spread]:
    """Each has one batch of adjacent rows for each rank, and together they cover the tensor."""
    by_rank: dict[int, list[Block]] = defaultdict(list)
    for run in as_runs(spread.blocks):
        (rows,), columns = run.ranges
        for slab in slabs(_below(rows, below_row), spread.row_bytes(run)):
            by_rank[run.holders[0]].append(Block(([slab], columns), run.holders))
    buffer = ReusedBuffer.on(spread.device)
    for turn in zip_longest(*by_rank.values()):
        blocks = list(filter(None, turn))
        local = {
            index: buffer.take(spread.shape_of(block), spread.dtype)
            for index, block in enumerate(blocks)
            if rank in block.holders
        }
        yield replace(spread, blocks=blocks, local=local)


def _below(rows: range, limit: int | None) -> range:
    return rows if limit is None else range(rows.start, min(rows.stop, limit))
