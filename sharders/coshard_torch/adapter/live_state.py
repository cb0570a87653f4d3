"""A table and its optimizer state, as the tensors that an optimizer's `params` and `state` hold.

Scripts and wrappers keep those for the whole job. So they stay the same objects through a reshard, and hold
no memory: each asks for its shards when it is used.
"""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch

from coshard_torch.adapter.state_dicts import StateDicts
from coshard_torch.upstream.torch import ChangingShardedTensor, Shard, ShardMetadata
from coshard_torch.upstream.torchrec import is_in_optimizers_state_dict, wrapper_being_made


@dataclass(frozen=True)
class LiveState:
    """`CombinedOptimizer` bypasses an optimizer's own `state_dict`, but calls that of a state's value."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


class LiveTensor(ChangingShardedTensor):
    """Kind 0 of a table is its weights. Like a `LiveState`, it saves and loads itself."""

    _state_dicts: StateDicts
    _table: int
    _kind: int

    @classmethod
    def of(cls, state_dicts: StateDicts, table: int, kind: int) -> Self:
        store = state_dicts.table_store
        spread = store.tensors[table][kind]
        made = cls.blank(spread.flat_shape, spread.dtype, store.transport.group.process_group)
        made._state_dicts = state_dicts
        made._table = table
        made._kind = kind
        return made

    def state_dict(self) -> Any:
        return self._state_dicts.read(self._table, self._kind)

    def load_state_dict(self, value: Any) -> None:
        if value is not self:
            self._state_dicts.write(self._table, self._kind, value)

    def version(self) -> object:
        return self._state_dicts.table_store.tensors[self._table][self._kind].blocks

    def describe(self) -> tuple[list[ShardMetadata], tuple[int, ...]]:
        return self._state_dicts.describe(self._table, self._kind)

    def fetch(self) -> list[Shard]:
        return self._state_dicts.local_shards(self._table, self._kind)


def live_states(state_dicts: StateDicts, table: int) -> dict[str, Any]:
    """A table's optimizer state, under TorchRec's names."""
    store = state_dicts.table_store
    name = store.tables[table].name
    spec = store.optimizers[table]
    states: dict[str, Any] = {
        f"{name}.{each.name}": LiveTensor.of(state_dicts, table, kind)
        for kind, each in enumerate(spec.states, start=1)
    }
    if spec.has_momenta:
        states[f"{name}.step"] = torch.from_numpy(store.progress.steps[table : table + 1]).view(())
    return states


class OfOwnTables(UserDict[Any, Any]):
    """An optimizer's `params` or `state`. `tables` has the number of each key's table.

    Scripts expect to meet only the tables of which this rank has a shard, as under stock sharders. But all
    ranks load a table together, so TorchRec's `state_dict` and `load_state_dict` are shown every one.
    A wrapper keeps a copy of what it was shown, so `wrappers` notes those that a reshard has to tell.
    """

    def __init__(
        self, entries: Mapping[Any, Any], tables: Mapping[Any, int], state_dicts: StateDicts
    ) -> None:
        super().__init__(entries)
        self.wrappers: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
        self._tables = tables
        self._state_dicts = state_dicts

    def __iter__(self) -> Iterator[Any]:
        if is_in_optimizers_state_dict():
            return iter(self.data)
        if (wrapper := wrapper_being_made()) is not None:
            self.wrappers[wrapper] = None
        return iter([key for key in self.data if self.is_own(key)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        return key in self.data and (self.is_own(key) or is_in_optimizers_state_dict())

    def is_own(self, key: object) -> bool:
        """A wrapper may have added entries of its own."""
        return key not in self._tables or self._state_dicts.has_local_shards(self._tables[key])


class GroupParameters(list[Any]):
    """A group has all of its tables on every rank. TorchRec's `state_dict` looks each one up in the `params`
    that it has, which may be a wrapper's copy. So it is shown only those that every such copy has."""

    def __init__(self, is_own: Callable[[Any], bool]) -> None:
        super().__init__()
        self._is_own = is_own

    def __iter__(self) -> Iterator[Any]:
        every = super().__iter__()
        return filter(self._is_own, every) if is_in_optimizers_state_dict() else every
