"""Our `ModuleSharder`s, which check on all ranks together that a plan suits its module and its job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, get_args

import torch
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingType

from coshard.errors import InputError
from coshard.workload.model import ExchangeDtype, Table
from coshard_torch.backends.choice import KernelName, backend_for
from coshard_torch.comm.agreement import together
from coshard_torch.comm.group import Group
from coshard_torch.engine.context import AllReduce, Settings
from coshard_torch.engine.engine import Engine
from coshard_torch.sharding.collection_plan import CollectionPlan, TablePlan, layout_of
from coshard_torch.sharding.modules import ShardedBags, ShardedCollection, ShardedSequences
from coshard_torch.sharding.options import fused_options, optimizer_spec
from coshard_torch.sharding.tables import initialize, table_of
from coshard_torch.stores.optimizer import OptimizerSpec
from coshard_torch.upstream.torchrec import BaseEmbeddingSharder


def sharders(
    *,
    fused_params: Mapping[str, Any] | None = None,
    kernel: KernelName = "auto",
    bad_ids: Literal["raise", "ignore"] = "raise",
    all_reduce: AllReduce = "native",
    exchange_dtype: ExchangeDtype | None = None,
    seed: int | None = None,
) -> list[Any]:
    """Our sharders for bags and sequences, and TorchRec's for the other module types.

    `fused_params` are TorchRec's, for our two. `all_reduce="ring"` sums replicas' gradients in a fixed
    order. `exchange_dtype` overrides the plan's. `seed` decides the first weights, and defaults to
    rank 0's `torch.initial_seed()`.
    """
    choices = {
        "kernel": (kernel, get_args(KernelName)),
        "bad_ids": (bad_ids, ("raise", "ignore")),
        "all_reduce": (all_reduce, get_args(AllReduce)),
        "exchange_dtype": (exchange_dtype or "fp32", get_args(ExchangeDtype)),
    }
    for name, (value, allowed) in choices.items():
        if value not in allowed:
            raise InputError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    settings = Settings(kernel, bad_ids, all_reduce)
    ours = [
        kind(dict(fused_params or {}), settings, exchange_dtype, seed)
        for kind in (BagSharder, SequenceSharder)
    ]
    taken = [sharder.module_type for sharder in ours]
    return [*ours, *(sharder for sharder in get_default_sharders() if sharder.module_type not in taken)]


@dataclass(frozen=True)
class Blueprint:
    """A collection's tables with their plan: all that the ranks must agree on."""

    tables: Sequence[Table]
    optimizers: Sequence[OptimizerSpec]
    plan: CollectionPlan
    settings: Settings

    def checked(self, world_size: int) -> Blueprint:
        plan = self.plan
        if plan.world_size != world_size:
            raise InputError(
                f"the plan is for a world size of {plan.world_size}, and the job has {world_size}; "
                "start that many ranks, or plan again"
            )
        for table in self.tables:
            if plan[table.name].shape != table.shape:
                raise InputError(
                    f"table {table.name!r} has the shape {table.shape} in the model, "
                    f"and {plan[table.name].shape} in the plan; plan again"
                )
            try:
                plan[table.name].layout.check(table.shape, world_size, table.pooled)
            except InputError as error:
                raise InputError(f"the plan does not suit table {table.name!r}: {error}") from None
        return self

    def digest(self) -> str:
        tables = [(table.name, table.shape, table.feature_names, table.data_type) for table in self.tables]
        # Equal optimizers share a store, so which are equal decides the messages; their values do not.
        kinds = {spec: number for number, spec in enumerate(dict.fromkeys(self.optimizers))}
        optimizers = [(kinds[spec], spec.name, spec.frozen, spec.needs_rows_read) for spec in self.optimizers]
        return self.plan.digest(tables, optimizers, replace(self.settings, kernel="auto"))

    def build(self, group: Group, device: torch.device) -> Engine:
        layouts = [self.plan[table.name].layout for table in self.tables]
        return Engine(
            self.tables,
            layouts,
            self.optimizers,
            group,
            self.plan.local_world_size,
            device,
            self.settings,
            backend_for(device, self.settings.kernel),
        )


class CollectionSharder(BaseEmbeddingSharder):
    """It also runs plans from TorchRec's own planner."""

    sharded_module_type: ClassVar[type[ShardedCollection]]

    def __init__(
        self,
        fused_params: dict[str, Any],
        settings: Settings,
        exchange_dtype: ExchangeDtype | None,
        seed: int | None,
    ) -> None:
        super().__init__(fused_params=fused_params)
        self.exchange_dtype, self._settings, self._seed = exchange_dtype, settings, seed

    @property
    def module_type(self) -> Any:
        return self.sharded_module_type.unsharded_module_type

    def shardable_parameters(self, module: Any) -> dict[str, torch.nn.Parameter]:
        return {
            name: table.weight
            for name, table in getattr(module, self.sharded_module_type.tables_attribute).items()
        }

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return [sharding_type.value for sharding_type in ShardingType]

    def shard(
        self,
        module: Any,
        params: Any,
        env: Any,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedCollection:
        if env.process_group is None or getattr(env, "replica_pg", None) is not None:
            raise InputError(
                "Coshard's sharders need one process group: no ShardingEnv.from_local, and no 2D env"
            )
        device = torch.device(device or "cpu")
        if device.type != "cpu" and device.index is None:
            device = torch.device(device.type, torch.get_device_module(device.type).current_device())
        group = Group(env.process_group, device=device)
        configs = (
            module.embedding_bag_configs()
            if hasattr(module, "embedding_bag_configs")
            else module.embedding_configs()
        )
        blueprint = together(
            group, lambda: self._blueprint(module, configs, params, group.size), Blueprint.digest
        )
        engine = together(group, lambda: blueprint.build(group, device))
        seed = group.broadcast_data(torch.initial_seed() if self._seed is None else self._seed)
        initialize(engine, configs, list(self.shardable_parameters(module).values()), seed)
        return self.sharded_module_type(module, configs, engine)

    def _blueprint(self, module: Any, configs: list[Any], plan: Any, world_size: int) -> Blueprint:
        weights = self.shardable_parameters(module)
        if differing := sorted(set(weights) ^ set(plan)):
            lacking = "the plan" if differing[0] in weights else "the model"
            raise InputError(f"table {differing[0]!r} is not in {lacking}; plan again for this model")
        weighted = hasattr(module, "is_weighted") and module.is_weighted()
        tables = [table_of(config, weighted) for config in configs]
        if not isinstance(plan, CollectionPlan):
            stock = {t.name: TablePlan(layout_of(plan[t.name], t.shape, world_size), t.shape) for t in tables}
            plan = CollectionPlan(stock, world_size, get_local_size(world_size))
        optimizers = []
        for name, weight in weights.items():
            try:
                options = fused_options(weight, self.fused_params) | dict(plan[name].fused_params)
                optimizers.append(optimizer_spec(options, frozen=not weight.requires_grad))
            except InputError as error:
                raise InputError(f"table {name!r}: {error}") from None
        settings = replace(self._settings, exchange_dtype=self.exchange_dtype or plan.exchange_dtype)
        return Blueprint(tables, optimizers, plan, settings).checked(world_size)


class BagSharder(CollectionSharder):
    sharded_module_type = ShardedBags


class SequenceSharder(CollectionSharder):
    sharded_module_type = ShardedSequences
