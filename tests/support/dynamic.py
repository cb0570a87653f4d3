"""Seeded collections of dynamic and fixed tables, with batches for them."""

import random
from dataclasses import asdict
from functools import partial

import torch
from torch import nn
from torchrec import DataType, EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel

import coshard_torch
from coshard import Dynamic
from coshard_torch.upstream.torch import apply_optimizer_in_backward
from tests.support.id_dict import draw_raw_ids
from tests.support.layouts import plan_of
from tests.support.models import ANY_BANDS, loss_of, whole

SAMPLES = 24
FIXED_ROWS = 40
# At 0.1 the hot rows are unstable, and magnify rounding errors a hundredfold within a few steps.
LR = 0.02


class Tables(nn.Module):
    """The dynamic table `d` reads the keys `x` and `y`, and `e` reads `y` and `small`, as the fixed `f` does.

    `kind` is "sum", "mean", "weighted" or "sequence".
    """

    def __init__(
        self, kind="sum", rows=192, policy=None, optimizer=torch.optim.Adagrad, device="cpu", **config
    ):
        super().__init__()
        torch.manual_seed(0)
        self.kind = kind
        self.policies = {"d": policy or Dynamic(), "e": Dynamic(seed=5)}
        self.features = {"d": ["x", "y"], "e": ["y", "small"], "f": ["small"]}
        self.rows = {"d": rows, "e": 128, "f": FIXED_ROWS}
        config = {"init_fn": partial(nn.init.uniform_, a=-0.3, b=0.3)} | config
        if kind != "sequence":
            config["pooling"] = PoolingType.MEAN if kind == "mean" else PoolingType.SUM
        make = EmbeddingConfig if kind == "sequence" else EmbeddingBagConfig
        configs = [
            make(self.rows[name], 8, name, feature_names=keys, **config)
            for name, keys in self.features.items()
        ]
        if kind == "sequence":
            self.sparse = coshard_torch.DynamicEmbeddingCollection(
                configs, self.policies, torch.device(device)
            )
        else:
            self.sparse = coshard_torch.DynamicEmbeddingBagCollection(
                configs, self.policies, kind == "weighted", torch.device(device)
            )
        self.sparse.is_reference = True
        self.data_type = "fp16" if config.get("data_type") == DataType.FP16 else "fp32"
        if optimizer:
            arguments = {"lr": LR} if optimizer is torch.optim.SGD else {"lr": LR, "eps": 1e-3}
            apply_optimizer_in_backward(optimizer, self.sparse.parameters(), arguments)

    def forward(self, features):
        return self.sparse(features)

    def prefix(self, table):
        return f"sparse.{'embeddings' if self.kind == 'sequence' else 'embedding_bags'}.{table}."

    def described(self):
        return [
            {
                "name": name,
                "dynamic": name in self.policies and asdict(self.policies[name]),
                "num_embeddings": rows,
                "embedding_dim": 8,
                "pooling_factors": [1] * len(self.features[name]),
                "pooling": "sum" if self.kind == "weighted" else self.kind,
                "weighted": self.kind == "weighted",
                "data_type": self.data_type,
            }
            for name, rows in self.rows.items()
        ]

    def plan(self, layouts, group, local=None, **settings):
        return plan_of(self.described(), layouts, group.size, local, constraints=ANY_BANDS, **settings)

    def sharded(self, layouts, group, local=None, **options):
        sharders = coshard_torch.sharders(**options)
        plan = coshard_torch.sharding_plan(self.plan(layouts, group, local), self, sharders)
        return DistributedModelParallel(self, device=group.device, plan=plan, sharders=sharders)


def raw_bags(step, samples=range(SAMPLES), longest=8):
    """Some steps have few ids, and some far more than the tables have rows."""
    generator = torch.Generator().manual_seed(step)
    lengths = torch.randint(
        random.Random(step).choice([2, longest, 4 * longest]), (3, SAMPLES), generator=generator
    )
    counts = lengths.sum(dim=1).tolist()
    ids = [draw_raw_ids(count, 900, generator) for count in counts[:2]]
    ids.append(torch.randint(FIXED_ROWS, counts[2:], generator=generator))
    bags = [
        each.split(own.tolist())[sample] for each, own in zip(ids, lengths, strict=True) for sample in samples
    ]
    values = torch.cat([ids[0][:0], *bags])
    return KeyedJaggedTensor(
        ["x", "y", "small"],
        values,
        weights=0.5 + values % 8 / 8,
        lengths=lengths[:, list(samples)].flatten(),
        stride=len(samples),
    )


def loss_on(model, group, step, **options):
    """A mean loss, of this rank's share of a global batch, or of all of it if there is no group."""
    if group is None:
        return loss_of(model(raw_bags(step, **options))) / SAMPLES
    features = raw_bags(step, range(SAMPLES)[group.rank :: group.size], **options)
    return loss_of(model(features.to(group.device))) * group.size / SAMPLES


def train_on_raw_ids(model, group, steps, **options):
    for step in steps:
        loss_on(model, group, step, **options).backward()


def whole_state(model, group=None):
    return {key: whole(value, group) for key, value in model.state_dict().items()}
