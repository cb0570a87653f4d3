"""The search and its bound against brute force, on small problems. The bound is read before any clamping."""

import random
from itertools import product

import numpy as np
import pytest

from coshard import HardwareProfile, Workload
from coshard.cost.network import Curve
from coshard.planning.attempt import draft
from coshard.planning.space import Space
from coshard.search.bound import Tree
from coshard.search.problem import Choices
from coshard.search.relaxation import Relaxation, line_under
from coshard.search.simplify import SLACK
from coshard.search.solve import solve
from tests.support.layouts import machine


def small_problem(seed):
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
    devices = machine(world, local, "cuda", hardware, hbm_cap=room)
    return Space.of(draft(workload, devices, rng.choice(["coshard", "torchrec"]))).problem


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


@pytest.mark.parametrize("seed", range(30))
def test_the_bound_holds_and_the_plan_is_the_best(seed):
    problem = small_problem(seed)
    best, solution = brute_force(problem), solve(problem)
    tree = Tree(problem, Relaxation(problem), with_host=True)
    tree.grow(np.inf)
    assert solution.fits == np.isfinite(best)
    assert max(solution.bound_ms, tree.quickest.ms) <= best * (1 + 1e-5)
    if solution.fits:
        assert solution.bound_ms >= 0.85 * best
        assert best * (1 - 1e-6) <= solution.quickest_ms <= best * 1.005
        assert solution.step_ms <= solution.quickest_ms * (1 + SLACK)


@pytest.mark.parametrize("seed", range(20))
def test_the_line_that_stands_for_a_curve_is_nowhere_above_it(seed):
    rng = np.random.default_rng(seed)
    curve = Curve((0.0, *np.cumsum(rng.random(5))), tuple(np.cumsum(rng.random(6) * 2)))
    low, high = [(0, np.inf), (0, 1.5), (0.7, 2), (1, np.inf)][seed % 4]
    intercept, slope = line_under(curve, low, high)
    loads = np.linspace(low, min(high, 9), 200)
    assert (intercept + slope * loads <= curve(loads) + 1e-9).all()
    assert np.min(curve(loads) - intercept - slope * loads) < 0.1 or not intercept
