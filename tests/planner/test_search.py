"""The search and its bound against brute force, on small problems. The bound is read before any clamping."""

import random
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from coshard import HardwareProfile, Replicate, Workload, make_plan
from coshard.cost.network import Curve
from coshard.planning.attempt import attempt, draft
from coshard.planning.space import Space
from coshard.search.annealer import Annealer
from coshard.search.bound import Tree
from coshard.search.menu import Bins, Menu, PieceLoad
from coshard.search.problem import Choices, Problem
from coshard.search.relaxation import Relaxation, Relaxed, line_under
from coshard.search.simplify import SLACK
from coshard.search.solve import solve
from coshard.topology.files import read_preset
from coshard.topology.machine import Room
from tests.support.layouts import layout, machine
from tests.support.recorded import WORKLOADS


def small_problem(seed, preset=None):
    """Real tables, with memory that is often tight, on one host or two, sometimes behind a pipeline."""
    rng = random.Random(seed)
    world, local = rng.choice([(2, 2), (3, 3), (2, 1), (4, 2)])
    tables = [
        {
            "name": f"t{n}",
            "num_embeddings": rng.choice([50, 10**5, 10**7]),
            "embedding_dim": rng.choice([4, 8]),
            "pooling_factors": [rng.choice([1, 20])],
            "constraints": {"host_cache": [0.2], "exchanges": ["dense", "unique"][: 1 + (world == 2)]},
        }
        for n in range(3 if world == 2 else 2)
    ]
    step = rng.choice([{}, {}, {"dense_ms": 0.05, "pipeline": "sparse_dist"}])
    workload = Workload(batch_size=rng.choice([4096, 65536]), tables=tables, **step)
    size = sum(table.num_embeddings * table.embedding_dim * 4 for table in workload.tables)
    room = int(size / world * rng.choice([0.7, 1.4, 9])) + 2**27
    hardware = rng.choice([None, "h100", HardwareProfile(latency=0.02)])
    devices = machine(world, local, "cuda", preset or hardware, hbm_cap=room)
    target = rng.choice(["coshard", "torchrec"])
    if not step and target == "coshard" and seed % 2:
        workload = workload.replace(dense_ms=0.05, pipeline="overlapped", update="step", micro_batches=4)
    if preset and target == "coshard":
        workload = workload.replace(exchange_dtype=rng.choice(["fp32", "int8/fp32"]))
    return Space.of(draft(workload, devices, target)).problem


def placements(problem, option):
    """`[placement, resource, rank]`."""
    blocks, found = problem.menu.blocks(option), {}
    for bins in product(*(range(len(block.bins.array())) for block in blocks)):
        if not problem.menu.distinct[option] or len(set(bins)) == len(bins):
            loads = np.tile(problem.menu.everywhere[option], (problem.world_size, 1))
            for block, at in zip(blocks, bins, strict=True):
                loads[block.bins.array()[at]] += block.load
            found[loads.tobytes()] = loads.T
    return np.array(list(found.values()))


def brute_force(problem):
    """The least step of all plans that fit."""
    ways = [placements(problem, option) for option in range(len(problem.menu))]
    menus = [range(*problem.first_option[kind : kind + 2]) for kind in problem.kind_of_item]
    best = np.inf
    for options in product(*menus):
        loads = ways[options[0]]
        for option in options[1:]:
            loads = (loads[:, None] + ways[option]).reshape(-1, *loads.shape[1:])
        pooled = loads[:, -1].reshape(len(loads), len(problem.room.host), -1).sum(axis=2)
        fits = (loads[:, -2] <= problem.room.device).all(axis=1) & (pooled <= problem.room.host).all(axis=1)
        for tops in np.unique(loads[fits].max(axis=2)[:, :-2], axis=0):
            best = min(best, problem.timeline(Choices(np.array(options), None), tops).step_ms)
    return best


# The curves of an L40S bend upwards, and a B200 often waits for its host. In the last two cases, the best
# plan has a sharding type that is slower on the devices, and quicker to issue.
@pytest.mark.parametrize(
    ("seed", "preset"),
    [
        *product(range(30), [None]),
        *product(range(30, 36), ["l40s", "b200"]),
        (133, "ascend-910b"),
        (212, "b200"),
    ],
)
def test_the_bound_holds_and_the_plan_is_the_best(seed, preset):
    problem = small_problem(seed, preset)
    best = brute_force(problem)
    solution = solve(problem)
    tree = Tree(problem, Relaxation(problem), with_host=True)
    tree.grow(np.inf)
    assert solution.fits == np.isfinite(best)
    assert max(solution.bound_ms, tree.quickest.ms) <= best * (1 + 1e-5)
    if solution.fits:
        assert solution.bound_ms >= 0.85 * best
        assert best * (1 - 1e-6) <= solution.quickest_ms <= best * 1.005
        assert solution.step_ms <= solution.quickest_ms * (1 + SLACK)


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        pytest.param("taobao", "v100-32gb", id="a quicker plan would keep the devices waiting for the host"),
        pytest.param("criteo_kaggle", "l40s", id="a collective's curve bends upwards"),
        pytest.param("hugectr_7", "h100", id="the relaxation's pieces are too large to pack"),
    ],
)
def test_the_gap_is_narrow(name, preset):
    assert make_plan(WORKLOADS / f"{name}.json", preset).gap < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["h100", "ascend-910b", "mi300x"])
@pytest.mark.parametrize("name", ["ads_120", "criteo_terabyte", "mlperf_dcnv2", "nvidia_tiny", "sequences"])
def test_the_gap_on_one_host_is_at_most_15_percent(name, preset):
    found = attempt(
        draft(Workload.load(WORKLOADS / f"{name}.json"), read_preset(preset).machine(), "coshard")
    )
    assert found.fits == (name != "ads_120" or preset == "mi300x")
    assert not found.fits or found.plan.gap <= 0.15


def test_a_snug_packing_leaves_whole_ranks_for_large_pieces():
    """A pod's pieces are placed first. Spread out, they would leave no rank with room for a whole table."""
    clock = small_problem(0).clock
    ranks = range(4)

    def item(ms, span):
        load = np.zeros((span, clock.width))
        load[:, 0] = ms
        return Menu.of_option([PieceLoad(load, Bins(ranks, span))], np.zeros(clock.width))

    problem = Problem([item(1, 2), item(1, 2), item(2, 1), item(2, 1)], Room(np.ones(4), np.ones(1)), clock)
    annealer = Annealer(problem, Relaxed.unguided(problem, 2))
    aims = np.full(clock.width - 1, 2.0)
    tops = [annealer.pack(np.arange(4), aims, snug).timeline.lengths["routing"] for snug in (False, True)]
    assert tops == [3, 2]


@pytest.mark.parametrize("seed", range(20))
def test_the_line_that_stands_for_a_curve_is_nowhere_above_it(seed):
    rng = np.random.default_rng(seed)
    curve = Curve((0.0, *np.cumsum(rng.random(5))), tuple(np.cumsum(rng.random(6) * 2)))
    low, high = [(0, np.inf), (0, 1.5), (0.7, 2), (1, np.inf)][seed % 4]
    intercept, slope = line_under(curve, low, high)
    loads = np.linspace(low, min(high, 9), 200)
    assert (intercept + slope * loads <= curve(loads) + 1e-9).all()
    assert np.min(curve(loads) - intercept - slope * loads) < 0.1 or not intercept


@pytest.mark.parametrize("preset", ["h100", "ascend-910b"])
@pytest.mark.parametrize(("batch_size", "dense_ms"), [(1, 0), (64, 3), (1, 5000)])
def test_tiny_tables_beside_a_long_step_stay_on_the_devices_within_a_true_bound(preset, batch_size, dense_ms):
    tables = [{"name": f"t{n}", "num_embeddings": 10_000, "embedding_dim": 16} for n in range(4)]
    plan = make_plan(Workload(batch_size=batch_size, dense_ms=dense_ms, tables=tables), preset)
    copies = replace(plan, layouts=dict.fromkeys(plan.layouts, layout(range(8), Replicate())))
    assert plan.lower_bound_ms <= copies.step_ms * (1 + 1e-6)
    assert plan.step_ms <= copies.step_ms * 1.01
    assert all(region.host_cache is None for each in plan.layouts.values() for region in each.regions)
