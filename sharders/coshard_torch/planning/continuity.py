"""Planning from a running job's plan, so that the job's own checkpoints still load.

`torch.distributed.checkpoint` moves weights between any two layouts. The optimizers' state is less free:

- A table on the dense kernel has its state in the script's optimizer, and any other in the fused one, under
  other keys. So no table joins or leaves that kernel.
- A row-wise optimizer has an accumulator for each band of columns. So those bands stay as they are.
- Kernels other than fbgemm's plain ones have state of their own. So those stay too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from torchrec.distributed.types import ShardingPlan

from coshard.errors import InputError
from coshard.limits import MAX_RANKS
from coshard.placement.layout import Layout
from coshard.plan.model import Plan
from coshard.targets.stated import chosen_option
from coshard.workload.constraints import LayoutName
from coshard.workload.stated import StatedOption
from coshard.workload.table import Table
from coshard_torch.adapter.collection_plan import TablePlan, layout_of
from coshard_torch.planning.collections import Collection, TableKey, needs_whole_rows_in
from coshard_torch.planning.constraints import PLAIN_KERNELS
from coshard_torch.planning.conversion import as_plan, planned_name, table_plan
from coshard_torch.upstream.torch import declared_optimizers


class Running(NamedTuple):
    """How a table runs now. `layout` is None if Coshard has no counterpart to it."""

    compute_kernel: str
    band_widths: tuple[int, ...]
    layout: Layout | None
    keeps_bands: bool = False

    def allows(self, option: StatedOption) -> bool:
        kernels = PLAIN_KERNELS - {"dense"}
        return option.compute_kernel in (
            kernels if self.compute_kernel in kernels else [self.compute_kernel]
        ) and (not self.keeps_bands or option.bands == len(self.band_widths))


class Continuity:
    """`start` is a `ShardingPlan`, a Coshard plan, or its file.

    Tables that it lacks are new, and are free.
    """

    def __init__(self, start: Any, collections: Sequence[Collection], world_size: int) -> None:
        self._stored = None if isinstance(start, ShardingPlan) else as_plan(start)
        self.running: dict[TableKey, Running] = {}
        for collection in collections:
            for name, weight in collection.weights.items():
                key = (collection.path, name)
                shape = (weight.shape[0], weight.shape[-1])
                entry = (
                    self._stored_entry(self._stored, key)
                    if self._stored
                    else start.plan.get(key[0], {}).get(name)
                )
                if isinstance(entry, TablePlan):
                    is_fused = declared_optimizers(weight) and not entry.dense_optimizer_only
                    kernel = "fused" if is_fused and entry.compute_kernel == "dense" else entry.compute_kernel
                    bands = sorted({strip.columns for strip in entry.layout.strips(entry.shape)}, key=min)
                    self.running[key] = Running(kernel, tuple(map(len, bands)), entry.layout)
                elif entry is not None:
                    self.running[key] = _of_stock(entry, shape, world_size)
                if key in self.running and needs_whole_rows_in(collection, name):
                    self.running[key] = self.running[key]._replace(keeps_bands=True)
        if not self.running:
            raise InputError("start_from has none of the model's tables; give the plan of this model")

    def constrained(self, key: TableKey, table: Table, is_ours: bool) -> Table:
        if (running := self.running.get(key)) is None:
            return table
        allowed = table.constraints.layouts or get_args(LayoutName)
        if running.compute_kernel == "dense":
            if "replicated" not in allowed:
                raise lost(key, "is data-parallel")
            flags = {"dense_kernel": is_ours, "dense_optimizer_only": is_ours}
            return table.model_copy(update=flags).constrained(layouts=("replicated",))
        if table.dense_kernel or not is_ours:
            # Under stock sharders, every replicated table is on the dense kernel.
            if set(allowed) == {"replicated"}:
                raise lost(key, "is not data-parallel")
            table = table.constrained(replicas=False)
        if running.keeps_bands:
            return table.constrained(band_widths=running.band_widths)
        return table

    def old_plan(self, blank: Plan, names: Mapping[TableKey, str]) -> Plan | None:
        """What the search is to stay close to."""
        if self._stored:
            return self._stored
        layouts = {
            names[key]: each.layout
            for key, each in self.running.items()
            if each.layout and key in names and not blank.tables[names[key]].options
        }
        tables = [table for table in blank.workload.tables if table.name in layouts]
        if not tables:
            return None
        return Plan(
            blank.workload.replace(tables=tables, constraints=()), blank.machine, blank.target, layouts
        )

    @staticmethod
    def _stored_entry(plan: Plan, key: TableKey) -> TablePlan | None:
        try:
            name = planned_name(plan, *key)
        except InputError:
            return None
        table = plan.tables[name]
        entry = table_plan(plan, name)
        if table.options:
            entry = replace(entry, compute_kernel=chosen_option(table, entry.layout).compute_kernel)
        return replace(entry, dense_optimizer_only=True) if plan.runner_of(table).is_stock else entry


def lost(key: TableKey, how: str) -> InputError:
    return InputError(
        f"table {key[1]!r} {how} in start_from, and its constraints or its sharder now rule that out, so the "
        "job's checkpoints would not load; allow it, "
        "or leave start_from out and use coshard_torch.load_checkpoint"
    )


def _of_stock(entry: Any, shape: tuple[int, int], world_size: int) -> Running:
    shards = entry.sharding_spec.shards if entry.sharding_spec else ()
    widths = dict(sorted((shard.shard_offsets[1], shard.shard_sizes[1]) for shard in shards))
    layout = None
    with suppress(InputError):
        found = layout_of(entry, shape, world_size)
        found.check(shape, MAX_RANKS, pooled=True)
        layout = found
    return Running(entry.compute_kernel, tuple(widths.values()) or (shape[1],), layout)
