"""A tensor in a checkpoint's files, of which any box can be read without reading the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coshard.arrays import Ints
from coshard.placement.ranges import intersect
from coshard.schedule.transfers import BATCH_BYTES, slabs
from coshard_torch.checkpoint.archives import Archive
from coshard_torch.state.batches import RowBatch
from coshard_torch.state.memory import empty_on_host

# Rows that cannot be read straight into their place go through a buffer that stays in the CPU's cache.
_BUFFER_BYTES = 2**22


class Chunk(NamedTuple):
    """A `RowBatch` in a file. With `ids`, it has only the `changed` rows that those list."""

    box: tuple[range, ...]
    values: Archive
    ids: Archive | None = None
    changed: int = 0


@dataclass(frozen=True)
class SavedTensor:
    """Of two `chunks` that have the same value, the later one counts."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: Sequence[Chunk]

    def first_rows_by_file(self) -> set[int]:
        """Where each rank's part begins, for a tensor of which a rank had one."""
        firsts: dict[Path, int] = {}
        for chunk in self.chunks:
            firsts.setdefault(chunk.values.path, chunk.box[0].start if chunk.box else 0)
        return set(firsts.values())

    def whole(self) -> Tensor:
        return self.read(tuple(map(range, self.shape)))

    def in_slabs(self, batch_bytes: int = BATCH_BYTES) -> Iterator[tuple[int, Tensor]]:
        """Runs of whole rows, each after the number of its first."""
        if not self.shape:
            yield 0, self.whole()
        elif all(self.shape):
            height, *sides = self.shape
            for rows in slabs(range(height), prod(sides) * self.dtype.itemsize, batch_bytes):
                yield rows.start, self.read((rows, *map(range, sides)))

    def read(self, box: tuple[range, ...]) -> Tensor:
        values = empty_on_host([len(each) for each in box], self.dtype)
        self.read_into(RowBatch(box, values))
        return values

    @torch.no_grad()
    def read_into(self, batch: RowBatch) -> None:
        if not self.shape:
            batch.values.copy_(self.chunks[0].values.load())
            return
        starts, stops = self._rows_of_chunks
        for number in np.flatnonzero((starts < batch.box[0].stop) & (stops > batch.box[0].start)).tolist():
            chunk = self.chunks[number]
            common = [intersect(*pair) for pair in zip(chunk.box, batch.box, strict=True)]
            if all(common):
                target = batch.values[_within(common, batch.box)]
                if chunk.ids is None:
                    self._read_rows(chunk, _within(common, chunk.box), target)
                else:
                    self._read_changes(chunk, chunk.ids, common, target)

    @cached_property
    def _rows_of_chunks(self) -> Ints:
        spans = [(chunk.box[0].start, chunk.box[0].stop) for chunk in self.chunks]
        return np.array(spans, dtype=np.int64).reshape(-1, 2).T

    def _read_rows(self, chunk: Chunk, part: Sequence[slice], target: Tensor) -> None:
        """`part` is a box of the values that the chunk has."""
        archive = chunk.values
        if archive.start(self.dtype) is None:
            # It is compressed, or is not stored row by row, as a channels-last convolution is not.
            target.copy_(archive.load()[tuple(part)])
            return
        rows, *others = part
        sides = [len(each) for each in chunk.box[1:]]
        row_values = prod(sides)
        is_like_file = (target.dtype, list(target.shape[1:])) == (self.dtype, sides)
        if is_like_file and type(target) is Tensor and target.is_cpu and target.is_contiguous():
            archive.read_into(target, rows.start * row_values)
            return
        for slab in slabs(range(len(target)), row_values * self.dtype.itemsize, _BUFFER_BYTES):
            buffer = torch.empty(len(slab), *sides, dtype=self.dtype, device="cpu")
            archive.read_into(buffer, (rows.start + slab.start) * row_values)
            target[slab.start : slab.stop].copy_(buffer[:, *others])

    def _read_changes(self, chunk: Chunk, ids: Archive, common: Sequence[range], target: Tensor) -> None:
        listed = torch.empty(chunk.changed, dtype=torch.int64, device="cpu")
        ids.read_into(listed, 0)
        first, stop = torch.searchsorted(listed, torch.tensor([common[0].start, common[0].stop])).tolist()
        values = empty_on_host((stop - first, *target.shape[1:]), self.dtype)
        if len(values):
            self._read_rows(chunk, [slice(first, stop), *_within(common, chunk.box)[1:]], values)
            positions = listed[first:stop] - common[0].start
            target[positions.to(target.device)] = values.to(target.device, target.dtype)


def _within(part: Sequence[range], box: Sequence[range]) -> tuple[slice, ...]:
    return tuple(
        slice(inner.start - outer.start, inner.stop - outer.start)
        for inner, outer in zip(part, box, strict=True)
    )
