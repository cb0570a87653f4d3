"""Each table as a module with a `weight`, as the unsharded collections and stock sharders have it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from coshard.errors import InputError
from coshard_torch.adapter.aliases import Aliases
from coshard_torch.adapter.optimizer import OwnOptimizer, WeightWithGradient
from coshard_torch.adapter.state_dicts import StateDicts
from coshard_torch.adapter.stepping import Stepping
from coshard_torch.adapter.unsharded import is_whole_in
from coshard_torch.adapter.watching import Untouched, watch
from coshard_torch.upstream.torch import mark_as_fused, writes_to

_CLOCK = "id_map.clock"


class _MapNames(nn.Module):
    """Empty buffers, since `shard_modules` insists on the unsharded table's names. The table has the map."""

    def __init__(self, names: Iterable[str], device: torch.device) -> None:
        super().__init__()
        for name in names:
            self.register_buffer(name, torch.empty(0, device=device), persistent=False)

    def _load_from_state_dict(self, *_: Any) -> None:
        pass


class TableModule(nn.Module):
    """`weight` is a view of this rank's tiles, one under the other, and is empty if it has none.

    Tiles that differ in width or lie apart make no one view. The weight is then empty too, and `is_hidden`.
    Either way its `requires_grad` says whether the table is trained.
    """

    def __init__(
        self, state_dicts: StateDicts, number: int, requires_grad: bool, stepping: Stepping | None
    ) -> None:
        super().__init__()
        self._state_dicts = state_dicts
        self._store = state_dicts.table_store
        self._number = number
        self._views = Aliases()
        parts = self._store.map_kinds(number)
        self._kinds = {"weight": 0} | {f"id_map.{name}": kind for name, kind in parts.items()}
        self._clock = torch.from_numpy(self._store.progress.clocks[number]) if parts else None
        self.weight = nn.Parameter(self._view(), requires_grad)
        if parts:
            self.id_map = _MapNames([*parts, "clock"], self._store.transport.device)
        self._optimizer = None
        if not self._store.optimizers[number].external:
            if stepping:
                self.weight.__class__ = WeightWithGradient
            self._optimizer = OwnOptimizer(state_dicts, number, self.weight, stepping)
            mark_as_fused(self.weight, self._optimizer)
        self.follow()

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 would take the weight for one that is equal on all ranks."""
        if name == "weight" and isinstance(value, DTensor):
            raise InputError(
                f"table {self._store.tables[self._number].name!r} is sharded already; call fully_shard on "
                "the dense modules only, or pass the tables' parameters as its ignored_params"
            )
        super().__setattr__(name, value)

    def follow(self) -> None:
        """Points the weight at the table's present tiles. It stays the same object, for those who hold it."""
        self._point_at(self._view())
        self.is_hidden = bool(self._store.weights(self._number).local) and not len(self.weight)
        self._writes = writes_to(self.weight)
        self._state_dicts.copies.watch(self._number, self.weight)
        if self._optimizer:
            self._optimizer.tell_wrappers()

    def let_go(self) -> None:
        self.weight.data = self.weight.new_empty(0)

    def watch(self) -> bool:
        """Begins to notice any use of the weight. False if the script holds a view of it already."""
        self.let_go()
        is_held = self._views.are_held()
        self._point_at(self._view())
        watch(self.weight)
        return not is_held

    def is_untouched(self) -> bool:
        return isinstance(self.weight, Untouched)

    def refuse_hidden_write(self) -> None:
        writes = self._writes
        self._writes = writes_to(self.weight)
        if writes != self._writes:
            raise InputError(
                f"the weight of table {self._store.tables[self._number].name!r} was written, but it shows "
                "none of this rank's tiles, which make no one matrix; write into the shards of state_dict()"
            )

    def _view(self) -> Tensor:
        if (matrix := self._store.local_matrix(self._number)) is not None:
            return self._views.of_tensor(matrix)
        dtype = self._store.weights(self._number).dtype
        return torch.empty(0, dtype=dtype, device=self._store.transport.device)

    def _point_at(self, view: Tensor) -> None:
        # A parameter cannot follow a tile that has moved between the device and host memory.
        self.weight.data = view if view.device == self.weight.device else self.weight.new_empty(0)

    def _apply(self, fn: Any, recurse: bool = True) -> TableModule:
        """The plan decides where a table is and of what type, so `to` and `half` leave it alone."""
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, kind in self._kinds.items():
            destination[prefix + name] = self._state_dicts.read(self._number, kind)
        if self._clock is not None:
            destination[prefix + _CLOCK] = self._clock.detach()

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
        own = [prefix + name for name in (*self._kinds, *([] if self._clock is None else [_CLOCK]))]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in own]
        if not is_whole_in(state_dict, own):
            missing_keys += own
            return
        for name, kind in self._kinds.items():
            self._state_dicts.write(self._number, kind, state_dict[prefix + name])
        if self._clock is not None:
            self._clock.copy_(state_dict[prefix + _CLOCK])
