"""All that the ranks must agree on before they build a collection's engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from coshard.errors import InputError
from coshard.placement.buckets import row_multiple
from coshard.workload.codecs import ExchangeDtype, Formats
from coshard.workload.dynamic import NO_COPIES
from coshard.workload.model import Update
from coshard.workload.table import Table
from coshard_torch.adapter.collection_plan import CollectionPlan, TablePlan, kinds_differ, unasked_bands
from coshard_torch.adapter.exchange_formats import check_codecs, codecs_named
from coshard_torch.comm.agreement import together
from coshard_torch.comm.group import Group
from coshard_torch.diagnostics.start_up import checked_backend
from coshard_torch.step.context import Settings
from coshard_torch.step.engine import Engine, Setup
from coshard_torch.tables.optimizer import OptimizerSpec
from coshard_torch.transport.choice import transport_for, transport_for_steps
from coshard_torch.transport.codecs import Codecs, Quantised


@dataclass(frozen=True)
class Blueprint:
    """A collection's tables with their plan. `exchange_dtype` is the sharder's, and overrides any plan's."""

    tables: Sequence[Table]
    optimizers: Sequence[OptimizerSpec]
    plan: CollectionPlan
    settings: Settings
    exchange_dtype: ExchangeDtype | None
    output_dtype: torch.dtype
    # Of the dynamic tables' first values.
    quantiles: Mapping[str, tuple[float, ...]]

    def checked(self, world_size: int) -> Blueprint:
        plan = self.plan
        if plan.world_size != world_size:
            raise InputError(
                f"the plan is for a world size of {plan.world_size}, and the job has {world_size}; "
                "start that many ranks, or plan again"
            )
        Formats.named(self._exchange_dtype).check_carries(self.tables, world_size)
        for table, optimizer in zip(self.tables, self.optimizers, strict=True):
            if (row_multiple(plan[table.name].shape) > 1) != bool(table.dynamic):
                raise kinds_differ(table.name, is_dynamic=bool(table.dynamic))
            if plan[table.name].shape != table.shape:
                raise InputError(
                    f"table {table.name!r} has the shape {table.shape} in the model, "
                    f"and {plan[table.name].shape} in the plan; plan again"
                )
            try:
                plan[table.name].layout.check(table.shape, world_size, table.pooled)
            except InputError as error:
                raise InputError(f"the plan does not suit table {table.name!r}: {error}") from None
            if plan[table.name].has_unasked_bands and any(state.per_row for state in optimizer.states):
                raise unasked_bands(table.name)
            if table.dynamic:
                _check_dynamic(table, optimizer, plan[table.name])
            tiles = plan[table.name].layout.tiles(table.shape) if optimizer.external else []
            if len(tiles) > 1 or any(len(tile.holders) < world_size for tile in tiles):
                raise InputError(
                    f"table {table.name!r} is on the dense kernel, so the model's own optimizer trains it, "
                    "and it has to be replicated on all ranks; plan it so"
                )
        return self

    @property
    def update(self) -> Update:
        return self.settings.update or self.plan.update_in

    def digest(self) -> str:
        tables = [
            (table.name, table.shape, table.feature_names, table.data_type, table.dynamic)
            for table in self.tables
        ]
        # Equal optimizers share a store, so which are equal decides the messages; their values do not.
        kinds = {spec: number for number, spec in enumerate(dict.fromkeys(self.optimizers))}
        optimizers = [
            (kinds[spec], spec.name, spec.external, spec.frozen, spec.needs_rows_read)
            for spec in self.optimizers
        ]
        settings = replace(self._settings_under_plan(), kernel="auto")
        return self.plan.digest(tables, optimizers, settings, self._exchange_dtype)

    def build(self, group: Group, device: torch.device) -> Engine:
        """Every rank calls this. If any of them fails, all raise."""
        setup = self.setup(group, device)
        transport = (transport_for_steps if self.settings.shared_memory else transport_for)(group, device)
        return together(group, lambda: Engine(self.tables, self.optimizers, setup, transport, self.quantiles))

    def setup(self, group: Group, device: torch.device) -> Setup:
        """Every rank calls this."""
        settings = self._settings_under_plan()
        codecs = self._codecs
        if device.type != "meta" and any(isinstance(each, Quantised) for each in codecs):
            together(group, lambda: check_codecs(codecs, self._exchange_dtype, device))
        return Setup(
            layouts=[self.plan[table.name].layout for table in self.tables],
            local_world_size=self.plan.local_world_size,
            settings=settings,
            backend=checked_backend(group, device, settings.kernel, self.tables, self.optimizers),
        )

    def _settings_under_plan(self) -> Settings:
        return replace(self.settings, codecs=self._codecs, update=self.update)

    @property
    def _codecs(self) -> Codecs:
        return self.settings.codecs or codecs_named(self._exchange_dtype, self.plan.world_size)

    @property
    def _exchange_dtype(self) -> ExchangeDtype:
        return self.exchange_dtype or self.plan.exchange_dtype


def _check_dynamic(table: Table, optimizer: OptimizerSpec, plan: TablePlan) -> None:
    if plan.layout.has_copies(table.shape) and not (plan.is_for_inference or optimizer.frozen):
        raise InputError(f"table {table.name!r}: {NO_COPIES}")
    if optimizer.external:
        raise InputError(
            f"table {table.name!r} is dynamic, so the dense kernel cannot run it; plan it as fused"
        )
