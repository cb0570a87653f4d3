"""Lets a rank's blocks wait in a temporary file, so that a reshard never holds both the old and the new."""

from __future__ import annotations

import io
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from torch import Tensor

from coshard.placement.ranges import select
from coshard.schedule.transfers import Block, slabs
from coshard_torch.state.memory import bytes_of, empty_on_host, on_host
from coshard_torch.state.mover import clear_merged, move_part
from coshard_torch.state.spread import Spread
from coshard_torch.transport.transport import Transport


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

    def move_into(self, targets: Sequence[Spread], transport: Transport, batch_bytes: int) -> None:
        """All ranks call it, whether or not they have spilled."""
        rank = transport.group.rank
        clear_merged(zip(self._tensors, targets, strict=True), rank)
        for turn in self._turns(batch_bytes):
            pairs = [(self._fetched(slab, rank), targets[slab.tensor]) for slab in turn]
            move_part(pairs, transport, batch_bytes)
            del pairs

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
                height, *sides = tensor.shape_of(block)
                row_bytes = prod(sides) * tensor.dtype.itemsize
                found = list(slabs(range(height), row_bytes, batch_bytes))
                # Blocks of the same rows begin at different ones, or all would send to one rank at a time.
                first = index * len(found) // len(tensor.blocks)
                for rows in found[first:] + found[:first]:
                    yield _Slab(number, index, rows), len(rows) * row_bytes

    def _fetched(self, slab: _Slab, rank: int) -> Spread:
        tensor = self._tensors[slab.tensor]
        (rows, columns), holders = tensor.blocks[slab.block]
        block = Block((select(rows, [slab.rows]), columns), holders)
        local = {0: self._read(slab, tensor.shape_of(block))} if rank in holders else {}
        return replace(tensor, blocks=[block], local=local)

    def _read(self, slab: _Slab, shape: tuple[int, ...]) -> Tensor:
        tensor = self._tensors[slab.tensor]
        if slab.block in tensor.local:
            return tensor.local[slab.block][slab.rows.start : slab.rows.stop]
        assert self._file is not None
        values = empty_on_host(shape, tensor.dtype)
        self._file.seek(self._offsets[slab.tensor, slab.block] + slab.rows.start * values[0].nbytes)
        self._file.readinto(bytes_of(values))
        return values
