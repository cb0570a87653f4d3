"""All that one rank keeps of a collection's tables."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from coshard.errors import CoshardError
from coshard.files.quantities import format_bytes
from coshard.placement.layout import Layout
from coshard.schedule.stores import HeldTile, StoreShape
from coshard.schedule.transfers import BATCH_BYTES, tile_blocks
from coshard.workload.table import Table
from coshard_torch.comm.agreement import together
from coshard_torch.state.memory import HOST
from coshard_torch.state.mover import Mover
from coshard_torch.state.parking import Parking
from coshard_torch.state.spread import Spread
from coshard_torch.tables.optimizer import OptimizerSpec
from coshard_torch.tables.progress import Progress
from coshard_torch.tables.store import DTYPES, Store
from coshard_torch.transport.transport import Transport


class Arrangement(NamedTuple):
    """Where a plan puts the tables' tiles, and how this rank's stores for them are made."""

    layouts: Sequence[Layout]
    shapes: Sequence[StoreShape]
    make_store: Callable[[StoreShape], Store]


class TableStore:
    """The weights, the optimizers' state and their progress. It outlives any plan. Weights start unset.

    Tables go by their numbers. `tensors[table]` has the weights and then each kind of optimizer state, as
    views of the `stores`, which are what a step works on.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        optimizers: Sequence[OptimizerSpec],
        arrangement: Arrangement,
        transport: Transport,
    ) -> None:
        self.tables = tables
        self.optimizers = optimizers
        self.transport = transport
        self.progress = Progress(optimizers)
        self.stores: list[Store] = []
        # The save since which the stores mark the rows that they update, and the tables that have changed
        # in no other way.
        self._marks_since: str | None = None
        self._only_updated: set[int] = set()
        self._arrange(arrangement)

    @property
    def has_marks(self) -> bool:
        return self._marks_since is not None

    def weights(self, table: int) -> Spread:
        return self.tensors[table][0]

    def open_for_reading(self, table: int) -> None:
        for store in self._stores_of[table]:
            store.write_back()

    def open_for_writing(self, table: int) -> None:
        """It comes before any change to the table's tensors, other than a step's."""
        self._only_updated.discard(table)
        for store in self._stores_of[table]:
            store.flush()

    def local_matrix(self, table: int) -> Tensor | None:
        """This rank's tiles of the weights, one under the other. None if they make no one matrix."""
        places = [
            (store, stack, rows)
            for store in self._stores_of[table]
            for held, stack, rows in store.shape.places()
            if held.table == table
        ]
        if not places:
            return None
        store, stack, first = places[0]
        stop = places[-1][2].stop
        is_one_run = stop - first.start == sum(len(rows) for *_, rows in places)
        if is_one_run and all(place[:2] == (store, stack) for place in places):
            return store.matrices(stack)[0][first.start : stop].data
        return None

    def start_marks(self, save: str, tables: set[int]) -> None:
        """From now on the stores mark the rows that they update. Nothing else can change these `tables`."""
        self._marks_since = save
        self._only_updated = set(tables)
        for store in self.stores:
            if not store.sums_gradients:
                store.start_marks(self.transport.device)

    def marks(self, table: int, since: str) -> dict[int, Tensor] | None:
        """For each local block, which rows have changed since that save. None if that is not known."""
        if since != self._marks_since or table not in self._only_updated:
            return None
        index_of = self._indices(table)
        return {
            index_of[held]: store.marks[stack.rows.start :][rows.start : rows.stop]
            for store in self._stores_of[table]
            for held, stack, rows in store.shape.places()
            if held.table == table and store.marks is not None
        }

    def rearrange(self, new: Arrangement, batch_bytes: int, spills: bool) -> None:
        """All ranks call it. If one has no room for its new stores, all go back to the old, and raise."""
        old = self._arrangement
        for table in range(len(self.tables)):
            self.open_for_writing(table)
        staying = [store for store in self.stores if any(map(store.can_take, new.shapes))]
        in_place = {held for store in staying for held in store.shape.held}
        mover = Mover(self.transport, batch_bytes)
        parking = Parking([tensor for kinds in self.tensors for tensor in kinds])
        try:
            if spills:
                self._spill(parking, in_place)
            try:
                together(self.transport.group, lambda: self._arrange(new))
            except CoshardError:
                self._arrange(old)
                parking.move_into(self._tensors_without(in_place), mover)
                raise
            parking.move_into(self._tensors_without(in_place), mover)
        finally:
            parking.close()

    def _spill(self, parking: Parking, in_place: set[HeldTile]) -> None:
        leaving = self._tensors_without(in_place)
        size = sum(values.nbytes for tensor in leaving for values in tensor.local.values())
        blocks = [(number, index) for number, tensor in enumerate(leaving) for index in tensor.local]
        if size > BATCH_BYTES and not parking.spill(blocks, self.transport.group.local_size):
            warnings.warn(
                f"{tempfile.gettempdir()} has no room for the {format_bytes(size)} that this rank moves, so "
                "it holds both its old and its new tables for a while; set TMPDIR to a larger disk",
                stacklevel=5,
            )

    def _arrange(self, arrangement: Arrangement) -> None:
        """A store whose tiles stay is kept. The others are freed before any new one is made."""
        kept = {}
        for store in self.stores:
            if shape := next(filter(store.can_take, arrangement.shapes), None):
                store.take(shape)
                kept[shape] = store
            else:
                store.release()
        self._arrangement = arrangement
        self.tensors: list[list[Spread]] = []
        self.stores = list(kept.values())
        self.stores = [kept.get(shape) or _new_store(arrangement, shape) for shape in arrangement.shapes]
        self._stores_of: list[list[Store]] = [[] for _ in self.tables]
        views: dict[HeldTile, list[Tensor]] = {}
        for store in self.stores:
            for table in store.shape.tables:
                self._stores_of[table].append(store)
            views |= store.views()
        self.tensors = [list(self._tensors_of(table, views)) for table in range(len(self.tables))]

    def _tensors_of(self, table: int, views: dict[HeldTile, list[Tensor]]) -> Iterator[Spread]:
        described = self.tables[table]
        blocks = tile_blocks(self._arrangement.layouts[table].tiles(described.shape))
        own = {index: views[held] for held, index in self._indices(table).items() if held in views}
        device = self.transport.device
        if device.type != "meta" and any(s.shape.key.host_cache is not None for s in self._stores_of[table]):
            device = HOST
        weights = {index: matrices[0] for index, matrices in own.items()}
        yield Spread(described.shape, DTYPES[described.data_type], device, blocks, weights)
        for kind, state in enumerate(self.optimizers[table].states, start=1):
            local = {index: matrices[kind] for index, matrices in own.items()}
            yield Spread(described.shape, torch.float32, device, blocks, local, state.per_row)

    def _tensors_without(self, tiles: set[HeldTile]) -> list[Spread]:
        """Every table's, without these tiles among their local blocks."""
        found = []
        for table, kinds in enumerate(self.tensors):
            wanted = [index for held, index in self._indices(table).items() if held not in tiles]
            for tensor in kinds:
                local = {index: tensor.local[index] for index in wanted if index in tensor.local}
                found.append(replace(tensor, local=local))
        return found

    def _indices(self, table: int) -> dict[HeldTile, int]:
        """The number of each of its tiles among its blocks."""
        tiles = self._arrangement.layouts[table].tiles(self.tables[table].shape)
        return {HeldTile(table, tile): index for index, tile in enumerate(tiles)}


def _new_store(arrangement: Arrangement, shape: StoreShape) -> Store:
    try:
        return arrangement.make_store(shape)
    except (torch.OutOfMemoryError, MemoryError) as error:
        reason = str(error)
    # Raised apart from that error, whose traceback holds the buffers that were made before it.
    raise CoshardError(f"the tables do not fit ({reason}); plan with a larger reserve")
