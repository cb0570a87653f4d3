"""A small model with a dense layer, sharded in each kind of layout, beside its unsharded twin."""

from dataclasses import dataclass

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.streamable import Pipelineable

import coshard_torch
from coshard import Mesh, Replicate, Shard
from coshard.placement.layout import Layout, Region
from tests.support.layouts import layout, plan_of
from tests.support.models import Model, bags_of, whole
from tests.support.ranks import run_ranks

# With this many rows, a table that is dealt row by row has too many shards to show as views.
ROWS = 600
SHAPES = {"a": (ROWS, 16), "b": (9, 16)}
TABLES = [
    {"name": name, "num_embeddings": rows, "embedding_dim": dim} for name, (rows, dim) in SHAPES.items()
]
A = "sparse.embedding_bags.a.weight"
KEYS = ["a", "shared@a", "shared@b"]
GRID = [[0, 1], [2, 3]]
# For 2 hosts of 2. Each is table a's; table b is split by rows, so that the two share a store where they can.
LAYOUTS = {
    "table-wise": layout([2]),
    "replicated": layout([0, 1, 2, 3], Replicate()),
    "row-wise": layout([3, 0, 1], Shard(0), exchange="sparse"),
    "column-wise": layout([1, 3], Shard(1), exchange="unique"),
    "grid": layout(GRID, Shard(1), Shard(0)),
    "co-sharded": layout(GRID, Shard(0, 0), Shard(0, 1), reduction="host"),
    "blocks": layout([0, 1, 2, 3], Shard(0, split_factor=20)),
    "row by row": layout([0, 1, 2], Shard(0, split_factor=ROWS), exchange="unique"),
    "group copies": layout(GRID, Replicate(), Shard(0)),
    "copies row by row": layout(GRID, Replicate(), Shard(0, split_factor=ROWS)),
    "uneven": Layout(
        (
            Region(Mesh([0]), (), range(7), range(4)),
            Region(Mesh([0, 3]), (Replicate(),), range(7), range(4, 16)),
            Region(Mesh([1, 0]), (Shard(0),), range(7, ROWS), host_cache=0.5),
        )
    ),
}


class Net(nn.Module):
    def __init__(self, optimizer=torch.optim.Adagrad, **options):
        super().__init__()
        eps = {"eps": 1e-3} if optimizer not in (None, torch.optim.SGD) else {}
        self.sparse = Model(optimizer=optimizer, shapes=SHAPES, **eps | options).sparse
        self.top = nn.Linear(48, 2)

    def forward(self, batch):
        output = self.sparse(batch.features)
        loss = self.top(torch.cat([output[key] for key in KEYS], dim=1)).sin().mean()
        return loss, loss.detach()


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


def batch(group, step):
    """This rank's quarter of 12 samples, or all of them without a group. Table a is read all over."""
    features = bags_of(range(12)[group.rank :: group.size] if group else range(12), step)
    features["a"].values().mul_(ROWS // 40).add_(step % 3)
    return Batch(features)


def plan_with(chosen, world_size=4):
    return plan_of(TABLES, [chosen, layout([0, 1], Shard(0))], world_size, 2)


def shard(model, chosen, group, env=None, device=None, **options):
    sharders = coshard_torch.sharders(**options)
    plan = coshard_torch.sharding_plan(plan_with(chosen, group.size), model, sharders)
    return DistributedModelParallel(model, env, device, plan, sharders)


def train(model, twin, group, steps):
    """Only the tables are trained."""
    for step in steps:
        model(batch(group, step))[0].backward()
        twin(batch(None, step))[0].backward()


def rows_seen(model):
    """Table a as this rank's lookups see it, which for copies is not what the state dict shows."""
    ids = torch.arange(ROWS)
    features = KeyedJaggedTensor(
        ["a", "shared"], torch.cat([ids, ids % 9]), lengths=torch.ones(2 * ROWS, dtype=torch.int32)
    )
    with torch.no_grad():
        return getattr(model, "module", model).sparse(features)["a"].clone()


def assert_agree(model, twin, group, tolerance=1e-5):
    torch.testing.assert_close(rows_seen(model), rows_seen(twin), atol=tolerance, rtol=0)
    found = {key: whole(value, group) for key, value in model.state_dict().items()}
    torch.testing.assert_close(found, dict(twin.state_dict()), atol=tolerance, rtol=0)


def for_each_layout(group, habit, *arguments):
    for name, chosen in LAYOUTS.items():
        try:
            habit(group, chosen, *arguments)
        except BaseException as error:
            error.add_note(f"in the layout {name}")
            raise


def write_into(value, source):
    """TorchRec's own way to warm-start: each rank fills the shards that its state dict has."""
    with torch.no_grad():
        if not hasattr(value, "local_shards"):
            value.copy_(source)
        for part in value.local_shards() if hasattr(value, "local_shards") else ():
            box = zip(part.metadata.shard_offsets, part.metadata.shard_sizes, strict=True)
            part.tensor.copy_(source[tuple(slice(start, start + size) for start, size in box)])


def over_all_layouts(habit, *arguments):
    run_ranks(4, for_each_layout, habit, *arguments, local=2)
