"""One call of the drop-in planner, on the rank that plans."""

from __future__ import annotations

import time
import warnings
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn
from torchrec.distributed.types import EmbeddingModuleShardingPlan, ShardingPlan

from coshard.errors import InputError, NoPlanError
from coshard.plan.model import Plan
from coshard.planning.attempt import draft
from coshard.planning.planner import search
from coshard.targets import TORCHREC
from coshard.targets.torchrec import OPTIMIZERS_ON_CPU
from coshard.topology.machine import Machine
from coshard.workload.codecs import ExchangeDtype, Formats
from coshard.workload.model import Workload
from coshard_torch.adapter.tables import refuse_stashing
from coshard_torch.planning.collections import (
    Collection,
    TableKey,
    collections_to_shard,
    describe_tables,
    find_collections,
    needs_whole_rows_in,
    plan_target,
    planned_names,
    with_only,
)
from coshard_torch.planning.constraints import COLUMN_SPLITS, wants_column_splits
from coshard_torch.planning.continuity import Continuity, Running, lost
from coshard_torch.planning.conversion import to_sharding_plan
from coshard_torch.planning.enumeration import Enumeration
from coshard_torch.planning.machines import reserved, stock_topology
from coshard_torch.planning.measured import with_measured
from coshard_torch.planning.stats import modelled_option, summary_of
from coshard_torch.planning.unsharded import passing_over, unsharded_beside, with_dense_stand_ins
from coshard_torch.upstream.torchrec import constraints_of

# A smaller gain is within the search's own tolerance.
_GAIN_WORTH_TELLING = 0.01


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
    column_splits: bool
    step: Mapping[str, Any]


class Request:
    """`collections` lack the tables that the user's enumerator leaves out, and those that stay unsharded."""

    def __init__(self, wishes: Wishes, model: nn.Module, sharders: Sequence[Any], machine: Machine) -> None:
        self._wishes = wishes
        self._began = time.perf_counter()
        self._machine = machine
        self._topology = stock_topology(machine, given=wishes.topology)
        self._continuity = None
        self._sharders = sharders
        if wishes.start_from is not None:
            self._continuity = Continuity(wishes.start_from, model, sharders, machine.world_size)
            self._sharders = passing_over(self._continuity.unsharded, model, sharders)
        collections = collections_to_shard(model, self._sharders)
        self._listed = listed = Enumeration(
            model,
            self._sharders,
            collections,
            machine,
            wishes.batch_size,
            wishes.constraints,
            wishes.enumerator,
        )
        if wishes.enumerator is not None:
            collections = with_only(collections, listed.tables.keys() | listed.offers.keys())
        self.collections = collections
        self._names = planned_names(collections)
        self._unsharded = unsharded_beside(model, {each.path for each in collections}, sharders)
        shardable = {each.path for each in find_collections(model, sharders)}
        self._model_to_reserve_for = with_dense_stand_ins(shardable.intersection(self._unsharded), model)
        for collection in (each for each in collections if each.is_ours):
            for config, _ in collection.configs.values():
                refuse_stashing(config)
        self._narrow_options(self._continuity.running if self._continuity else {})

    def plan(self) -> Plan:
        """If column splits are held back from some tables, it says what they would gain."""
        unsplit = self._tables_to_keep_whole()
        with_splits = None
        if unsplit:
            with suppress(NoPlanError, InputError):
                with_splits = self._search(splittable=self._names)
            self._listed.prefer_whole_rows(unsplit)
        try:
            plan = self._search_within_disks(splittable=self._names.keys() - unsplit)
        except NoPlanError as error:
            if with_splits is None:
                raise
            remedy = "  - pass column_splits=True, which changes what a row-wise optimizer does"
            raise NoPlanError(f"{error}\n{remedy}", error.proved, constraints_at_fault=True) from None
        self._listed.check(plan, self._names)
        _warn_of_unfused_tables(plan)
        if with_splits and with_splits.step_ms < (1 - _GAIN_WORTH_TELLING) * plan.step_ms:
            warnings.warn(
                f"column_splits=True would take the modelled step from {plan.step_ms:.4g} ms to "
                f"{with_splits.step_ms:.4g} ms ({1 - with_splits.step_ms / plan.step_ms:.0%} less). It is "
                "off because it changes a row-wise optimizer: each band of columns gets its own accumulator",
                stacklevel=4,
            )
        return plan

    def stated_entries(self, plan: Plan) -> dict[TableKey, Any]:
        """The `ParameterSharding`s of the tables that were enumerated."""
        return self._listed.entries(self._listed.chosen(plan, self._names))

    def selected_options(self, plan: Plan) -> list[Any]:
        """The `ShardingOption` of each table."""
        return self._listed.chosen(plan, self._names) + [
            modelled_option(plan, self._names[collection.path, name], collection, name)
            for collection in self.collections
            for name in collection.weights
            if (collection.path, name) not in self._listed.tables
        ]

    def report(self, plan: Plan) -> None:
        """Calls each of the user's `Stats`."""
        if not (wishes := self._wishes).stats:
            return
        options = self.selected_options(plan)
        entries = to_sharding_plan(plan, self.collections, self.stated_entries(plan)).plan
        for path in (each.path for each in self.collections if each.is_ours):
            entries[path] = EmbeddingModuleShardingPlan(
                {option.name: summary_of(option) for option in options if option.path == path}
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

    def _narrow_options(self, running: Mapping[TableKey, Running]) -> None:
        """Leaves each enumerated table only the options under which its checkpoints load."""
        for key, table in list(self._listed.tables.items()):
            if now := running.get(key):
                if not (same := [number for number, each in enumerate(table.options) if now.allows(each)]):
                    raise lost(key, f"has the kernel {now.compute_kernel} and {len(now.band_widths)} bands")
                self._listed.keep(key, same)
            if not (table.tower or (now and now.sharding_type in COLUMN_SPLITS)):
                self._listed.drop_single_bands(key)

    def _tables_to_keep_whole(self) -> set[TableKey]:
        """Those with a row-wise optimizer, unless something asks for bands. `start_from` keeps its own."""
        if self._wishes.column_splits:
            return set()
        constraints = constraints_of(self._wishes.enumerator) | dict(self._wishes.constraints)
        running = self._continuity.running if self._continuity else {}
        return {
            (collection.path, name)
            for collection in self.collections
            for name in collection.weights
            if needs_whole_rows_in(collection, name) and not wants_column_splits(constraints.get(name))
        } - set(running)

    def _search_within_disks(self, splittable: Container[TableKey]) -> Plan:
        disks = np.array([getattr(device.storage, "ssd", 0) for device in self._topology.devices])
        plan = self._search(splittable)
        if (self._on_disks(plan) > disks).any():
            self._listed.count_disks(disks.min())
            plan = self._search(splittable)
        if (self._on_disks(plan) > disks).any():
            raise NoPlanError("no plan was found that fits the ranks' disks; raise the topology's ssd_cap")
        return plan

    def _search(self, splittable: Container[TableKey]) -> Plan:
        wishes = self._wishes
        collections = self.collections
        continuity = self._continuity
        workload = describe_tables(
            collections,
            wishes.batch_size,
            wishes.constraints,
            self._machine.compute_device,
            self._listed.tables,
            splittable,
            self._listed.offers,
        )
        if wishes.measured:
            workload = with_measured(workload, wishes.measured)
        machine, reserve = reserved(
            self._machine,
            wishes.reservation,
            wishes.batch_size,
            self._model_to_reserve_for,
            self._sharders,
            wishes.constraints,
        )
        tables = list(workload.tables)
        if continuity:
            ours = {each.path for each in collections if each.is_ours}
            tables = [
                table if table.options else continuity.constrained(key, table, key[0] in ours)
                for key, table in zip(self._names, tables, strict=True)
            ]
        workload = workload.replace(
            tables=tables,
            reserve=reserve,
            exchange_dtype=_exchange_dtype(collections),
            unsharded=self._unsharded,
            **_step_of(workload, collections, wishes.step),
        )
        blank = draft(workload, machine, plan_target(collections))
        return continuity.nearest_plan(blank, self._names) if continuity else search(blank)

    def _on_disks(self, plan: Plan) -> Any:
        used = np.zeros(plan.world_size)
        for option in self._listed.chosen(plan, self._names):
            for shard in option.shards:
                used[shard.rank] += getattr(shard.storage, "ssd", 0)
        return used


def _warn_of_unfused_tables(plan: Plan) -> None:
    """On a CPU, stock sharders can run a table with some optimizers only by leaving it to the script's."""
    forced = [
        table
        for table in plan.tables.values()
        if plan.machine.on_cpu
        and plan.runner_of(table) is TORCHREC
        and table.optimizer not in OPTIMIZERS_ON_CPU
        and table.constraints.layouts != ("replicated",)
    ]
    if forced:
        warnings.warn(
            f"fbgemm has no {forced[0].optimizer} on a CPU, so {len(forced)} tables such as "
            f"{forced[0].name!r} are data-parallel, and only your dense optimizer trains them; "
            "Coshard's sharders have a fused Adam",
            stacklevel=5,
        )


def _step_of(
    workload: Workload, collections: Sequence[Collection], stated: Mapping[str, Any]
) -> dict[str, Any]:
    """What the sharders were told of the update overrides a measured workload's."""
    told = {each.sharder.update for each in collections if each.is_ours}
    has_micro_batches = stated.get("micro_batches", 1) > 1 or stated.get("pipeline") == "overlapped"
    if has_micro_batches and ("backward" in told or not told):
        raise InputError('micro-batches and their overlap need coshard_torch.sharders(update="step")')
    if "step" in told or has_micro_batches:
        return {"update": "step", **stated}
    if workload.update == "step" and ("backward" in told or not told):
        return {"update": "backward", "micro_batches": 1, "pipeline": "none", **stated}
    return dict(stated)


def _exchange_dtype(collections: Sequence[Collection]) -> ExchangeDtype:
    """A plan has one. Where our sharders differ, it is the widest, so that no exchange is priced too low."""
    names = [each.sharder.exchange_dtype or "fp32" for each in collections if each.is_ours]
    return max(names, key=lambda name: sum(way.value_bytes for way in Formats.named(name)), default="fp32")
