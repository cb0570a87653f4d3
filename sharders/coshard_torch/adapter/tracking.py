"""Tells TorchRec's delta tracker which rows this rank was asked for, as ids of the whole table."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from coshard.arrays import starts_of
from coshard.errors import InputError
from coshard.placement.layout import Tile
from coshard_torch.primitives.data import Bags, upload
from coshard_torch.step.engine import Engine
from coshard_torch.upstream.torchrec import tracking_mode


class NoStockLookups:
    """Stands where a stock sharded module lists its fbgemm lookups, for code that reaches into them."""

    def __iter__(self) -> NoReturn:
        raise InputError(
            "this needs the lookups of TorchRec's own sharders, as the delta tracker does in every mode but "
            "ID_ONLY; use those sharders for it"
        )


class IdRecorder:
    """`record` is a tracker's `record_lookup`, or a function like it. It gets one bag for each table."""

    def __init__(self, record: Callable[..., None], engine: Engine) -> None:
        if dynamic := [table.name for table in engine.tables if table.dynamic]:
            raise InputError(
                f"the delta tracker lists rows, which say nothing in the dynamic table {dynamic[0]!r}; "
                "use save_checkpoint with incremental=True"
            )
        self._record = record
        self._keys = [table.feature_names[0] for table in engine.tables]
        tracker: Any = getattr(record, "__self__", None)
        if hasattr(tracker, "table_to_fqn"):
            if tracking_mode(tracker) != "ID_ONLY":
                raise InputError(
                    f"the delta tracker's mode {tracking_mode(tracker)} is not supported; use ID_ONLY"
                )
            # The tracker files ids by feature, and a feature may be read by several tables.
            self._keys = [f"{key}@{table.name}" for key, table in zip(self._keys, engine.tables, strict=True)]
            for key, table in zip(self._keys, engine.tables, strict=True):
                tracker.feature_to_fqn[key] = tracker.table_to_fqn[table.name]

    def __call__(self, engine: Engine, bags: Bags, module: Any) -> None:
        by_table: dict[str, list[Tensor]] = {}
        for table, ids in _ids_by_tile(engine, bags):
            by_table.setdefault(self._keys[table], []).append(ids)
        if by_table:
            counts = [sum(map(len, parts)) for parts in by_table.values()]
            ids = torch.cat([part for parts in by_table.values() for part in parts])
            lengths = upload(np.array(counts), ids.device)
            features = KeyedJaggedTensor(list(by_table), ids, lengths=lengths, length_per_key=counts)
            self._record(features, ids.new_empty(0), module, None)


def _ids_by_tile(engine: Engine, bags: Bags) -> Iterator[tuple[int, Tensor]]:
    for store in engine.table_store.stores:
        for held, tile in zip(store.shape.held, store.shape.tiles, strict=True):
            first, stop = bags.id_edges[[tile["first_reply"], tile["first_reply"] + tile["replies"]]].tolist()
            yield held.table, _ids_of(held.tile, bags.rows[first:stop] - int(tile["first_row"]))


def _ids_of(tile: Tile, rows: Tensor) -> Tensor:
    if len(tile.rows) == 1:
        return tile.rows[0].start + rows * tile.rows[0].step
    starts, steps, counts = np.array([(run.start, run.step, len(run)) for run in tile.rows]).T
    first_ids, strides, first_rows = upload(np.stack([starts, steps, starts_of(counts)]), rows.device)
    run = torch.searchsorted(first_rows, rows, right=True) - 1
    return first_ids[run] + (rows - first_rows[run]) * strides[run]
