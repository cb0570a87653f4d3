"""Workloads and plans with fewer rows and the same layouts, for trying them on a small machine."""

from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

from coshard.placement.buckets import row_multiple
from coshard.placement.layout import Layout, Region
from coshard.placement.mesh import Shard
from coshard.plan.model import Plan
from coshard.workload.model import Workload

_Plan = TypeVar("_Plan", bound=Plan)


def shrink_workload(workload: Workload, max_rows: int) -> Workload:
    return _with_rows(
        workload, {table.name: min(table.num_embeddings, max_rows) for table in workload.tables}
    )


def shrink_plan(plan: _Plan, max_rows: int) -> _Plan:
    """A table keeps at least one row, or one bucket, between any two edges of its regions."""
    rows = {}
    layouts = {}
    for name, table in plan.tables.items():
        layout = plan.layouts[name]
        before = table.num_embeddings
        multiple = row_multiple(table.shape)
        spans = [region.bounds(table.shape)[0] for region in layout.regions]
        edges = sorted({edge for span in spans for edge in (span.start, span.stop)})
        moved = {0: 0}
        for previous, edge in pairwise(edges):
            scaled = edge * min(max_rows, before) // before
            moved[edge] = max(moved[previous] + multiple, scaled - scaled % multiple)
        rows[name] = moved[before]
        layouts[name] = Layout(
            tuple(_moved(r, moved, rows[name]) for r in layout.regions), layout.exchange, layout.reduction
        )
    return replace(plan, workload=_with_rows(plan.workload, rows), layouts=layouts, known_bound_ms=None)


def _moved(region: Region, moved: dict[int, int], rows: int) -> Region:
    placements = tuple(
        Shard(0, p.co_shard_order, min(p.split_factor, rows)) if isinstance(p, Shard) and p.dim == 0 else p
        for p in region.placements
    )
    span = None if region.rows is None else range(moved[region.rows.start], moved[region.rows.stop])
    return replace(region, placements=placements, rows=span)


def _with_rows(workload: Workload, rows: dict[str, int]) -> Workload:
    return workload.replace(
        tables=[dict(table) | {"num_embeddings": rows[table.name]} for table in workload.tables]
    )
