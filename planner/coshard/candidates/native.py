"""The recipes of the `coshard` target, whose sharders run any layout."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from coshard.candidates.recipe import Recipe, divisors, even_widths, ladder
from coshard.placement.layout import ExchangeName
from coshard.topology.machine import Machine
from coshard.workload.model import Table

# More bands than this only repeat the ids more often; rows are the better cut by then.
_MOST_BANDS = 16


def recipes(table: Table, machine: Machine, ranks: list[int], fine: bool) -> Iterator[Recipe]:
    """Without `fine`, the table is too small to upset the balance, so the partial splits are left out."""
    whole, count = (table.embedding_dim,), len(ranks)
    most_bands = min(table.embedding_dim // machine.width_multiple, _MOST_BANDS, max(count, 2))
    needed = -(-table.embedding_dim // (machine.max_width or table.embedding_dim))
    band_counts = sorted({*(ladder(most_bands) if fine else []), needed} - {1})
    banded = [even_widths(table.embedding_dim, bands, machine.width_multiple) for bands in band_counts]

    yield Recipe(("table_wise",), whole)
    for widths in banded:
        yield Recipe(("column_wise",), widths)
    if count == 1:
        return
    yield Recipe(("replicated",), whole, copies=count, gang=True)
    yield Recipe(("row_wise",), whole, (count,), gang=True)
    if not fine:
        return
    for parts in ladder(min(count - 1, table.num_embeddings)):
        yield Recipe(("row_wise",), whole, (parts,))
    for widths in banded:
        if len(widths) in (2, 4, 8, needed):
            parts_choices = {2, count // len(widths), count if len(widths) == needed else 2} - {0, 1}
            yield from (Recipe(("grid",), widths, (parts,)) for parts in sorted(parts_choices))
    skewed = table.access is not None and table.access.sorted_by_frequency
    asked = table.constraints.layouts or ()
    if skewed or "interleaved" in asked:
        for parts in divisors(count)[1:]:
            yield Recipe(("interleaved",), whole, (parts,), gang=True, interleaved=True)
    yield from _in_proportion_to_memory(table, machine, ranks)
    if count == machine.world_size:
        yield from _by_host(table, machine, banded, skewed)


def exchanges(table: Table, recipe: Recipe) -> list[ExchangeName]:
    if recipe.reduction == "host" or (recipe.copies > 1 and not recipe.row_axes):
        return ["dense"]
    found: list[ExchangeName] = ["dense", "unique"]
    if table.pooled and (recipe.row_axes or min(table.pooling_factors) < 1):
        found.append("sparse")
    return found


def _in_proportion_to_memory(table: Table, machine: Machine, ranks: list[int]) -> Iterator[Recipe]:
    room = machine.capacity(0)[ranks, 0]
    if room.min() < room.max():
        edges = np.round(np.cumsum([0, *room]) / room.sum() * table.num_embeddings).astype(np.int64)
        if (counts := np.diff(edges)).all():
            row_counts = tuple(counts.tolist())
            yield Recipe(
                ("row_wise",), (table.embedding_dim,), (len(ranks),), gang=True, row_counts=row_counts
            )


def _by_host(table: Table, machine: Machine, banded: list[tuple[int, ...]], skewed: bool) -> Iterator[Recipe]:
    whole, asked = (table.embedding_dim,), table.constraints.layouts or ()
    hosts, local = machine.hosts, machine.local_world_size
    if "table_row_wise" in asked and local > 1:
        yield Recipe(("table_row_wise",), whole, (local,), gang=True)
    if "table_column_wise" in asked:
        yield from (Recipe(("table_column_wise",), widths, one_host=True) for widths in banded)
    if hosts == 1 or local == 1:
        # With one level of links these gain nothing, so they are made only on request.
        groups = divisors(machine.world_size)[1]
        size = machine.world_size // groups
        if "co_sharded" in asked:
            yield Recipe(("co_sharded",), whole, (groups, size), gang=True)
        if "group_copies" in asked and size > 1:
            yield Recipe(("group_copies",), whole, (size,), copies=groups, gang=True)
        return
    two_level = [Recipe(("group_copies",), whole, (local,), copies=hosts, gang=True)]
    in_one_host = Recipe(("co_sharded", "table_row_wise"), whole, (local,), gang=True, reduction="host")
    if table.pooled:
        two_level.append(in_one_host)
        two_level += [
            replace(in_one_host, names=("co_sharded",), row_axes=(n, local)) for n in divisors(hosts)[1:]
        ]
        two_level += [replace(in_one_host, names=("grid",), widths=w) for w in banded if len(w) <= hosts]
    elif "co_sharded" in asked:
        two_level.append(Recipe(("co_sharded",), whole, (hosts, local), gang=True))
    yield from two_level
    if skewed:
        yield from (replace(recipe, interleaved=True) for recipe in two_level)
