"""The walk of docs/migration.md: compare, switch the planner, switch the sharders, and roll back."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import (
    construct_module_sharding_plan,
    get_default_sharders,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import coshard
import coshard_torch
from coshard_torch import Planner
from tests.support.models import Model, bags_of, loss_of
from tests.support.ranks import run_ranks

SHAPES = {"a": (40, 16), "b": (9, 16), "c": (40, 16), "d": (40, 8), "e": (40, 8)}
# The running job's. Left to itself, the planner would replicate other tables, and cut other columns.
RUNNING = {
    "a": ParameterConstraints(["table_wise"]),
    "b": ParameterConstraints(["table_wise"]),
    "c": ParameterConstraints(["column_wise"], min_partition=8),
    "d": ParameterConstraints(["data_parallel"]),
    "e": ParameterConstraints(["table_wise"]),
}
OPTIMIZERS = {"adagrad": torch.optim.Adagrad, "rowwise_adagrad": torchrec.optim.RowWiseAdagrad}
STEPS = 2


class WithHistory(Model):
    """Every bag has a fused optimizer declared. The job has no sharder for the sequences."""

    def __init__(self, optimizer, device="cpu"):
        super().__init__(optimizer=OPTIMIZERS[optimizer], shapes=SHAPES, device=device, eps=1e-3)
        self.history = Model(sequences=True, shapes={"h": (40, 8)}, device=device).sparse

    def forward(self, features):
        return loss_of(self.sparse(features)) + loss_of(self.history(features))


class Job:
    """An ordinary TorchRec script, which saves and loads with torch.distributed.checkpoint alone."""

    def __init__(self, group, optimizer, planner, sharders):
        model = WithHistory(optimizer)
        self.group = group
        self.plan = planner.collective_plan(model, sharders, torch.distributed.group.WORLD)
        self.model = DistributedModelParallel(model, plan=self.plan, sharders=sharders)
        unfused = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        dense = KeyedOptimizerWrapper(unfused, lambda weights: torch.optim.Adam(weights, 0.01, eps=1e-3))
        dense.init_state()
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, dense])

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, path):
        dcp.load(state := self.state(), checkpoint_id=path)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return self

    def train(self, stage):
        losses = []
        for step in range(STEPS * stage, STEPS * (stage + 1)):
            self.optimizer.zero_grad()
            losses.append(loss := self.model(bags_of(range(12)[self.group.rank :: 2], step)))
            loss.backward()
            self.optimizer.step()
        return torch.stack(losses).detach()


def walk(group, optimizer, has_enumerator, folder):
    topology, stock = Topology(2, "cpu"), [EmbeddingBagCollectionSharder()]

    def old_job():
        return Job(group, optimizer, EmbeddingShardingPlanner(topology, constraints=RUNNING), stock)

    unchanged = old_job()
    dcp.save(unchanged.state(), checkpoint_id=folder / "0")

    def from_running(start):
        return Planner(
            topology,
            enumerator=EmbeddingEnumerator(topology, 512, {"c": ParameterConstraints(min_partition=8)})
            if has_enumerator
            else None,
            start_from=start,
        )

    model = WithHistory(optimizer, "meta")
    running = coshard_torch.import_plan(unchanged.plan, model, topology)
    running.save(path := folder / f"running-{group.rank}.json")
    planner = Planner(topology, start_from=path)
    planner.plan(model, stock)
    assert planner.last_plan.step_ms <= running.step_ms

    stages = [
        lambda: Job(group, optimizer, from_running(unchanged.plan), stock),
        lambda: Job(group, optimizer, from_running(path), coshard_torch.sharders()),
        lambda: Job(group, optimizer, from_running(unchanged.plan), coshard_torch.sharders()),
        old_job,
    ]
    for stage, start in enumerate(stages):
        job = start().load(folder / str(stage))
        assert list(job.plan.plan) == ["sparse"]
        types = {name: entry.sharding_type for name, entry in job.plan.plan["sparse"].items()}
        assert [name for name, kind in types.items() if kind == "data_parallel"] == ["d"]
        torch.testing.assert_close(job.train(stage), unchanged.train(stage), atol=1e-5, rtol=0)
        dcp.save(job.state(), checkpoint_id=folder / str(stage + 1))


@pytest.mark.parametrize("has_enumerator", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_loss_is_unchanged_at_each_stage_of_a_migration(optimizer, has_enumerator, tmp_path):
    run_ranks(2, walk, optimizer, has_enumerator, tmp_path)


def running_plan(model, **constraints):
    return EmbeddingShardingPlanner(Topology(4, "cuda"), constraints=constraints).plan(
        model, [EmbeddingBagCollectionSharder()]
    )


def test_start_from_keeps_the_kernels_and_the_bands_that_a_free_plan_would_change():
    model = Model(
        device="meta", shapes={"a": (10**6, 512), "b": (9, 16)}, optimizer=torchrec.optim.RowWiseAdagrad
    )
    old = running_plan(model, a=RUNNING["a"], b=RUNNING["b"])
    heavy = {
        name: ParameterConstraints(pooling_factors=[50] * count) for name, count in {"a": 2, "b": 1}.items()
    }

    def kinds(**arguments):
        entries = (
            Planner(Topology(4, "cuda"), 4096, constraints=heavy, **arguments).plan(model).plan["sparse"]
        )
        return {shard.shard_sizes[1] for shard in entries["a"].sharding_spec.shards}, entries[
            "b"
        ].compute_kernel

    assert kinds(start_from=old, column_splits=True) == ({512}, "fused")
    assert kinds(column_splits=True) != ({512}, "fused")


def test_a_constraint_that_would_lose_the_checkpoints_is_refused():
    model = Model(device="meta")
    planner = Planner(
        Topology(4, "cuda"), constraints={"b": RUNNING["d"]}, start_from=running_plan(model, b=RUNNING["b"])
    )
    with pytest.raises(PlannerError, match="table 'b' is not data-parallel in start_from"):
        planner.plan(model)


def test_a_workload_gives_the_tables_their_measured_skew_and_pooling():
    measured = coshard.Workload(
        batch_size=8,
        tables=[
            {
                "name": "a",
                "num_embeddings": 40,
                "embedding_dim": 4,
                "pooling_factors": [7],
                "access": {"zipf": 1.2},
            },
            {"name": "shared", "num_embeddings": 9, "embedding_dim": 4, "pooling_factors": [3]},
        ],
    )
    planner = Planner(Topology(2, "cuda"), workload=measured)
    planner.plan(Model(device="meta"), coshard_torch.sharders())
    a, b = planner.last_plan.tables.values()
    assert (a.pooling_factors, a.access.zipf, a.embedding_dim) == ((7, 3), 1.2, 16)
    assert (b.pooling_factors, b.access) == ((3,), None)
    with pytest.raises(PlannerError, match="none of the model's tables"):
        planner.plan(
            torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(9, 8, "z", feature_names=["z"])])
        )


def placed_on(ranks, model):
    entries = {name: table_wise(rank, compute_kernel="fused") for name, rank in ranks.items()}
    return ShardingPlan({"sparse": construct_module_sharding_plan(model.sparse, entries, None, 4, 4, "cuda")})


@pytest.mark.parametrize("sharders", [get_default_sharders, coshard_torch.sharders], ids=["stock", "ours"])
@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(("ranks", "moves"), [([3, 3, 1, 1, 2, 0, 0, 2], 0), ([3, 3, 1, 1, 2, 2, 2, 2], 2)])
def test_with_an_enumerator_a_table_moves_only_for_a_gain(sharders, is_stored, ranks, moves):
    ranks = {f"t{number}": rank for number, rank in enumerate(ranks)}
    model = Model(device="meta", shapes=dict.fromkeys(ranks, (10**6, 64)))
    topology = Topology(4, "cuda")
    running = placed_on(ranks, model)
    start = coshard_torch.import_plan(running, model, topology) if is_stored else running
    wanted = dict.fromkeys(ranks, ParameterConstraints(["table_wise"], pooling_factors=[50]))
    planner = Planner(topology, 8192, EmbeddingEnumerator(topology, 8192, wanted), start_from=start)
    entries = planner.plan(model, sharders()).plan["sparse"]
    assert sum(entries[name].ranks != [rank] for name, rank in ranks.items()) == moves


def test_an_unsharded_collection_stays_so_in_a_saved_plan_and_counts_as_dense(tmp_path):
    model = Model(device="meta")
    model.history = Model(sequences=True, shapes={"h": (2**20, 256)}, device="meta").sparse
    topology = Topology(4, "cuda", hbm_cap=2**34)
    running = coshard_torch.import_plan(placed_on({"a": 0, "b": 1}, model), model, topology)
    reservation = HeuristicalStorageReservation(0.0, parameter_multiplier=4)
    planner = Planner(topology, storage_reservation=reservation, start_from=running)
    planner.plan(model, coshard_torch.sharders())
    assert planner.last_plan.workload.reserve == pytest.approx(1 / 4, abs=1e-3)
    planner.last_plan.save(tmp_path / "plan.json")
    assert list(coshard_torch.sharding_plan(tmp_path / "plan.json", model).plan) == ["sparse"]


def test_a_collection_that_the_model_has_gained_is_sharded():
    model = Model(device="meta")
    running = coshard_torch.import_plan(placed_on({"a": 0, "b": 1}, model), model, Topology(4, "cuda"))
    model.history = Model(sequences=True, shapes={"h": (40, 8)}, device="meta").sparse
    assert list(Planner(Topology(4, "cuda"), start_from=running).plan(model).plan) == ["sparse", "history"]


def test_a_plan_with_a_mistyped_path_is_not_taken_to_leave_a_collection_unsharded():
    model = Model(device="meta")
    model.history = Model(sequences=True, shapes={"h": (40, 8)}, device="meta").sparse
    running = placed_on({"a": 0, "b": 1}, model)
    running.plan["histroy"] = running.plan["sparse"]
    with pytest.raises(coshard.InputError, match="no entry for it under 'history'"):
        coshard_torch.import_plan(running, model, Topology(4, "cuda"))
