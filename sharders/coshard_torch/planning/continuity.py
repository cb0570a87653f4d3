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

import numpy as np
from torch import Tensor, nn
from torchrec.distributed.types import ShardingPlan

from coshard.arrays import Ints
from coshard.errors import InputError
from coshard.limits import MAX_RANKS
from coshard.placement.layout import Layout, TableShape
from coshard.plan.model import Plan
from coshard.planning.planner import search
from coshard.planning.replan import TOLERANCE, move_for_gain, replan
from coshard.targets.stated import chosen_option, stated_layout
from coshard.workload.constraints import LayoutName
from coshard.workload.stated import StatedOption
from coshard.workload.table import Table
from coshard_torch.adapter.collection_plan import TablePlan, layout_of
from coshard_torch.planning.collections import TableKey, find_collections, needs_whole_rows_in
from coshard_torch.planning.constraints import PLAIN_KERNELS
from coshard_torch.planning.conversion import as_plan, planned_name, table_plan
from coshard_torch.planning.unsharded import left_unsharded_by
from coshard_torch.upstream.torch import declared_optimizers


class Running(NamedTuple):
    """How a table runs now. `ranks` has the holder of each shard, band by band. `layout` is None if Coshard
    has no counterpart to it. `is_stock` says that stock sharders may have saved its checkpoints."""

    sharding_type: str
    compute_kernel: str
    shape: TableShape
    band_widths: tuple[int, ...]
    ranks: Ints
    layout: Layout | None
    is_stock: bool
    keeps_bands: bool = False

    def allows(self, option: StatedOption) -> bool:
        kernels = PLAIN_KERNELS - {"dense"}
        return option.compute_kernel in (
            kernels if self.compute_kernel in kernels else [self.compute_kernel]
        ) and (not self.keeps_bands or option.bands == len(self.band_widths))

    def layout_for(self, table: Table) -> Layout | None:
        """As a layout of this table, which must name one of the table's options if it has any."""
        if not table.options:
            return self.layout and replace(self.layout, option=None)
        outline = (len(self.ranks), len(self.band_widths), self.sharding_type == "data_parallel")
        likeness = {
            number: (option.compute_kernel == self.compute_kernel, option.sharding_type == self.sharding_type)
            for number, option in enumerate(table.options)
            if (option.count, option.bands, option.sharding_type == "data_parallel") == outline
        }
        if not likeness or table.shape != self.shape:
            return None
        return stated_layout(table, max(likeness, key=likeness.__getitem__), self.ranks)


class Continuity:
    """`start` is a `ShardingPlan`, a Coshard plan, or its file.

    The collections that it leaves `unsharded` stay so. Any other tables that it lacks are new, and are free.
    """

    def __init__(self, start: Any, model: nn.Module, sharders: Sequence[Any], world_size: int) -> None:
        self._stored = stored = None if isinstance(start, ShardingPlan) else as_plan(start)
        self.unsharded = stored.workload.unsharded if stored else left_unsharded_by(start, model, sharders)
        self.running: dict[TableKey, Running] = {}
        # Under Coshard's sharders, the optimizer that was applied to these trains them in any layout.
        self._always_fused: set[TableKey] = set()
        for collection in find_collections(model, sharders):
            for name, weight in collection.weights.items():
                key = (collection.path, name)
                if stored:
                    running = _of_stored(stored, key, weight)
                else:
                    running = _of_entry(start.plan.get(collection.path, {}).get(name), weight, world_size)
                if running:
                    self.running[key] = running._replace(keeps_bands=needs_whole_rows_in(collection, name))
                if collection.is_ours and declared_optimizers(weight):
                    self._always_fused.add(key)
        if not self.running:
            raise InputError("start_from has none of the model's tables; give the plan of this model")

    def constrained(self, key: TableKey, table: Table, is_ours: bool) -> Table:
        if (running := self.running.get(key)) is None:
            return table
        allowed = table.constraints.layouts or get_args(LayoutName)
        if running.compute_kernel == "dense":
            if "replicated" not in allowed or table.constraints.replicas is False:
                raise lost(key, "is data-parallel")
            flags = {"dense_kernel": is_ours, "dense_optimizer_only": is_ours}
            return table.model_copy(update=flags).constrained(layouts=("replicated",))
        # Under stock sharders, every replicated table is on the dense kernel. A job that came from them may
        # go back, and take a table's sharding_type with it.
        if running.is_stock or not is_ours or (table.dense_kernel and key not in self._always_fused):
            if set(allowed) == {"replicated"}:
                raise lost(key, "is not data-parallel")
            table = table.constrained(replicas=False)
        if running.keeps_bands:
            return table.constrained(band_widths=running.band_widths)
        return table

    def nearest_plan(self, blank: Plan, names: Mapping[TableKey, str]) -> Plan:
        """A table moves only if that makes the step quicker."""
        if self._stored and self._stored.inputs() == blank.inputs():
            return replan(blank, self._stored, TOLERANCE).plan
        tables = []
        layouts = {}
        for key, table in zip(names, blank.workload.tables, strict=True):
            if (running := self.running.get(key)) and (layout := running.layout_for(table)):
                rows, width = running.shape
                tables.append(table.model_copy(update={"num_embeddings": rows, "embedding_dim": width}))
                layouts[table.name] = layout
        if not tables:
            return search(blank)
        workload = blank.workload.replace(tables=tables, constraints=())
        return move_for_gain(blank, replace(blank, workload=workload, layouts=layouts), TOLERANCE).plan


def lost(key: TableKey, how: str) -> InputError:
    return InputError(
        f"table {key[1]!r} {how} in start_from, and its constraints, enumerator or sharder now rule that "
        "out, so the job's checkpoints would not load; allow it (bands need their min_partition), "
        "or leave start_from out and use coshard_torch.load_checkpoint"
    )


def _of_stored(plan: Plan, key: TableKey, weight: Tensor) -> Running | None:
    try:
        name = planned_name(plan, *key)
    except InputError:
        return None
    table = plan.tables[name]
    running = _of_ours(table_plan(plan, name), weight)._replace(is_stock=plan.runner_of(table).is_stock)
    if table.options:
        return running._replace(compute_kernel=chosen_option(table, plan.layouts[name]).compute_kernel)
    return running


def _of_entry(entry: Any, weight: Tensor, world_size: int) -> Running | None:
    if isinstance(entry, TablePlan):
        return _of_ours(entry, weight)
    return None if entry is None else _of_stock(entry, (weight.shape[0], weight.shape[-1]), world_size)


def _of_ours(entry: TablePlan, weight: Tensor) -> Running:
    strips = sorted(
        entry.layout.strips(entry.shape), key=lambda strip: (strip.columns.start, strip.rows.start)
    )
    is_fused = declared_optimizers(weight) and not entry.dense_optimizer_only
    return Running(
        sharding_type=entry.sharding_type,
        compute_kernel="fused" if is_fused else entry.compute_kernel,
        shape=entry.shape,
        band_widths=tuple(map(len, dict.fromkeys(strip.columns for strip in strips))),
        ranks=np.concatenate([strip.holders.ravel() for strip in strips]),
        layout=entry.layout,
        is_stock=False,
    )


def _of_stock(entry: Any, shape: TableShape, world_size: int) -> Running:
    shards = entry.sharding_spec.shards if entry.sharding_spec else ()
    shards = sorted(shards, key=lambda shard: shard.shard_offsets[::-1])
    widths = {shard.shard_offsets[1]: shard.shard_sizes[1] for shard in shards}
    layout = None
    with suppress(InputError):
        found = layout_of(entry, shape, world_size)
        found.check(shape, MAX_RANKS, pooled=True)
        layout = found
    return Running(
        sharding_type=entry.sharding_type,
        compute_kernel=entry.compute_kernel,
        shape=shape,
        band_widths=tuple(widths.values()) or (shape[1],),
        ranks=np.array([shard.placement.rank() for shard in shards] or range(world_size)),
        layout=layout,
        is_stock=True,
    )
