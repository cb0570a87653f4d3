"""Narrows a target's recipes to those that a table's constraints and its device allow."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from coshard.candidates import native, stock
from coshard.candidates.recipe import Recipe
from coshard.errors import InputError
from coshard.placement.layout import ExchangeName
from coshard.topology.machine import Machine
from coshard.workload.model import Table, Target

# 0 is host memory with no cache. The small steps matter under skew, the large ones without it.
CACHE_FRACTIONS = (0.0, 0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_ON_ALL_RANKS = ("replicated", "row_wise")


@dataclass(frozen=True)
class Scope:
    """How widely to look for one table: at partial splits too, and at host memory too."""

    fine: bool = True
    spill: bool = True


def allowed_ranks(table: Table, machine: Machine) -> list[int]:
    ranks = sorted(set(table.constraints.ranks or range(machine.world_size)))
    if ranks[-1] >= machine.world_size:
        raise InputError(
            f"table {table.name!r} is pinned to rank {ranks[-1]}, "
            f"but the ranks are 0 to {machine.world_size - 1}"
        )
    return ranks


def may_split_columns(table: Table) -> bool:
    """Each band keeps its own row-wise Adagrad accumulator, so under it a split has to be asked for."""
    wanted = table.constraints
    if wanted.column_splits is not None:
        return wanted.column_splits
    asked = {"column_wise", "table_column_wise", "grid"} & set(wanted.layouts or ())
    return table.optimizer != "rowwise_adagrad" or bool(asked)


def refusal(table: Table, machine: Machine, target: Target, replicated: bool) -> str | None:
    """Why the target cannot run the table, wherever it is put."""
    if target == "torchrec":
        return stock.torchrec_refusal(table, machine, replicated)
    return stock.recsdk_refusal(table) if target == "recsdk" else None


def recipes(table: Table, machine: Machine, target: Target, scope: Scope) -> list[Recipe]:
    offered = _of_target(table, machine, target, scope)
    found = [recipe for recipe in offered if not refusal(table, machine, target, recipe.copies > 1)]
    if not found:
        raise InputError(f"table {table.name!r}: {refusal(table, machine, target, replicated=False)}")
    for keep, fault in _filters(table, machine, target, found):
        found = [recipe for recipe in found if keep(recipe)]
        if not found:
            raise InputError(f"table {table.name!r}: the target {target} has no layout {fault}")
    # Our own sharders run wider rows on the plain kernel, but only where nothing else is allowed.
    found = [recipe for recipe in found if _fits_kernel(recipe, machine) or recipe.copies > 1] or found
    varied = [
        recipe.varied(exchange, cache)
        for recipe in found
        for exchange in _exchanges(table, recipe, target)
        for cache in _tiers(table, recipe, machine, target, scope)
    ]
    if not varied:
        raise InputError(
            f"table {table.name!r}: no layout on {machine.describe()} has the memory and the exchange "
            "that its constraints ask for; loosen them"
        )
    return varied


def _of_target(table: Table, machine: Machine, target: Target, scope: Scope) -> Iterator[Recipe]:
    if target == "coshard":
        return native.recipes(table, machine, allowed_ranks(table, machine), scope.fine)
    return (stock.torchrec_recipes if target == "torchrec" else stock.recsdk_recipes)(table, machine)


def _filters(
    table: Table, machine: Machine, target: Target, offered: list[Recipe]
) -> Iterator[tuple[Callable[[Recipe], bool], str]]:
    wanted, ranks = table.constraints, allowed_ranks(table, machine)
    least = wanted.min_width or 1
    yield (lambda r: len(r.widths) == 1 or (may_split_columns(table) and min(r.widths) >= least)), ""
    if target != "coshard":
        yield (
            lambda r: _fits_kernel(r, machine),
            f"with bands of at most {machine.max_width} columns; allow column splits (column_splits: true)",
        )
        yield (
            lambda r: len(ranks) == machine.world_size or not set(r.names) & set(_ON_ALL_RANKS),
            "on the pinned ranks alone; remove the pin",
        )
    if wanted.layouts and len(ranks) > 1:
        names = set(wanted.layouts)
        can_split = may_split_columns(table) and any(
            len(r.widths) > 1 and min(r.widths) >= least for r in offered
        )
        # As in TorchRec, a table too narrow to split counts as one band.
        if names & {"column_wise", "table_column_wise"} and (
            not can_split or (target == "torchrec" and table.pooled)
        ):
            names.add("table_wise")
        on_offer = ", ".join(dict.fromkeys(name for recipe in offered for name in recipe.names))
        yield (
            lambda r: bool(names & set(r.names)),
            f"among {', '.join(wanted.layouts)} for it on {machine.describe()}; it has {on_offer}",
        )


def _fits_kernel(recipe: Recipe, machine: Machine) -> bool:
    return machine.max_width is None or max(recipe.widths) <= machine.max_width


def _exchanges(table: Table, recipe: Recipe, target: Target) -> list[ExchangeName]:
    wanted = table.constraints.exchanges
    if target != "coshard" or recipe.reduction == "host":
        return ["dense"] if wanted is None or "dense" in wanted else []
    if wanted is None:
        return native.exchanges(table, recipe)
    return [exchange for exchange in wanted if table.pooled or exchange != "sparse"]


def _tiers(
    table: Table, recipe: Recipe, machine: Machine, target: Target, scope: Scope
) -> list[float | None]:
    wanted = table.constraints
    if machine.on_cpu:
        return [None]
    tiers: list[float | None] = [] if wanted.memory == "host" else [None]
    possible = machine.host_memory and target != "recsdk" and recipe.copies == 1
    if possible and (wanted.memory == "host" or (wanted.memory is None and scope.spill)):
        tiers += wanted.host_cache or CACHE_FRACTIONS
    return tiers
