"""The one rule that cuts a dim among the ranks of a mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coshard.arrays import Ints
from coshard.errors import InputError
from coshard.limits import MAX_BLOCKS_PER_SHARD
from coshard.placement import ranges
from coshard.placement.buckets import row_multiple
from coshard.placement.mesh import Mesh, Placement, check_placements, require_int, sharding_axes


class Cut(NamedTuple):
    """What one axis does to a dim: `parts × split_factor` equal blocks, dealt round-robin.

    A block's size is a `multiple` of this many indices.
    """

    parts: int
    split_factor: int = 1
    multiple: int = 1

    def block(self, size: int) -> int:
        return max(1, -(-size // (self.parts * self.split_factor * self.multiple))) * self.multiple

    def for_rows_of(self, shape: tuple[int, int]) -> Cut:
        """A dynamic table's hash scatters its ids already, so a split factor would gain nothing."""
        return self if row_multiple(shape) == 1 else Cut(self.parts, 1, row_multiple(shape))

    def deal(self, held: Sequence[range], part: int) -> list[range]:
        size = ranges.count(held)
        block = self.block(size)
        if self.parts == 1:
            return list(held)
        if block == 1:
            return ranges.select(held, [range(part, size, self.parts)])
        if self.split_factor > MAX_BLOCKS_PER_SHARD:
            raise InputError(
                f"split_factor={self.split_factor} leaves a shard more than {MAX_BLOCKS_PER_SHARD:,} blocks; "
                f"lower it, or raise it to {-(-size // self.parts)} to deal single rows"
            )
        starts = range(part * block, size, self.parts * block)
        return ranges.select(held, [range(start, min(start + block, size)) for start in starts])


def cuts_of(mesh: Mesh, placements: Sequence[Placement], dim: int) -> tuple[Cut, ...]:
    axes = sharding_axes(placements, dim)
    return tuple(Cut(mesh.shape[axis], shard.split_factor) for axis, shard in axes.items())


def part_ranges(span: range, cuts: Sequence[Cut], part: int) -> list[range]:
    """The indices of one part of `span`. Parts are numbered with the first cut as the leading digit."""
    held = ranges.tidy([span])
    if cuts:
        for cut, digit in zip(cuts, np.unravel_index(part, [cut.parts for cut in cuts]), strict=True):
            held = cut.deal(held, int(digit))
    return held


def counts_below(size: int, cuts: Sequence[Cut], edges: Ints) -> Ints:
    """`[part, edge]`: how many of each part's indices lie below each edge, for all parts at once."""
    below = np.append(np.clip(edges, 0, size), size)[None, :]
    for cut in cuts:
        blocks = cut.parts * min(cut.split_factor, max(size, 1)) * cut.multiple
        block = cut.multiple * np.maximum(1, -(-below[:, -1] // blocks))[:, None, None]
        rounds, rest = np.divmod(below[:, None, :], block * cut.parts)
        turn = np.arange(cut.parts)[None, :, None]
        below = (rounds * block + np.clip(rest - turn * block, 0, block)).reshape(-1, below.shape[1])
    return below[:, :-1]


def part_sizes(size: int, cuts: Sequence[Cut]) -> Ints:
    return counts_below(size, cuts, np.array([size]))[:, 0]


def local_ranges(
    shape: Sequence[int], mesh: Mesh, placements: Sequence[Placement], rank: int
) -> list[list[range]]:
    """For each dim, the ranges that `rank` holds, in local order.

    A rank outside the mesh, or one whose shard is empty, holds no range in any dim.

    >>> from coshard import Shard
    >>> local_ranges((10, 4), Mesh([[0, 1], [2, 3]]), [Shard(0, 0), Shard(0, 1)], rank=1)
    [[range(3, 5)], [range(0, 4)]]
    """
    check_placements(len(shape), mesh, placements)
    held = [ranges.tidy([range(require_int("a dim's size", size, 0))]) for size in shape]
    coordinate = mesh.coordinate(require_int("rank", rank, 0))
    if coordinate is not None:
        for dim in range(len(shape)):
            for axis, cut in zip(sharding_axes(placements, dim), cuts_of(mesh, placements, dim), strict=True):
                held[dim] = cut.deal(held[dim], coordinate[axis])
    return held if coordinate is not None and all(held) else [[] for _ in shape]
