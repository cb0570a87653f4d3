"""Collections that a job leaves unsharded, although a sharder could take them."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn

from coshard_torch.adapter.dynamic import dynamic_tables_of
from coshard_torch.adapter.sharder import sharders as our_sharders
from coshard_torch.planning.collections import find_collections


def unsharded_beside(model: nn.Module, sharded: Collection[str], sharders: Sequence[Any] = ()) -> list[str]:
    """The paths of the model's other collections. A dynamic one is never left unsharded."""
    return [
        each.path
        for each in find_collections(model, [*our_sharders(), *sharders])
        if not any(_is_within(each.path, path) or _is_within(path, each.path) for path in sharded)
        and not dynamic_tables_of(each.module)
    ]


def left_unsharded_by(sharding_plan: Any, model: nn.Module, sharders: Sequence[Any] = ()) -> list[str]:
    """A plan that is empty, or names a module that the model lacks, says nothing of this model's others."""
    sharded = {path for path, entries in sharding_plan.plan.items() if entries}
    if not sharded or not sharded <= {path for path, _ in model.named_modules()}:
        return []
    return unsharded_beside(model, sharded, sharders)


def passing_over(paths: Collection[str], model: nn.Module, sharders: Sequence[Any]) -> Sequence[Any]:
    """Sharders that find no table under these paths."""
    modules = {module for path, module in model.named_modules() if path in paths}

    def narrowed(sharder: Any) -> Any:
        made = copy.copy(sharder)
        made.shardable_parameters = lambda module: (
            {} if module in modules else sharder.shardable_parameters(module)
        )
        return made

    types = set(map(type, modules))
    return [narrowed(each) if each.module_type in types else each for each in sharders]


def with_dense_stand_ins(paths: Collection[str], model: nn.Module) -> nn.Module:
    """TorchRec's storage reservations count nothing of a module whose type has a sharder. So this is the
    model beside plain parameters that are as large as those of its unsharded collections."""
    if not paths:
        return model
    weights = (weight for path in paths for weight in model.get_submodule(path).parameters())
    return nn.ModuleList([model, nn.ParameterList(each.detach().to("meta") for each in weights)])


def _is_within(inner: str, outer: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")
