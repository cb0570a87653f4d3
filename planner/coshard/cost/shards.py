"""All that the formulas need to know of a table's shards, as arrays, so that one call prices any number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coshard.arrays import Floats, Ints
from coshard.cost.traffic import demand, readers
from coshard.placement.layout import ExchangeName, Layout, Strip
from coshard.schedule.exchanges import exchange_of, splits_rows
from coshard.topology.machine import Machine
from coshard.workload.table import Table


class Band(NamedTuple):
    """What the shards of one band of columns share. Each field is a number, and a flag is 0 or 1.

    A holder has `near` other readers in its pod and `far` ones elsewhere, and `near_copies` other copies of
    its shard are in its pod. Under a host reduction, `relays` is the number of pods that hold the band.
    """

    width: float
    parts: float
    copies: float
    near: float
    far: float
    near_copies: float
    relays: float
    in_host: float
    cached: float
    is_uneven: float
    sends_lengths: float
    merges_repeats: float
    sorts: float
    gathers: float


class Shards(NamedTuple):
    """The fields of `Demand` and then those of `Band`, each with an entry for every shard."""

    rows: Floats
    share: Floats
    ids: Floats
    vectors: Floats
    id_bytes: Floats
    touched: Floats
    width: Floats
    parts: Floats
    copies: Floats
    near: Floats
    far: Floats
    near_copies: Floats
    relays: Floats
    in_host: Floats
    cached: Floats
    is_uneven: Floats
    sends_lengths: Floats
    merges_repeats: Floats
    sorts: Floats
    gathers: Floats

    @property
    def served(self) -> Floats:
        """The ranks that read each shard, its holder among them."""
        return 1 + self.near + self.far

    @classmethod
    def of(cls, demands: Sequence[Floats], bands: Floats) -> Shards:
        """`demands[i]` is `[field of Demand, shard]`, for the band in `bands[i]`."""
        shared = np.repeat(bands.T, [each.shape[1] for each in demands], axis=1)
        return cls(*np.concatenate(demands, axis=1), *shared)


def travel_flags(table: Table, name: ExchangeName, rows_are_split: bool) -> dict[str, bool]:
    """Those fields of a `Band` that its exchange decides."""
    exchange = exchange_of(table, name)
    sorts = exchange.sorts_ids(rows_are_split)
    return {
        "sends_lengths": exchange.sends_lengths,
        "merges_repeats": exchange.merges_repeats,
        "sorts": sorts,
        "gathers": not exchange.returns_in_order(sorts),
    }


class Placed(NamedTuple):
    """A layout's shards, one for each part and copy, with their holders and the numbers of their strips."""

    shards: Shards
    holders: Ints
    strip: Ints
    strips: list[Strip]
    bands: list[Band]


def place(table: Table, layout: Layout, machine: Machine, batch_size: int, micro_batches: int = 1) -> Placed:
    strips = layout.strips(table.shape)
    exchange = exchange_of(table, layout.exchange)
    demands = []
    bands = []
    neighbours = []
    for strip in strips:
        served = machine.world_size / strip.copies
        asked = demand(table, strip.rows, strip.cuts, exchange, batch_size, served, micro_batches)
        demands.append(np.repeat(asked, strip.copies, axis=1))
        neighbours.append(readers(strip, machine.world_size, machine.pod_ranks).reshape(3, -1))
        pods = len(np.unique(strip.holders[:, 0] // machine.pod_ranks)) if layout.reduction == "host" else 0
        flags = travel_flags(table, layout.exchange, splits_rows(table, strip))
        bands.append(
            Band(
                width=len(strip.columns),
                parts=len(strip.holders),
                copies=strip.copies,
                # These three differ from shard to shard, and are filled in below.
                near=0,
                far=0,
                near_copies=0,
                relays=pods,
                in_host=strip.host_cache is not None,
                cached=strip.host_cache or 0.0,
                is_uneven=len(strip.rows) < table.num_embeddings,
                **flags,
            )
        )
    near, far, near_copies = np.concatenate(neighbours, axis=1)
    shards = Shards.of(demands, np.array(bands, dtype=float))._replace(
        near=near, far=far, near_copies=near_copies
    )
    holders = np.concatenate([strip.holders.ravel() for strip in strips])
    numbers = np.repeat(np.arange(len(strips)), [strip.holders.size for strip in strips])
    return Placed(shards, holders, numbers, strips, bands)
