"""Small TorchRec models and batches, built as a TorchRec user builds them."""

import torch
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan

import coshard_torch
from coshard_torch.commands.model import take_step
from coshard_torch.state.mover import Mover
from coshard_torch.state.sharded_tensors import from_state_value
from coshard_torch.transport.choice import transport_for
from coshard_torch.upstream.torch import apply_optimizer_in_backward
from tests.support.layouts import plan_of

SHAPES = {"a": (40, 16), "b": (9, 16)}
TABLES = [
    {"name": name, "num_embeddings": rows, "embedding_dim": dim} for name, (rows, dim) in SHAPES.items()
]
ANY_BANDS = [{"tables": "*", "column_splits": True}]


class Model(nn.Module):
    """The same weights on every rank. Table `a` is read by the features `a` and `shared`, `b` by `shared`."""

    def __init__(
        self, sequences=False, optimizer=None, device="cpu", shapes=SHAPES, config=None, **arguments
    ):
        super().__init__()
        torch.default_generator.manual_seed(0)
        collection, kind = (
            (EmbeddingCollection, EmbeddingConfig)
            if sequences
            else (EmbeddingBagCollection, EmbeddingBagConfig)
        )
        features = {"a": ["a", "shared"], "b": ["shared"]}
        configs = [
            kind(*shape, name, feature_names=features.get(name, ["a"]), **(config or {}))
            for name, shape in shapes.items()
        ]
        self.sparse = collection(configs, device=torch.device(device))
        if optimizer:
            apply_optimizer_in_backward(optimizer, self.sparse.parameters(), {"lr": 0.1} | arguments)

    def forward(self, features):
        return self.sparse(features)


def sharded(model, layouts, group, tables=TABLES, local=None, **options):
    sharders = coshard_torch.sharders(**options)
    plan = coshard_torch.sharding_plan(
        plan_of(tables, layouts, group.size, local, constraints=ANY_BANDS), model, sharders
    )
    return DistributedModelParallel(model, device=group.device, plan=plan, sharders=sharders)


def under_stock_sharders(model, plan):
    """They draw new weights for tables on the CPU, so the old ones are put back."""
    weights = model.state_dict()
    if not isinstance(plan, ShardingPlan):
        plan = coshard_torch.sharding_plan(plan, model)
    model = DistributedModelParallel(model, plan=plan, sharders=get_default_sharders())
    model.load_state_dict(weights)
    return model


def bags_of(samples, step=0):
    """For each of the keys `shared`, `unused` and `a`, the bags of these samples."""

    def bag(key, sample, rows):
        generator = torch.Generator().manual_seed(1000 * step + 10 * sample + key)
        return torch.randint(rows, (int(torch.randint(4, (), generator=generator)),), generator=generator)

    bags = [bag(key, sample, rows) for key, rows in enumerate([9, 5, 40]) for sample in samples]
    return KeyedJaggedTensor(
        keys=["shared", "unused", "a"],
        values=torch.cat([torch.zeros(0, dtype=torch.int64), *bags]),
        lengths=torch.tensor([len(each) for each in bags], dtype=torch.int32),
        stride=len(samples),
    )


def loss_of(output):
    output = output.wait() if hasattr(output, "wait") else output
    values = [each.values() for each in output.values()] if isinstance(output, dict) else [output.values()]
    return sum((3 * each).sin().sum() for each in values) / 8


def train(model, group, steps, total=12, optimizers=()):
    """On this rank's share of a global batch, or on all of it if there is no group."""
    size, rank = (group.size, group.rank) if group else (1, 0)
    for step in steps:
        features = bags_of(range(total)[rank::size], step)
        (loss_of(model(features.to(group.device) if group else features)) * size).backward()
        take_step(optimizers)


def whole(value, group):
    """A state dict's value as one tensor on every rank."""
    if not hasattr(value, "local_shards"):
        return value.detach().to("cpu", copy=True)
    result = torch.zeros(value.size(), dtype=value.dtype)
    Mover(transport_for(group)).move([(from_state_value(value, group), from_state_value(result, group))])
    return result


def assert_same_weights(model, reference, group, tolerance=1e-5):
    found = {key: whole(value, group) for key, value in model.state_dict().items()}
    torch.testing.assert_close(found, dict(reference.state_dict()), atol=tolerance, rtol=0)
