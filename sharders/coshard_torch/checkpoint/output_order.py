"""The order of the keys in each collection's `KeyedTensor`.

Stock sharders order the keys by the plan, and ours as the unsharded module does. A model that feeds
`values()` straight to a layer has learned one order, and predicts wrongly under any other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, KeyedTensor
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection

from coshard_torch.adapter.modules import ShardedBags
from coshard_torch.adapter.wrappers import walk
from coshard_torch.checkpoint.id_maps import MANAGED_COLLECTION
from coshard_torch.checkpoint.saved import renamed
from coshard_torch.upstream.torchrec import stock_output_keys

_KEPT = "coshard_output_order"


def output_orders(model: nn.Module) -> dict[str, list[str]]:
    """By each collection's path."""
    return {path: getattr(module, _KEPT, keys) for path, module, keys in _collections(model)}


def keep_orders(model: nn.Module, saved: Mapping[str, Sequence[str]]) -> None:
    """From now on, each collection gives the keys that it shares with the checkpoint in the saved order."""
    # A dynamic collection may have taken the place of a managed one, which had its tables a level down.
    moved_up = {path.removesuffix(MANAGED_COLLECTION).removesuffix("."): keys for path, keys in saved.items()}
    saved = renamed({**moved_up, **saved}, output_orders(model))
    for path, module, keys in _collections(model):
        if path in saved and _with_new_last(saved[path], keys) != getattr(module, _KEPT, keys):
            if not hasattr(module, _KEPT):
                _reorder_outputs(module)
            setattr(module, _KEPT, _with_new_last(saved[path], keys))


def _with_new_last(saved: Sequence[str], keys: list[str]) -> list[str]:
    return [*(key for key in saved if key in keys), *(key for key in keys if key not in saved)]


def _collections(model: Any) -> Iterator[tuple[str, Any, list[str]]]:
    for path, module in walk(model):
        if isinstance(module, ShardedBags):
            yield path, module, module.output_keys
        elif isinstance(module, EmbeddingBagCollection | ShardedEmbeddingBagCollection):
            yield path, module, stock_output_keys(module)


def _reorder_outputs(module: Any) -> None:
    def in_order(output: Any) -> Any:
        keys = getattr(module, _KEPT)
        if output.keys() == keys:
            return output
        parts = output.to_dict()
        return KeyedTensor(
            keys, [parts[key].shape[1] for key in keys], torch.cat([parts[key] for key in keys], dim=1)
        )

    def with_callback(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            awaitable = method(*arguments, **options)
            awaitable.callbacks.append(in_order)
            return awaitable

        return call

    if isinstance(module, EmbeddingBagCollection):
        module.register_forward_hook(lambda _, __, output: in_order(output))
        return
    # Pipelines call these and not `forward`, so a hook would be passed over.
    for name in ("output_dist", "compute_and_output_dist"):
        setattr(module, name, with_callback(getattr(module, name)))
