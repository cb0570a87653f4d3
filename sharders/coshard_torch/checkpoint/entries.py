"""A model and its optimizers as flat entries."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from coshard_torch.checkpoint.keys import IN_GROUP, MODEL, state_key, table_name
from coshard_torch.checkpoint.optimizers import ParameterState
from coshard_torch.comm.group import Group
from coshard_torch.sharding.optimizer import LiveState
from coshard_torch.upstream.torch import ShardedTensor, ShardMetadata, make_sharded_tensor, tree_map_only


@dataclass(frozen=True)
class Entry:
    """`value` is saved, or filled in place and then handed to `commit`. `table` is its weights' key."""

    value: Any
    table: str | None = None
    commit: Callable[[Any], None] | None = None


def model_entries(state_dict: dict[str, Any]) -> dict[str, Entry]:
    return {
        MODEL + key: Entry(value, MODEL + key if table_name(key) else None)
        for key, value in state_dict.items()
    }


def on_every_rank(entries: dict[str, Entry], group: Group) -> dict[str, Entry]:
    """Stock sharders list a table's state only where it has shards. Ranks must agree, in order too."""

    def described(entry: Entry) -> list[Any]:
        metadata = entry.value.metadata()
        shards = [[s.shard_offsets, s.shard_sizes, str(s.placement)] for s in metadata.shards_metadata]
        return [entry.table, list(metadata.size), shards]

    listed = [set(keys) for keys in group.all_gather_data(list(entries))]
    on_some = set.union(*listed) - set.intersection(*listed)
    mine = {
        k: described(e) for k, e in entries.items() if k in on_some and isinstance(e.value, ShardedTensor)
    }
    complete = dict(entries)
    for others in group.all_gather_data(mine):
        for key, (table, size, shards) in others.items():
            if key not in complete:
                elsewhere = [ShardMetadata(*shard) for shard in shards]
                complete[key] = Entry(
                    make_sharded_tensor([], elsewhere, size, torch.float32, group.process_group), table
                )
    return dict(sorted(complete.items(), key=lambda item: item[0]))


def state_entries(state: ParameterState, not_yet_made: dict[str, Any]) -> Iterator[tuple[str, Entry]]:
    """torch makes most state at the first step, so a load may have to add it."""
    table = MODEL + state.name if table_name(state.name) else None
    in_group = {IN_GROUP + name: state.group[name] for name in state.state_in_group()}
    live = {name: value for name, value in (state.live | in_group).items() if value is not None}
    for name, value in (not_yet_made | live).items():
        if isinstance(value, LiveState):
            entry = Entry(value.state_dict(), table, value.load_state_dict)
        else:
            is_column = (
                table
                and type(value) is Tensor
                and value.shape == (len(state.parameter), 1) != state.parameter.shape
            )
            entry = Entry(value[:, 0] if is_column else value, table, partial(_commit, state, name, value))
        yield state_key(state.name, name), entry


def _commit(state: ParameterState, name: str, filled: Any, loaded: Any) -> None:
    """A tensor was filled in place. Anything else was loaded anew, with its tensors on the saver's device."""
    if not isinstance(filled, Tensor):
        filled = tree_map_only(
            Tensor, lambda tensor: tensor if tensor.is_cpu else tensor.to(state.parameter.device), loaded
        )
    if name.startswith(IN_GROUP):
        state.group[name.removeprefix(IN_GROUP)] = filled
    else:
        state.optimizer.state.setdefault(state.parameter, {})[name] = filled
