"""One search for a plan, which may or may not fit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from coshard.errors import InputError
from coshard.plan.check import collection_problems
from coshard.plan.model import Plan
from coshard.planning.counts import is_hopeless
from coshard.planning.options import Keep
from coshard.planning.space import Space
from coshard.search.solve import Progress, bound_of, quiet, solve
from coshard.targets import target_named
from coshard.topology.machine import Machine
from coshard.topology.settling import with_cpu_profile
from coshard.workload.model import Workload
from coshard.workload.table import TargetName


class Attempt(NamedTuple):
    """If the plan does not fit, it is the tightest packing found, and `proved` says that none can."""

    plan: Plan
    fits: bool
    proved: bool


def draft(workload: Workload, machine: Machine, target: TargetName, mix_types: bool = True) -> Plan:
    """A plan with its inputs checked and no layouts yet."""
    runner = target_named(target)
    if not runner.is_stock:
        machine = with_cpu_profile(machine)
    runner.check_inputs(workload, machine)
    return Plan(workload, machine, target, {}, workload.exchange_dtype, mix_types and runner.offers_one_type)


def attempt(blank: Plan, progress: Progress = quiet, until_it_fits: bool = False) -> Attempt:
    """Fills in a draft's layouts.

    Any change of room sends the search another way, and most plans leave the room for staging free anyway.
    So that room is taken from the search only if its plan would use it.
    """
    found = _attempt(replace(blank, counts_staging=False), progress, until_it_fits)
    plan = replace(found.plan, counts_staging=True)
    if plan.fits or not found.fits:
        return found._replace(plan=plan)
    return _attempt(blank, progress, until_it_fits)


def _attempt(blank: Plan, progress: Progress, until_it_fits: bool) -> Attempt:
    plans = []
    bound_ms = np.inf
    progress("pricing candidates")
    for space, keep in spaces(blank):
        solution = solve(space.problem, progress, until_it_fits)
        if not solution.fits and len((wider := Space.of(blank, keep, widest=True)).problem.menu) > len(
            space.problem.menu
        ):
            space = wider
            solution = solve(wider.problem, progress, until_it_fits)
        layouts = space.layouts(solution.choices)
        plans.append(replace(blank, layouts={name: layouts[name] for name in blank.tables}))
        bound_ms = min(bound_ms, solution.bound_ms)
    best = min(plans, key=lambda plan: (sum(lack.sum() for lack in plan.overflow()), plan.step_ms))
    if not best.fits:
        return Attempt(best, False, proved=not np.isfinite(bound_ms))
    for problem in collection_problems(best, best.runner):
        raise InputError(problem)
    return Attempt(best.with_bound(bound_ms), True, False)


def can_fit(blank: Plan) -> bool:
    """Whether `attempt` would find a plan. This is much the quicker."""
    try:
        blank.runner.check_inputs(blank.workload, blank.machine)
        return not is_hopeless(blank, in_device_memory=False) and attempt(blank, until_it_fits=True).fits
    except InputError:
        return False


def lower_bound(plan: Plan) -> float:
    """For a plan that did not come straight from the search."""
    try:
        problems = [space.problem for space, _ in spaces(plan)]
    except InputError:
        return 0.0  # The plan breaks its own constraints, which `coshard check` reports.
    return min(bound_of(problem, plan.step_ms) for problem in problems)


def spaces(plan: Plan) -> Iterator[tuple[Space, Keep]]:
    """Where all tables must have one type, each type is a search of its own."""
    everything = Space.of(plan)
    if not plan.has_one_type:
        yield everything, lambda recipe: True
        return
    by_type: list[Keep] = [lambda recipe: recipe.copies == 1, lambda recipe: recipe.copies > 1]
    recipes = [[ways[0].variant.recipe for ways in each.ways] for each in everything.candidates]
    if not (possible := [keep for keep in by_type if all(any(map(keep, each)) for each in recipes)]):
        raise InputError("the constraints mix sharding types, so leave out --one-type")
    yield from ((Space.of(plan, keep), keep) for keep in possible)
