"""The cost model against closed forms. tests/sharders/test_traffic.py sets it against counted bytes."""

import random
from dataclasses import replace

import numpy as np
import pytest

from coshard import HardwareProfile, Replicate, Shard
from coshard.calibration.fit import fit_link, fit_rates, modelled_timing
from coshard.calibration.probes import probes
from coshard.cost.loads import Load
from coshard.placement.layout import Layout, Region
from coshard.placement.mesh import Mesh
from coshard.placement.rule import Cut
from coshard.topology.hardware import Rates
from coshard.workload.access import Access, spread
from tests.support.layouts import layout, machine, plan_of, random_plan

BATCH, ROWS, DIM, POOLING = 1024, 10**6, 128, 10
TABLE = {"name": "t", "num_embeddings": ROWS, "embedding_dim": DIM, "pooling_factors": [POOLING]}
VECTORS = BATCH * DIM * 4


def cost(chosen, world_size=8, local=None, hardware=None, table=TABLE, **settings):
    plan = plan_of([table], [chosen], world_size, local, batch_size=BATCH, **settings)
    links = hardware or HardwareProfile(intra_host_bw=1e8, inter_host_bw=1e7, hbm_mem_bw=1e9)
    return replace(plan, machine=machine(world_size, local, "cuda", links)).estimate.cost


def test_a_whole_table_costs_its_holder_every_ranks_lookups():
    found = cost(layout([3]))
    assert found[Load.LOOKUP, 3] == pytest.approx(8 * (BATCH * POOLING * (8 + 4 * DIM) + VECTORS) / 1e9)
    assert found[Load.VECTORS_NEAR, 3] == pytest.approx(7 * VECTORS / 1e8)
    assert found[Load.IDS_NEAR, 3] == pytest.approx(7 * (BATCH * (4 * POOLING + 1) + 24) / 1e8)
    assert not found[[Load.LOOKUP, Load.VECTORS_NEAR, Load.WEIGHTS], :3].any()


def test_links_between_hosts_are_charged_apart():
    assert cost(layout([0]), local=4)[[Load.VECTORS_NEAR, Load.VECTORS_FAR], 0] == pytest.approx(
        [VECTORS * 3 / 1e8, VECTORS * 4 / 1e7]
    )


@pytest.mark.parametrize("world_size", [2, 4, 8])
def test_a_full_mesh_gains_a_link_with_every_peer(world_size):
    mesh = HardwareProfile(links="full_mesh", intra_host_bw=28e6)
    assert cost(layout([0]), world_size, hardware=mesh)[Load.VECTORS_NEAR, 0] == pytest.approx(VECTORS / 28e6)


@pytest.mark.parametrize(("local", "bandwidth"), [(8, 1e8), (4, 4e7), (1, 1e7)])
def test_replicas_pay_the_ring_formula(local, bandwidth):
    found = cost(layout(range(8), Replicate()), local=local)
    assert found[Load.ALL_REDUCE] == pytest.approx(2 * 7 / 8 * ROWS * DIM * 4 / bandwidth)
    assert not found[[Load.IDS_NEAR, Load.VECTORS_NEAR]].any()


def test_co_sharding_crosses_hosts_once_for_each_host():
    found = cost(layout([[0, 1, 2, 3], [4, 5, 6, 7]], Shard(0, 0), Shard(0, 1), reduction="host"), local=4)
    assert found[Load.RELAY] == pytest.approx(VECTORS * 6 / 1e8)
    assert found[Load.VECTORS_FAR] == pytest.approx(VECTORS / 1e7)


def test_on_one_host_co_sharding_costs_what_row_wise_does():
    assert cost(layout([[0, 1], [2, 3]], Shard(0, 0), Shard(0, 1)), 4) == pytest.approx(
        cost(layout(range(4), Shard(0)), 4)
    )


def test_a_sparse_exchange_returns_only_the_bags_that_are_hit():
    found = cost(layout(range(8), Shard(0), exchange="sparse"))
    assert found[Load.VECTORS_NEAR] == pytest.approx(7 * VECTORS * (1 - (7 / 8) ** POOLING) / 1e8)


@pytest.mark.parametrize(
    ("optimizer", "data_type", "row_bytes"),
    [
        ("sgd", "fp32", 4 * DIM),
        ("adagrad", "fp32", 8 * DIM),
        ("rowwise_adagrad", "fp16", 2 * DIM + 4),
        ("adam", "fp16", 10 * DIM),
    ],
)
def test_optimizer_state_is_fp32_whatever_the_weights(optimizer, data_type, row_bytes):
    found = cost(layout([0]), table=TABLE | {"data_type": data_type}, optimizer=optimizer)
    assert found[Load.WEIGHTS, 0] + found[Load.STATE, 0] == ROWS * row_bytes


def test_a_cached_table_lives_in_host_memory():
    found = cost(Layout((Region(Mesh([0]), host_cache=0.25),)), optimizer="adagrad")[:, 0]
    assert found[Load.HOST] == ROWS * DIM * 8
    assert found[Load.WEIGHTS] == ROWS * (0.25 * (DIM * 4 + 16) + 4)
    assert found[Load.CACHE_FILL] > 5 * cost(layout([0]))[Load.LOOKUP, 0]


@pytest.mark.parametrize("split_factor", [1, 256, 10**6 // 8])
def test_a_row_shard_gets_its_true_share_of_zipf_lookups(split_factor):
    chance = np.arange(1, ROWS + 1) ** -1.1
    holder = np.arange(ROWS) // -(-ROWS // (8 * split_factor)) % 8
    found = spread(Access(zipf=1.1), ROWS, range(ROWS), (Cut(8, split_factor),))
    assert found.share == pytest.approx(np.bincount(holder, chance / chance.sum()), abs=1e-3)
    assert found.distinct(8192).sum() == pytest.approx(
        (1 - (1 - chance / chance.sum()) ** 8192).sum(), rel=1e-2
    )


def test_measured_skew_reaches_the_cost():
    table = TABLE | {"access": {"hottest": [[1, 0.5]], "by_row": [[ROWS - 1, 0.5]]}}
    lookups = cost(layout([0, 1], Shard(0), exchange="sparse"), 2, table=table)[Load.LOOKUP]
    assert lookups[1] / lookups[0] == pytest.approx(2.5, rel=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_costs_are_finite_and_weights_are_counted_once_for_each_holder(seed):
    plan = random_plan(random.Random(seed), 8, 4)
    tiles = [tile for name, table in plan.tables.items() for tile in plan.layouts[name].tiles(table.shape)]
    assert np.isfinite(plan.estimate.cost).all()
    assert plan.estimate.cost.min() >= 0
    assert plan.estimate.cost[Load.WEIGHTS].sum() == sum(
        4 * t.height * len(t.columns) * len(t.holders) for t in tiles
    )


def test_a_fit_recovers_rates_that_predict_unseen_steps():
    fixed = {"step": 0.7, "kernel_call": 0.2, "sort_call": 0.5}
    truth = machine(2, hardware=HardwareProfile(rates=Rates.of_bandwidth(5e6, 3).model_copy(update=fixed)))
    plans = [plan for plan, _ in zip(probes(truth, 1), range(60), strict=False)]
    fit = fit_rates([(plan, modelled_timing(plan)) for plan in plans[:48]])
    fitted = machine(2, hardware=HardwareProfile(rates=fit.rates))
    assert fit.errors.max() < 1e-3
    assert (fit.rates.kernel_call, fit.rates.sort_call) == pytest.approx((0.2, 0.5), rel=0.01)
    assert [replace(plan, machine=fitted).step_ms for plan in plans[48:]] == pytest.approx(
        [p.step_ms for p in plans[48:]], rel=0.02
    )


def test_a_fit_finds_that_links_are_slower_within_a_step():
    def with_links(slower):
        figures = {"intra_host_bw": 1e6 / slower, "latency": 0.1 * slower}
        return machine(2, hardware=HardwareProfile(rates=Rates.of_bandwidth(5e6, 3), **figures))

    plans = [plan for plan, _ in zip(probes(with_links(1), 1), range(40), strict=False)]
    fit = fit_rates([(plan, modelled_timing(replace(plan, machine=with_links(1.5)))) for plan in plans])
    assert fit.link_factor == pytest.approx(1.5, rel=0.01)


def test_a_link_is_fitted_from_its_messages():
    link = fit_link([0, 1e6, 4e6], [0.5, 1.5, 4.5])
    assert (link.latency, link.bandwidth) == (0.5, 1e6)
