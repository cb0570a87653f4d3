"""Tables as the `ShardedTensor`s of TorchRec's state dicts, and back.

A row-wise accumulator is 1-D there: every row of the first band of columns, then of the next.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard.placement.layout import TableShape
from coshard.placement.ranges import count
from coshard.schedule.transfers import Holding
from coshard_torch.comm.group import Group
from coshard_torch.resharding.stored import Stored
from coshard_torch.upstream.torch import Shard, ShardedTensor, ShardMetadata, make_sharded_tensor

# torch checks a ShardedTensor's shards against each other, in a time that grows with their square.
_MOST_BOXES = 512


def bands_between(edges: Iterable[int], width: int) -> list[range]:
    return [range(*pair) for pair in pairwise(sorted({0, width, *edges}))]


def bands_of(blocks: Sequence[Holding], width: int) -> list[range]:
    return bands_between((block.ranges[1][0].start for block in blocks), width)


def warn_of_new_bands(table: str, old: list[range], new: list[range]) -> None:
    if old != new:
        warnings.warn(
            f"table {table!r}: row-wise Adagrad's bands of columns change "
            f"({len(old)} before, {len(new)} after); "
            "each new accumulator is the mean of the old ones that it overlaps, weighed by width",
            stacklevel=3,
        )


def to_state_value(stored: Stored, shape: TableShape, group: Group, device: torch.device) -> Any:
    """Views of the values, for an arrangement that `is_viewable`.

    `device` is where other ranks keep theirs.
    """
    if len(stored.blocks) == 1 and len(stored.blocks[0].holders) == group.size > 1:
        return stored.local[0]
    everywhere, local = [], []
    for index, first_row, metadata in _shards(stored, shape, group, device):
        everywhere.append(metadata)
        # Only the first of several copies is listed. The others are given its values after any write.
        if stored.blocks[index].holders[0] == group.rank:
            local.append(
                Shard(stored.local[index][first_row : first_row + metadata.shard_sizes[0]], metadata)
            )
    return make_sharded_tensor(
        local, everywhere, state_size(stored, shape), stored.dtype, group.process_group
    )


def shard_metadata(
    stored: Stored, shape: TableShape, group: Group, device: torch.device
) -> list[ShardMetadata]:
    return [metadata for _, _, metadata in _shards(stored, shape, group, device)]


def state_size(stored: Stored, shape: TableShape) -> tuple[int, ...]:
    return (len(bands_of(stored.blocks, shape[1])) * shape[0],) if stored.per_row else shape


def is_viewable(stored: Stored, width: int) -> bool:
    """A shard is a box. Rows that are dealt one by one need a box each, and an accumulator needs one band."""
    bands = set(bands_of(stored.blocks, width))
    boxes = sum(len(run) if run.step > 1 else 1 for block in stored.blocks for run in block.ranges[0])
    in_one_band = not stored.per_row or all(block.ranges[1][0] in bands for block in stored.blocks)
    return in_one_band and boxes <= max(_MOST_BOXES, len(stored.blocks))


def viewable_blocks(stored: Stored, width: int) -> list[Holding]:
    """Gives each block's first holder a run of as many rows. Blocks of a band that overlap form a region."""
    result = []
    next_row: dict[range, int] = {}
    bands = bands_of(stored.blocks, width)
    for block in sorted(stored.blocks, key=lambda block: block.ranges[0][0].start):
        rows, (columns,) = block.ranges
        start = max(next_row.get(columns, 0), rows[0].start)
        next_row[columns] = start + count(rows)
        for band in [each for each in bands if each.start in columns] if stored.per_row else [columns]:
            result.append(Holding(([range(start, next_row[columns])], [band]), block.holders[:1]))
    return result


def _shards(
    stored: Stored, shape: TableShape, group: Group, device: torch.device
) -> Iterator[tuple[int, int, ShardMetadata]]:
    """Each box: its block, its first row within the block, and what a `ShardedTensor` says of it."""
    bands = bands_of(stored.blocks, shape[1])
    for index, block in enumerate(stored.blocks):
        runs, (columns,), owner = *block.ranges, block.holders[0]
        home = stored.local[index].device if index in stored.local else device
        place, first_row = f"rank:{group.to_world_rank(owner)}/{home}", 0
        for rows in (
            each for run in runs for each in ([run] if run.step == 1 else (range(r, r + 1) for r in run))
        ):
            offsets, sizes = [rows.start, columns.start], [len(rows), len(columns)]
            if stored.per_row:
                offsets, sizes = [bands.index(columns) * shape[0] + rows.start], [len(rows)]
            yield index, first_row, ShardMetadata(offsets, sizes, place)
            first_row += len(rows)


def shape_and_type(value: Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    """Asked directly, a `ShardedTensor` warns that it is deprecated, and TorchRec's keys require it."""
    if isinstance(value, ShardedTensor):
        return tuple(value.metadata().size), value.metadata().tensor_properties.dtype
    return tuple(value.shape), value.dtype


def from_state_value(value: Any, shape: TableShape, bands: list[range] | None, group: Group | None) -> Stored:
    """A whole tensor that every rank has, or a `ShardedTensor`. `bands` marks a row-wise accumulator."""
    if not isinstance(value, Tensor):
        raise InputError(f"expected a tensor, not {type(value).__name__}")
    expected = shape if bands is None else (len(bands) * shape[0],)
    found, dtype = shape_and_type(value)
    if found != expected:
        raise InputError(f"expected the shape {expected}, not {found}")
    pieces: list[tuple[Sequence[int], Sequence[int], tuple[int, ...], Tensor | None]] = []
    if isinstance(value, ShardedTensor):
        assert group is not None, "a ShardedTensor implies a job"
        mine = {tuple(s.metadata.shard_offsets): s.tensor for s in value.local_shards() if s.tensor.numel()}
        for shard in (shard for shard in value.metadata().shards_metadata if all(shard.shard_sizes)):
            place: Any = shard.placement
            owner = group.from_world_rank(place.rank())
            pieces.append(
                (shard.shard_offsets, shard.shard_sizes, (owner,), mine.get(tuple(shard.shard_offsets)))
            )
    else:
        everyone = tuple(range(group.size if group else 1))
        for number, part in enumerate([value] if bands is None else value.split(shape[0])):
            pieces.append(([number * shape[0], 0], part.shape, everyone, part))
    blocks = []
    for offsets, sizes, holders, _ in pieces:
        band, row = divmod(offsets[0], shape[0])
        columns = range(offsets[1], offsets[1] + sizes[1]) if bands is None else bands[band]
        blocks.append(Holding(([range(row, row + sizes[0])], [columns]), holders))
    local = {index: piece[3].detach() for index, piece in enumerate(pieces) if piece[3] is not None}
    return Stored(blocks, local, dtype, per_row=bands is not None)
