"""The walk of docs/migration.md: compare, switch the planner, switch the sharders, and roll back."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.types import PlannerError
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


class Job:
    """An ordinary TorchRec script, which saves and loads with torch.distributed.checkpoint alone."""

    def __init__(self, group, optimizer, planner, sharders):
        model = Model(optimizer=OPTIMIZERS[optimizer], shapes=SHAPES, eps=1e-3)
        # As in TorchRec's examples, the script's own optimizer trains the data-parallel table.
        model.sparse.embedding_bags["d"] = Model(shapes=SHAPES).sparse.embedding_bags["d"]
        self.group, self.plan = group, planner.collective_plan(model, sharders, torch.distributed.group.WORLD)
        self.model = DistributedModelParallel(model, plan=self.plan, sharders=sharders)
        unfused = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        dense = KeyedOptimizerWrapper(unfused, lambda weights: torch.optim.Adagrad(weights, 0.1, eps=1e-3))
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
            losses.append(loss := loss_of(self.model(bags_of(range(12)[self.group.rank :: 2], step))))
            loss.backward()
            self.optimizer.step()
        return torch.stack(losses).detach()


def walk(group, optimizer, folder):
    topology, stock = Topology(2, "cpu"), [EmbeddingBagCollectionSharder()]

    def old_job():
        return Job(group, optimizer, EmbeddingShardingPlanner(topology, constraints=RUNNING), stock)

    unchanged = old_job()
    dcp.save(unchanged.state(), checkpoint_id=folder / "0")

    model = Model(optimizer=OPTIMIZERS[optimizer], shapes=SHAPES, device="meta")
    running = coshard_torch.import_plan(unchanged.plan, model, topology)
    running.save(path := folder / f"running-{group.rank}.json")
    planner = Planner(topology, start_from=path)
    planner.plan(model, stock)
    assert planner.last_plan.step_ms <= running.step_ms

    stages = [
        lambda: Job(group, optimizer, Planner(topology, start_from=unchanged.plan), stock),
        lambda: Job(group, optimizer, Planner(topology, start_from=path), coshard_torch.sharders()),
        old_job,
    ]
    for stage, start in enumerate(stages):
        job = start().load(folder / str(stage))
        torch.testing.assert_close(job.train(stage), unchanged.train(stage), atol=1e-5, rtol=0)
        dcp.save(job.state(), checkpoint_id=folder / str(stage + 1))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_loss_is_unchanged_at_each_stage_of_a_migration(optimizer, tmp_path):
    run_ranks(2, walk, optimizer, tmp_path)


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
