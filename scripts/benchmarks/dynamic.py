"""Times a dynamic table's step beside our fixed table's, and beside TorchRec's managed collision (MCH).

torchrun --standalone --nproc-per-node 2 scripts/benchmarks/dynamic.py --rows 1000000

Each table is split by rows. Both maps are full before the timing starts, so every new id evicts another.
"""

import argparse
import gc
import statistics
import time
import warnings

import torch
from common import spread
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    LRU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

import coshard
import coshard_torch
from coshard_torch import comm
from coshard_torch.commands.job import keep_freed_memory, quiet_torchrec
from coshard_torch.upstream.torch import apply_optimizer_in_backward

IDS = 65_536
NEW_SHARE = 0.3
# MCH takes new ids in only this often, so a round is so many steps.
STEPS_IN_A_ROUND = 10
ROUNDS = 9
# On a CPU, MCH cannot reset rows under row-wise Adagrad.
OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}
MCH_IDS = "_managed_collision_collection._managed_collision_modules.t._mch_sorted_raw_ids"
META = torch.device("meta")


def sharded_by_us(collection, optimizer, group):
    model = torch.nn.ModuleDict({"bags": collection})
    apply_optimizer_in_backward(optimizer, model.parameters(), {"lr": 1e-6})
    workload = coshard_torch.workload_of(model, batch_size=IDS // group.size)
    # As MCH must be. Each id's vector then travels once.
    by_rows = {"tables": "*", "layouts": ["row_wise"], "exchanges": ["sparse"]}
    workload = workload.replace(constraints=[by_rows] if group.size > 1 else [])
    plan = coshard_torch.sharding_plan(
        coshard.make_plan(workload, coshard.Topology(group.size, "cpu")), model
    )
    return DistributedModelParallel(model, plan=plan, sharders=coshard_torch.sharders()).module.bags


def under_mch(config, optimizer, group):
    tables = EmbeddingBagCollection([config], device=META)
    apply_optimizer_in_backward(optimizer, tables.parameters(), {"lr": 1e-6})
    rows = MCHManagedCollisionModule(config.num_embeddings, META, LRU_EvictionPolicy(), STEPS_IN_A_ROUND)
    managed = ManagedCollisionEmbeddingBagCollection(
        tables, ManagedCollisionCollection({"t": rows}, [config])
    )
    sharder = ManagedCollisionEmbeddingBagCollectionSharder()
    plan = construct_module_sharding_plan(
        managed, {"t": row_wise(compute_kernel="fused")}, sharder, group.size, group.size, "cpu"
    )
    model = torch.nn.ModuleDict({"bags": managed})
    return DistributedModelParallel(model, plan=ShardingPlan({"bags": plan}), sharders=[sharder]).module.bags


class Arm:
    """A sharded table, and the ids for it. `held_key` names the map's ids in the state dict."""

    def __init__(self, collection, rows, group, held_key=None):
        self.collection = collection
        self.rows = rows
        self.group = group
        self.held_key = held_key

    def fill(self):
        for _ in range(2 * STEPS_IN_A_ROUND):
            self.train(batch_of(new_ids(self.rows // STEPS_IN_A_ROUND // self.group.size)))

    def timed_round(self):
        """The mean ms of a step."""
        times = []
        for _ in range(STEPS_IN_A_ROUND):
            batch = batch_of(self._ids(IDS // self.group.size))
            self.group.barrier()
            began = time.perf_counter()
            self.train(batch)
            times.append(max(self.group.all_gather_data(time.perf_counter() - began)))
        return 1000 * statistics.mean(times)

    def train(self, batch):
        output = self.collection(batch)
        values = (output[0] if isinstance(output, tuple) else output).values()
        values.backward(values.detach())

    def _ids(self, count):
        """Old ids are drawn evenly from all that are held, which is the worst case for the caches."""
        if not self.held_key:
            return torch.randint(self.rows, (count,))
        (shard,) = self.collection.state_dict()[self.held_key].local_shards()
        own = shard.tensor[torch.randint(len(shard.tensor), (count,))]
        # Each rank knows only its own ids, and must ask for the others' too.
        torch.distributed.all_to_all_single(old := torch.empty_like(own), own)
        return torch.where(torch.rand(count) < NEW_SHARE, new_ids(count), old[torch.randperm(count)])


def new_ids(count):
    """MCH takes no negative ids."""
    return torch.randint(2**63 - 1, (count,))


def batch_of(ids):
    return KeyedJaggedTensor(["t"], ids, lengths=torch.ones(len(ids), dtype=torch.int32))


def race(slower, faster):
    """In alternation. The first round warms up."""
    times = [(slower.timed_round(), faster.timed_round()) for _ in range(1 + ROUNDS)][1:]
    slow_ms, fast_ms = map(statistics.median, zip(*times, strict=True))
    return f"{spread([slow / fast for slow, fast in times])}, {slow_ms:.1f} ms over {fast_ms:.1f}"


def report(args, group):
    config = EmbeddingBagConfig(args.rows, args.width, "t", feature_names=["t"])
    optimizer = OPTIMIZERS[args.optimizer]
    policy = {"t": coshard.Dynamic(args.eviction)}
    tables = coshard_torch.DynamicEmbeddingBagCollection([config], policy, device=META)
    dynamic = Arm(sharded_by_us(tables, optimizer, group), args.rows, group, "embedding_bags.t.id_map.ids")
    dynamic.fill()
    coshard_torch.dynamic_stats(dynamic.collection, reset=True)

    fixed = Arm(
        sharded_by_us(EmbeddingBagCollection([config], device=META), optimizer, group), args.rows, group
    )
    yield f"dynamic over fixed: {race(dynamic, fixed)}"
    # Three large tables would not fit at once.
    del fixed
    gc.collect()
    managed = Arm(under_mch(config, optimizer, group), args.rows, group, MCH_IDS)
    managed.fill()
    yield f"MCH over dynamic: {race(managed, dynamic)}"

    stats = coshard_torch.dynamic_stats(dynamic.collection)["t"]
    yield f"{stats}; {stats.insertions / stats.lookups:.1%} of the ids were new"
    (store,) = dynamic.collection.engine.table_store.stores
    map_bytes = sum(each.nbytes for each in store.id_maps.id_map)
    yield f"the map takes {map_bytes / store.shape.rows:g} bytes a row"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--eviction", choices=["lru", "lfu"], default="lru")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adagrad")
    args = parser.parse_args()
    quiet_torchrec()
    warnings.simplefilter("ignore")
    keep_freed_memory()
    comm.init("cpu", timeout=3600)
    group = comm.world()
    torch.manual_seed(group.rank)
    for line in report(args, group):
        if group.rank == 0:
            print(line, flush=True)
    comm.release()


if __name__ == "__main__":
    main()
