"""Routes ids of a table's true size on the device, and checks each against the rows that its tile holds.

A trial must shrink its tables to hold them, so it cannot show arithmetic that goes wrong only for large ids.
This needs no weights, and so takes tables of any size.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from coshard.arrays import Ints, mix
from coshard.placement.buckets import BUCKET_ROWS
from coshard.placement.layout import Layout, Tile
from coshard.placement.ranges import indices_at
from coshard.schedule.id_map import buckets_of
from coshard.schedule.routing import build_routing
from coshard.workload.table import Table
from coshard_torch.comm.alone import Alone
from coshard_torch.diagnostics.trial import OnOneRank
from coshard_torch.primitives.backend import Backend
from coshard_torch.primitives.data import Batch
from coshard_torch.step.context import BatchShape, Settings, StepContext
from coshard_torch.step.ids import CountsInFlight
from coshard_torch.tables.optimizer import OptimizerSpec
from coshard_torch.transport.transport import Transport

# Where the wire's integers, float32 and int32 run out.
_EDGES = [2**8, 2**15, 2**24, 2**31, 2**32]
_RANDOM_IDS = 200
_RAW_IDS = np.unique(
    [-(2**63), -1, 0, 2**63 - 1, *mix(np.arange(_RANDOM_IDS, dtype=np.uint64)).view(np.int64)]
)


def misrouted(table: Table, layout: Layout, backend: Backend, device: torch.device) -> tuple[int, int]:
    """How many ids did not reach their own row in every band of columns, and how many were tried."""
    table = table.model_copy(update={"pooling_factors": (1.0,)})
    layout = OnOneRank(layout.regions, layout.exchange)
    ids = _RAW_IDS if table.dynamic else _ids_to_try(table.num_embeddings, layout.tiles(table.shape))
    routing = build_routing([table], [layout], [None], rank=0, world_size=1, local_world_size=1)
    context = StepContext(
        [table], [OptimizerSpec()], routing, Transport(Alone(device), device), Settings(), backend
    )
    on_device = torch.from_numpy(ids).to(device)
    weights = torch.ones_like(on_device, dtype=torch.float32) if table.weighted else None
    batch = Batch(on_device, on_device.new_full((1,), len(ids)), weights)
    bags = CountsInFlight(context, batch, BatchShape((0,), (1,))).wait_for_counts().wait_for_ids().bags
    (store,) = routing.stores
    columns_reached = np.zeros(len(ids), dtype=np.int64)
    for held, tile, rows in zip(
        store.held, store.tiles, np.split(bags.rows.cpu().numpy(), bags.id_edges[1:-1]), strict=True
    ):
        if table.dynamic:
            home = buckets_of(rows, table.num_embeddings // BUCKET_ROWS) * BUCKET_ROWS
            reached = rows[(home >= held.tile.rows[0].start) & (home < held.tile.rows[0].stop)]
        else:
            reached = _ids_of_rows(held.tile, rows - tile["first_row"])
        columns_reached[np.searchsorted(ids, reached[np.isin(reached, ids)])] += tile["width"]
    return int(np.count_nonzero(columns_reached != table.embedding_dim)), len(ids)


def _ids_to_try(rows: int, tiles: Sequence[Tile]) -> Ints:
    """Both ends of every run of every tile, the ids and rows at which a type runs out, and some at random."""
    near_edges = np.add.outer(_EDGES, [-1, 0, 1]).ravel()
    found = [near_edges[near_edges < rows], np.random.default_rng(0).integers(rows, size=_RANDOM_IDS)]
    for tile in tiles:
        found.append(np.array([row for run in tile.rows for row in (*run[:2], run[-1])]))
        found.append(_ids_of_rows(tile, near_edges))
    return np.unique(np.concatenate(found))


def _ids_of_rows(tile: Tile, rows: Ints) -> Ints:
    """The ids that a tile keeps in these rows of its own, as far as it has such rows."""
    return indices_at(tile.rows, rows[(rows >= 0) & (rows < tile.height)])
