"""Random layouts against the unsharded model: outputs, and weights after three steps."""

import random

import pytest

from coshard import Replicate, Shard
from coshard_torch.commands.comparison import compare
from tests.support.layouts import layout, plan_of, random_layout, random_plan, random_table
from tests.support.ranks import run_ranks
from tests.support.seeds import quick_and_slow

OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]


def mismatches(group, plan, **options):
    found = compare(plan, group, batch_size=7, **options)
    return [(each, plan.tables[each.table], plan.layouts[each.table]) for each in found if not each.passes]


def random_cases(group, local, seeds):
    for seed in seeds:
        rng = random.Random(f"{group.size}/{local}/{seed}")
        plan = random_plan(rng, group.size, local, optimizer=OPTIMIZERS[seed % 4])
        options = {"kernel": ["auto", "torch"][seed // 4 % 2], "all_reduce": rng.choice(["native", "ring"])}
        assert not mismatches(group, plan, seed=seed, **options), f"seed {seed}"


@pytest.mark.parametrize(
    ("world_size", "local", "seeds"),
    [
        *quick_and_slow(8, 16, 1, 1),
        *quick_and_slow(16, 32, 2, 2),
        *quick_and_slow(4, 8, 2, 1),
        *quick_and_slow(8, 24, 3, 3),
        *quick_and_slow(8, 32, 4, 2),
        *quick_and_slow(2, 8, 8, 4),
        *quick_and_slow(2, 4, 8, 2),
    ],
)
def test_random_layouts(world_size, local, seeds):
    run_ranks(world_size, random_cases, local, seeds, local=local)


GRID = [[0, 1], [2, 3]]
NAMED_LAYOUTS = [
    layout([2]),
    layout([0, 1, 2, 3], Replicate()),
    layout([3, 0, 1], Shard(0)),
    layout([1, 3], Shard(1)),
    layout(GRID, Shard(1), Shard(0)),
    layout(GRID, Shard(0, 0), Shard(0, 1)),
    layout(GRID, Shard(0, 1), Shard(0, 0)),
    layout([0, 1, 2, 3], Shard(0, split_factor=3)),
    layout(GRID, Replicate(), Shard(0)),
]


def every_named_layout(group, pooling, weighted, optimizer):
    ways = [
        ("dense", "flat"),
        ("unique", "flat"),
        *[("sparse", "flat"), ("dense", "host")] * (pooling != "sequence"),
    ]
    layouts = [type(each)(each.regions, *way) for each in NAMED_LAYOUTS for way in ways]
    common = {"num_embeddings": 50, "embedding_dim": 16, "pooling_factors": [1, 3.5], "pooling": pooling}
    tables = [{"name": f"t{number}", "weighted": weighted, **common} for number in range(len(layouts))]
    plan = plan_of(tables, layouts, 4, local=2, optimizer=optimizer)
    assert not mismatches(group, plan, kernel="auto")
    assert optimizer == "adam" or not mismatches(group, plan, kernel="fbgemm")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("sequence", False)]
)
def test_every_named_layout_with_every_exchange(pooling, weighted, optimizer):
    run_ranks(4, every_named_layout, pooling, weighted, optimizer, local=2)


def half_precision(group, data_type, exchange_dtype):
    rng = random.Random(5)
    tables = [random_table(rng, f"t{number}", data_type=data_type, embedding_dim=16) for number in range(8)]
    if exchange_dtype == "int8":
        # It is refused for means.
        tables = [table | {"pooling": "sum"} if table["pooling"] == "mean" else table for table in tables]
    layouts = [random_layout(rng, table, group.size) for table in tables]
    plan = plan_of(tables, layouts, group.size, 2, optimizer="adagrad", exchange_dtype=exchange_dtype)
    found = compare(plan, group, batch_size=7)
    assert all(each.passes for each in found), found
    assert max(each.outputs for each in found) > 1e-5, "nothing was rounded"


@pytest.mark.parametrize(
    ("data_type", "exchange_dtype"), [("fp16", "fp32"), ("fp32", "fp16"), ("fp32", "bf16"), ("fp32", "int8")]
)
def test_half_precision_stays_close(data_type, exchange_dtype):
    run_ranks(4, half_precision, data_type, exchange_dtype, local=2)
