"""Bytes and collectives, as the metering back end counts them, against the targets and the cost model."""

import random
from dataclasses import replace

import numpy as np
import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from coshard import Replicate, Shard
from coshard.cost.loads import Load
from coshard_torch import comm
from tests.support.layouts import layout, plan_of, random_plan
from tests.support.ranks import run_ranks
from tests.support.steps import counted, stepper

EVERYONE, HOSTS = range(8), [[0, 1, 2, 3], [4, 5, 6, 7]]


def predicted_within_5_percent(table, layouts, batch_size, local=None, mask=1):
    described = {"name": "t", "num_embeddings": 10**6, "embedding_dim": 128} | table
    plans = [plan_of([described], [each], 8, local, batch_size=batch_size) for each in layouts]
    totals = [(sent * mask).sum() for sent, _ in counted(plans, local)]
    assert [(plan.traffic() * mask).sum() for plan in plans] == pytest.approx(totals, rel=0.05)
    print(f"counted {totals}, predicted {[round((plan.traffic() * mask).sum()) for plan in plans]}")
    return totals


def test_one_hot_row_splits_move_at_most_a_fifth():
    dense, sparse = predicted_within_5_percent(
        {}, [layout(EVERYONE, Shard(0), exchange=e) for e in ("dense", "sparse")], 1024
    )
    assert sparse <= dense / 5


def test_zipf_sequences_move_at_most_045_once_deduplicated():
    table = {"pooling": "sequence", "pooling_factors": [32], "access": {"zipf": 1.1}}
    layouts = [layout(EVERYONE, Shard(0, split_factor=10**6), exchange=e) for e in ("dense", "unique")]
    every_id, distinct = predicted_within_5_percent(table, layouts, 256)
    assert distinct <= 0.45 * every_id


def test_co_sharding_moves_at_most_a_third_between_hosts():
    layouts = [layout(EVERYONE, Shard(0)), layout(HOSTS, Shard(0, 0), Shard(0, 1), reduction="host")]
    between_hosts = 1 - np.kron(np.eye(2), np.ones((4, 4)))
    flat, co_sharded = predicted_within_5_percent({"pooling_factors": [100]}, layouts, 256, 4, between_hosts)
    assert co_sharded <= flat / 3


@pytest.mark.parametrize("exchange_dtype", ["fp32", "bf16", "fp8/fp32"])
def test_where_nothing_is_random_the_prediction_is_exact(exchange_dtype):
    """Ids of one, two and four bytes, weights, column bands, and replicas on all ranks and on some."""
    shapes = [(200, {}), (30_000, {"weighted": True}), (70_000, {}), (64, {}), (64, {"optimizer": "adam"})]
    tables = [
        {"name": f"t{n}", "num_embeddings": rows, "embedding_dim": 8, "pooling_factors": [3]} | more
        for n, (rows, more) in enumerate(shapes)
    ]
    layouts = [
        layout([0]),
        layout([1]),
        layout([2, 3], Shard(1)),
        layout(range(4), Replicate()),
        layout([0, 3], Replicate()),
    ]
    plan = plan_of(tables, layouts, 4, 2, batch_size=50, exchange_dtype=exchange_dtype)
    ((sent, collectives),) = counted([plan], local=2)
    assert sent.tolist() == plan.traffic().tolist()
    assert collectives == plan.estimate.collectives


def test_random_plans_send_what_is_predicted_and_what_their_time_is_priced_on():
    plans = [random_plan(random.Random(seed), 4, 2, tables=6, batch_size=300) for seed in range(8)]
    for plan, (sent, collectives) in zip(plans, counted(plans, local=2), strict=True):
        assert sent.sum() == pytest.approx(plan.traffic().sum(), rel=0.05)
        assert collectives == plan.estimate.collectives
        unit_links = replace(
            plan, machine=plan.machine.model_copy(update={"intra_host_bw": 1, "inter_host_bw": 1})
        )
        loads = unit_links.estimate.cost.sum(axis=1)
        both_ways = [Load.RELAY, Load.VECTORS_NEAR, Load.VECTORS_FAR, Load.COPIES_NEAR, Load.COPIES_FAR]
        priced = loads[[Load.IDS_NEAR, Load.IDS_FAR, Load.ALL_REDUCE]].sum() + 2 * loads[both_ways].sum()
        assert priced == pytest.approx(sent.sum(), rel=0.08)


def test_the_meter_counts_stock_sharders_alike():
    tables = [{"name": "t", "num_embeddings": 10**5, "embedding_dim": 16}]
    ours, stock = (
        plan_of(tables, [layout([0])], 2, target=target, batch_size=100) for target in ("coshard", "torchrec")
    )
    (our_bytes, _), (stock_bytes, _) = counted([ours, stock])
    vectors = 100 * 16 * 4
    assert stock_bytes[1, 0] == pytest.approx(vectors + 100 * (8 + 8), abs=50)
    assert our_bytes[1, 0] == pytest.approx(vectors + 100 * (4 + 1), abs=50)


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def work_of_a_step(group, tables):
    ways = [
        layout([0]),
        layout(range(4), Replicate()),
        layout([1, 2], Replicate()),
        layout(range(4), Shard(0), exchange="sparse"),
        layout([3, 1], Shard(1), exchange="unique"),
        layout([[0, 1], [2, 3]], Shard(0, 0), Shard(0, 1), reduction="host"),
    ]
    described = [{"name": f"t{n}", "num_embeddings": 20, "embedding_dim": 8} for n in range(tables)]
    step = stepper(plan_of(described, [ways[n % len(ways)] for n in range(tables)], 4, 2), group)
    step()
    with comm.metering() as traffic, Operations() as operations:
        step()
    return traffic.calls.total(), operations.count


def test_a_steps_collectives_and_operations_do_not_grow_with_its_tables():
    (few_calls, few), (many_calls, many) = (
        run_ranks(4, work_of_a_step, n, local=2, metered=True)[1] for n in (60, 600)
    )
    assert few_calls == many_calls == 9
    assert many <= 1.1 * few
