"""TorchRec's two collections, with tables that give every raw id a row of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torchrec import EmbeddingBagCollection, EmbeddingCollection

from coshard.errors import InputError
from coshard.files.schema import suggest
from coshard.workload.dynamic import Dynamic, DynamicUse
from coshard_torch.adapter.distributions import quantiles_of
from coshard_torch.adapter.modes import gives_rows, never_compiled, refuse_reentrant_checkpointing
from coshard_torch.adapter.tables import table_of
from coshard_torch.adapter.unsharded import UnshardedTable
from coshard_torch.tables.id_maps import DynamicTable
from coshard_torch.upstream.torchrec import maybe_td_to_kjt, stock_caller

USE_OUR_SHARDERS = "shard it with coshard_torch.sharders(), and outside any other module that has a sharder"


class DynamicCollection(nn.Module):
    """What the two have in common. `dynamic_tables` describes those of their tables that are not fixed."""

    dynamic_tables: dict[str, DynamicTable]
    # For a copy that every rank trains on the whole batch, to check the sharded tables against.
    is_reference = False

    def reset_parameters(self) -> None:
        """Dynamic tables forget all of their ids."""
        super().reset_parameters()  # type: ignore[misc]
        for table in self.modules():
            if isinstance(table, UnshardedTable):
                table.reset_parameters()

    def _make_dynamic(self, tables: Any, configs: Sequence[Any], policies: Mapping[str, Dynamic]) -> None:
        self.dynamic_tables = {}
        self._features_of: dict[UnshardedTable, list[str]] = {}
        for config in (each for each in configs if each.name in policies):
            described = DynamicTable(
                config.name, config.num_embeddings, policies[config.name], quantiles_of(config)
            )
            fixed: Any = tables[config.name]
            tables[config.name] = table = UnshardedTable(
                described, fixed.weight, getattr(fixed, "mode", None)
            )
            self.dynamic_tables[config.name] = described
            self._features_of[table] = config.feature_names

    def _take_in(self, features: Any) -> list[UnshardedTable]:
        """Gives the tables that a backward pass would train. All features of a table get rows together."""
        trainable = [table for table in self._features_of if table.weight.requires_grad]
        trained = trainable if torch.is_grad_enabled() else []
        if trainable:
            refuse_reentrant_checkpointing(self)
        if features.values().is_floating_point() and features.values().numel():
            raise InputError(f"the batch has ids of the type {features.values().dtype}; give int32 or int64")
        if trained and not self.is_reference and dist.is_initialized() and dist.get_world_size() > 1:
            raise InputError(
                f"the dynamic table {trained[0].described.name!r} is not sharded, so each of the "
                f"{dist.get_world_size()} ranks would give its rows to other ids; {USE_OUR_SHARDERS}"
            )
        by_key = features.to_dict()
        for table, keys in self._features_of.items():
            ids = torch.cat([by_key[key].values().long() for key in keys])
            table.take_in(ids, inserts=gives_rows(self) and table in trained)
        return trained

    def _refuse_stock_caller(self) -> None:
        """TorchRec's sharders and converters begin by asking a collection for its configs."""
        if self.dynamic_tables and (caller := stock_caller()):
            raise InputError(
                f"{caller} would take the raw ids of the dynamic table {next(iter(self.dynamic_tables))!r} "
                f"for row numbers; {USE_OUR_SHARDERS}, and serve it from an export"
            )


class DynamicEmbeddingBagCollection(DynamicCollection, EmbeddingBagCollection):
    """An `EmbeddingBagCollection` in which the tables that `dynamic` names take any int64 as an id.

    Such a table's `num_embeddings` is its capacity, and is rounded up to a multiple of 64.
    """

    def __init__(
        self,
        configs: Sequence[Any],
        dynamic: Mapping[str, Dynamic],
        is_weighted: bool = False,
        device: torch.device | None = None,
    ) -> None:
        policies = _checked_policies(configs, dynamic)
        configs = _in_whole_buckets(configs, policies)
        EmbeddingBagCollection.__init__(self, configs, is_weighted, device)
        self._make_dynamic(self.embedding_bags, configs, policies)

    def embedding_bag_configs(self) -> Any:
        self._refuse_stock_caller()
        return super().embedding_bag_configs()

    @never_compiled
    def forward(self, features: Any) -> Any:
        features = maybe_td_to_kjt(features, None)
        trained = self._take_in(features)
        output = super().forward(features)
        _tick_in_backward(trained, [output.values()])
        return output


class DynamicEmbeddingCollection(DynamicCollection, EmbeddingCollection):
    """An `EmbeddingCollection` in which the tables that `dynamic` names take any int64 as an id.

    Such a table's `num_embeddings` is its capacity, and is rounded up to a multiple of 64.
    """

    def __init__(
        self,
        configs: Sequence[Any],
        dynamic: Mapping[str, Dynamic],
        device: torch.device | None = None,
        need_indices: bool = False,
    ) -> None:
        policies = _checked_policies(configs, dynamic)
        configs = _in_whole_buckets(configs, policies)
        EmbeddingCollection.__init__(self, configs, device, need_indices)
        self._make_dynamic(self.embeddings, configs, policies)

    def embedding_configs(self) -> Any:
        self._refuse_stock_caller()
        return super().embedding_configs()

    @never_compiled
    def forward(self, features: Any) -> Any:
        features = maybe_td_to_kjt(features, None)
        trained = self._take_in(features)
        output = super().forward(features)
        _tick_in_backward(trained, [each.values() for each in output.values()])
        return output


def dynamic_tables_of(collection: nn.Module) -> dict[str, DynamicTable]:
    return collection.dynamic_tables if isinstance(collection, DynamicCollection) else {}


def _checked_policies(configs: Sequence[Any], dynamic: Mapping[str, Any]) -> dict[str, Dynamic]:
    """A workload's `table.dynamic` serves too, and is None for a fixed table."""
    if not isinstance(dynamic, Mapping):
        raise InputError("dynamic must be a dict, with a coshard.Dynamic() for the name of each such table")
    names = [config.name for config in configs]
    for name, policy in dynamic.items():
        if name not in names:
            raise InputError(f"dynamic names {name!r}, which is none of the tables; {suggest(name, names)}")
        if not isinstance(policy, Dynamic | DynamicUse | None):
            raise InputError(f"table {name!r}: its policy is {policy!r}; give a coshard.Dynamic()")
    return {
        name: policy if isinstance(policy, Dynamic) else policy.policy
        for name, policy in dynamic.items()
        if policy is not None
    }


def _in_whole_buckets(configs: Sequence[Any], policies: Mapping[str, Dynamic]) -> list[Any]:
    return [
        replace(config, num_embeddings=table_of(config, weighted=False, dynamic=True).num_embeddings)
        if config.name in policies
        else config
        for config in configs
    ]


def _tick_in_backward(tables: Sequence[UnshardedTable], outputs: Sequence[Tensor]) -> None:
    """As under the sharders, a backward pass through any output is a step for all of the tables."""

    def tick(_: object) -> None:
        for table in tables:
            table.tick()

    if tables:
        register_multi_grad_hook(outputs, tick, mode="any")
