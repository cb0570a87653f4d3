"""Prices a stock `ShardingPlan` with TorchRec's own estimators, so that no planner marks its own work."""

import copy

import numpy as np
import torch
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.stats import _calculate_critical_path
from torchrec.distributed.planner.types import Shard
from torchrec.distributed.sharding_plan import get_default_sharders

from coshard_torch.commands.model import Embeddings, declare_optimizers


def meta_model(workload):
    model = Embeddings(list(workload.resolved_tables.values()), torch.device("meta"))
    declare_optimizers(model, workload.resolved_tables, lr=0.01)
    return model


def pooling_constraints(workload):
    return {t.name: ParameterConstraints(pooling_factors=list(t.pooling_factors)) for t in workload.tables}


def torchrec_options(plan, model, topology, batch_size, constraints):
    """The plan's `ShardingOption`s, with their estimates."""
    # One option for each table is enough to copy from, and enumerating all of them is slow.
    narrow = {name: copy.copy(wanted) for name, wanted in constraints.items()}
    for wanted in narrow.values():
        wanted.sharding_types = ["table_wise"]
        wanted.compute_kernels = ["fused"]
    enumerator = EmbeddingEnumerator(topology, batch_size, narrow)
    options = enumerator.enumerate(model, get_default_sharders())
    for option in options:
        chosen = plan.plan[option.path][option.name]
        option.sharding_type = chosen.sharding_type
        option.compute_kernel = chosen.compute_kernel
        option.cache_params = chosen.cache_params
        if chosen.sharding_spec is None:
            option.shards = [Shard(list(option.tensor.shape), [0, 0], rank=rank) for rank in chosen.ranks]
        else:
            option.shards = [
                Shard(s.shard_sizes, s.shard_offsets, rank=s.placement.rank())
                for s in chosen.sharding_spec.shards
            ]
    enumerator.populate_estimates(options)
    return options


def critical_ms(options):
    """The step if ranks wait for each other after every phase."""
    return _calculate_critical_path(options).total()


def torchrec_loads(plan, model, topology, batch_size, constraints):
    """`[rank, (ms, HBM bytes, DDR bytes)]`."""
    options = torchrec_options(plan, model, topology, batch_size, constraints)
    loads = np.zeros((topology.world_size, 3))
    for shard in (shard for option in options for shard in option.shards):
        loads[shard.rank] += shard.perf.total, shard.storage.hbm, shard.storage.ddr
    return loads
