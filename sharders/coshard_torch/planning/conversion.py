"""Coshard's plans as TorchRec's `ShardingPlan`s, and back."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torchrec.distributed.comm import get_topology_domain_multiple
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import (
    CacheParams,
    EmbeddingModuleShardingPlan,
    ParameterSharding,
    ShardingPlan,
)

from coshard import api
from coshard.errors import InputError
from coshard.files.schema import suggest
from coshard.files.text import StrPath
from coshard.placement.kinds import kind_of
from coshard.plan.model import Plan
from coshard.targets import TORCHREC
from coshard.topology.hardware import HardwareProfile
from coshard_torch.planning.collections import (
    DEFAULT_BATCH_SIZE,
    Collection,
    describe,
    find_collections,
    target_of,
)
from coshard_torch.planning.machines import machine_of
from coshard_torch.sharding.collection_plan import (
    HANDED_ON,
    CollectionPlan,
    TablePlan,
    fused_params_of,
    layout_of,
)
from coshard_torch.sharding.sharder import sharders as our_sharders
from coshard_torch.upstream.torch import EnumerableShardingSpec, ShardMetadata


def sharding_plan(plan: Plan | StrPath, model: nn.Module, sharders: Sequence[Any] | None = None) -> Any:
    """A saved plan as the `ShardingPlan` for `model`, without planning again.

    `sharders` default to those of the plan's target. The plan and the model must have the same tables.
    """
    plan = as_plan(plan)
    if sharders is None:
        sharders = get_default_sharders() if plan.runner.is_stock else our_sharders()
    return to_sharding_plan(plan, find_collections(model, sharders), {})


def import_plan(
    stock_plan: Any,
    model: nn.Module,
    topology: Any = None,
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    constraints: Mapping[str, Any] | None = None,
    hardware: HardwareProfile | str | None = None,
) -> api.Plan:
    """A `ShardingPlan` for the unsharded `model` as a Coshard plan, to save, diff or start from."""
    machine = machine_of(topology, hardware)
    is_ours = any(isinstance(entry, CollectionPlan) for entry in stock_plan.plan.values())
    collections = find_collections(model, our_sharders() if is_ours else get_default_sharders())
    workload = describe(collections, batch_size, constraints or {}, machine.compute_device)
    workload = workload.replace(constraints=[{"tables": "*", "column_splits": True}])
    sources = ((collection.path, name) for collection in collections for name in collection.weights)
    layouts = {}
    for (path, name), table in zip(sources, workload.tables, strict=True):
        try:
            if name not in stock_plan.plan.get(path, {}):
                raise InputError(f"the ShardingPlan has no entry for it under {path!r}")
            layouts[table.name] = layout_of(stock_plan.plan[path][name], table.shape, machine.world_size)
            layouts[table.name].check(table.shape, machine.world_size, table.pooled)
        except InputError as error:
            raise InputError(f"table {name!r}: {error}") from None
    return api.Plan(workload, machine, target_of(collections), layouts)


def as_plan(plan: Plan | StrPath) -> Plan:
    return plan if isinstance(plan, Plan) else api.Plan.load(plan)


def planned_name(plan: Plan, path: str, name: str) -> str:
    """A table whose name stands in several collections is planned under its path as well."""
    planned = next((each for each in (f"{path}.{name}", name) if each in plan.tables), None)
    if planned is None:
        raise InputError(
            f"the model's table {name!r} is not in the plan; plan again, or {suggest(name, plan.tables)}"
        )
    if (module := plan.tables[planned].module) not in (None, path):
        raise InputError(
            f"table {name!r} is in the module {path!r}, and the plan says {module!r}; mend the plan"
        )
    return planned


def collection_plan(
    plan: Plan, names: Mapping[str, str], constraints: Mapping[str, Any] | None = None
) -> CollectionPlan:
    """`names` maps a collection's tables to their names in the plan."""
    tables = {
        name: TablePlan(
            plan.layouts[planned],
            plan.tables[planned].shape,
            fused_params_of((constraints or {}).get(name)),
            _kernel_of(plan, planned),
        )
        for name, planned in names.items()
    }
    return CollectionPlan(tables, plan.world_size, plan.machine.pod_ranks, plan.exchange_dtype, plan.digest)


def _kernel_of(plan: Plan, name: str) -> str:
    """In a plan for stock sharders, every data-parallel table is on the dense kernel."""
    table = plan.tables[name]
    is_stock = plan.runner_of(table).is_stock
    is_dense = table.dense_kernel or (is_stock and kind_of(plan.layouts[name], table.shape) == "replicated")
    return "dense" if is_dense else "fused"


def to_sharding_plan(plan: Plan, collections: Sequence[Collection], constraints: Mapping[str, Any]) -> Any:
    entries, unused = {}, dict.fromkeys(plan.tables)
    for collection in collections:
        names = {name: planned_name(plan, collection.path, name) for name in collection.weights}
        for name, planned in names.items():
            unused.pop(planned, None)
            if (shape := tuple(collection.weights[name].shape)) != plan.tables[planned].shape:
                raise InputError(
                    f"table {name!r} has the shape {shape} in the model, and {plan.tables[planned].shape} "
                    "in the plan; plan again"
                )
        if collection.is_ours:
            entries[collection.path] = collection_plan(plan, names, constraints)
        else:
            stock = {
                name: _parameter_sharding(plan, planned, constraints.get(name))
                for name, planned in names.items()
            }
            TORCHREC.check_collection(
                [(plan.tables[planned], plan.layouts[planned]) for planned in names.values()]
            )
            entries[collection.path] = EmbeddingModuleShardingPlan(stock)
    if unused:
        raise InputError(
            f"the plan's table {next(iter(unused))!r} is not in the model; plan again for this model"
        )
    return ShardingPlan(entries)


def _parameter_sharding(plan: Plan, name: str, wanted: Any) -> Any:
    machine = plan.machine
    stock = TORCHREC.sharding(plan.tables[name], plan.layouts[name], machine)
    is_by_pod = stock.sharding_type in ("table_row_wise", "grid_shard") and machine.pod_size > 1
    if is_by_pod and dist.is_initialized() and (get_topology_domain_multiple() or 1) != machine.pod_size:
        raise InputError(
            f"table {name!r} is cut over a pod of {machine.pod_size} hosts, and stock sharders would group "
            f"ranks otherwise; set TOPOLOGY_DOMAIN_MULTIPLE={machine.pod_size}, or plan again with pod_size 1"
        )
    cache = copy.copy(getattr(wanted, "cache_params", None))
    if stock.cache_load_factor is not None:
        cache = cache or CacheParams()
        cache.load_factor = stock.cache_load_factor

    def place(rank: int) -> str:
        index = "" if machine.on_cpu else f":{rank % machine.local_world_size}"
        return f"rank:{rank}/{machine.compute_device}{index}"

    spec = None
    if stock.sharding_type != "data_parallel":
        try:
            spec = EnumerableShardingSpec(
                [ShardMetadata([*s.offsets], [*s.sizes], place(s.rank)) for s in stock.shards]
            )
        except RuntimeError:
            raise InputError(
                f"torch does not know the device {machine.compute_device}; import torch_npu or its like"
            ) from None
    return ParameterSharding(
        sharding_type=stock.sharding_type,
        compute_kernel=stock.compute_kernel,
        ranks=[shard.rank for shard in stock.shards],
        sharding_spec=spec,
        cache_params=cache,
        **{field: getattr(wanted, field, None) for field in HANDED_ON},
    )
