"""Each table as a module with a `weight`, as the unsharded collections and stock sharders have it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchrec.optim.fused import EmptyFusedOptimizer

from coshard.errors import InputError
from coshard_torch.sharding.state import TableStates
from coshard_torch.upstream.torch import mark_as_fused, writes_to


class TableModule(nn.Module):
    """`weight` is a view of this rank's tiles, one under the other, and is empty if it has none.

    Tiles that differ in width or lie apart make no one view. The weight is then empty too, and `is_hidden`.
    Either way its `requires_grad` says whether the table is trained.
    """

    def __init__(self, states: Callable[[], TableStates], number: int, requires_grad: bool) -> None:
        super().__init__()
        self._states, self._number = states, number
        self.weight = nn.Parameter(states().local_weights(number)[0], requires_grad)
        if not states().engine.optimizers[number].external:
            mark_as_fused(self.weight, EmptyFusedOptimizer())
        self.follow()

    def follow(self) -> None:
        """Points the weight at the table's present tiles. It stays the same object, for those who hold it."""
        states = self._states()
        view, self.is_hidden = states.local_weights(self._number)
        if view.device == self.weight.device:
            self.weight.data = view
        else:
            # A tile has moved between the device and host memory, and a parameter cannot follow it there.
            self.weight.data, self.is_hidden = self.weight.new_empty(0), self.is_hidden or bool(len(view))
        self._writes = writes_to(self.weight)
        states.copies.watch(self._number, self.weight)

    def refuse_hidden_write(self) -> None:
        writes, self._writes = self._writes, writes_to(self.weight)
        if writes != self._writes:
            name = self._states().engine.tables[self._number].name
            raise InputError(
                f"the weight of table {name!r} was written, but it shows none of this rank's tiles, "
                "which make no one matrix; write into the shards of state_dict()"
            )

    def _apply(self, fn: Any, recurse: bool = True) -> TableModule:
        """The plan decides where a table is and of what type, so `to` and `half` leave it alone."""
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self._states().read(self._number, 0)

    @torch.no_grad()
    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = f"{prefix}weight"
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key != own]
        if own in state_dict:
            self._states().write(self._number, 0, state_dict[own])
        else:
            missing_keys.append(own)
