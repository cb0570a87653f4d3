"""How a rank keeps its tiles, and which collectives a step needs for them.

A *store* is the tiles that have one type, optimizer, memory tier, kind of copies and group of widths. They
lie in one flat buffer, widest first, and one call of a primitive serves them all. A *stack* is a store's
tiles of one width, which form a matrix. Rows are numbered through the whole store:

    values   0                      24          32      36
             │ tile of 3 rows × 8   │ 2 × 4     │ 1 × 4 │
    rows     0                      3           5       6
             └── stack of width 8 ──┴─ stack of width 4 ┘

So row 4 starts at value 28. The second stack's `origin` is 12, since 12 + 4 * 4 = 28.

Dynamic tiles have stores of their own, in which a spare bucket follows each tile.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from coshard.arrays import Ints
from coshard.placement.buckets import BUCKET_ROWS
from coshard.placement.layout import Strip, Tile
from coshard.schedule.records import TILE, RecordArray
from coshard.workload.table import Table

Copies = Literal["one", "some", "all"]
WidthGroup = Literal["plain", "odd", "wide"] | int

# Kernels move this many values at once, if every row starts at a multiple of it.
ALIGNMENT = 4
# fbgemm's GPU kernels are reported wrong above this width.
WIDEST_PLAIN = 1024


def kind_of_copies(copies: int, world_size: int) -> Copies:
    return "one" if copies == 1 else "all" if copies == world_size else "some"


def width_group(width: int, host_cache: float | None) -> WidthGroup:
    """Widths that would hold others back are kept apart from them.

    One that is odd or wide would take its store off fbgemm. In host memory each width stands alone, since a
    cache gives every row the room of its widest, and without one fbgemm would pad them.

    >>> [width_group(width, None) for width in (8, 128, 7, 2048)], width_group(8, host_cache=0.2)
    (['plain', 'plain', 'odd', 'wide'], 8)
    """
    if host_cache is not None:
        return width
    if width % ALIGNMENT:
        return "odd"
    return "wide" if width > WIDEST_PLAIN else "plain"


class StoreKey(NamedTuple):
    """`copies` says how many ranks hold each tile."""

    data_type: str
    optimizer: Hashable
    host_cache: float | None
    copies: Copies
    is_dynamic: bool
    widths: WidthGroup

    @classmethod
    def of(cls, table: Table, strip: Strip, optimizer: Hashable, world_size: int) -> StoreKey:
        return cls(
            data_type=table.data_type,
            optimizer=optimizer,
            host_cache=strip.host_cache,
            copies=kind_of_copies(strip.copies, world_size),
            is_dynamic=table.dynamic is not None,
            widths=width_group(len(strip.columns), strip.host_cache),
        )

    @property
    def spare_rows(self) -> int:
        return BUCKET_ROWS if self.is_dynamic else 0


class Collectives(NamedTuple):
    """Which of a step's collectives a collection of tables needs. It is the same on every rank."""

    header: bool
    lookups: bool
    relay: bool
    sum_over_all: bool
    sum_over_groups: bool

    @classmethod
    def of(cls, copies: Collection[Copies], relayed: bool, world_size: int) -> Collectives:
        shared = world_size > 1
        travels = shared and ("one" in copies or "some" in copies)
        return cls(shared, travels, travels and relayed, "all" in copies, "some" in copies)

    @property
    def total(self) -> int:
        """Lookups take three, for the ids, the vectors and the gradients.

        Most plans make 4, and none over 9.
        """
        return self.header + 3 * self.lookups + 2 * self.relay + self.sum_over_all + 2 * self.sum_over_groups


class HeldTile(NamedTuple):
    """A tile of table number `table`."""

    table: int
    tile: Tile


class Stack(NamedTuple):
    """Its share of the store's tiles, rows and values, and of the rank's replies."""

    width: int
    tiles: range
    rows: range
    values: range
    replies: range


@dataclass(frozen=True, eq=False)
class StoreShape:
    """This rank's share of a store, which may be nothing. `tiles` has a record for each of `held`.

    `tables` are those that have a tile in the store on any rank. With `answers_every_bag`, each reply has
    one vector for each of its reader's bags.
    """

    key: StoreKey
    tables: frozenset[int]
    held: tuple[HeldTile, ...]
    tiles: RecordArray
    stacks: tuple[Stack, ...]
    answers_every_bag: bool

    @classmethod
    def of(
        cls,
        key: StoreKey,
        tables: Collection[int],
        held: Sequence[HeldTile],
        reply_edges: Ints,
        answers_every_bag: bool,
    ) -> StoreShape:
        """`held` is widest first, and tile `i` answers the replies from `reply_edges[i]` to the next edge."""
        tiles = np.zeros(len(held), TILE)
        stacks = []
        row = value = 0
        for width, members in groupby(range(len(held)), lambda number: len(held[number].tile.columns)):
            numbers = list(members)
            first_row = row
            first_value = value
            for number in numbers:
                height = held[number].tile.height + key.spare_rows
                first, stop = reply_edges[number : number + 2]
                tiles[number] = (value - row * width, width, row, height, first, stop - first)
                row = row + height
                value = value + height * width
            own = range(numbers[0], numbers[-1] + 1)
            replies = range(reply_edges[own.start], reply_edges[own.stop])
            stacks.append(Stack(width, own, range(first_row, row), range(first_value, value), replies))
        return cls(key, frozenset(tables), tuple(held), tiles, tuple(stacks), answers_every_bag)

    def places(self) -> Iterator[tuple[HeldTile, Stack, range]]:
        """Each tile, with its stack and its rows there."""
        for stack in self.stacks:
            first = 0
            for held in self.held[stack.tiles.start : stack.tiles.stop]:
                yield held, stack, range(first, first + held.tile.height)
                first += held.tile.height + self.key.spare_rows

    @property
    def rows(self) -> int:
        return self.stacks[-1].rows.stop if self.stacks else 0

    @property
    def values(self) -> int:
        return self.stacks[-1].values.stop if self.stacks else 0

    @property
    def replies(self) -> range:
        return range(self.stacks[0].replies.start, self.stacks[-1].replies.stop) if self.stacks else range(0)
