"""A reshard as data: which values each rank needs and lacks, and where it gets them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from coshard.arrays import Ints, edges_of
from coshard.placement import ranges
from coshard.placement.layout import Layout, Strip, Tile
from coshard.placement.mesh import Mesh, Partial, Placement
from coshard.placement.rule import local_ranges
from coshard.workload.table import Table

# Rows move between ranks, and to and from files, in batches of this size.
BATCH_BYTES = 16 * 1024**2
# The most that moving them takes on a device: a batch, its messages out and in, and the copies and indices
# that are made on the way.
STAGING_BYTES = 8 * BATCH_BYTES
# A narrow row needs more for its id and its position than for its values.
_LEAST_ROW_BYTES = 32


class Block(NamedTuple):
    """Values that each of `holders` keeps as one tensor: for each dim, the ranges held."""

    ranges: Sequence[Sequence[range]]
    holders: tuple[int, ...]

    @classmethod
    def box(cls, corner: Sequence[int], sizes: Sequence[int], holder: int) -> Block:
        return cls([[range(at, at + size)] for at, size in zip(corner, sizes, strict=True)], (holder,))

    def boxes(self) -> Iterator[tuple[int, range]]:
        """Each run of adjacent rows, after the position of its first row in the block."""
        position = 0
        for run in self.ranges[0]:
            for rows in [run] if run.step == 1 else (range(row, row + 1) for row in run):
                yield position, rows
                position += len(rows)


@dataclass(frozen=True)
class Transfer:
    """Copies `source_at` of old block `source` to `target_at` of new block `target`.

    Positions are local to the blocks: for each dim, a list of ranges. A rank may send to itself.
    """

    sender: int
    receiver: int
    source: int
    target: int
    source_at: tuple[tuple[range, ...], ...]
    target_at: tuple[tuple[range, ...], ...]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(ranges.count, self.source_at))

    def of_rows(self, rows: range) -> Transfer:
        """The part of the copy that has these positions along its first dim."""
        if len(rows) == self.shape[0]:
            return self
        return replace(
            self,
            source_at=(tuple(ranges.select(self.source_at[0], [rows])), *self.source_at[1:]),
            target_at=(tuple(ranges.select(self.target_at[0], [rows])), *self.target_at[1:]),
        )


def slabs(rows: range, row_bytes: int, batch_bytes: int = BATCH_BYTES) -> Iterator[range]:
    """The rows, as many at a time as fit in a batch.

    >>> list(slabs(range(10, 15), row_bytes=400, batch_bytes=1000))
    [range(10, 12), range(12, 14), range(14, 15)]
    """
    at_once = max(1, batch_bytes // max(row_bytes, _LEAST_ROW_BYTES))
    return (rows[first : first + at_once] for first in range(0, len(rows), at_once))


def transfers(old: Sequence[Block], new: Sequence[Block]) -> Iterator[Transfer]:
    """A rank takes from its own copy if it has one. Otherwise the copies take turns."""
    for target, wanted in enumerate(new):
        for source, held in enumerate(old):
            if not all(
                a[0].start < b[-1].stop and b[0].start < a[-1].stop
                for a, b in zip(held.ranges, wanted.ranges, strict=True)
            ):
                continue
            common = [list(ranges.overlaps(a, b)) for a, b in zip(held.ranges, wanted.ranges, strict=True)]
            if all(common):
                source_at = tuple(tuple(at for at, _ in dim) for dim in common)
                target_at = tuple(tuple(at for _, at in dim) for dim in common)
                for receiver in wanted.holders:
                    sender = (
                        receiver if receiver in held.holders else held.holders[receiver % len(held.holders)]
                    )
                    yield Transfer(sender, receiver, source, target, source_at, target_at)


def tile_blocks(tiles: Sequence[Tile]) -> list[Block]:
    return [Block((tile.rows, (tile.columns,)), tile.holders) for tile in tiles]


def tensor_blocks(
    shape: Sequence[int], mesh: Mesh, placements: Sequence[Placement], terms: bool
) -> list[Block]:
    """A tensor's distinct blocks. Along a `Partial` axis: with `terms` each term, else only the first."""
    partial = [axis for axis, placement in enumerate(placements) if isinstance(placement, Partial)]
    found: dict[object, list[int]] = {}
    for rank in mesh.ranks:
        held = tuple(map(tuple, local_ranges(shape, mesh, placements, rank)))
        term = tuple((mesh.coordinate(rank) or ())[axis] for axis in partial)
        if prod(map(ranges.count, held)) and (terms or not any(term)):
            found.setdefault((held, term), []).append(rank)
    return [
        Block(local_ranges(shape, mesh, placements, holders[0]), tuple(holders)) for holders in found.values()
    ]


def moved_bytes(old_table: Table, old: Layout, new_table: Table, new: Layout) -> int:
    """The weights and optimizer state that each rank needs and lacks, summed. New rows count nothing.

    A row-wise accumulator, or a map of ids, comes along with every old band that a new band draws on.
    State is not carried from one optimizer to another.
    """
    if old == new and old_table.shape == new_table.shape:
        return 0
    keeps_state = old_table.optimizer == new_table.optimizer
    if old_table.dynamic and old_table.num_embeddings != new_table.num_embeddings:
        # Its ids are rehashed on their way through a checkpoint.
        return old_table.num_embeddings * _carried_bytes(new_table, old_table.embedding_dim, keeps_state)
    had = _boxes(old, old_table)
    has = _boxes(new, new_table)
    if had is not None and has is not None:
        return _moved_between_boxes(old.strips(old_table.shape), had, has, new_table, keeps_state)

    def overlap_bytes(tile: Tile, rows: Sequence[range], columns: range) -> int:
        width = len(ranges.intersect(tile.columns, columns))
        height = sum(len(positions) for positions, _ in ranges.overlaps(tile.rows, rows)) if width else 0
        return height * _carried_bytes(new_table, width, keeps_state)

    strips = old.strips(old_table.shape)
    owned: dict[int, list[Tile]] = {}
    for tile in old.tiles(old_table.shape):
        for holder in tile.holders:
            owned.setdefault(holder, []).append(tile)
    moved = 0
    for tile in new.tiles(new_table.shape):
        moved += len(tile.holders) * sum(overlap_bytes(tile, [strip.rows], strip.columns) for strip in strips)
        moved -= sum(
            overlap_bytes(tile, had.rows, had.columns) for h in tile.holders for had in owned.get(h, ())
        )
    return moved


def _carried_bytes(table: Table, width: int, keeps_state: bool) -> int:
    return table.weight_bytes(width) + keeps_state * table.state_bytes(width) + table.map_bytes


def _boxes(layout: Layout, table: Table) -> Ints | None:
    """`[tile, (holder, first row, row stop, first column, column stop)]`, unless rows are interleaved."""
    boxes = []
    for strip in layout.strips(table.shape):
        if any(cut.split_factor > 1 for cut in strip.cuts):
            return None
        edges = strip.rows.start + edges_of(strip.part_sizes())
        rows = (each.repeat(strip.copies) for each in (edges[:-1], edges[1:]))
        boxes.append(
            np.column_stack(
                np.broadcast_arrays(strip.holders.ravel(), *rows, strip.columns.start, strip.columns.stop)
            )
        )
    return np.concatenate(boxes)


def _moved_between_boxes(
    old_strips: Sequence[Strip], had: Ints, has: Ints, table: Table, keeps_state: bool
) -> int:
    """The same sum as tile by tile, but quick on thousands of ranks."""

    def overlap_bytes(first: Ints, second: Ints) -> int:
        sides = np.maximum(
            np.minimum(first[..., 2::2], second[..., 2::2]) - np.maximum(first[..., 1::2], second[..., 1::2]),
            0,
        )
        heights, widths = sides.T
        row_bytes = {w: _carried_bytes(table, w, keeps_state) for w in np.unique(widths).tolist() if w}
        return sum(sum(heights[widths == width].tolist()) * size for width, size in row_bytes.items())

    wholes = (np.array([0, s.rows.start, s.rows.stop, s.columns.start, s.columns.stop]) for s in old_strips)
    had = had[np.argsort(had[:, 0], kind="stable")]
    first, stop = (np.searchsorted(had[:, 0], has[:, 0], side) for side in ("left", "right"))
    at_hand = (
        overlap_bytes(has[first + n < stop], had[(first + n)[first + n < stop]])
        for n in range((stop - first).max())
    )
    return sum(overlap_bytes(has, whole) for whole in wholes) - sum(at_hand)
