"""Notices a `GradScaler` that scales a collection's loss, which nothing in a backward pass says."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from coshard.errors import InputError
from coshard_torch.upstream.gradients import Scalers

_scalers = Scalers()
_GIVE_IT_THE_TABLES = "give model.fused_optimizer to the scaler's step(), alone or in a CombinedOptimizer"


class ScalerWatch:
    """A scaler counts as this collection's if its first use falls between a lookup and its backward pass.

    So one that serves another model of the process is left alone.
    """

    def __init__(self) -> None:
        self._own: WeakSet[Any] = WeakSet()
        self.has_unscaled = False

    def at_lookup(self) -> Sequence[Any]:
        return _scalers.used()

    def at_backward(self, used_at_lookup: Sequence[Any]) -> None:
        if used := _scalers.used():
            self._own.update(each for each in used if each not in used_at_lookup)

    def refuse_update_in_backward(self) -> None:
        if self._own:
            raise InputError(
                "a GradScaler scales the loss, and tables that are updated in the backward pass would be "
                'trained on scaled gradients, overflows included; pass update="step" to sharders(), and '
                + _GIVE_IT_THE_TABLES
            )

    def refuse_step_without_scaler(self) -> None:
        if self._own and not self.has_unscaled:
            raise InputError(
                "a GradScaler scales the loss, and has not unscaled the tables' gradients; "
                + _GIVE_IT_THE_TABLES
            )
