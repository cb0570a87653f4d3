"""Lets a rank's blocks wait in a temporary file, so that a reshard never holds both the old and the new."""

from __future__ import annotations

import io
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from coshard.placement.ranges import select
from coshard.schedule.transfers import Block, slabs
from coshard_torch.state.memory import HOST, ReusedBuffer, bytes_of, on_host
from coshard_torch.state.mover import Mover
from coshard_torch.state.spread import Spread

_ALIGNMENT = 8


class _Slab(NamedTuple):
    """Some rows of a block, by their positions in it."""

    tensor: int
    block: int
    rows: range


class Parking:
    """It keeps the tensors that it is given: where they are at first, and after `spill` in the file."""

    def __init__(self, tensors: Sequence[Spread]) -> None:
        self._tensors = [replace(each, local=dict(each.local)) for each in tensors]
        self._file: io.BufferedRandom | None = None
        self._buffer = ReusedBuffer.on(HOST)
        self._offsets: dict[tuple[int, int], int] = {}

    def spill(self, blocks: Sequence[tuple[int, int]], ranks_on_host: int) -> bool:
        """Lets go of these local blocks, each a tensor's number and its own. False if there is no room."""
        size = sum(self._tensors[tensor].local[block].nbytes for tensor, block in blocks)
        offsets = {}
        try:
            if size * ranks_on_host > shutil.disk_usage(tempfile.gettempdir()).free:
                return False
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            for tensor, block in blocks:
                offsets[tensor, block] = self._file.tell()
                values = self._tensors[tensor].local[block]
                for rows in slabs(range(len(values)), values[0].nbytes):
                    self._file.write(bytes_of(on_host(values[rows.start : rows.stop])))
            self._file.flush()
        except OSError:
            return False
        self._offsets = offsets
        for tensor, block in blocks:
            del self._tensors[tensor].local[block]
        return True

    def move_into(self, targets: Sequence[Spread], mover: Mover) -> None:
        """All ranks call it, whether or not they have spilled."""
        mover.clear_merged(zip(self._tensors, targets, strict=True))
        for turn in self._turns(mover.batch_bytes):
            mover.move_part(
                zip(self._fetched(turn, mover.rank), (targets[slab.tensor] for slab in turn), strict=True)
            )

    def close(self) -> None:
        if self._file:
            # Closing the file itself would try again to write what a full disk has refused.
            self._file.raw.close()

    def _turns(self, batch_bytes: int) -> list[list[_Slab]]:
        """All ranks' slabs, with at most `batch_bytes` of any one rank's in a turn."""
        turns: dict[int, list[_Slab]] = defaultdict(list)
        filled = Counter[int]()
        for slab, size in self._slabs(batch_bytes):
            holders = self._tensors[slab.tensor].blocks[slab.block].holders
            start = max(filled[holder] for holder in holders)
            if start % batch_bytes + size > batch_bytes:
                start += -start % batch_bytes
            turns[start // batch_bytes].append(slab)
            for holder in holders:
                filled[holder] = start + size
        return [turns[number] for number in sorted(turns)]

    def _slabs(self, batch_bytes: int) -> Iterator[tuple[_Slab, int]]:
        for number, tensor in enumerate(self._tensors):
            for index, block in enumerate(tensor.blocks):
                row_bytes = tensor.row_bytes(block)
                found = list(slabs(range(tensor.shape_of(block)[0]), row_bytes, batch_bytes))
                # Blocks of the same rows begin at different ones, or all would send to one rank at a time.
                first = index * len(found) // len(tensor.blocks)
                for rows in found[first:] + found[:first]:
                    yield _Slab(number, index, rows), len(rows) * row_bytes

    def _fetched(self, turn: list[_Slab], rank: int) -> Iterator[Spread]:
        """Those of this rank's slabs that were spilled lie side by side in one buffer."""
        spilled = [slab for slab in turn if (slab.tensor, slab.block) in self._offsets]
        sizes = [len(slab.rows) * self._row_bytes(slab.tensor, slab.block) for slab in spilled]
        padded = [size + -size % _ALIGNMENT for size in sizes]
        places = self._buffer.take([sum(padded)], torch.uint8).split(padded) if spilled else []
        read = {
            slab: self._read(slab, place[:size])
            for slab, place, size in zip(spilled, places, sizes, strict=True)
        }
        for slab in turn:
            tensor = self._tensors[slab.tensor]
            (rows, *others), holders = tensor.blocks[slab.block]
            block = Block((select(rows, [slab.rows]), *others), holders)
            local = {}
            if slab in read:
                local[0] = read[slab].view(tensor.dtype).view(tensor.shape_of(block))
            elif rank in holders:
                local[0] = tensor.local[slab.block][slab.rows.start : slab.rows.stop]
            yield replace(tensor, blocks=[block], local=local)

    def _read(self, slab: _Slab, place: Tensor) -> Tensor:
        assert self._file is not None
        skipped = slab.rows.start * self._row_bytes(slab.tensor, slab.block)
        self._file.seek(self._offsets[slab.tensor, slab.block] + skipped)
        self._file.readinto(bytes_of(place))
        return place

    def _row_bytes(self, tensor: int, block: int) -> int:
        spread = self._tensors[tensor]
        return spread.row_bytes(spread.blocks[block])
