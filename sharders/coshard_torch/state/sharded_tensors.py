"""Tables as the `ShardedTensor`s of TorchRec's state dicts, and back."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from coshard.errors import InputError
from coshard.placement.layout import TableShape
from coshard.schedule.transfers import Block
from coshard_torch.comm.group import Group
from coshard_torch.state.spread import Spread, as_runs
from coshard_torch.upstream.torch import (
    Shard,
    ShardedTensor,
    ShardMetadata,
    make_sharded_tensor,
    shape_and_type,
)


def warn_of_new_bands(table: str, old: list[range], new: list[range]) -> None:
    if old != new:
        warnings.warn(
            f"table {table!r}: row-wise Adagrad's bands of columns change "
            f"({len(old)} before, {len(new)} after); "
            "each new accumulator is the mean of the old ones that it overlaps, weighed by width",
            stacklevel=3,
        )


def is_viewable(spread: Spread) -> bool:
    """A shard is a box, and one with a value per row lies within one band."""
    in_one_band = not spread.per_row or {block.ranges[1][0] for block in spread.blocks} <= set(spread.bands)
    return in_one_band and spread.has_few_boxes


def is_whole_everywhere(spread: Spread, group: Group) -> bool:
    return len(spread.blocks) == 1 and len(spread.blocks[0].holders) == group.size > 1


def viewable_blocks(spread: Spread) -> list[Block]:
    runs = as_runs(spread.blocks)
    if not spread.per_row:
        return runs
    bands = spread.bands
    return [
        Block((rows, [band]), holders)
        for (rows, (columns,)), holders in runs
        for band in bands
        if band.start in columns
    ]


def to_state_value(spread: Spread, group: Group) -> Any:
    """Views of the values, for a tensor that `is_viewable`."""
    spread = spread.without_repeats()
    if is_whole_everywhere(spread, group):
        return spread.local[0]
    everywhere = []
    local = []
    for index, first_row, metadata in _shards(spread, group):
        everywhere.append(metadata)
        # Only the first of several copies is listed. The others are given its values after any write.
        if spread.blocks[index].holders[0] == group.rank:
            rows = spread.local[index][first_row : first_row + metadata.shard_sizes[0]]
            local.append(Shard(rows, metadata))
    return make_sharded_tensor(local, everywhere, spread.flat_shape, spread.dtype, group.process_group)


def shard_metadata(spread: Spread, group: Group) -> list[ShardMetadata]:
    return [metadata for _, _, metadata in _shards(spread.without_repeats(), group)]


def from_state_value(value: Any, group: Group) -> Spread:
    """A whole tensor that every rank has, or a `ShardedTensor`."""
    if not isinstance(value, Tensor):
        raise InputError(f"expected a tensor, not {type(value).__name__}")
    if not isinstance(value, ShardedTensor):
        return Spread.whole(value.detach(), range(group.size))
    mine = {tuple(each.metadata.shard_offsets): each.tensor for each in value.local_shards()}
    shards: list[Any] = [shard for shard in value.metadata().shards_metadata if all(shard.shard_sizes)]
    blocks = [
        Block.box(shard.shard_offsets, shard.shard_sizes, group.from_world_rank(shard.placement.rank()))
        for shard in shards
    ]
    local = {
        index: mine[tuple(shard.shard_offsets)].detach()
        for index, shard in enumerate(shards)
        if group.rank in blocks[index].holders
    }
    shape, dtype = shape_and_type(value)
    return Spread(shape, dtype, group.device, blocks, local)


def as_per_row(flat: Spread, shape: TableShape, bands: list[range]) -> Spread:
    """The reverse of `Spread.flat_shape`, for the state of a table that has this shape and these bands."""
    height = shape[0]
    blocks: list[Block] = []
    local = {}
    for index, (((run,),), holders) in enumerate(flat.blocks):
        for number in range(run.start // height, run[-1] // height + 1):
            shift = number * height
            start = max(run.start, shift)
            stop = min(run.stop, shift + height)
            if index in flat.local:
                local[len(blocks)] = flat.local[index][start - run.start : stop - run.start]
            blocks.append(Block(([range(start - shift, stop - shift)], [bands[number]]), holders))
    return replace(flat, shape=shape, blocks=blocks, local=local, per_row=True)


def _shards(spread: Spread, group: Group) -> Iterator[tuple[int, int, ShardMetadata]]:
    """Each box: its block, its first row within the block, and what a `ShardedTensor` says of it."""
    bands = spread.bands if spread.per_row else []
    for index, block in enumerate(spread.blocks):
        others = [runs[0] for runs in block.ranges[1:]]
        device = spread.local[index].device if index in spread.local else spread.device
        place = f"rank:{group.to_world_rank(block.holders[0])}/{device}"
        for first_row, rows in block.boxes():
            if spread.per_row:
                start = bands.index(others[0]) * spread.shape[0] + rows.start
                yield index, first_row, ShardMetadata([start], [len(rows)], place)
            else:
                box = rows, *others
                yield (
                    index,
                    first_row,
                    ShardMetadata([each.start for each in box], list(map(len, box)), place),
                )
