"""A step's requests without those of some tables, for when only part of a store takes the step."""

from collections.abc import Collection

import numpy as np

from coshard.arrays import Ints, edges_of, starts_of
from coshard.schedule.routing import Routing
from coshard_torch.primitives.data import Bags, Records
from coshard_torch.primitives.indexing import Runs, offsets_of


def tables_of_replies(routing: Routing) -> Ints:
    by_tile = np.array([held.table for store in routing.stores for held in store.held], dtype=np.int64)
    return by_tile.repeat(np.concatenate([store.tiles["replies"] for store in routing.stores]))


def without_tables(
    tables: Collection[int], routing: Routing, bags: Bags, replies: Records
) -> tuple[Bags, Records]:
    """Their replies keep their numbers, and have no vectors."""
    is_kept = np.isin(tables_of_replies(routing), list(tables), invert=True)
    old = replies.host
    new = replies.host.copy()
    id_counts = np.diff(bags.id_edges) * is_kept
    new["vectors"] *= is_kept
    new["first_vector"] = starts_of(new["vectors"])
    ids = Runs(id_counts, replies.device).positions(bags.id_edges[:-1])
    lengths = bags.offsets.diff()[Runs(new["vectors"], replies.device).positions(old["first_vector"])]
    weights = None if bags.weights is None else bags.weights[ids]
    return Bags(bags.rows[ids], offsets_of(lengths), weights, edges_of(id_counts)), Records(
        new, replies.device
    )
