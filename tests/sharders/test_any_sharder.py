"""`Planner` with an enumerator of the user's, and with modules and sharders that Coshard does not model."""

import logging
import random

import numpy as np
import pytest
import torch
import torchrec
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding_tower_sharding import EmbeddingTowerSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner
from torchrec.distributed.planner.proposers import UniformProposer
from torchrec.distributed.planner.shard_estimators import EmbeddingPerfEstimator, EmbeddingStorageEstimator
from torchrec.distributed.planner.stats import EmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import Perf, PlannerError, Stats, Storage
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.modules.embedding_tower import EmbeddingTower
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

import coshard
import coshard_torch
from coshard.plan.check import problems
from coshard_torch import Planner
from coshard_torch.upstream.torch import apply_optimizer_in_backward
from scripts.benchmarks.judge import critical_ms
from tests.support.models import Model, bags_of, loss_of
from tests.support.ranks import run_ranks

GIB = 1024**3


def bags(prefix, shapes, kind=torchrec.EmbeddingBagCollection):
    configs = [
        torchrec.EmbeddingBagConfig(*shape, f"{prefix}{number}", feature_names=[f"{prefix}{number}"])
        for number, shape in enumerate(shapes)
    ]
    return kind(configs, device=torch.device("meta"))


def random_shapes(seed, count, rows=4_000_000):
    rng = random.Random(seed)
    return [(rng.randrange(1000, rows), rng.choice([32, 64, 128, 256])) for _ in range(count)]


class Recorder(Stats):
    def log(self, best_plan, **others):
        self.options, self.others = best_plan, others


def planned(kind, model, sharders, topology, **arguments):
    """The `ShardingPlan`, and the `ShardingOption`s that the planner says it chose."""
    recorder, reservation = Recorder(), FixedPercentageStorageReservation(0.1)
    planner = kind(topology, 512, storage_reservation=reservation, stats=recorder, **arguments)
    return planner.plan(model, sharders), recorder.options


def loads_by(enumerator, plan, model, sharders, world_size):
    """The plan's options as this enumerator prices them, and each rank's `(ms, HBM bytes, DDR bytes)`."""
    chosen, loads = [], np.zeros((world_size, 3))
    for option in enumerator.enumerate(model, sharders):
        entry = plan.plan[option.path][option.name]
        if (entry.sharding_type, entry.compute_kernel) == (option.sharding_type, option.compute_kernel):
            chosen.append(option)
            for shard, rank in zip(option.shards, entry.ranks, strict=True):
                shard.rank = rank
                loads[rank] += shard.perf.total, shard.storage.hbm, shard.storage.ddr
    assert len(chosen) == sum(map(len, plan.plan.values()))
    return chosen, loads


class Choosy(EmbeddingEnumerator):
    """Offers no row-wise tables, leaves table 0 out, and triples the time of table-wise lookups."""

    def enumerate(self, module, sharders):
        options = super().enumerate(module, sharders)
        for shard in (
            shard for each in options if each.sharding_type == "table_wise" for shard in each.shards
        ):
            shard.perf.fwd_compute *= 3
        return [each for each in options if each.sharding_type != "row_wise" and each.name != "t0"]


@pytest.mark.parametrize(("seed", "local"), [(0, 4), (1, 2)])
def test_an_enumerators_options_are_the_candidates_and_its_estimates_are_the_costs(seed, local):
    model, sharders = (
        torch.nn.ModuleDict({"sparse": bags("t", random_shapes(seed, 9))}),
        get_default_sharders(),
    )
    topology = Topology(4, "cuda", hbm_cap=3 * GIB, local_world_size=local)
    found = {}
    for kind in (Planner, EmbeddingShardingPlanner):
        plan, _ = planned(kind, model, sharders, topology, enumerator=Choosy(topology, 512))
        assert set(plan.plan["sparse"]) == {f"t{number}" for number in range(1, 9)}
        options, loads = loads_by(Choosy(topology, 512), plan, model, sharders, 4)
        assert loads[:, 1].max() <= 0.9 * 3 * GIB
        found[kind] = critical_ms(options)
    assert found[Planner] <= found[EmbeddingShardingPlanner]


class Hashed(torchrec.EmbeddingBagCollection):
    pass


class HashedSharder(EmbeddingBagCollectionSharder):
    """A kernel that TorchRec lacks, whose keys and free slots take three times the weights' memory."""

    module_type = Hashed

    def sharding_types(self, compute_device_type):
        return ["table_wise", "row_wise"]

    def compute_kernels(self, sharding_type, compute_device_type):
        return ["customized_kernel"]


class HashedEnumerator(EmbeddingEnumerator):
    """As NVIDIA's dynamic tables do, it lets the kernel through and prices it."""

    def __init__(self, topology):
        super().__init__(topology, 512)
        self._estimators = [EmbeddingPerfEstimator(topology), EmbeddingStorageEstimator(topology)]

    def _filter_compute_kernels(self, name, kernels, sharding_type):
        return kernels if kernels == ["customized_kernel"] else ["fused" if "fused" in kernels else "dense"]

    def populate_estimates(self, options):
        super().populate_estimates([each for each in options if each.compute_kernel != "customized_kernel"])
        for option in (each for each in options if each.compute_kernel == "customized_kernel"):
            for shard in option.shards:
                ms = 2e-4 * shard.size[1] / len(option.shards)
                shard.perf = Perf(fwd_compute=ms, fwd_comms=0.004, bwd_compute=2 * ms, bwd_comms=0.004)
                shard.storage = Storage(hbm=12 * shard.size[0] * shard.size[1], ddr=0)


@pytest.mark.parametrize("seed", range(3))
def test_a_sharders_own_kernel_and_storage_are_packed_with_the_other_tables(seed):
    hashed, plain = bags("h", random_shapes(seed, 5), Hashed), bags("t", random_shapes(seed + 10, 6))
    model = torch.nn.ModuleDict({"hashed": hashed, "plain": plain})
    needed = sum(12 * each.numel() for each in hashed.parameters())
    needed += sum(4 * each.numel() for each in plain.parameters())
    topology = Topology(4, "cuda", hbm_cap=int(needed / 4 / 0.9 * 1.15))
    sharders, found = [EmbeddingBagCollectionSharder(), HashedSharder()], {}
    for kind in (Planner, EmbeddingShardingPlanner):
        plan, _ = planned(kind, model, sharders, topology, enumerator=HashedEnumerator(topology))
        assert {entry.compute_kernel for entry in plan.plan["hashed"].values()} == {"customized_kernel"}
        options, loads = loads_by(HashedEnumerator(topology), plan, model, sharders, 4)
        assert loads[:, 1].max() <= 0.9 * topology.devices[0].storage.hbm
        found[kind] = critical_ms(options)
    assert found[Planner] <= found[EmbeddingShardingPlanner]
    small = Topology(4, "cuda", hbm_cap=needed // 4)
    with pytest.raises(PlannerError, match="cannot fit"):
        planned(Planner, model, sharders, small, enumerator=HashedEnumerator(small))


class RoomySharder(EmbeddingBagCollectionSharder):
    module_type = Hashed

    def compute_kernels(self, sharding_type, compute_device_type):
        return ["fused"]

    def sharding_types(self, compute_device_type):
        return ["table_wise"]

    def storage_usage(self, tensor, compute_device_type, compute_kernel):
        return {"hbm": 3 * tensor.element_size() * tensor.numel()}


@pytest.mark.parametrize("others", [get_default_sharders, coshard_torch.sharders], ids=["stock", "ours"])
def test_a_sharders_own_storage_is_asked_for_without_an_enumerator(others, tmp_path):
    shape = (2**21, 128)
    model = torch.nn.ModuleDict({"hashed": bags("h", [shape] * 3, Hashed), "plain": bags("t", [shape] * 3)})
    topology, sharders = Topology(4, "cuda", hbm_cap=4 * GIB), [*others(), RoomySharder()]
    planner = Planner(topology, storage_reservation=FixedPercentageStorageReservation(0.1))
    plan = planner.plan(model, sharders)
    assert len({entry.ranks[0] for entry in plan.plan["hashed"].values()}) == 3
    assert (
        planner.last_plan.estimate.loads[:, 1].sum() + planner.last_plan.estimate.loads[:, 2].sum()
        >= 12 * GIB
    )
    assert planner.last_plan.estimate.loads[:, 1].max() <= 0.9 * 4 * GIB

    planner.last_plan.save(tmp_path / "plan.json")
    loaded = coshard.Plan.load(tmp_path / "plan.json")
    assert (loaded.digest, problems(loaded)) == (planner.last_plan.digest, [])
    again = coshard_torch.sharding_plan(loaded, model, sharders)
    assert str(again.plan["hashed"]) == str(plan.plan["hashed"])


def test_the_tables_of_a_tower_stay_in_one_host():
    towers = {
        name: EmbeddingTower(bags(name, random_shapes(number, 3)), torch.nn.Identity())
        for number, name in enumerate("abcd")
    }
    model = torch.nn.ModuleDict(towers | {"plain": bags("t", random_shapes(5, 3))})
    sharders = [*get_default_sharders(), EmbeddingTowerSharder()]
    plan = Planner(Topology(8, "cuda", local_world_size=2)).plan(model, sharders)
    hosts = [{rank // 2 for entry in plan.plan[name].values() for rank in entry.ranks} for name in towers]
    assert list(map(len, hosts)) == [1] * 4
    assert len(set.union(*hosts)) > 1


def test_a_key_value_table_keeps_its_kernel_and_its_settings():
    settings = torchrec.distributed.types.KeyValueParams(ssd_storage_directory="rows")
    constraints = {"t0": ParameterConstraints(compute_kernels=["key_value"], key_value_params=settings)}
    model = torch.nn.ModuleDict({"sparse": bags("t", [(10**7, 128), (10**5, 64)])})
    entries = Planner(Topology(2, "cuda"), constraints=constraints).plan(model).plan["sparse"]
    assert (entries["t0"].compute_kernel, entries["t0"].key_value_params) == ("key_value", settings)
    assert entries["t1"].compute_kernel in ("fused", "dense")


def managed(sequences):
    config, collection, wrapper = (
        (torchrec.EmbeddingConfig, torchrec.EmbeddingCollection, ManagedCollisionEmbeddingCollection)
        if sequences
        else (
            torchrec.EmbeddingBagConfig,
            torchrec.EmbeddingBagCollection,
            ManagedCollisionEmbeddingBagCollection,
        )
    )
    configs = [config(64, 8, "m", feature_names=["a"])]
    tables = collection(configs)
    apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.02})
    slots = MCHManagedCollisionModule(64, torch.device("cpu"), LFU_EvictionPolicy(), 1, input_hash_size=40)
    return wrapper(tables, ManagedCollisionCollection({"m": slots}, configs))


def trains_managed(group, sequences, ours):
    model, sharders = managed(sequences), coshard_torch.sharders() if ours else get_default_sharders()
    model = DistributedModelParallel(
        model, plan=Planner().collective_plan(model, sharders), sharders=sharders
    )
    features, losses = bags_of(range(12)[group.rank :: 2]).permute([2]), []
    for _ in range(10):
        losses.append(loss := loss_of(model(features)[0]))
        loss.backward()
    return losses[1].item() - losses[-1].item()


@pytest.mark.parametrize(("sequences", "ours"), [(False, False), (False, True), (True, False)])
def test_managed_collision_plans_with_no_constraint_and_trains(sequences, ours):
    assert sum(run_ranks(2, trains_managed, sequences, ours)) > 0.1


def test_a_proposer_and_a_partitioner_are_accepted_and_said_once_to_be_unused():
    with pytest.warns(UserWarning, match="the proposer and the partitioner, which it does not use") as said:
        planner = Planner(
            Topology(2, "cuda"), proposer=[UniformProposer()], partitioner=GreedyPerfPartitioner()
        )
        plans = [planner.plan(Model(device="meta")) for _ in range(2)]
    assert sum("proposer" in str(each.message) for each in said) == 1
    assert str(plans[0]) == str(Planner(Topology(2, "cuda")).plan(Model(device="meta")))


@pytest.mark.parametrize("sharders", [get_default_sharders, coshard_torch.sharders], ids=["stock", "ours"])
def test_stats_are_called_with_the_plans_own_figures(sharders, caplog):
    model, recorder = torch.nn.ModuleDict({"sparse": bags("table_", random_shapes(0, 4))}), Recorder()
    planner = Planner(Topology(4, "cuda", local_world_size=2), stats=[recorder, EmbeddingStats()])
    with caplog.at_level(logging.INFO):
        planner.plan(model, sharders())
    assert all(f"table_{number}" in caplog.text for number in range(4))
    held = sum(shard.storage.hbm for option in recorder.options for shard in option.shards)
    weights = sum(4 * each.numel() for each in model.parameters())
    assert weights <= held <= planner.last_plan.estimate.loads[:, 1].sum() + 100
