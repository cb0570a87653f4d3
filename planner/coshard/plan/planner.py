"""From a workload and a machine to a plan: candidates, costs, search."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from coshard.candidates.menu import Scope
from coshard.candidates.options import Candidates, Keep, Pricer
from coshard.candidates.stock import RECSDK_MOST_TABLES
from coshard.cost.model import CostModel
from coshard.cost.traffic import bags_by_feature
from coshard.errors import InputError
from coshard.placement.layout import Layout
from coshard.placement.mesh import Replicate
from coshard.plan.check import stock_collection_problems
from coshard.plan.estimate import cost_model
from coshard.plan.model import Plan
from coshard.plan.shortfall import no_plan_error
from coshard.schedule.stores import fewest_collectives
from coshard.search.problem import Choice, Problem
from coshard.search.relaxation import Relaxation
from coshard.search.solve import solve
from coshard.topology.machine import Machine
from coshard.workload.model import Table, Target, Workload

# A table below this share of one rank's work, and of its memory, is too small to be worth splitting.
_SMALL = 0.03
# Host memory is looked at from this fill of device memory on, or when nothing else fits. The smallest
# tables, up to this share of device memory, stay there.
_NEARLY_FULL = 0.9
_NOT_WORTH_SPILLING = 0.02
_NOTICEABLE_OVERHEAD = 0.005


@dataclass(frozen=True, eq=False)
class Space:
    """The items of the search: each a table, or a group of tables that stay together."""

    groups: list[list[Table]]
    candidates: list[Candidates]
    problem: Problem

    def layouts(self, choices: list[Choice]) -> dict[str, Layout]:
        chosen = zip(self.groups, self.candidates, choices, strict=True)
        return {
            name: layout
            for group, each, choice in chosen
            for name, layout in each.layouts(group, choice).items()
        }


def draft(workload: Workload, machine: Machine, target: Target, mix_types: bool = False) -> Plan:
    """A plan with its inputs checked and no layouts yet."""
    if target not in get_args(Target):
        raise InputError(f"target must be one of {', '.join(get_args(Target))}, not {target!r}")
    if target == "recsdk":
        if machine.compute_device != "npu" or machine.hosts > 1:
            raise InputError("the target recsdk runs on one host of 1 to 8 NPUs; choose such a topology")
        if len(workload.tables) > RECSDK_MOST_TABLES:
            raise InputError(f"Rec SDK takes at most {RECSDK_MOST_TABLES:,} tables; use --target coshard")
    if target != "coshard" and workload.exchange_dtype != "fp32":
        raise InputError(f"exchange_dtype {workload.exchange_dtype} needs --target coshard")
    return Plan(workload, machine, target, {}, workload.exchange_dtype, mix_types and target == "recsdk")


def search(blank: Plan) -> Plan:
    """Fills in a draft's layouts, or raises `NoPlanError`."""
    attempts = [_attempt(blank, space, keep) for space, keep in _spaces(blank)]
    bound_ms = min(bound for _, bound in attempts) + _least_fixed_ms(blank)
    fitting = [plan for plan, _ in attempts if _fits(plan)]
    if not fitting:
        closest = min((plan for plan, _ in attempts), key=lambda plan: plan.estimate.loads[:, 1:].sum())
        raise no_plan_error(closest, proved=not np.isfinite(bound_ms))
    best = min(fitting, key=lambda plan: plan.step_ms)
    for problem in stock_collection_problems(best, best.target):
        raise InputError(problem)
    return replace(best if blank.target == "recsdk" else _with_less_overhead(best), known_bound_ms=bound_ms)


def _with_less_overhead(best: Plan) -> Plan:
    """The search prices tables one by one, so it cannot see the work that a kind of layout adds once for all.
    Where that counts, it runs again with only single copies, only full replicas, and only dense exchanges.
    """
    least_ms, everyone = _least_fixed_ms(best), best.world_size
    plainer_ways: list[tuple[Keep, bool]] = [
        (
            lambda recipe: recipe.copies == 1 and recipe.reduction == "flat",
            any(map(_adds_collectives, best.layouts.values())),
        ),
        (lambda recipe: recipe.copies == everyone, best.estimate.collectives > fewest_collectives(everyone)),
        (
            lambda recipe: recipe.copies == 1 and (recipe.exchange, recipe.reduction) == ("dense", "flat"),
            best.machine.work_rates.stack > 0
            and any(layout.exchange != "dense" for layout in best.layouts.values()),
        ),
    ]
    for keep, would_save in plainer_ways:
        if not would_save or best.estimate.fixed_ms - least_ms <= _NOTICEABLE_OVERHEAD * best.step_ms:
            continue
        try:
            space = make_space(best, keep)
        except InputError:
            continue  # The constraints ask for other layouts.
        if Relaxation(space.problem).bound().ms + least_ms < best.step_ms * (1 - _NOTICEABLE_OVERHEAD):
            plainer = replace(best, layouts=space.layouts(solve(space.problem).choices))
            best = plainer if _fits(plainer) and plainer.step_ms < best.step_ms else best
    return best


def _adds_collectives(layout: Layout) -> bool:
    return layout.reduction == "host" or any(Replicate() in region.placements for region in layout.regions)


def lower_bound(plan: Plan) -> float:
    """The relaxation's bound, for a plan that did not come straight from the search."""
    try:
        return min(Relaxation(space.problem).bound().ms for space, _ in _spaces(plan)) + _least_fixed_ms(plan)
    except InputError:
        return 0.0  # The plan breaks its own constraints, which `coshard check` reports.


def model_of(plan: Plan) -> CostModel:
    return cost_model(plan.workload, plan.machine, plan.target, plan.exchange_dtype)


def make_space(plan: Plan, keep: Keep = lambda recipe: True, widest: bool = False) -> Space:
    pricer = Pricer(model_of(plan), plan.target, keep)
    groups = [[plan.tables[name] for name in names] for names in plan.workload.groups()]
    scopes = [Scope()] * len(groups) if widest else _scopes(plan, groups)
    candidates = [pricer.candidates(group, scope) for group, scope in zip(groups, scopes, strict=True)]
    return Space(groups, candidates, Problem([each.menu for each in candidates], plan.capacity))


def _spaces(plan: Plan) -> Iterator[tuple[Space, Keep]]:
    """Rec SDK's documentation forbids mixing types, so each type is a search of its own."""
    everything = make_space(plan)
    if plan.target != "recsdk" or plan.mix_types:
        yield everything, lambda recipe: True
        return
    by_type: list[Keep] = [lambda recipe: recipe.copies == 1, lambda recipe: recipe.copies > 1]
    possible = [
        k for k in by_type if all(any(k(r[0]) for r in each.recipes) for each in everything.candidates)
    ]
    if not possible:
        raise InputError(
            "the constraints mix sharding types, which Rec SDK's docs forbid; pass --mix-types to try"
        )
    yield from ((make_space(plan, keep), keep) for keep in possible)


def _attempt(blank: Plan, space: Space, keep: Keep) -> tuple[Plan, float]:
    solution = solve(space.problem)
    if not solution.fits:
        space = make_space(blank, keep, widest=True)
        solution = solve(space.problem)
    return replace(blank, layouts=space.layouts(solution.choices)), solution.bound_ms


def _scopes(plan: Plan, groups: list[list[Table]]) -> list[Scope]:
    size = np.array(
        [sum(float(t.num_embeddings) * t.row_bytes(t.embedding_dim) for t in group) for group in groups]
    )
    work = np.array(
        [
            sum(n * (1 + ids) * t.embedding_dim for t in group for n, ids in bags_by_feature(t, 1))
            for group in groups
        ]
    )
    room = plan.capacity[:, 0]
    large = (work > _SMALL * work.sum() / plan.world_size) | (size > _SMALL * room.min())
    by_size = np.sort(size)
    too_small = by_size[np.cumsum(by_size) <= _NOT_WORTH_SPILLING * room.sum()].max(initial=0)
    spill = (size >= too_small) & (size.sum() > _NEARLY_FULL * room.sum())
    return [
        Scope(bool(is_large) or any(table.constraints.layouts for table in group), bool(may_spill))
        for group, is_large, may_spill in zip(groups, large, spill, strict=True)
    ]


def _least_fixed_ms(plan: Plan) -> float:
    collections = len({table.collection for table in plan.tables.values()})
    return model_of(plan).fixed_ms(fewest_collectives(plan.world_size) * collections, collections)


def _fits(plan: Plan) -> bool:
    return not plan.overflow().any()
