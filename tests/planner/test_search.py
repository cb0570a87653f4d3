"""The search and its certificate against brute force, on small random problems."""

import random
from itertools import combinations_with_replacement, product

import numpy as np
import pytest
from coshard.plan.planner import draft, make_space, search
from coshard.search.level import level_memory

from coshard import Workload
from coshard.search.problem import Choice, Option, Piece, Problem
from coshard.search.relaxation import Relaxation
from coshard.search.solve import solve
from tests.support.layouts import machine


def random_problem(rng):
    world = rng.choice([2, 3, 4])
    bins = {span: np.arange(world).reshape(-1, span) for span in range(1, world + 1) if world % span == 0}

    def option(ms, size):
        span, count, spills = rng.choice(list(bins)), rng.choice([1, 1, 2]), rng.random() < 0.3
        share = 1 / span / count
        load = [
            [
                ms * share * rng.uniform(1, 1.6) * (1 + 3 * spills),
                size * share * (not spills),
                size * share * spills,
            ]
            for _ in range(span)
        ]
        return Option((Piece(np.array(load), bins[span]),) * count)

    items = [(rng.uniform(0.1, 3), rng.uniform(1, 100)) for _ in range(rng.randint(1, 4))]
    menus = [tuple(option(*item) for _ in range(rng.randint(1, 3))) for item in items]
    room = sum(size for _, size in items) / world
    return Problem(
        menus, np.array([[room * rng.uniform(0.7, 1.8), room * rng.uniform(0.2, 1)] for _ in range(world)])
    )


def brute_force(problem):
    """The least step time of all plans that fit."""
    loads = np.zeros((1, problem.world_size, 3))
    for menu in problem.menus:
        ways = []
        for option in menu:
            for bins in product(
                *(combinations_with_replacement(range(len(p.bins)), n) for p, n in option.counted.items())
            ):
                ways.append(np.zeros((problem.world_size, 3)))
                for piece, indices in zip(option.counted, bins, strict=True):
                    for index in indices:
                        ways[-1][piece.bins[index]] += piece.load
        loads = (loads[:, None] + np.array(ways)[None]).reshape(-1, problem.world_size, 3)
        loads = loads[(loads[..., 1:] <= problem.capacity).all(axis=(1, 2))]
    return loads[..., 0].max(axis=1).min(initial=np.inf)


@pytest.mark.parametrize("seed", range(60))
def test_the_bound_is_valid_and_the_plan_optimal(seed):
    problem = random_problem(random.Random(seed))
    best, solution = brute_force(problem), solve(problem)
    assert Relaxation(problem).bound().ms <= best * (1 + 1e-9)
    assert solution.fits == np.isfinite(best) == np.isfinite(solution.bound_ms)
    if solution.fits:
        assert solution.bound_ms <= best * (1 + 1e-6)
        assert problem.score(solution.choices) == (0, pytest.approx(best, rel=1e-5))


@pytest.mark.parametrize("target", ["coshard", "torchrec"])
@pytest.mark.parametrize("seed", range(8))
def test_a_plans_certificate_holds_for_real_tables(seed, target):
    rng = random.Random(seed)
    tables = [
        {
            "name": f"t{n}",
            "num_embeddings": rng.choice([50, 10**5, 10**7]),
            "embedding_dim": 8,
            "pooling_factors": [rng.choice([1, 20])],
        }
        for n in range(3)
    ]
    blank = draft(
        Workload(batch_size=4096, tables=tables), machine(rng.choice([2, 3]), device="cuda"), target
    )
    best, plan = brute_force(make_space(blank).problem), search(blank)
    assert plan.lower_bound_ms <= best * (1 + 1e-5)
    assert plan.step_ms == pytest.approx(best, rel=1e-4)
    assert plan.gap == pytest.approx(plan.step_ms / plan.lower_bound_ms - 1)


def whole_pieces(loads, capacity):
    anywhere = np.arange(len(capacity))[:, None]
    menus = [(Option((Piece(np.array([load], dtype=float), anywhere),)),) for load in loads]
    return Problem(menus, np.array(capacity, dtype=float))


def test_equally_quick_pieces_are_swapped_to_level_memory():
    problem = whole_pieces([[1, 40, 0], [1, 40, 0], [1, 10, 0], [1, 10, 0]], [[100, 0]] * 2)
    lopsided = [Choice(0, (rank,)) for rank in (0, 0, 1, 1)]
    assert problem.loads(level_memory(problem, lopsided, 2)).tolist() == [[2, 50, 0]] * 2


@pytest.mark.parametrize("seed", range(20))
def test_levelling_keeps_to_the_time_and_to_every_capacity(seed):
    rng = np.random.default_rng(seed)
    start = [Choice(0, (int(rank),)) for rank in rng.integers(0, 4, 30)]
    pieces = rng.uniform(1, [2, 100, 100], (30, 3))
    before = whole_pieces(pieces, [[0, 0]] * 4).loads(start)
    problem = whole_pieces(pieces, before[:, 1:] * rng.uniform(1, [3, 1.2], (4, 2)) + 1)
    after = problem.loads(level_memory(problem, start, before[:, 0].max()))
    assert after[:, 0].max() <= before[:, 0].max() * (1 + 1e-12)
    assert problem.overflow(after) == 0
    assert (after[:, 1] / problem.capacity[:, 0]).max() <= (before[:, 1] / problem.capacity[:, 0]).max()
