"""The tables, parameters and fused optimizers of a model that has no wrappers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_modules import EmbeddingBagCollectionInterface, EmbeddingCollectionInterface
from torchrec.optim.fused import FusedOptimizerModule

from coshard_torch.adapter.wrappers import walk
from coshard_torch.checkpoint.keys import MODEL
from coshard_torch.upstream.torch import children_of

_COLLECTIONS = (EmbeddingBagCollectionInterface, EmbeddingCollectionInterface, ShardedModule)


class LiveTable(NamedTuple):
    name: str
    collection: nn.Module


def tables_of(model: nn.Module) -> dict[str, LiveTable]:
    """By the key of the weights. They are told by the type of their collection, and never by a name."""
    tables = {}
    for path, module in walk(model):
        for attribute in ("embedding_bags", "embeddings") if isinstance(module, _COLLECTIONS) else ():
            if isinstance(members := getattr(module, attribute, None), nn.ModuleDict):
                for name in members:
                    key = f"{path}.{attribute}.{name}.weight".removeprefix(".")
                    tables[MODEL + key] = LiveTable(name, module)
    return tables


def parameter_names(model: nn.Module) -> dict[Tensor, str]:
    """A parameter that stands twice has its first name."""
    names: dict[Tensor, str] = {}
    for path, module in _outermost(model, "", ShardedModule):
        for name, parameter in module.named_parameters(path, recurse=isinstance(module, ShardedModule)):
            names.setdefault(parameter, name)
    return names


def fused_optimizers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each with its module's path, as `DistributedModelParallel` would find them."""
    for path, module in _outermost(model, "", FusedOptimizerModule):
        if isinstance(module, FusedOptimizerModule):
            yield path, module.fused_optimizer


def _outermost(module: Any, path: str, opaque: type) -> Iterator[tuple[str, Any]]:
    """Every module that is not inside an `opaque` one."""
    yield path, module
    if not isinstance(module, opaque):
        for name, child in children_of(module).items():
            yield from _outermost(child, f"{path}.{name}".removeprefix("."), opaque)
