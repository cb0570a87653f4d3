"""What one rank's batch asks of a strip in a step: ids, vectors and bytes."""

from dataclasses import dataclass

import numpy as np

from coshard.arrays import Floats, Ints
from coshard.placement.layout import Strip, serving_copies
from coshard.schedule.exchanges import Exchange
from coshard.schedule.wire import COUNTS, WEIGHT_BYTES, narrowest
from coshard.workload.access import Spread, spread
from coshard.workload.model import Table


@dataclass(frozen=True, eq=False)
class Demand:
    """From one rank, in one step. Arrays have an entry for each part of the strip."""

    spread: Spread
    bags: float
    lookups: float
    ids: Floats
    vectors: Floats
    id_bytes: Floats


def bags_by_feature(table: Table, batch_size: int) -> list[tuple[float, float]]:
    """For each feature, its bags in a batch and its mean ids a bag."""
    per_sample = table.bags_per_sample or (1.0,) * len(table.pooling_factors)
    return [(batch_size * bags, ids) for bags, ids in zip(per_sample, table.pooling_factors, strict=True)]


def demand(table: Table, strip: Strip, exchange: Exchange, batch_size: int) -> Demand:
    where = spread(table.access, table.num_embeddings, strip.rows, strip.cuts)
    features = bags_by_feature(table, batch_size)
    bags, lookups = sum(n for n, _ in features), sum(n * ids for n, ids in features)
    ids, vectors = exchange.expected_counts(where, features)
    id_width = np.array([narrowest(int(rows) - 1) for rows in where.rows])
    besides = float(COUNTS.itemsize * len(features))
    if exchange.sends_lengths:
        besides += bags * narrowest(int(max(table.pooling_factors)))
        id_width += WEIGHT_BYTES * table.weighted
    id_bytes = (ids * id_width + besides) * (where.rows > 0)
    return Demand(where, bags if table.pooled else lookups, lookups, ids, vectors, id_bytes)


def readers(strip: Strip, world_size: int, local_world_size: int) -> tuple[Floats, Floats]:
    """`[part, copy]`: how many other ranks read each holder from its own host, and from other hosts."""
    shape = strip.holders.shape
    if strip.copies == 1:
        return np.full(shape, local_world_size - 1.0), np.full(shape, float(world_size - local_world_size))
    near, far = np.zeros(shape), np.zeros(shape)
    host: Ints = np.arange(world_size) // local_world_size
    for part, holders in enumerate(strip.holders):
        copy = serving_copies(holders, world_size, local_world_size)
        nearby = host[holders[copy]] == host
        near[part] = np.bincount(copy[nearby], minlength=strip.copies) - 1
        far[part] = np.bincount(copy[~nearby], minlength=strip.copies)
    return near, far


def ring_bytes(size: float, ranks: int) -> float:
    """What each rank sends in a ring all-reduce of `size` bytes."""
    return 2 * (ranks - 1) / ranks * size


def gradient_bytes(table: Table, width: int) -> int:
    """A replicated row's gradient. Adam adds a flag, since it updates only the rows that were read."""
    return 4 * (width + (table.optimizer == "adam"))
