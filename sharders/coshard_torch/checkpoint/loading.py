"""Matches a checkpoint's entries to a model's, converts those that differ, and refuses the rest."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from coshard.placement.layout import TableShape
from coshard.schedule.groups import even_runs
from coshard.schedule.transfers import Holding
from coshard_torch.checkpoint.collisions import is_map
from coshard_torch.checkpoint.entries import Entry, local_tensors
from coshard_torch.checkpoint.keys import EXTRA_STATE, IN_GROUP, MODEL, OPTIMIZER, state_key
from coshard_torch.checkpoint.optimizers import ParameterState
from coshard_torch.checkpoint.saved import Saved
from coshard_torch.comm.group import Group
from coshard_torch.resharding.sharded_tensors import (
    bands_between,
    from_state_value,
    to_state_value,
    warn_of_new_bands,
)
from coshard_torch.resharding.stored import Stored, copy
from coshard_torch.upstream.torch import ShardedTensor


def not_yet_made(saved: Saved, state: ParameterState) -> dict[str, Any]:
    """Room for the saved state that the optimizer would make at its first step."""
    names = saved.states_of(state.name)
    if state.table:
        if state.is_fused or (state.live and not state.is_adam):
            return {}
        names = [name.removeprefix(f"{state.table}.") for name in names]
        # That is TorchRec's name for the state of several optimizers, and only Adam makes its own late.
        names = [name for name in names if name != "momentum1" and (name != "exp_avg_sq" or state.is_adam)]
    if state.is_adam and saved.states_of(state.name):
        names = ["step", "exp_avg", "exp_avg_sq", *names]
    return {name: _room(saved, state, name) for name in names if state.live.get(name) is None}


def _room(saved: Saved, state: ParameterState, name: str) -> Any:
    parameter = state.parameter
    key = state_key(state.name, state.table, name)
    size: Any = () if name == "step" else parameter.shape
    dtype = torch.float32
    if key in saved.own_key:
        if (size := saved.shape(key)) is None:
            return 0
        # A fused optimizer counts in integers, and torch's in floats.
        dtype = dtype if state.table else saved.described(key).properties.dtype
    if (size == parameter.shape and name != "step") or (state.table and len(size) == 2):
        return torch.zeros_like(parameter, dtype=parameter.dtype if state.table else dtype)
    # torch keeps its counters on the CPU, unless a step has to run on the device alone.
    on_device = (
        name not in ("step", "mu_product") or state.group.get("capturable") or state.group.get("fused")
    )
    return torch.zeros(size, dtype=dtype, device=parameter.device if on_device else "cpu")


class Loading:
    """`targets` go to `torch.distributed.checkpoint.load`; `finish` then puts them in their places."""

    def __init__(self, saved: Saved, entries: dict[str, Entry], group: Group, grow: bool) -> None:
        self._saved = saved
        self._entries = entries
        self._group = group
        self._grow = grow
        self.targets: dict[str, Any] = {}
        # By key, what each entry is given once the targets have been filled.
        self._results: dict[str, Any] = {}
        self._unstepped: list[Entry] = []
        self._counts: list[tuple[Entry, int]] = []
        self._conversions: list[tuple[Stored, Stored, bool]] = []
        self._notes: list[str] = []
        self._refuse_leftovers()
        for key, entry in entries.items():
            if key not in saved.own_key:
                self._excuse_absence(key, entry)
            elif isinstance(entry.value, Tensor) and not key.endswith(EXTRA_STATE):
                self.targets[saved.own_key[key]] = self._target(key, entry)
                self._results[key] = entry.value
            else:
                # torch would unpickle it freely.
                self._results[key] = saved.read(key)

    def finish(self) -> None:
        for source, target, is_sharded in self._conversions:
            copy(self._group if is_sharded else None, [(source, target)])
        for entry in self._unstepped:
            _reset(entry)
        for entry, step in self._counts:
            _set_to(entry, step)
        for key, result in self._results.items():
            if commit := self._entries[key].commit:
                commit(result)
        for note in dict.fromkeys(self._notes):
            warnings.warn(f"{self._saved.path}: {note}", stacklevel=4)

    def _refuse_leftovers(self) -> None:
        for key in self._saved.own_key:
            if key.startswith(MODEL) and key not in self._entries:
                raise self._saved.refusal(
                    f"it has {key}, which this model lacks; is it another model's checkpoint?"
                )
        for weights in sorted({entry.table for entry in self._entries.values() if entry.table}):
            parameter = weights.removeprefix(MODEL)
            for name in self._saved.states_of(parameter):
                key = f"{OPTIMIZER}{parameter}.{name}"
                is_moment = name.endswith((".momentum1", ".exp_avg_sq"))
                if is_moment and key in self._saved.own_key and key not in self._entries:
                    raise self._saved.refusal(
                        f"it has {key}, which this optimizer lacks; use the optimizer that saved it, "
                        "or pass weights_only=True"
                    )

    def _excuse_absence(self, key: str, entry: Entry) -> None:
        saved = self._saved
        state = entry.state
        has_none = state is not None and not saved.states_of(state.name)
        if self._grow and entry.table and entry.table not in saved.own_key:
            self._notes.append(f"{entry.table} is new, and keeps its first values")
        elif state and IN_GROUP in key:
            self._notes.append(f"it lacks {key}, which keeps its value")
        elif state and has_none and state.name in saved.optimizers:
            self._unstepped.append(entry)
        elif key.startswith(OPTIMIZER) and not saved.has_optimizer_state:
            self._notes.append("it has no optimizer state, so the optimizers keep what they have")
        elif state and has_none and not entry.table:
            self._notes.append(f"it has no optimizer state for {state.name}, which keeps what it has")
        elif state and not has_none and entry.table and key.endswith(".step"):
            step = saved.manifest.step if saved.manifest else 0
            self._counts.append((entry, step))
            if "adam" in state.kind:
                self._notes.append(f"it has no step count for Adam on {entry.table}, so {step} is used")
        else:
            raise saved.refusal(
                f"it lacks {key}; was it saved from another model, or with another optimizer?"
            )

    def _target(self, key: str, entry: Entry) -> Any:
        saved = self._saved
        value = entry.value
        if is_map(key) and (before := _row_starts(saved.described(key))) != (
            after := _starts_of_shards(value)
        ):
            raise saved.refusal(
                f"{key} was saved in {len(before)} parts and has {len(after)} here, and TorchRec's managed "
                "collision would then look for ids on the wrong ranks; resume on as many ranks as saved it"
            )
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
            warn_of_new_bands(entry.table.split(".")[-2], old_bands, new_bands)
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


def _row_starts(described: Any) -> set[int]:
    return {chunk.offsets[0] if chunk.offsets else 0 for chunk in described.chunks}


def _starts_of_shards(value: Tensor) -> set[int]:
    shards = value.metadata().shards_metadata if isinstance(value, ShardedTensor) else []
    return {shard.shard_offsets[0] for shard in shards} or {0}


def _reset(entry: Entry) -> None:
    """For the state of an optimizer that had taken no step when it was saved."""
    assert entry.state is not None
    if entry.state.is_fused:
        _set_to(entry, 0)
    else:
        entry.state.optimizer.state.pop(entry.state.parameter, None)


def _set_to(entry: Entry, number: int) -> None:
    for tensor in local_tensors(entry.value):
        tensor.fill_(number)
    if entry.commit:
        entry.commit(entry.value if isinstance(entry.value, Tensor) else number)
