"""Matches a checkpoint's entries to a model's, converts those that differ, and refuses the rest."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from coshard.placement.buckets import in_whole_buckets
from coshard.placement.ranges import intersect
from coshard_torch.checkpoint.entries import Entry
from coshard_torch.checkpoint.id_maps import dynamic_keys, is_managed_map
from coshard_torch.checkpoint.keys import EXTRA_STATE, IN_GROUP, MODEL, OPTIMIZER, OUTSIDE, state_key
from coshard_torch.checkpoint.optimizers import ParameterState
from coshard_torch.checkpoint.rehashing import BucketOverflowError, Rehash
from coshard_torch.checkpoint.saved import Saved
from coshard_torch.checkpoint.saved_tensor import SavedTensor
from coshard_torch.state.batches import RowBatch, for_each, ingest
from coshard_torch.state.mover import Mover
from coshard_torch.state.sharded_tensors import as_per_row, warn_of_new_bands
from coshard_torch.state.spread import Spread

# MCH fills all of its rows. At a third of that fill, fewer than one bucket in 10 ** 13 overflows.
_ROOM_FOR_MCH = 3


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
        dtype = dtype if state.table else saved.tensor(key).dtype
    if (size == parameter.shape and name != "step") or (state.table and len(size) == 2):
        return torch.zeros_like(parameter, dtype=parameter.dtype if state.table else dtype)
    # torch keeps its counters on the CPU, unless a step has to run on the device alone.
    on_device = (
        name not in ("step", "mu_product") or state.group.get("capturable") or state.group.get("fused")
    )
    return torch.zeros(size, dtype=dtype, device=parameter.device if on_device else "cpu")


class _Fill(NamedTuple):
    """A live tensor, how many of its rows the checkpoint has, and what reads a batch of them.

    With a `rehash`, the saved rows go to other places.
    """

    target: Spread
    rows: int | None
    read_into: Callable[[RowBatch], None]
    rehash: Rehash | None = None


class Loading:
    """Making it checks everything, and changes nothing. `tensors` has those of all ranks' entries."""

    def __init__(
        self, saved: Saved, entries: dict[str, Entry], tensors: Mapping[str, Spread], grow: bool
    ) -> None:
        self._saved = saved
        self._entries = entries
        self._tensors = tensors
        self._grow = grow
        self._fills: dict[str, _Fill] = {}
        # By key, what each entry is given once the tensors have been filled.
        self._results: dict[str, Any] = {}
        self._unstepped: list[str] = []
        self._counts: dict[str, int] = {}
        self._notes: list[str] = []
        self._rehashes: dict[str, Rehash] = {}
        for key in (key for key, entry in entries.items() if key == entry.table and key in saved.own_key):
            self._match_table(key)
        self._refuse_leftovers()
        for key, entry in sorted(entries.items(), key=lambda item: item[0]):
            if key not in saved.own_key:
                self._excuse_absence(key, entry)
            elif key in tensors and not key.endswith(EXTRA_STATE):
                self._fills[key] = self._fill(key, entry)
                self._results[key] = entry.value
            else:
                self._results[key] = saved.read(key)

    def read(self, mover: Mover) -> None:
        """All ranks call it."""

        def batches() -> Iterator[tuple[_Fill, RowBatch]]:
            # Those that need no other rank come first, so that no rank waits for another to read them.
            in_place = (fill for fill in self._fills.values() if not fill.rehash)
            for fill in sorted(in_place, key=lambda fill: not fill.target.has_few_boxes):
                yield from ((fill, batch) for batch in ingest(fill.target, mover, fill.rows))

        for_each(batches(), lambda each: each[0].read_into(each[1]))
        for fill in self._fills.values():
            if fill.rehash:
                fill.rehash.fill(fill.target, fill.read_into)

    def finish(self) -> None:
        for key in self._unstepped:
            self._reset(key)
        for key, step in self._counts.items():
            self._set_to(key, step)
        for key, result in self._results.items():
            self._entries[key].commit(result)
        for note in dict.fromkeys(self._notes):
            warnings.warn(f"{self._saved.path}: {note}", stacklevel=4)

    def _match_table(self, key: str) -> None:
        saved = self._saved
        parts = dynamic_keys(key, saved.own_key)
        if bool(parts) != bool(dynamic_keys(key, self._entries)):
            there, here = ("dynamic", "fixed") if parts else ("fixed", "dynamic")
            raise saved.refusal(
                f"{key} is {there} there, and {here} here, so its ids would read other ids' rows; keep it "
                f"{there}, or name it in skip to start it afresh"
            )
        old: Any = saved.shape(key)
        new = self._tensors[key].shape
        is_from_mch = key in saved.from_mch and old[1:] == new[1:]
        if old != new and not is_from_mch:
            if parts and old[0] > new[0]:
                raise saved.refusal(f"{key} would lose ids in {new[0]:,} rows; give it at least {old[0]:,}")
            if not (self._grow and old and old[1:] == new[1:] and old[0] < new[0]):
                hint = "; to add rows or tables, allow growth" if not self._grow else ""
                raise saved.refusal(f"{key} has the shape {old} there, and {new} here{hint}")
            if not parts:
                self._notes.append(f"{key} has grown, and its new rows keep their first values")
        if parts and (old != new or is_from_mch):
            self._rehashes[key] = self._checked_rehash(key, parts, is_from_mch)

    def _checked_rehash(self, key: str, parts: Mapping[str, str], is_from_mch: bool) -> Rehash:
        saved = self._saved
        target = self._tensors[key]
        rehash = Rehash(
            ids=saved.tensor(parts["ids"]),
            stamps=saved.tensor(parts["stamps"]),
            expired=int(saved.read(parts["clock"])[1]),
            is_in_buckets=not is_from_mch,
            capacity=target.shape[0],
        )
        try:
            rehash.check(target)
        except BucketOverflowError:
            (old,) = rehash.ids.shape
            factor = max(target.shape[0] // old + 1, _ROOM_FOR_MCH if is_from_mch else 1)
            raise saved.refusal(
                f"{key} would lose ids, because in {target.shape[0]:,} rows more of them fall into one "
                f"bucket than it holds; give it {in_whole_buckets(old * factor):,} rows, {factor} times as "
                "many as were saved"
            ) from None
        return rehash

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
                if is_moment and key in self._saved.own_key and key not in self._tensors:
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
        elif (state and IN_GROUP in key) or key.startswith(OUTSIDE):
            self._notes.append(f"it lacks {key}, which keeps its value")
        elif state and has_none and state.name in saved.optimizers:
            self._unstepped.append(key)
        elif key.startswith(OPTIMIZER) and not saved.has_optimizer_state:
            self._notes.append("it has no optimizer state, so the optimizers keep what they have")
        elif state and has_none and not entry.table:
            self._notes.append(f"it has no optimizer state for {state.name}, which keeps what it has")
        elif state and not has_none and entry.table and key.endswith(".step"):
            step = saved.manifest.step if saved.manifest else 0
            self._counts[key] = step
            if "adam" in state.kind:
                self._notes.append(f"it has no step count for Adam on {entry.table}, so {step} is used")
        else:
            raise saved.refusal(
                f"it lacks {key}; was it saved from another model, or with another optimizer?"
            )

    def _fill(self, key: str, entry: Entry) -> _Fill:
        saved = self._saved
        target = self._tensors[key]
        if is_managed_map(key):
            self._refuse_other_parts(key, target)
        rehash = self._rehashes.get(entry.table or "")
        if entry.table and key.startswith(MODEL) and key != entry.table:
            if rehash and key != dynamic_keys(entry.table)["clock"]:
                return _Fill(target, None, saved.tensor(key).read_into, rehash)
        elif entry.table and target.shape and saved.shape(key) is not None:
            return self._fill_of_table(key, entry.table, target)._replace(rehash=rehash)
        if saved.shape(key) != target.shape:
            skipping = "; to leave it as it is, name it in skip" if key.startswith(MODEL) else ""
            raise saved.refusal(
                f"{key} has the shape {saved.shape(key)} there, and {target.shape} here{skipping}"
            )
        return _Fill(target, None, saved.tensor(key).read_into)

    def _fill_of_table(self, key: str, table: str, target: Spread) -> _Fill:
        saved = self._saved
        weights = self._tensors[table]
        old: Any = saved.shape(table)
        new: Any = weights.shape
        source = saved.tensor(key)
        old_bands = saved.bands(table)
        if key == table and self._has_state_per_row(table):
            warn_of_new_bands(table.split(".")[-2], old_bands, weights.bands)
        per_row = len(target.flat_shape) == 1 or (new[1] == 1 and len(source.shape) == 1)
        if source.shape != ((len(old_bands) * old[0],) if per_row else old):
            raise saved.refusal(f"{key} has the shape {source.shape}, which is another optimizer's")
        if not per_row:
            return _Fill(target, old[0], source.read_into)
        if len(target.shape) == 1:
            target = as_per_row(target, new, weights.bands)
        return _Fill(target, old[0], partial(_read_mean_of_bands, source, old_bands))

    def _has_state_per_row(self, table: str) -> bool:
        """On any rank, and in the checkpoint too."""
        parameter = table.removeprefix(MODEL)
        keys = (f"{OPTIMIZER}{parameter}.{name}" for name in self._saved.states_of(parameter))
        return any(key in self._tensors and len(self._tensors[key].flat_shape) == 1 for key in keys)

    def _refuse_other_parts(self, key: str, target: Spread) -> None:
        before = self._saved.tensor(key).first_rows_by_file()
        after = {block.ranges[0][0].start if block.ranges else 0 for block in target.blocks}
        if before != after:
            raise self._saved.refusal(
                f"{key} was saved in {len(before)} parts and has {len(after)} here, and TorchRec's managed "
                "collision would then look for ids on the wrong ranks; resume on as many ranks as saved it"
            )

    def _reset(self, key: str) -> None:
        """For the state of an optimizer that had taken no step when it was saved."""
        state = self._entries[key].state
        assert state is not None
        if state.is_fused:
            self._set_to(key, 0)
        else:
            state.optimizer.state.pop(state.parameter, None)

    def _set_to(self, key: str, number: int) -> None:
        entry = self._entries[key]
        for tensor in self._tensors[key].local.values() if key in self._tensors else ():
            tensor.fill_(number)
        entry.commit(entry.value if key in self._tensors else number)


def _read_mean_of_bands(source: SavedTensor, bands: list[range], batch: RowBatch) -> None:
    """A value per row is a mean over columns, so the saved bands' are weighed by the columns in common."""
    rows, columns = batch.box
    height = source.shape[0] // len(bands)
    mean = torch.zeros(len(rows), dtype=source.dtype, device="cpu")
    for number, band in enumerate(bands):
        if common := intersect(band, columns):
            shifted = range(number * height + rows.start, number * height + rows.stop)
            mean += source.read((shifted,)) * (len(common) / len(columns))
    batch.values.copy_(mean.view(batch.values.shape))
