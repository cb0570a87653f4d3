"""Seeded random inputs for the primitives. They need torch alone."""

import random

import torch

from coshard import Workload
from coshard_torch.diagnostics.trial import Case
from coshard_torch.primitives.data import Batch
from coshard_torch.primitives.hashing import mix
from coshard_torch.step.context import BatchShape
from coshard_torch.tables.optimizer import OptimizerSpec
from tests.support.layouts import random_layout, random_table

OPTIMIZERS = [
    OptimizerSpec("sgd", 0.1),
    OptimizerSpec("adagrad", 0.1, 1e-3, initial_accumulator=0.01),
    OptimizerSpec("rowwise_adagrad", 0.1, 1e-3),
    OptimizerSpec("adam", 0.1, 1e-3),
    OptimizerSpec("adam", 0.1, 1e-3, weight_decay=0.1),
    OptimizerSpec("rowwise_adagrad", 0.1, 1e-3, weight_decay=0.1, decoupled_decay=False),
    OptimizerSpec("sgd", 0.1, stochastic_rounding=False),
]


def random_case(seed, most_bags=12, tables=4, most_rows=40_000, longest=300, dynamic=0.0):
    """Features share keys, keys go unread, bags vary by key, and ids may be out of range or all missing.

    A table is dynamic with the chance `dynamic`.
    """
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    kind = rng.choice(["bags", "bags", "weighted", "sequences"])
    fixed = {
        "bags": lambda: {"pooling": rng.choice(["sum", "sum", "mean"]), "weighted": False},
        "weighted": lambda: {"pooling": "sum", "weighted": True},
        "sequences": lambda: {"pooling": "sequence", "embedding_dim": 4 + seed % 9},
    }[kind]

    def table(number):
        common = {
            "embedding_dim": rng.choice([1, 4, 7, 8, 16, 44]),
            "data_type": rng.choice(["fp32", "fp16"]),
        }
        described = random_table(rng, f"t{number}", **common | fixed())
        if dynamic and rng.random() < dynamic:
            policy = {"eviction": rng.choice(["lru", "lfu"]), "admit_probability": rng.choice([1, 1, 0.7])}
            return described | {"dynamic": policy, "num_embeddings": rng.choice([64, 192, 448])}
        return described | {
            "num_embeddings": min(described["num_embeddings"], rng.choice([300, most_rows]), most_rows)
        }

    described = [table(number) for number in range(tables)]
    layouts = [random_layout(rng, each, 8) for each in described]
    found = Workload(batch_size=1, tables=described).tables
    rows = [
        2**40 if table.dynamic else table.num_embeddings for table in found for _ in table.pooling_factors
    ]
    key_of_feature = [rng.randrange(len(rows) + 1) for _ in rows]
    bags = [rng.randint(0, most_bags) for _ in range(len(rows) + 1)]
    bags = bags if rng.random() < 0.3 else [bags[0] + 1] * len(bags)
    drops_bad_ids, ids, lengths = rng.random() < 0.25, [], []
    for key, count in enumerate(bags):
        limit = min(
            (each for each, read in zip(rows, key_of_feature, strict=True) if read == key), default=2**40
        )
        lengths.append(torch.randint(rng.choice([1, 2, 4, 9]), (count,), generator=generator))
        if count and rng.random() < 0.04:
            lengths[-1][0] = longest
        draws = torch.rand(int(lengths[-1].sum()), generator=generator) ** rng.choice([1, 6])
        ids.append((draws * limit * (1.3 if drops_bad_ids else 0.999)).long() - int(drops_bad_ids))
        if dynamic and limit == 2**40:
            ids[-1] = mix((draws * 500).long())
    ids = torch.cat(ids)
    weights = torch.rand(len(ids), generator=generator) if kind == "weighted" else None
    batch = Batch(ids, torch.cat(lengths).to(rng.choice([torch.int32, torch.int64])), weights)
    shape = BatchShape(tuple(key_of_feature), tuple(bags))
    return Case(found, layouts, OPTIMIZERS[seed % len(OPTIMIZERS)], batch, shape, drops_bad_ids)
