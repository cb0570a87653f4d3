"""Refuses tables that share their weights, since sharding would give each a copy that is trained apart."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from coshard.errors import InputError


def refuse_ties(model: nn.Module, collections: Mapping[nn.Module, Mapping[str, Tensor]]) -> None:
    """`collections` has the weights of each, by table. A dense layer may be tied to a table too."""
    owners: dict[object, str] = {}
    for weights in collections.values():
        for name, weight in weights.items():
            if _memory_of(weight) in owners:
                raise _tied(name, f"table {owners[_memory_of(weight)]!r}")
            owners[_memory_of(weight)] = name
    for key, parameter in _dense_parameters(model, "", collections):
        if _memory_of(parameter) in owners:
            raise _tied(owners[_memory_of(parameter)], key)


class SeenWeights:
    """A sharder is shown one collection at a time, and may have been given another planner's plan."""

    def __init__(self) -> None:
        self._owners = WeakIdKeyDictionary()

    def add(self, collection: nn.Module, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            owner, first = self._owners.setdefault(weight, (weakref.ref(collection), name))
            if owner() is not collection or first != name:
                raise _tied(name, f"table {first!r}")


def forbid_lookups(collection: nn.Module, path: str) -> None:
    """For a collection that stands at several paths. TorchRec may leave it unsharded at all but the first."""

    def refuse(*_: Any) -> NoReturn:
        raise InputError(
            f"the collection {path!r} stands at another path too, where it was left unsharded and would be "
            "trained apart; keep it at one path, and call it from there"
        )

    collection.register_forward_pre_hook(refuse)


def _dense_parameters(
    module: nn.Module, prefix: str, collections: Mapping[nn.Module, object]
) -> Iterator[tuple[str, Tensor]]:
    if module not in collections:
        yield from module.named_parameters(prefix, recurse=False)
        for name, child in module.named_children():
            yield from _dense_parameters(child, f"{prefix}.{name}".removeprefix("."), collections)


def _memory_of(weight: Tensor) -> object:
    """Weights are also tied by assigning to `.data`. On `meta`, only the object tells."""
    has_memory = type(weight) in (Tensor, nn.Parameter) and not weight.is_meta and weight.numel()
    return (weight.device, weight.data_ptr()) if has_memory else id(weight)


def _tied(table: str, other: str) -> InputError:
    return InputError(
        f"table {table!r} shares its weight with {other}, and sharding would untie them; give each its own "
        "weight, or let one table serve both features"
    )
