"""One call of the drop-in planner, on the rank that plans."""

from __future__ import annotations

import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn
from torchrec.distributed.types import EmbeddingModuleShardingPlan, ShardingPlan

from coshard.errors import NoPlanError
from coshard.plan.model import Plan
from coshard.planning.attempt import draft
from coshard.planning.planner import search
from coshard.planning.replan import TOLERANCE, replan
from coshard.report.summary import banded_accumulators
from coshard.topology.machine import Machine
from coshard.workload.model import Workload
from coshard_torch.planning.collections import (
    Collection,
    TableKey,
    describe_tables,
    plan_target,
    planned_names,
    with_only,
)
from coshard_torch.planning.continuity import Continuity, lost
from coshard_torch.planning.conversion import to_sharding_plan
from coshard_torch.planning.enumeration import Enumeration
from coshard_torch.planning.machines import reserved, stock_topology
from coshard_torch.planning.measured import with_measured
from coshard_torch.planning.stats import modelled_option, summary_of


@dataclass(frozen=True)
class Wishes:
    """The planner's arguments. `step` has those fields of a workload that were given."""

    topology: Any
    batch_size: int
    constraints: Mapping[str, Any]
    enumerator: Any
    reservation: Any
    stats: Sequence[Any]
    debug: bool
    start_from: Any
    measured: Workload | None
    step: Mapping[str, Any]


class Request:
    """`collections` lack the tables that the user's enumerator leaves out, as TorchRec's plan would."""

    def __init__(
        self,
        wishes: Wishes,
        model: nn.Module,
        sharders: Sequence[Any],
        collections: list[Collection],
        machine: Machine,
    ) -> None:
        self._wishes, self._model, self._sharders, self._began = wishes, model, sharders, time.perf_counter()
        self._machine, self._topology = machine, stock_topology(machine, given=wishes.topology)
        self._listed = listed = Enumeration(
            model, sharders, collections, machine, wishes.batch_size, wishes.constraints, wishes.enumerator
        )
        if wishes.enumerator is not None:
            collections = with_only(collections, listed.tables)
        self.collections, self._names = collections, planned_names(collections)
        self._continuity = None
        if wishes.start_from is not None and collections:
            self._continuity = Continuity(wishes.start_from, collections, machine.world_size)
            for key, running in self._continuity.running.items():
                if (table := listed.tables.get(key)) is not None:
                    if not (
                        same := [n for n, each in enumerate(table.options) if running.allows(table, each)]
                    ):
                        raise lost(
                            key,
                            f"has the kernel {running.compute_kernel} and {len(running.band_widths)} bands",
                        )
                    listed.keep(key, same)

    def plan(self) -> Plan:
        plan = self._search()
        disks = np.array([getattr(device.storage, "ssd", 0) for device in self._topology.devices])
        if (self._on_disks(plan) > disks).any():
            self._listed.count_disks(disks.min())
            if (self._on_disks(plan := self._search()) > disks).any():
                raise NoPlanError(
                    "no plan was found that fits the ranks' disks; raise the topology's ssd_cap"
                )
        if split := [
            name for name in banded_accumulators(plan) if not plan.tables[name].constraints.band_widths
        ]:
            warnings.warn(
                "as in TorchRec, a column split gives each band its own row-wise Adagrad accumulator, which "
                f"changes the arithmetic of {', '.join(split)}; min_partition can forbid it",
                stacklevel=4,
            )
        return plan

    def stated_entries(self, plan: Plan) -> dict[TableKey, Any]:
        """The `ParameterSharding`s of the tables that were enumerated."""
        return self._listed.entries(self._listed.chosen(plan, self._names))

    def report(self, plan: Plan) -> None:
        """Calls each of the user's `Stats`."""
        if not (wishes := self._wishes).stats:
            return
        options = self._listed.chosen(plan, self._names)
        entries = to_sharding_plan(plan, self.collections, wishes.constraints, self.stated_entries(plan)).plan
        for collection in self.collections:
            modelled = [
                modelled_option(plan, self._names[collection.path, name], collection, name)
                for name in collection.weights
                if (collection.path, name) not in self._listed.tables
            ]
            options += modelled
            if collection.is_ours and modelled:
                entries[collection.path] = EmbeddingModuleShardingPlan(
                    {o.name: summary_of(o) for o in modelled}
                )
        for stats in wishes.stats:
            stats.log(
                sharding_plan=ShardingPlan(entries),
                topology=self._topology,
                batch_size=wishes.batch_size,
                storage_reservation=wishes.reservation,
                num_proposals=1,
                num_plans=1,
                run_time=time.perf_counter() - self._began,
                best_plan=options,
                constraints=dict(wishes.constraints) or None,
                sharders=list(self._sharders),
                debug=wishes.debug,
            )

    def _search(self) -> Plan:
        wishes, collections, continuity = self._wishes, self.collections, self._continuity
        workload = describe_tables(
            collections,
            wishes.batch_size,
            wishes.constraints,
            self._machine.compute_device,
            self._listed.tables,
        )
        if wishes.measured:
            workload = with_measured(workload, wishes.measured)
        machine, reserve = reserved(
            self._machine,
            wishes.reservation,
            wishes.batch_size,
            self._model,
            self._sharders,
            wishes.constraints,
        )
        tables = list(workload.tables)
        if continuity:
            ours = {each.path for each in collections if each.is_ours}
            tables = [
                table
                if table.options
                else continuity.constrained(key, table, key[0] in ours, workload.optimizer)
                for key, table in zip(self._names, tables, strict=True)
            ]
        workload = workload.replace(
            tables=tables,
            reserve=reserve,
            exchange_dtype=next((each.sharder.exchange_dtype for each in collections if each.is_ours), None),
            constraints=[{"tables": "*", "column_splits": True}],
            **wishes.step,
        )
        blank = draft(workload, machine, plan_target(collections, self._listed.tables))
        old = continuity and continuity.old_plan(blank, self._names)
        return replan(blank, old, TOLERANCE).plan if old else search(blank)

    def _on_disks(self, plan: Plan) -> Any:
        used = np.zeros(plan.world_size)
        for option in self._listed.chosen(plan, self._names):
            for shard in option.shards:
                used[shard.rank] += getattr(shard.storage, "ssd", 0)
        return used
