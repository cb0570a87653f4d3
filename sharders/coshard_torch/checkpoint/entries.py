"""A model and its optimizers as flat entries."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from coshard_torch.adapter.live_state import LiveState, LiveTensor
from coshard_torch.checkpoint.id_maps import tables_of_maps
from coshard_torch.checkpoint.keys import IN_GROUP, MODEL, OUTSIDE, state_key
from coshard_torch.checkpoint.optimizers import ParameterState
from coshard_torch.upstream.torch import tree_map_only
from coshard_torch.upstream.torchrec import stock_kernel_of


@dataclass(frozen=True)
class Entry:
    """`value` is saved. A load fills it in place, or reads a new one, and hands that to `commit`.

    `table` is the key of the weights, if it belongs to a table. `state` says whose it is, if an optimizer's.
    """

    value: Any
    table: str | None = None
    commit: Callable[[Any], object] = lambda loaded: None
    state: ParameterState | None = None
    is_trained: bool = True


def model_entries(
    state_dict: dict[str, Any], tables: Collection[str], parameters: Container[str]
) -> dict[str, Entry]:
    owners = tables_of_maps(tables, {MODEL + key for key in state_dict}) | {key: key for key in tables}
    return {
        MODEL + key: Entry(
            value,
            table=owners.get(MODEL + key),
            commit=partial(state_dict.__setitem__, key),
            is_trained=MODEL + key in tables or key in parameters,
        )
        for key, value in state_dict.items()
    }


def state_entries(state: ParameterState, not_yet_made: dict[str, Any]) -> Iterator[tuple[str, Entry]]:
    """torch makes most state at the first step, so a load may have to add it."""
    table = MODEL + state.name if state.table else None
    if state.is_outside_model:
        yield OUTSIDE + state.name, Entry(state.parameter.detach())
    in_group = {IN_GROUP + name: group[name] for name, group in state.group_state().items()}
    live = {name: value for name, value in (state.live | in_group).items() if value is not None}
    if (kernel := stock_kernel_of(state.optimizer)) and "adam" in state.kind:
        live["step"] = LiveState(kernel.iter[0].clone, partial(_set_count, kernel))
    for name, value in (not_yet_made | live).items():
        if isinstance(value, LiveState | LiveTensor):
            entry = Entry(value.state_dict(), table, value.load_state_dict, state)
        else:
            is_column = (
                table
                and type(value) is Tensor
                and value.shape == (state.parameter.shape[0], 1) != state.parameter.shape
            )
            entry = Entry(
                value[:, 0] if is_column else value, table, partial(_commit, state, name, value), state
            )
        yield state_key(state.name, state.table, name), entry


def _set_count(kernel: Any, count: Any) -> None:
    """fbgemm counts Adam's steps on the device, and again on the host."""
    kernel.iter.fill_(int(count))
    kernel.iter_cpu.fill_(int(count))


def _commit(state: ParameterState, name: str, filled: Any, loaded: Any) -> None:
    """A tensor was filled in place. Anything else was read anew, with its tensors on the CPU."""
    if not isinstance(filled, Tensor):
        filled = tree_map_only(Tensor, lambda tensor: tensor.to(state.parameter.device), loaded)
    if name.startswith(IN_GROUP):
        key = name.removeprefix(IN_GROUP)
        state.group_state().get(key, state.group)[key] = filled
    else:
        state.optimizer.state.setdefault(state.parameter, {})[name] = filled
