"""Moves a saved table's ids, with their rows, into the buckets of a dynamic table of another capacity."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coshard.placement.buckets import BUCKET_ROWS
from coshard.schedule.id_map import buckets_of
from coshard.schedule.transfers import slabs
from coshard_torch.checkpoint.saved_tensor import SavedTensor
from coshard_torch.state.batches import RowBatch
from coshard_torch.state.memory import empty_on_host
from coshard_torch.state.spread import Spread

# What it takes to work out where a row goes.
_WORKING_BYTES_PER_ROW = 64


class BucketOverflowError(Exception):
    """More ids fall into one new bucket than it has rows."""


class _Moves(NamedTuple):
    """Those at the positions `sources` within the saved `rows` go to the table's rows `targets`."""

    rows: range
    sources: Tensor
    targets: Tensor


@dataclass(frozen=True)
class Rehash:
    """The saved rows whose `stamps` are above `expired` are held. A bucket's ids keep their saved order.

    With `is_in_buckets`, the saved ids rise with their buckets, so a rank reads only the rows that it needs.
    """

    ids: SavedTensor
    stamps: SavedTensor
    expired: int
    is_in_buckets: bool
    capacity: int

    def check(self, target: Spread) -> None:
        """Raises unless every id that falls into this rank's blocks finds a row."""
        for rows in {target.blocks[index].ranges[0][0] for index in target.local}:
            for _ in self._moves(rows, row_bytes=0):
                pass

    def fill(self, target: Spread, read_into: Callable[[RowBatch], None]) -> None:
        """`read_into` reads saved rows. The rows that get no id are zeroed."""
        for index, values in target.local.items():
            block = target.blocks[index]
            rows, *others = (runs[0] for runs in block.ranges)
            values.zero_()
            for moves in self._moves(rows, target.row_bytes(block)):
                saved = empty_on_host((len(moves.rows), *values.shape[1:]), values.dtype)
                read_into(RowBatch((moves.rows, *others), saved))
                positions = (moves.targets - rows.start).to(values.device)
                values.index_copy_(0, positions, saved[moves.sources].to(values.device))

    def _moves(self, rows: range, row_bytes: int) -> Iterator[_Moves]:
        first_bucket = rows.start // BUCKET_ROWS
        filled = np.zeros(len(rows) // BUCKET_ROWS, dtype=np.uint8)
        for slab in slabs(self._saved_rows_for(rows), 2 * row_bytes + _WORKING_BYTES_PER_ROW):
            buckets = buckets_of(self.ids.read((slab,)).numpy(), self.capacity // BUCKET_ROWS) - first_bucket
            is_held = self.stamps.read((slab,)).numpy() > self.expired
            sources = np.flatnonzero(is_held & (buckets >= 0) & (buckets < len(filled)))
            if not len(sources):
                continue
            sources = sources[buckets[sources].argsort(kind="stable")]
            rising = buckets[sources]
            places = filled[rising] + np.arange(len(rising)) - rising.searchsorted(rising)
            if places.max() >= BUCKET_ROWS:
                raise BucketOverflowError
            np.add.at(filled, rising, 1)
            targets = rows.start + rising * BUCKET_ROWS + places
            yield _Moves(slab, torch.from_numpy(sources), torch.from_numpy(targets))

    def _saved_rows_for(self, rows: range) -> range:
        (saved,) = self.ids.shape
        if not self.is_in_buckets:
            return range(saved)
        start = rows.start * saved // self.capacity
        stop = -(-rows.stop * saved // self.capacity)
        return range(start - start % BUCKET_ROWS, stop + -stop % BUCKET_ROWS)
