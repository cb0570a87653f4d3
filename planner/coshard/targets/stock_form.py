"""A table's sharding as TorchRec spells it, and the layout that it stands for."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from coshard.placement.layout import Layout, Reduction, Region, TableShape
from coshard.placement.mesh import Mesh
from coshard.placement.rule import Cut, part_sizes
from coshard.targets.recipe import Recipe


class StockShard(NamedTuple):
    offsets: tuple[int, int]
    sizes: tuple[int, int]
    rank: int


@dataclass(frozen=True)
class StockSharding:
    sharding_type: str
    compute_kernel: str
    shards: tuple[StockShard, ...]
    cache_load_factor: float | None = None

    @classmethod
    def of(cls, shape: TableShape, layout: Layout, sharding_type: str) -> StockSharding:
        strips, shards = sorted(layout.strips(shape), key=lambda strip: strip.columns.start), []
        for strip in strips:
            sizes, columns = strip.part_sizes().tolist(), strip.columns
            for offset, size, holders in zip(
                accumulate(sizes, initial=0), sizes, strip.holders.tolist(), strict=False
            ):
                shards += [
                    StockShard((offset, columns.start), (size, len(columns)), rank) for rank in holders
                ]
        cache = strips[0].host_cache
        kernel = "fused" if cache is None else "fused_uvm_caching" if cache else "fused_uvm"
        kernel = "dense" if sharding_type == "data_parallel" else kernel
        return cls(sharding_type, kernel, tuple(shards), cache or None)


def from_stock(shape: TableShape, sharding: StockSharding) -> Layout:
    cache = {"fused_uvm": 0.0, "fused_uvm_caching": sharding.cache_load_factor}.get(sharding.compute_kernel)
    shards = sorted(sharding.shards, key=lambda shard: (shard.offsets[1], shard.offsets[0]))
    if sharding.sharding_type == "data_parallel":
        recipe = Recipe((), (shape[1],), copies=len(shards))
        return recipe.layout(shape, np.array([[shard.rank for shard in shards]]))
    reduction: Reduction = "host" if sharding.sharding_type in ("table_row_wise", "grid_shard") else "flat"
    bands = [list(band) for _, band in groupby(shards, lambda shard: shard.offsets[1])]
    even = part_sizes(shape[0], [Cut(len(bands[0]))]).tolist()
    if all([shard.sizes[0] for shard in band] == even for band in bands):
        widths, row_axes = tuple(band[0].sizes[1] for band in bands), (len(even),) * (len(even) > 1)
        if sum(widths) == shape[1]:
            recipe = Recipe((), widths, row_axes, reduction=reduction, host_cache=cache)
            return recipe.layout(shape, np.array([[shard.rank for shard in band] for band in bands]))
    regions = [
        Region(Mesh([rank]), (), range(row, row + height), range(column, column + width), cache)
        for (row, column), (height, width), rank in shards
        if height
    ]
    return Layout(tuple(regions), reduction=reduction)
