"""The presets' prices of lookups and updates, against fbgemm's published times and against common sense."""

import random
from dataclasses import replace

import numpy as np
import pytest

from coshard import HardwareProfile, Mesh, Topology, make_plan
from coshard.placement.layout import Layout, Region
from scripts.benchmarks.fbgemm_timings import SOURCES, WIDTH_SWEEP
from tests.support.layouts import machine, plan_of


def priced(timed):
    plan = make_plan(timed.workload(), Topology(1, "cuda", hbm_cap=2**40), hardware=timed.preset)
    return plan.estimate.timeline.phases


def in_host_memory(table, cache, batch_size, preset="h100", **settings):
    plan = plan_of(
        [table], [Layout((Region(Mesh([0]), host_cache=cache),))], 1, batch_size=batch_size, **settings
    )
    return replace(plan, machine=machine(1, None, "cuda", preset)).estimate.timeline.phases


def test_the_presets_meet_fbgemms_published_times():
    """The rates were fitted to these, so this guards the formulas. The benchmark leaves each source out."""
    errors = []
    for timed in (timed for rows in SOURCES.values() for timed in rows):
        phases = priced(timed)
        errors += [abs(phases["lookup"] / timed.lookup_ms - 1), abs(phases["update"] / timed.update_ms - 1)]
    assert np.median(errors) < 0.05
    assert np.quantile(errors, 0.85) < 0.2


def test_times_follow_the_width_as_in_the_published_sweep():
    ratios = np.array([priced(timed)["lookup"] / timed.lookup_ms for timed in WIDTH_SWEEP])
    assert ratios / np.median(ratios) == pytest.approx(1, rel=0.25)


def test_a_lookup_without_a_cache_costs_by_the_id():
    """Both batches read every row."""
    table = {"name": "t", "num_embeddings": 1000, "embedding_dim": 128}
    few, many = (in_host_memory(table, 0.0, ids)["lookup"] for ids in (2**20, 2**22))
    assert many / few == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize("seed", range(40))
def test_a_cache_never_slows_a_table_and_a_larger_one_never_does(seed):
    rng = random.Random(seed)
    table = {
        "name": "t",
        "num_embeddings": int(10 ** rng.uniform(1, 9)),
        "embedding_dim": rng.choice([4, 16, 128, 1024]),
        "pooling_factors": [rng.choice([0.1, 1, 30])],
        "pooling": rng.choice(["sum", "sequence"]),
        "access": rng.choice([None, {"zipf": rng.uniform(0.2, 1.5)}]),
    }
    batch_size = int(10 ** rng.uniform(0, 6))
    preset = rng.choice(["h100", "a100-40gb", "l4", "gb200"])
    settings = rng.choice([{"optimizer": "sgd"}, {"optimizer": "adam"}, {"inference": True}])
    steps = [in_host_memory(table, cache, batch_size, preset, **settings) for cache in (0, 0.01, 0.2, 0.9)]
    for phase in ("lookup", "update"):
        times = np.array([each[phase] for each in steps])
        assert (times[1:] <= times[:-1] * (1 + 1e-9)).all()


def test_fixed_costs_follow_the_clock_and_the_others_the_memory():
    h100 = HardwareProfile.preset("h100")
    slower = HardwareProfile(scaled_from="h100", hbm_mem_bw=h100.hbm_mem_bw / 4, clock_mhz=h100.clock_mhz / 2)
    rates = slower.completed().rates
    factors = {"write_byte": 4, "kernel_call": 2, "sort_call": 2, "host_read_share": 1, "cache_bytes": 1}
    assert {name: getattr(rates, name) / getattr(h100.rates, name) for name in factors} == pytest.approx(
        factors
    )
