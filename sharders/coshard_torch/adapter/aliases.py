"""Views of a table that a script is given, made so that it is known when the script has let go of them."""

from __future__ import annotations

import weakref
from dataclasses import replace

from torch import Tensor

from coshard_torch.state.memory import under_own_storage
from coshard_torch.state.spread import Spread


class Aliases:
    """Each has a storage of its own, which lives as long as any tensor or array uses its memory."""

    def __init__(self) -> None:
        self._owners: list[weakref.ref[object]] = []

    def of(self, spread: Spread) -> Spread:
        self._forget_dead()
        return replace(spread, local={index: self.of_tensor(each) for index, each in spread.local.items()})

    def of_tensor(self, tensor: Tensor) -> Tensor:
        # A wrapper has no memory of its own.
        has_memory = type(tensor) is Tensor and not tensor.is_meta
        alias = under_own_storage(tensor) if has_memory else tensor.detach()
        self._owners.append(weakref.ref(alias.untyped_storage() if has_memory else alias))
        return alias

    def are_held(self) -> bool:
        self._forget_dead()
        return bool(self._owners)

    def _forget_dead(self) -> None:
        self._owners = [owner for owner in self._owners if owner() is not None]
