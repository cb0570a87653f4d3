"""Collections in which a stock plan shards a table on the dense kernel, as TorchRec's helpers do by default.

Each shard of such a table is a parameter of the script's optimizer. Only stock sharders run that.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from coshard.errors import InputError
from coshard.plan.model import digest_of
from coshard.targets import TORCHREC
from coshard_torch.adapter.collection_plan import CollectionPlan, layout_of
from coshard_torch.adapter.tables import table_of

FUSE_IT = 'give it compute_kernel="fused", or make it data-parallel'
_NEVER_FUSED = ("dense", "quant", "quant_uvm", "quant_uvm_caching")


def is_sharded_and_dense(entry: Any) -> bool:
    return bool(entry.compute_kernel == "dense" and entry.sharding_type != "data_parallel")


def table_for_stock_sharders(plan: Mapping[str, Any]) -> str | None:
    if isinstance(plan, CollectionPlan):
        return None
    return next((name for name, entry in plan.items() if is_sharded_and_dense(entry)), None)


def fused_table(plan: Mapping[str, Any]) -> str | None:
    """One that stock sharders would update in the backward pass."""
    return next((name for name, each in plan.items() if each.compute_kernel not in _NEVER_FUSED), None)


def shard_unless_fused(
    shard: Callable[..., Any], module: Any, params: Any, *others: Any, **named: Any
) -> Any:
    """Under `update="step"`, for a module that only a stock sharder knows."""
    if (name := fused_table(params)) and any(each.requires_grad for each in module.parameters()):
        raise InputError(
            f"table {name!r} is in a {type(module).__name__}, which only stock sharders run, and they have "
            'no update="step"; use an EmbeddingBagCollection or an EmbeddingCollection, or freeze it'
        )
    return shard(module, params, *others, **named)


def checked_digest(plan: Mapping[str, Any], configs: Sequence[Any], world_size: int) -> str:
    """Refuses what stock sharders would get wrong without a word."""
    if missing := [config.name for config in configs if config.name not in plan]:
        raise InputError(f"table {missing[0]!r} is not in the plan; plan again for this model")
    tables = [table_of(config, weighted=False) for config in configs]
    members = [(table, layout_of(plan[table.name], table.shape, world_size)) for table in tables]
    try:
        TORCHREC.check_results(members)
    except InputError as error:
        raise InputError(
            f"table {table_for_stock_sharders(plan)!r} is sharded on the dense kernel, so stock sharders "
            f"run its collection, and {error}"
        ) from None
    return digest_of([repr(plan[table.name]) for table in tables])
