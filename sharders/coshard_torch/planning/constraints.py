"""TorchRec's `ParameterConstraints`, and what a sharder says that it runs, as Coshard's constraints."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.types import ShardingType

from coshard.errors import InputError
from coshard.planning.narrowing import CACHE_FRACTIONS
from coshard_torch.adapter.options import needs_whole_rows
from coshard_torch.adapter.sharder import CollectionSharder

PLAIN_KERNELS = {"dense", "fused", "fused_uvm", "fused_uvm_caching"}
_TYPES = [sharding_type.value for sharding_type in ShardingType]
# A feature processor weighs ids by their place in the bag, which a row split loses.
_ROW_SPLITS = ("row_wise", "table_row_wise", "grid_shard")
COLUMN_SPLITS = {"column_wise", "table_column_wise", "grid_shard"}


@dataclass
class Offer(ParameterConstraints):
    """The constraints that an enumerator's options amount to. `replicas` is Coshard's own constraint."""

    replicas: bool | None = None


def traffic_fields(wanted: Any, features: int, batch_size: int) -> dict[str, Any]:
    """A single pooling factor stands for every feature of the table."""
    if wanted is None:
        return {}

    def per_feature(name: str, default: float) -> list[float]:
        values = list(getattr(wanted, name) or [default])
        if len(values) not in (1, features):
            raise InputError(f"{name} lists {len(values)}, and the table has {features} features")
        return values * (features // len(values))

    bags = zip(per_feature("num_poolings", 1), per_feature("batch_sizes", batch_size), strict=True)
    per_sample = [poolings * size / batch_size for poolings, size in bags]
    return {
        "pooling_factors": per_feature("pooling_factors", 1),
        "bags_per_sample": None if set(per_sample) == {1} else per_sample,
    }


def wants_dense_kernel(wanted: Any) -> bool:
    """Whether TorchRec's planner would have no other kernel to give the table.

    It has none for data-parallel.
    """
    types, kernels = (set(asked_for(wanted, name)) for name in ("sharding_types", "compute_kernels"))
    return kernels == {"dense"} or (types == {"data_parallel"} and "fused" not in kernels)


def wants_column_splits(wanted: Any) -> bool:
    """Whether the constraints name a type that cuts columns or, naming no type, say how narrowly to cut."""
    if types := set(asked_for(wanted, "sharding_types")):
        return bool(types & COLUMN_SPLITS)
    return getattr(wanted, "min_partition", None) is not None


def wants_prefetching(wanted: Any, options: Mapping[str, Any]) -> bool:
    stated = getattr(getattr(wanted, "cache_params", None), "prefetch_pipeline", None)
    return bool(stated or options.get("prefetch_pipeline"))


def layout_constraints(
    wanted: Any, sharder: Any, device: str, options: Mapping[str, Any], keeps_rows_whole: bool
) -> dict[str, Any]:
    for name in ("key_value_params", "use_virtual_table"):
        if getattr(wanted, name, None):
            raise InputError(
                f"the constraint {name} is not supported here; use Planner with TorchRec's sharders"
            )
    if getattr(wanted, "device_group", None) not in (None, device):
        raise InputError(f"the constraint device_group={wanted.device_group!r} is not the topology's device")
    asked_types = asked_for(wanted, "sharding_types")
    asked_kernels = set(asked_for(wanted, "compute_kernels"))
    if asked_kernels and not asked_kernels & PLAIN_KERNELS:
        raise InputError(
            f"compute_kernels {sorted(asked_kernels)} are not supported; "
            f"use {', '.join(sorted(PLAIN_KERNELS))}"
        )

    is_ours = isinstance(sharder, CollectionSharder)
    # TorchRec knows no NPU. On a CPU it offers no row splits, but it runs those that are asked for.
    like = "cpu" if device == "cpu" and not asked_types else "cuda"
    offered = _TYPES if is_ours else sharder.sharding_types(like)
    types = [each for each in offered if not asked_types or each in asked_types]
    if isinstance(sharder, FeatureProcessedEmbeddingBagCollectionSharder):
        types = [each for each in types if each not in _ROW_SPLITS]
    kernels = {
        each: set(sharder.compute_kernels(each, like)) & (asked_kernels or PLAIN_KERNELS) for each in types
    }
    if is_ours and "data_parallel" in kernels and "fused" in asked_kernels:
        kernels["data_parallel"] = {"fused"}
    allowed = [each for each in _TYPES if kernels.get(each)]
    if not allowed:
        raise InputError(
            f"{type(sharder).__name__} runs none of the sharding_types and compute_kernels asked for"
        )

    is_plain = is_ours or has_plain_sharder(sharder)
    unrestricted = is_plain and not asked_types and allowed == [each for each in _TYPES if each in types]
    if keeps_rows_whole:
        # To name such a layout would be to ask for it.
        allowed = [each for each in allowed if each not in COLUMN_SPLITS] or allowed
    constraints = {
        "layouts": None if unrestricted else allowed,
        "replicas": getattr(wanted, "replicas", None),
        "min_width": getattr(wanted, "min_partition", None),
        "column_splits": (needs_whole_rows(options) and not keeps_rows_whole) or None,
    }
    return (
        constraints
        if device == "cpu"
        else constraints | _memory(wanted, set().union(*kernels.values()), options)
    )


def _memory(wanted: Any, kernels: set[str], options: Mapping[str, Any]) -> dict[str, Any]:
    if getattr(wanted, "enforce_hbm", None) or not kernels & {"fused_uvm", "fused_uvm_caching"}:
        return {"memory": "device"}
    stated = getattr(getattr(wanted, "cache_params", None), "load_factor", None) or options.get(
        "cache_load_factor"
    )
    fractions = [0.0] * ("fused_uvm" in kernels)
    if "fused_uvm_caching" in kernels:
        fractions += [stated] if stated else CACHE_FRACTIONS[1:]
    return {
        "memory": None if kernels & {"fused", "dense"} else "host",
        "host_cache": None if tuple(fractions) == CACHE_FRACTIONS else fractions,
    }


def asked_for(wanted: Any, name: str) -> list[str]:
    """The `sharding_types` or the `compute_kernels` of a `ParameterConstraints`, which may be None."""
    return [str(getattr(each, "value", each)) for each in getattr(wanted, name, None) or []]


def has_plain_sharder(sharder: Any) -> bool:
    return type(sharder) in (EmbeddingBagCollectionSharder, EmbeddingCollectionSharder)
