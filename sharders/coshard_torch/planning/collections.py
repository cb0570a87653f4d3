"""Finds the tables of a model that its sharders will shard, and describes them as a workload."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection

from coshard.errors import InputError
from coshard.files.document import Document
from coshard.files.schema import validate
from coshard.targets import NATIVE, TORCHREC
from coshard.workload.model import Table, TargetName, Workload
from coshard_torch.planning.constraints import (
    layout_constraints,
    traffic_fields,
    wants_dense_kernel,
    wants_prefetching,
)
from coshard_torch.sharding.options import fused_options, planned_optimizer
from coshard_torch.sharding.sharder import CollectionSharder, sharders
from coshard_torch.sharding.tables import table_of

# TorchRec's planner assumes it when given none.
DEFAULT_BATCH_SIZE = 512


@dataclass(frozen=True)
class Collection:
    path: str
    module: nn.Module
    sharder: Any
    weights: dict[str, Tensor]

    @property
    def is_ours(self) -> bool:
        return isinstance(self.sharder, CollectionSharder)


def find_collections(model: nn.Module, given: Sequence[Any]) -> list[Collection]:
    """In the order in which `DistributedModelParallel` meets them."""
    by_type = {sharder.module_type: sharder for sharder in given}
    seen: set[nn.Module] = set()

    def walk(path: str, module: nn.Module) -> Iterator[Collection]:
        if module in seen:
            return
        seen.add(module)
        if (sharder := by_type.get(type(module))) is not None:
            yield Collection(path, module, sharder, sharder.shardable_parameters(module))
            return
        for name, child in module.named_children():
            yield from walk(f"{path}.{name}".removeprefix("."), child)

    return [collection for collection in walk("", model) if collection.weights]


def target_of(collections: Sequence[Collection]) -> TargetName:
    return (NATIVE if any(collection.is_ours for collection in collections) else TORCHREC).name


def workload_of(
    model: nn.Module, batch_size: int = DEFAULT_BATCH_SIZE, constraints: Mapping[str, Any] | None = None
) -> Workload:
    """An unsharded model's tables, which may be on `meta`. `.save(path)` writes the workload file.

    `constraints` are TorchRec's `ParameterConstraints`, by table; they carry the pooling factors.
    """
    return describe(find_collections(model, sharders()), batch_size, constraints or {}, "cuda")


def describe(
    collections: Sequence[Collection], batch_size: int, constraints: Mapping[str, Any], device: str
) -> Workload:
    if not collections:
        raise InputError("the model has no module that these sharders shard")
    names = Counter(name for collection in collections for name in collection.weights)
    if unknown := sorted(set(constraints) - set(names)):
        warnings.warn(f"the constraints name tables that the model lacks: {', '.join(unknown)}", stacklevel=3)
    has_ours, prefetches = any(collection.is_ours for collection in collections), False
    tables = []
    for collection in collections:
        configs = _configs(collection)
        for name, weight in collection.weights.items():
            config, weighted = configs[name]
            wanted = constraints.get(name)
            try:
                options = fused_options(weight, getattr(collection.sharder, "fused_params", None))
                fields = traffic_fields(wanted, len(config.feature_names or [name]), batch_size) | {
                    "name": f"{collection.path}.{name}" if names[name] > 1 else name,
                    "module": collection.path,
                    "optimizer": planned_optimizer(options),
                    "target": TORCHREC.name if has_ours and not collection.is_ours else None,
                    "constraints": layout_constraints(wanted, collection.sharder, device, options),
                }
                prefetches |= wants_prefetching(wanted, options)
                fields["dense_kernel"] = collection.is_ours and wants_dense_kernel(wanted)
            except InputError as error:
                raise InputError(f"table {name!r}: {error}") from None
            tables.append(table_of(config, weighted, **fields))
    return _with_common_optimizer(
        tables, batch_size=batch_size, pipeline="prefetch" if prefetches else "none"
    )


def _configs(collection: Collection) -> dict[str, tuple[Any, bool]]:
    """Each table's config, and whether it is weighted, from the plain collections inside the module."""
    found: dict[str, tuple[Any, bool]] = {}
    for inner in collection.module.modules():
        if isinstance(inner, EmbeddingCollection):
            found |= {config.name: (config, False) for config in inner.embedding_configs()}
        elif isinstance(inner, EmbeddingBagCollection) or hasattr(inner, "fused_optimizer"):
            bags: Any = inner
            found |= {config.name: (config, bags.is_weighted()) for config in bags.embedding_bag_configs()}
    if isinstance(collection.module, EmbeddingTower | EmbeddingTowerCollection) or set(
        collection.weights
    ) - set(found):
        kind = type(collection.module).__name__
        raise InputError(f"{collection.path or 'the model'}: {kind} is not supported; use TorchRec's planner")
    return found


def _with_common_optimizer(tables: list[Table], **settings: object) -> Workload:
    common = Counter(table.optimizer for table in tables).most_common(1)[0][0]
    plain = [
        table.model_copy(update={"optimizer": None}) if table.optimizer == common else table
        for table in tables
    ]
    return validate(Workload, Document("the model", {**settings, "optimizer": common, "tables": plain}))
