"""TorchRec's table configs as Coshard's tables, and a sharded table's first weights."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard.files.document import Document
from coshard.files.schema import validate
from coshard.workload.table import Table
from coshard_torch.resharding.stored import Stored, copy
from coshard_torch.sharding.state import TableStates
from coshard_torch.stores.initial import fill_uniform


def table_of(config: Any, weighted: bool, **fields: Any) -> Table:
    """From an `EmbeddingBagConfig` or an `EmbeddingConfig`. `fields` add to what it says."""
    if getattr(config, "use_virtual_table", False):
        raise InputError(
            f"table {config.name!r}: use_virtual_table is not supported; use TorchRec's sharders"
        )
    if config.data_type.name not in ("FP32", "FP16"):
        raise InputError(
            f"table {config.name!r}: the data_type {config.data_type.name} cannot be trained; "
            "use FP32 or FP16"
        )
    features = config.feature_names or [config.name]
    data = {
        "name": config.name,
        "num_embeddings": config.num_embeddings,
        "embedding_dim": config.embedding_dim,
        "data_type": config.data_type.name,
        "pooling": config.pooling.name if hasattr(config, "pooling") else "sequence",
        "weighted": weighted,
        "features": features,
        "pooling_factors": [1.0] * len(features),
    }
    return validate(Table, Document(f"table {config.name!r}", data | fields))


def initialize(states: TableStates, configs: Sequence[Any], weights: Sequence[Tensor], seed: int) -> None:
    """Keeps weights that exist. Those on `meta` are drawn by position, or by a custom `init_fn`."""
    group, custom, kept = states.engine.group, {}, []
    for number, (config, weight, (stored, *_)) in enumerate(
        zip(configs, weights, states.stored, strict=True)
    ):
        if not weight.is_meta:
            copy(group, [(Stored.whole(weight.detach(), range(group.size)), stored)])
            kept.append(number)
        elif (bounds := _uniform_bounds(config)) is None:
            warnings.warn(
                f"table {config.name!r}: its init_fn runs on each shard, "
                "so its first weights depend on the layout",
                stacklevel=2,
            )
            custom[number] = config
        else:
            for index, tensor in stored.local.items():
                rows, (columns,) = stored.blocks[index].ranges
                fill_uniform(tensor, rows, columns, config.name, seed, *bounds)
    draw_again(states, custom)
    # Each rank built its own unsharded model, and copies have to start alike.
    states.equalise(kept)
    states.note_writes()


@torch.no_grad()
def draw_again(states: TableStates, configs: Mapping[int, Any]) -> None:
    """Runs these tables' `init_fn` on each tile.

    Ranks draw their own values, so copies are then made equal.
    """
    for number, config in configs.items():
        states.flush(number)
        for tensor in states.weights(number).local.values():
            config.init_fn(tensor)
    states.equalise(configs)


def _uniform_bounds(config: Any) -> tuple[float, float] | None:
    """TorchRec turns `weight_init_min` and `weight_init_max` into an `init_fn` of this form."""
    function = config.init_fn
    if (
        isinstance(function, partial)
        and function.func is torch.nn.init.uniform_
        and {*function.keywords} == {"a", "b"}
    ):
        low, high = config.weight_init_min, config.weight_init_max
        return function.keywords["a"] if low is None else low, function.keywords[
            "b"
        ] if high is None else high
    return None
