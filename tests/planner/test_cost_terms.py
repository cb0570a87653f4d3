"""Each term of Coshard's formulas alone, against its closed form, so that none can be lost unnoticed."""

from dataclasses import replace
from typing import get_args

import pytest

from coshard import HardwareProfile, Mesh, Replicate, Shard
from coshard.cost.loads import Load
from coshard.placement.layout import Layout, Region
from coshard.topology.hardware import Rates
from coshard.workload.optimizers import TimedOptimizer
from tests.support.layouts import layout, machine, plan_of

# The table is small enough for each rank's batch to read every row.
BAGS, ROWS, ROW_BYTES = 1024, 500, 512
IDS, WEIGHTS, VECTORS = 10 * BAGS, ROWS * ROW_BYTES, BAGS * ROW_BYTES
NEAR, FAR, FETCH = 1e8, 1e7, 1e6
TABLE = {"name": "t", "num_embeddings": ROWS, "embedding_dim": 128, "pooling_factors": [10]}
DYNAMIC = TABLE | {"num_embeddings": 64_000_000, "dynamic": {"new_ids": 0.1, "admit_probability": 0.5}}
WHOLE, UNIQUE = layout([0]), layout([0], exchange="unique")
BY_ROWS, COPIES = layout(range(4), Shard(0)), layout(range(4), Replicate())
RELAYED = layout([[0, 1], [2, 3]], Shard(0, 0), Shard(0, 1), reduction="host")
CACHED, UNCACHED = (Layout((Region(Mesh([0]), host_cache=share),)) for share in (0.25, 0.0))


def loads(chosen, ones=(), table=TABLE, topology=None, rates=None, **settings):
    """Of rank 0, on 2 hosts of 2. The rates in `ones` are 1, and all others 0."""
    stated = {
        name: dict.fromkeys(get_args(TimedOptimizer), float(name in ones))
        if isinstance(rate, dict)
        else float(name in ones)
        for name, rate in Rates.of_bandwidth(1, 1)
    }
    hardware = HardwareProfile(
        intra_host_bw=NEAR, inter_host_bw=FAR, hbm_to_ddr_mem_bw=FETCH, rates=Rates(**stated | (rates or {}))
    )
    plan = plan_of([table], [chosen], 4, 2, batch_size=BAGS, **settings)
    return replace(plan, machine=machine(4, 2, "cuda", hardware, **topology or {})).estimate.cost[:, 0]


# The holder of a whole table serves 4 batches. It writes its own into its output, so a mean rank assembles
# 3/4.
@pytest.mark.parametrize(
    ("rate", "chosen", "load", "count"),
    [
        ("route_id", WHOLE, Load.ROUTING, IDS),
        ("route_id", WHOLE, Load.UNPACKING, 4 * IDS),
        ("route_bag", BY_ROWS, Load.ROUTING, 4 * BAGS),
        ("split_id", BY_ROWS, Load.ROUTING, IDS),
        ("split_id", layout([[0, 1], [2, 3]], Shard(0), Shard(1)), Load.ROUTING, IDS),
        ("unique_id", UNIQUE, Load.ROUTING, IDS),
        ("gather_byte", WHOLE, Load.STAGING, 2 * 4 * VECTORS),
        ("gather_byte", COPIES, Load.STAGING, 0),
        ("lookup_id", WHOLE, Load.LOOKUP, 4 * IDS),
        ("lookup_byte", WHOLE, Load.LOOKUP, 4 * IDS * ROW_BYTES),
        ("miss_byte", WHOLE, Load.LOOKUP, 4 * IDS * ROW_BYTES),
        ("write_byte", WHOLE, Load.LOOKUP, 4 * VECTORS),
        ("gather_vector", WHOLE, Load.ASSEMBLY, 2 * 0.75 * BAGS),
        ("gather_vector", UNIQUE, Load.ASSEMBLY, 2 * IDS),
        ("gather_byte", WHOLE, Load.ASSEMBLY, 2 * 0.75 * VECTORS),
        ("gather_byte", UNIQUE, Load.ASSEMBLY, 2 * VECTORS),
        ("gather_byte", RELAYED, Load.ASSEMBLY, 2 * (4 + 2) * VECTORS),
        ("pool_byte", UNIQUE, Load.ASSEMBLY, 2 * IDS * ROW_BYTES),
        ("copy_byte", UNIQUE, Load.ASSEMBLY, 2 * WEIGHTS),
        ("gradient_byte", WHOLE, Load.UPDATE, 4 * VECTORS),
        ("update_id", WHOLE, Load.UPDATE, 4 * IDS),
        ("update_byte", WHOLE, Load.UPDATE, 4 * IDS * ROW_BYTES),
        ("row_update", WHOLE, Load.UPDATE, ROWS),
        ("row_byte", WHOLE, Load.UPDATE, WEIGHTS),
        ("replica_id", COPIES, Load.UPDATE, IDS),
        ("replica_byte", COPIES, Load.UPDATE, IDS * ROW_BYTES),
        ("dense_byte", COPIES, Load.UPDATE, 2 * WEIGHTS),
        ("host_read_share", UNCACHED, Load.LOOKUP, (4 * IDS * ROW_BYTES - WEIGHTS) / FETCH),
    ],
)
def test_what_each_rate_is_paid_for(rate, chosen, load, count):
    assert loads(chosen, [rate])[load] - loads(chosen)[load] == pytest.approx(count, rel=1e-6)


@pytest.mark.parametrize(
    ("chosen", "settings", "load", "expected"),
    [
        (WHOLE, {}, Load.IDS_FAR, 2 * (2 * IDS + BAGS + 24) / FAR),
        (layout([0, 1], Replicate()), {}, Load.COPIES_NEAR, WEIGHTS / 2 / NEAR),
        (layout([0, 2], Replicate()), {}, Load.COPIES_FAR, WEIGHTS / 2 / FAR),
        (CACHED, {}, Load.CACHE_FILL, 0.75 * WEIGHTS / FETCH),
        (CACHED, {"rates": {"cache_row": 1e-5}}, Load.CACHE_FILL, 0.75 * WEIGHTS / FETCH + ROWS * 1e-5),
        (CACHED, {"ones": ["cache_row"]}, Load.CACHE_FILL, WEIGHTS / FETCH),
        (CACHED, {"optimizer": "adam"}, Load.UPDATE, 2 * WEIGHTS / FETCH),
        (CACHED, {"optimizer": "adam"}, Load.STATE, 0),
        (UNCACHED, {}, Load.LOOKUP, WEIGHTS / FETCH),
        (UNCACHED, {}, Load.UPDATE, WEIGHTS / FETCH),
        (WHOLE, {"optimizer": "adagrad", "table": TABLE | {"growth": 0.5}}, Load.GROWTH, WEIGHTS),
        (CACHED, {"table": TABLE | {"growth": 0.5}}, Load.HOST, 1.5 * WEIGHTS),
        (WHOLE, {"ones": ["miss_byte"], "rates": {"cache_bytes": WEIGHTS}}, Load.LOOKUP, 2 * IDS * ROW_BYTES),
        (WHOLE, {"ones": ["lookup_byte"], "table": TABLE | {"embedding_dim": 4}}, Load.LOOKUP, 4 * IDS * 32),
        (WHOLE, {"ones": ["lookup_byte"], "table": TABLE | {"embedding_dim": 16}}, Load.LOOKUP, 4 * IDS * 64),
    ],
)
def test_links_and_host_memory(chosen, settings, load, expected):
    assert loads(chosen, **settings)[load] == pytest.approx(expected, rel=1e-6)


ASKING, HOLDING, SORTING = 8 * (IDS + BAGS), 8 * (IDS + BAGS), 24 * IDS
# fbgemm writes the vectors of all four ranks into a matrix of its own.
STAGED = 4 * VECTORS


@pytest.mark.parametrize(
    ("chosen", "pipeline", "expected"),
    [
        # The output and what is received, and the vectors for three other ranks.
        (WHOLE, "none", ASKING + 2 * VECTORS + 4 * (HOLDING + SORTING) + 3 * VECTORS + STAGED),
        (CACHED, "prefetch", 3 * (ASKING + 4 * HOLDING) + 4 * SORTING + 5 * VECTORS + 4 * IDS * 56 + STAGED),
        # The output alone, and the gradient and its sum.
        (COPIES, "none", ASKING + HOLDING + SORTING + VECTORS + 2 * WEIGHTS),
        # The output, a sum from each host, three other ranks' vectors, and a relay's sum and its gradient.
        (
            RELAYED,
            "none",
            24 * IDS + 32 * BAGS + 8 * IDS + 32 * BAGS + SORTING + (1 + 2 + 3 + 2) * VECTORS + STAGED,
        ),
    ],
)
def test_buffers(chosen, pipeline, expected):
    assert loads(chosen, pipeline=pipeline)[Load.BUFFERS] == pytest.approx(expected, rel=1e-6)


def test_only_tables_in_fbgemm_under_our_sharders_are_staged():
    for settings in ({"table": DYNAMIC}, {"table": TABLE | {"embedding_dim": 7}}, {"target": "torchrec"}):
        assert loads(WHOLE, ["gather_byte"], **settings)[Load.STAGING] == 0


def test_a_device_sorts_all_of_a_dynamic_tables_ids_twice():
    known = {"insert_id": 0, "probe_id": 0, "insert_byte": 0}
    all_known = DYNAMIC | {"dynamic": {"new_ids": 0}}
    assert loads(WHOLE, ["split_id"], all_known, rates=known)[Load.INSERTIONS] == pytest.approx(2 * 4 * IDS)


def test_the_topologys_multipliers():
    weighted = {
        "table": TABLE | {"weighted": True},
        "topology": {"weighted_feature_bwd_compute_multiplier": 3},
    }
    assert loads(WHOLE, ["update_id"], **weighted)[Load.UPDATE] == pytest.approx(3 * 4 * IDS)
    uneven = Layout((Region(Mesh([0]), rows=range(100)), Region(Mesh([1]), rows=range(100, ROWS))))
    found = loads(uneven, ["lookup_id"], topology={"uneven_sharding_perf_multiplier": 3})
    assert found[Load.LOOKUP] == pytest.approx(3 * 4 * IDS / 5)


def test_the_ids_weights_travel_with_them_and_adams_copies_say_which_rows_were_read():
    weighted = loads(WHOLE, table=TABLE | {"weighted": True}) - loads(WHOLE)
    assert weighted[Load.IDS_NEAR] == pytest.approx(4 * IDS / NEAR)
    adam, sgd = (loads(COPIES, optimizer=name)[Load.ALL_REDUCE] for name in ("adam", "sgd"))
    assert adam / sgd == pytest.approx(129 / 128)


def test_a_header_costs_a_latency_and_a_store_a_call():
    def phases(**figures):
        plan = plan_of([TABLE], [WHOLE], 2, batch_size=BAGS)
        return replace(
            plan, machine=machine(2, hardware=HardwareProfile(**figures))
        ).estimate.timeline.lengths

    assert phases(latency=1.0)["ids_exchange"] - phases(latency=0.5)["ids_exchange"] == pytest.approx(2 * 0.5)
    assert phases(rates=Rates.of_bandwidth(1, 1).model_copy(update={"step": 2, "stack": 3}))["overhead"] == 5


@pytest.mark.parametrize(
    ("chosen", "settings", "expected"),
    [
        (WHOLE, {}, {"routing": 1, "lookup": 1, "assembly": 1, "update": 1 + 10}),
        (UNIQUE, {}, {"routing": 1 + 10, "lookup": 1, "assembly": 1, "update": 1 + 10}),
        (COPIES, {}, {"routing": 1, "lookup": 1, "update": 1}),
        (WHOLE, {"inference": True}, {"routing": 1, "lookup": 1, "assembly": 1}),
        (WHOLE, {"target": "torchrec"}, {"routing": 1, "lookup": 1, "assembly": 1, "update": 1 + 10}),
    ],
)
def test_each_phase_has_its_own_fixed_costs_once_for_all_tables(chosen, settings, expected):
    def phases(**fixed):
        hardware = HardwareProfile(rates=Rates.of_bandwidth(1e9, 2).model_copy(update=fixed))
        plan = plan_of([TABLE, TABLE | {"name": "u"}], [chosen] * 2, 4, batch_size=BAGS, **settings)
        return replace(plan, machine=machine(4, None, "cuda", hardware)).estimate.timeline.phases

    free = phases()
    added = {name: ms - free[name] for name, ms in phases(kernel_call=1, sort_call=10).items()}
    assert added == pytest.approx(dict.fromkeys(free, 0) | expected)


def test_a_relay_is_told_each_readers_batch_size():
    plan = plan_of(
        [TABLE | {"pooling_factors": [0, 0]}], [layout([0], reduction="host")], 4, 2, batch_size=BAGS
    )
    sent = plan.traffic()
    assert sent[3, 1] - sent[1, 3] == 2 * 24


def test_stock_sharders_sum_within_a_host_before_they_cross():
    plan = plan_of([TABLE], [layout([0, 1], Shard(0), reduction="host")], 4, 2, "torchrec", batch_size=BAGS)
    links = machine(4, 2, "cuda", intra_host_bw=NEAR, inter_host_bw=FAR)
    found = replace(plan, machine=links).estimate.cost[Load.VECTORS_NEAR, 0]
    assert found == pytest.approx(4 * VECTORS * (1 / NEAR + 1 / 2 / FAR))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(
    ("target", "kind", "expected"),
    [
        ("torchrec", "table_wise", {"forward_exchange": 2, "backward_exchange": 4}),
        ("coshard", "table_wise", {"forward_exchange": 3, "backward_exchange": 3}),
        ("torchrec", "data_parallel", {"all_reduce": 6}),
    ],
)
def test_a_sharders_own_estimates_are_taken_as_they_are(device, target, kind, expected):
    times = {"lookup_ms": 1, "forward_ms": 2, "backward_ms": 4, "update_ms": 8, "prefetch_ms": 16}
    shard = {"rows": ROWS, "columns": 128, "hbm_bytes": 100, "ddr_bytes": 20, **times}
    option = {"sharding_type": kind, "compute_kernel": "own", "partition_by": "device", "shards": [shard]}
    plan = plan_of([TABLE | {"options": [option]}], [replace(WHOLE, option=0)], 2, None, target, device)
    phases = {name: ms for name, ms in plan.estimate.timeline.phases.items() if ms}
    assert phases == pytest.approx({"lookup": 17, "update": 8, **expected})
    assert plan.estimate.loads[0, 1:].tolist() == ([100, 20] if device == "cuda" else [120, 0])
    piped = replace(plan, workload=plan.workload.replace(pipeline="prefetch"))
    assert piped.estimate.timeline.phases["prefetch"] == 16


@pytest.mark.parametrize(
    ("rate", "load", "count"),
    [
        ("probe_id", Load.PROBES, 4 * IDS),
        ("insert_id", Load.INSERTIONS, 4 * IDS * 0.05),
        ("insert_byte", Load.INSERTIONS, 4 * IDS * 0.05 * ROW_BYTES),
    ],
)
def test_each_rate_of_the_map_prices_its_own_count(rate, load, count):
    assert loads(layout([0]), [rate], DYNAMIC, optimizer="sgd")[load] == pytest.approx(count)


def test_every_band_of_columns_has_a_whole_map_and_rows_share_one():
    maps = [loads(layout(range(4), Shard(dim)), table=DYNAMIC)[Load.ID_MAP] for dim in (1, 0)]
    assert maps == [15 * (64_000_000 + 64), 15 * (64_000_000 / 4 + 64)]


def test_raw_ids_travel_in_eight_bytes():
    fixed, dynamic = (
        plan_of([TABLE | {"dynamic": each}], [layout([0])], 2, batch_size=BAGS).traffic()[1, 0]
        for each in (False, True)
    )
    assert dynamic - fixed == (8 - 2) * IDS
