"""Which raw id has which row, for the tiles of one store of dynamic tables."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coshard.arrays import Ints, starts_of
from coshard.schedule.id_map import MapRules
from coshard.schedule.records import FIRST_VALUES, MAP_TALLY, records, words_of
from coshard.schedule.stores import StoreShape
from coshard.workload.dynamic import Dynamic
from coshard.workload.table import Table
from coshard_torch.primitives.backend import Backend
from coshard_torch.primitives.data import FirstValues, IdMap, Records, Storage, upload
from coshard_torch.tables.initial import key_of

# A table's totals are its lookups, and then the fields of a MAP_TALLY.
TOTALS = ("lookups", *(MAP_TALLY.names or ()))
# Kernels count in int32, since an Ascend cannot add to an int64 atomically.
_MOST_IN_TALLY = 2**31 - 1


class DynamicTable(NamedTuple):
    """Its rows' first values lie evenly between any two neighbours among the `quantiles`."""

    name: str
    rows: int
    policy: Dynamic
    quantiles: tuple[float, ...]


def dynamic_tables(
    tables: Sequence[Table], quantiles: Mapping[str, tuple[float, ...]]
) -> dict[int, DynamicTable]:
    """By their numbers. One that has no `quantiles` starts as TorchRec's tables do by default."""
    found = {}
    for number, table in enumerate(tables):
        if table.dynamic:
            bound = table.num_embeddings**-0.5
            own = quantiles.get(table.name, (-bound, bound))
            found[number] = DynamicTable(table.name, table.num_embeddings, table.dynamic.policy, own)
    return found


def first_values_of(
    tables: Sequence[DynamicTable], first_columns: Sequence[int], accumulator: float, device: torch.device
) -> FirstValues:
    """For tiles of these tables."""
    counts = np.array([len(table.quantiles) for table in tables])
    described = records(
        FIRST_VALUES,
        len(tables),
        key=[key_of(f"{table.policy.seed}/{table.name}") for table in tables],
        first_column=first_columns,
        first_quantile=starts_of(counts),
        intervals=counts - 1,
    )
    quantiles = np.concatenate([table.quantiles for table in tables], dtype=np.float32)
    return FirstValues(Records(described, device), upload(quantiles, device), accumulator)


class IdMaps:
    """The map lies beside the weights in `storage`, so a store in host memory has it there too."""

    def __init__(
        self, storage: Storage, tables: Mapping[int, DynamicTable], accumulator: float, backend: Backend
    ) -> None:
        shape = storage.shape
        self._backend = backend
        self._device = storage.weights.device
        self._table_of_tile = np.array([held.table for held in shape.held])
        # Every band of columns meets the same ids, so only the first goes into a table's totals.
        self._is_first_band = np.array([held.tile.columns.start == 0 for held in shape.held])
        own = [tables[held.table] for held in shape.held]
        spans = [held.tile.rows[0] for held in shape.held]
        self._rules = MapRules([(each.rows, each.policy) for each in own], spans, shape.tiles["first_row"])
        first_columns = [held.tile.columns.start for held in shape.held]
        self._first_values = first_values_of(own, first_columns, accumulator, self._device)
        self._spare_values = upload(_spare_values(shape, self._rules.spares), self._device)
        self.id_map = IdMap.empty(shape.rows, self._device)
        self._lookups = np.zeros(len(own), dtype=np.int64)
        self._counted = torch.zeros(len(own), words_of(MAP_TALLY), dtype=torch.int64, device=self._device)
        self._tally = torch.zeros_like(self._counted, dtype=torch.int32)
        self._ids_in_tally = 0

    def rows_of(
        self, storage: Storage, ids: Tensor, id_edges: Ints, clocks: Ints, inserting: Collection[int] | None
    ) -> Tensor:
        """`ids` are those that the store is asked for, and `id_edges` those of all of the rank's replies.

        The tables in `inserting` take a training step. If it is None, these ids have been counted before.
        """
        shape = storage.shape
        edges = id_edges[np.append(shape.tiles["first_reply"], shape.replies.stop)]
        inserts = np.isin(self._table_of_tile, list(inserting or ()))
        rules = Records(
            self._rules.for_step(np.diff(edges), clocks[self._table_of_tile], inserts), self._device
        )
        beside_map = ids.to(self._device)
        if self._ids_in_tally + len(ids) > _MOST_IN_TALLY:
            self._empty_tally()
        self._ids_in_tally += len(ids)
        if inserting is None:
            resolved = self._backend.resolve(self.id_map, rules, beside_map, self._tally.clone())
        else:
            resolved = self._backend.resolve(self.id_map, rules, beside_map, self._tally)
            self._lookups += rules.host["ids"]
        if inserts.any():
            self._backend.renew(storage, self._first_values, rules, beside_map, resolved)
        # An update treats the spare rows as any others.
        storage.weights.index_fill_(0, self._spare_values, 0)
        return (
            resolved.rows if ids.device == resolved.rows.device else upload(resolved.rows.numpy(), ids.device)
        )

    def move_totals_into(self, totals: Ints) -> None:
        """`totals` is `[table, field of TOTALS]`. The host waits."""
        self._empty_tally()
        counted = np.column_stack([self._lookups, self._counted.cpu().numpy()])
        np.add.at(totals, self._table_of_tile[self._is_first_band], counted[self._is_first_band])
        self._lookups[:] = 0
        self._counted.zero_()

    def _empty_tally(self) -> None:
        self._counted += self._tally
        self._tally.zero_()
        self._ids_in_tally = 0


def _spare_values(shape: StoreShape, spares: Ints) -> Ints:
    starts = shape.tiles["origin"] + spares * shape.tiles["width"]
    return np.concatenate(
        [start + np.arange(width) for start, width in zip(starts, shape.tiles["width"], strict=True)]
    )
