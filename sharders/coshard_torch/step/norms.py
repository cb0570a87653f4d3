"""The norms of whole tables' gradients, as the unsharded model has them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from coshard.arrays import Ints, edges_of
from coshard.schedule.stores import Stack, StoreShape
from coshard_torch.primitives.data import Bags, Records, Storage, upload
from coshard_torch.step.kept import KeptGradients
from coshard_torch.tables.store import Store


def table_norms(
    kept: KeptGradients, bags: Bags, of_copies: Mapping[Store, Tensor], factors: Tensor, order: float
) -> Tensor:
    """By table, of its gradient times its factor. All ranks call it, and the host waits.

    `bags` have rows in place of raw ids, and `of_copies` are the replicas' sums.
    """
    group = kept.context.group
    weights = factors * kept.scale
    found = torch.zeros_like(factors)
    for table, values in _own_tiles(kept, bags, of_copies):
        if table in kept.tables and len(values):
            # Under a GradScaler, the squares of gradients that are still scaled could overflow.
            norm = torch.linalg.vector_norm(values * weights[table], order)
            own = found[table : table + 1]
            own.copy_(torch.maximum(own, norm) if order == math.inf else own + norm**order)
    if order == math.inf:
        # Not every back end's maximum passes a NaN on.
        return group.all_reduce(found.nan_to_num(math.inf, math.inf), "max")
    return group.all_reduce(found) ** (1 / order)


def _own_tiles(
    kept: KeptGradients, bags: Bags, of_copies: Mapping[Store, Tensor]
) -> Iterator[tuple[int, Tensor]]:
    """Each with its table. Of a tile's copies only the first counts, and a spare row never does."""
    for store, sums in of_copies.items():
        shape = store.shape
        parts = sums.split((shape.tiles["rows"] * shape.tiles["width"]).tolist()) if shape.held else ()
        for held, part in zip(shape.held, parts, strict=True):
            if held.tile.holders[0] == kept.context.group.rank:
                yield held.table, part
    for shape in kept.context.routing.stores:
        if shape.held and shape.key.copies == "one" and shape.tables & kept.tables:
            yield from _rows_read(kept, bags, shape)


def _rows_read(kept: KeptGradients, bags: Bags, shape: StoreShape) -> Iterator[tuple[int, Tensor]]:
    """Their gradients are summed as those of copies are, in a store that has only these rows."""
    device = kept.context.device
    first, stop = bags.id_edges[[shape.replies.start, shape.replies.stop]].tolist()
    first_rows = shape.tiles["first_row"]
    spares = first_rows + [held.tile.height for held in shape.held]
    # With these, no tile is empty, and the numbers that they get say where each begins and ends.
    bounds = upload(np.concatenate([first_rows, spares]), device)
    _, numbers = torch.cat([bags.rows[first:stop], bounds]).unique(return_inverse=True)
    starts, ends = numbers[stop - first :].cpu().numpy().reshape(2, -1)
    small = _with_rows(shape, np.diff(starts, append=ends[-1] + 1))
    rows = bags.rows.clone()
    rows[first:stop] = numbers[: stop - first]
    sums = torch.zeros(small.values, dtype=torch.float32, device=device)
    storage = Storage(small, Records(small.tiles, device), sums, sums[:0], sums[:0])
    kept.context.backend.sum_gradients(storage, bags._replace(rows=rows), kept.replies, kept.gradients, sums)
    for held, tile, end in zip(shape.held, small.tiles, ends, strict=True):
        origin = tile["origin"]
        yield held.table, sums[origin + tile["first_row"] * tile["width"] : origin + end * tile["width"]]


def _with_rows(shape: StoreShape, heights: Ints) -> StoreShape:
    tiles = shape.tiles.copy()
    rows = edges_of(heights)
    values = edges_of(heights * tiles["width"])
    tiles["rows"] = heights
    tiles["first_row"] = rows[:-1]
    tiles["origin"] = values[:-1] - rows[:-1] * tiles["width"]

    def resized(stack: Stack) -> Stack:
        ends = [stack.tiles.start, stack.tiles.stop]
        return stack._replace(rows=range(*rows[ends].tolist()), values=range(*values[ends].tolist()))

    return replace(shape, tiles=tiles, stacks=tuple(map(resized, shape.stacks)))
