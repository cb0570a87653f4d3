"""A plan's modelled tables as the `ShardingOption`s that TorchRec's `Stats` read."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
from torchrec.distributed.planner.enumerators import get_partition_by_type
from torchrec.distributed.planner.types import Perf, Shard, ShardingOption, Storage
from torchrec.distributed.types import CacheParams, ParameterSharding

from coshard.cost.loads import DEVICE_MEMORY, Load
from coshard.plan.model import Plan
from coshard.targets import stock_target_of
from coshard.targets.stock_form import StockSharding, nearest_type
from coshard_torch.planning.collections import Collection

_FORWARD = [Load.ROUTING, Load.UNPACKING, Load.PROBES, Load.INSERTIONS, Load.LOOKUP, Load.ASSEMBLY]
_VECTORS = [Load.RELAY, Load.VECTORS_NEAR, Load.VECTORS_FAR]
_SUMS = [Load.ALL_REDUCE, Load.COPIES_NEAR, Load.COPIES_FAR]


def modelled_option(plan: Plan, planned: str, collection: Collection, name: str) -> Any:
    """Each shard has the load on its holder.

    A layout that TorchRec lacks goes by the nearest of its types.
    """
    table = plan.tables[planned]
    layout = plan.layouts[planned]
    cost = plan.estimate.by_table[planned]
    if collection.is_ours:
        stock = StockSharding.of(table.shape, layout, nearest_type(table, layout, plan.machine))
    else:
        stock = stock_target_of(table).sharding(table, layout, plan.machine)
    backward = list(plan.estimate.model.formulas.gradient_loads.values()) if not table.inference else []
    sharing = Counter(shard.rank for shard in stock.shards)
    shards = []
    for offsets, sizes, rank in stock.shards:
        loads = cost.held[:, np.searchsorted(cost.ranks, rank)] / sharing[rank]
        device = round(loads[list(DEVICE_MEMORY)].sum())
        host = round(loads[Load.HOST])
        perf = Perf(
            fwd_compute=float(loads[_FORWARD].sum()),
            fwd_comms=float(loads[_VECTORS].sum()),
            bwd_compute=float(loads[Load.UPDATE]),
            bwd_comms=float(loads[backward + _SUMS].sum()),
            prefetch_compute=float(loads[Load.CACHE_FILL]),
        )
        storage = Storage(0, device) if plan.machine.on_cpu else Storage(device, host)
        shards.append(Shard(list(sizes), list(offsets), storage, perf, rank))
    return ShardingOption(
        name=name,
        tensor=collection.weights[name],
        module=(collection.path, collection.module),
        input_lengths=list(table.pooling_factors),
        batch_size=plan.workload.local_batch_size(plan.world_size),
        sharding_type=stock.sharding_type,
        partition_by=get_partition_by_type(stock.sharding_type),
        compute_kernel=stock.compute_kernel,
        shards=shards,
        cache_params=CacheParams(load_factor=stock.cache_load_factor) if stock.cache_load_factor else None,
        is_pooled=table.pooled,
    )


def summary_of(option: Any) -> Any:
    """What `Stats` are shown in place of an entry for Coshard's sharders."""
    return ParameterSharding(
        option.sharding_type, option.compute_kernel, [each.rank for each in option.shards]
    )
