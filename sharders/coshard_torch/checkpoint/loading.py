"""Matches a checkpoint's entries to a model's, converts those that differ, and refuses the rest."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torchrec.optim.fused import FusedOptimizer

from coshard.placement.layout import TableShape
from coshard.schedule.groups import even_runs
from coshard.schedule.transfers import Holding
from coshard_torch.checkpoint.contents import Contents
from coshard_torch.checkpoint.entries import Entry
from coshard_torch.checkpoint.keys import IN_GROUP, MODEL, OPTIMIZER, state_key, table_name
from coshard_torch.checkpoint.optimizers import ParameterState
from coshard_torch.comm.group import Group
from coshard_torch.resharding.sharded_tensors import (
    bands_between,
    from_state_value,
    to_state_value,
    warn_of_new_bands,
)
from coshard_torch.resharding.stored import Stored, copy
from coshard_torch.upstream.torch import ShardedTensor


class Saved(Contents):
    """What a checkpoint holds, as a load sees it."""

    def keep_tables(self, wanted: Collection[str]) -> None:
        """Forgets all but the tables with these keys.

        One that was saved under another path is found by its name.
        """
        own_key, described = {}, {}
        for key in wanted:
            same = (
                [key]
                if key in self.own_key
                else [
                    each
                    for each in self.own_key
                    if each.startswith(MODEL) and table_name(each) == table_name(key)
                ]
            )
            if len(same) != 1:
                fault = "several tables" if same else "no table"
                raise self.refusal(f"it has {fault} {table_name(key)!r} to load into {key}")
            old, new = same[0].removeprefix(MODEL), key.removeprefix(MODEL)
            states = {f"{OPTIMIZER}{old}.{each}": f"{OPTIMIZER}{new}.{each}" for each in self.states_of(old)}
            for was, now in {same[0]: key, **states}.items():
                own_key[now], described[now] = self.own_key[was], self.described[was]
        self.own_key, self.described = own_key, described

    def keep_weights(self) -> None:
        self.own_key = {key: own for key, own in self.own_key.items() if not key.startswith(OPTIMIZER)}

    def bands(self, weights: str) -> list[range]:
        described = self.described[weights]
        return bands_between((chunk.offsets[1] for chunk in described.chunks), described.size[1])

    def states_of(self, parameter: str) -> list[str]:
        prefix = f"{OPTIMIZER}{parameter}."
        return [key.removeprefix(prefix) for key in self.own_key if key.startswith(prefix)]

    def not_yet_made(self, state: ParameterState) -> dict[str, Any]:
        """Room for the saved state that the optimizer would make at its first step."""
        names, table = self.states_of(state.name), table_name(state.name)
        if table:
            if isinstance(state.optimizer, FusedOptimizer) or (state.live and not state.is_adam()):
                return {}
            names = [name.removeprefix(f"{table}.") for name in names]
            # That is TorchRec's name for the state of several optimizers, and only Adam makes its own late.
            names = [
                name for name in names if name != "momentum1" and (name != "exp_avg_sq" or state.is_adam())
            ]
        if state.is_adam() and self.states_of(state.name):
            names = ["step", "exp_avg", "exp_avg_sq", *names]
        return {
            name: self._room(state, name)
            for name in names
            if name not in state.live or state.live[name] is None
        }

    def _room(self, state: ParameterState, name: str) -> Any:
        described, parameter = self.described.get(state_key(state.name, name)), state.parameter
        if described is not None and not hasattr(described, "size"):
            return 0
        size = described.size if described else () if name == "step" else parameter.shape
        dtype = described.properties.dtype if described else torch.float32
        if (size == parameter.shape and name != "step") or (table_name(state.name) and len(size) == 2):
            return torch.zeros_like(parameter, dtype=dtype)
        # torch keeps its counters on the CPU, unless a step has to run on the device alone.
        on_device = (
            name not in ("step", "mu_product") or state.group.get("capturable") or state.group.get("fused")
        )
        return torch.zeros(size, dtype=dtype, device=parameter.device if on_device else "cpu")


class Loading:
    """`targets` go to `torch.distributed.checkpoint.load`; `finish` then puts them in their places."""

    def __init__(
        self, saved: Saved, entries: dict[str, Entry], group: Group | None, grow: bool, step: int
    ) -> None:
        self._saved, self._entries, self._group, self._grow, self._step = saved, entries, group, grow, step
        self.targets: dict[str, Any] = {}
        self._conversions: list[tuple[Stored, Stored, bool]] = []
        self._notes: list[str] = []
        self._refuse_leftovers()
        for key, entry in entries.items():
            if key in saved.own_key:
                self.targets[saved.own_key[key]] = self._target(key, entry)
            else:
                self._excuse_absence(key, entry)

    def finish(self) -> None:
        for source, target, is_sharded in self._conversions:
            copy(self._group if is_sharded else None, [(source, target)])
        for key, entry in self._entries.items():
            if entry.commit and key in self._saved.own_key:
                in_place = isinstance(entry.value, Tensor)
                entry.commit(entry.value if in_place else self.targets[self._saved.own_key[key]])
            elif entry.commit and entry.table and key.endswith(".step"):
                entry.commit(entry.value.fill_(self._step) if isinstance(entry.value, Tensor) else self._step)
        for note in dict.fromkeys(self._notes):
            warnings.warn(f"{self._saved.path}: {note}", stacklevel=3)

    def _refuse_leftovers(self) -> None:
        for key in self._saved.own_key:
            if key.startswith(MODEL) and key not in self._entries:
                raise self._saved.refusal(
                    f"it has {key}, which this model lacks; is it another model's checkpoint?"
                )
        for weights in {entry.table for entry in self._entries.values() if entry.table}:
            if unused := sorted(set(self._state_keys(weights)) - set(self._entries)):
                raise self._saved.refusal(
                    f"it has {unused[0]}, which this optimizer lacks; use the optimizer that saved it"
                )

    def _state_keys(self, weights: str) -> Iterator[str]:
        for state in ("momentum1", "exp_avg_sq"):
            if (key := state_key(weights.removeprefix(MODEL), state)) in self._saved.own_key:
                yield key

    def _excuse_absence(self, key: str, entry: Entry) -> None:
        has_state = any(saved.startswith(OPTIMIZER) for saved in self._saved.own_key)
        owner = key.removeprefix(OPTIMIZER).rpartition(".")[0]
        if self._grow and entry.table and entry.table not in self._saved.own_key:
            self._notes.append(f"{entry.table} is new, and keeps its first values")
        elif key.startswith(OPTIMIZER) and not has_state:
            self._notes.append("it has no optimizer state, so the optimizers start afresh")
        elif (
            key.startswith(OPTIMIZER)
            and not entry.table
            and (IN_GROUP in key or not self._saved.states_of(owner))
        ):
            self._notes.append(f"it has no optimizer state for {owner}, which keeps what it has")
        elif key.endswith(".step") and entry.table:
            if state_key(entry.table.removeprefix(MODEL), "exp_avg_sq") in self._entries:
                self._notes.append(f"it has no step count for Adam on {entry.table}, so {self._step} is used")
        else:
            raise self._saved.refusal(
                f"it lacks {key}; was it saved from another model, or with another optimizer?"
            )

    def _target(self, key: str, entry: Entry) -> Any:
        saved, value = self._saved, entry.value
        if not isinstance(value, Tensor):
            return value
        if entry.table is None or value.ndim == 0:
            if saved.shape(key) != tuple(value.size()):
                raise saved.refusal(
                    f"{key} has the shape {saved.shape(key)} there, and {tuple(value.size())} here"
                )
            return value
        weights = self._entries[entry.table].value
        old: Any = saved.shape(entry.table)
        new: TableShape = tuple(weights.size())
        if old != new:
            if not (self._grow and old and old[1:] == new[1:] and old[0] < new[0]):
                hint = "; to add rows or tables, allow growth" if not self._grow else ""
                raise saved.refusal(f"{entry.table} has the shape {old} there, and {new} here{hint}")
            self._notes.append(f"{entry.table} has grown, and its new rows keep their first values")
        old_bands, new_bands = saved.bands(entry.table), _bands(weights)
        per_row = value.ndim == 1 or (new[1] == 1 and len(saved.shape(key) or ()) == 1)
        if saved.shape(key) != ((len(old_bands) * old[0],) if per_row else old):
            raise saved.refusal(f"{key} has the shape {saved.shape(key)}, which is another optimizer's")
        if value.ndim == 2 and per_row:
            value = value[:, 0]
        if per_row:
            warn_of_new_bands(table_name(entry.table) or key, old_bands, new_bands)
        if old == new and (not per_row or old_bands == new_bands):
            return value
        return self._by_way_of_a_copy(value, old, new, (old_bands, new_bands) if per_row else (None, None))

    def _by_way_of_a_copy(
        self,
        value: Tensor,
        old: TableShape,
        new: TableShape,
        bands: tuple[list[range] | None, list[range] | None],
    ) -> Any:
        """Loads into a tensor of the saved form, spread over the ranks if `value` is."""
        group = self._group if isinstance(value, ShardedTensor) else None
        target = from_state_value(value, new, bands[1], group)
        if group is None:
            landing = value.new_empty(old if bands[0] is None else (len(bands[0]) * old[0],))
        else:
            runs = enumerate(even_runs(old[0], group.size))
            blocks = [
                Holding(([rows], [band]), (rank,))
                for rank, rows in runs
                if rows
                for band in bands[0] or [range(old[1])]
            ]
            home = next((tensor.device for tensor in target.local.values()), torch.device("cpu"))
            landing = to_state_value(Stored.allocate(blocks, target, group.rank, home), old, group, home)
        self._conversions.append((from_state_value(landing, old, bands[0], group), target, group is not None))
        return landing


def _bands(weights: Tensor) -> list[range]:
    shards = weights.metadata().shards_metadata if isinstance(weights, ShardedTensor) else []
    return bands_between((shard.shard_offsets[1] for shard in shards), weights.size(1))
