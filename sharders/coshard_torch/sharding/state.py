"""An engine's weights and optimizer state, table by table, as the values of state dicts."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard.schedule.stores import HeldTile
from coshard.schedule.transfers import tile_blocks
from coshard_torch.engine.engine import Engine
from coshard_torch.engine.ids import ReceivedIds
from coshard_torch.resharding.sharded_tensors import (
    bands_of,
    from_state_value,
    is_viewable,
    shape_and_type,
    to_state_value,
)
from coshard_torch.resharding.stored import Stored, copy
from coshard_torch.sharding.copies import Copies
from coshard_torch.sharding.dtensors import as_dtensor, from_dtensor
from coshard_torch.sharding.loans import Loans
from coshard_torch.stores.store import DTYPES, Store

_STEPS_UNTIL_COLLECTING = 3
_STEPS_UNTIL_WARNING = 20


def stored_tables(engine: Engine) -> list[list[Stored]]:
    """For each table: its weights, then each kind of optimizer state. All are views of the stores'."""
    views: dict[HeldTile, list[Tensor]] = {}
    for store in engine.stores:
        for stack in store.shape.stacks:
            matrices, first = store.matrices(stack), 0
            for each in store.shape.held[stack.tiles.start : stack.tiles.stop]:
                # Through `.data`, autograd takes no notice of what is written into a view.
                views[each] = [matrix[first : first + each.tile.height].data for matrix in matrices]
                first += each.tile.height
    result = []
    for number, (table, layout, optimizer) in enumerate(
        zip(engine.tables, engine.layouts, engine.optimizers, strict=True)
    ):
        tiles = layout.tiles(table.shape)
        held = [HeldTile(number, tile) for tile in tiles]
        mine = {index: views[each] for index, each in enumerate(held) if each in views}
        kinds = [
            (DTYPES[table.data_type], False),
            *((torch.float32, state.per_row) for state in optimizer.states),
        ]
        result.append(
            [
                Stored(
                    tile_blocks(tiles), {index: each[kind] for index, each in mine.items()}, dtype, per_row
                )
                for kind, (dtype, per_row) in enumerate(kinds)
            ]
        )
    return result


class TableStates:
    """Reads and writes an engine's tables. Kind 0 is the weights. Every rank makes one together.

    Most shards of a state dict are views. `copies` and `loans` make the others act as if they were.
    """

    def __init__(self, engine: Engine, device_mesh: Any = None) -> None:
        self.engine = engine
        self.device_mesh = device_mesh
        self.stored = stored_tables(engine)
        self.copies = Copies(engine, self.stored)
        self.loans = Loans(engine)
        self._is_for_checkpoint = False
        self._steps_lent = 0

    def weights(self, table: int) -> Stored:
        return self.stored[table][0]

    def read(self, table: int, kind: int) -> Any:
        """It needs no other rank, except within `for_checkpoint`."""
        engine = self.engine
        stored = self.stored[table][kind]
        described = engine.tables[table]
        home = self._home(table)
        engine.flush(table)
        if engine.optimizers[table].external:
            return stored.local[0]
        is_view = is_viewable(stored, described.embedding_dim)
        if self._is_for_checkpoint:
            shown = stored if is_view else self.loans.chunks_of(table, stored, home)
            return to_state_value(shown, described.shape, engine.group, home)
        if is_view:
            is_watched = table in self.copies.tables and home.type != "meta"
            shown = self.copies.lend(table, kind) if is_watched else stored
            value = to_state_value(shown, described.shape, engine.group, home)
            return value if self.device_mesh is None else as_dtensor(value, self.device_mesh)
        if self.device_mesh is not None:
            raise InputError(
                f"table {described.name!r} is dealt row by row, which a DTensor of shards cannot show; "
                "leave output_dtensor off, or use save_checkpoint"
            )
        return self.loans.lend(table, stored, home)

    @contextmanager
    def for_checkpoint(self) -> Iterator[None]:
        """All ranks read together, get `ShardedTensor`s, and hand whatever they change to `write`."""
        self.settle()
        self._is_for_checkpoint = True
        try:
            yield
        finally:
            self._is_for_checkpoint = False

    def write(self, table: int, kind: int, value: Any) -> None:
        """Takes a whole tensor, a `ShardedTensor` in any arrangement, or a `DTensor` in this one."""
        engine, target, described = self.engine, self.stored[table][kind], self.engine.tables[table]
        try:
            value, bands = from_dtensor(value, target, described.shape, engine.group, self._home(table)), None
            if target.per_row:
                whole_rows = shape_and_type(value)[0] == (described.num_embeddings,)
                width = described.embedding_dim
                bands = [range(width)] if whole_rows else bands_of(target.blocks, width)
            source = from_state_value(value, described.shape, bands, engine.group)
        except InputError as error:
            raise InputError(f"table {described.name!r}: {error}") from None
        engine.flush(table)
        copy(engine.group, [(source, target)])
        self.loans.refresh(target)
        self.copies.note_equal(table, kind)

    def local_weights(self, table: int) -> tuple[Tensor, bool]:
        """This rank's tiles as one matrix, and whether it has tiles that the matrix does not show."""
        stored = self.weights(table)
        places = [
            (store, stack, row)
            for store in self.engine.stores_of[table]
            for stack in store.shape.stacks
            for row in _rows_in_stack(store, stack.tiles, table, stack.rows.start)
        ]
        if places:
            (store, stack, first), (_, _, last) = places[0], places[-1]
            is_one_run = last.stop - first.start == sum(len(rows) for *_, rows in places)
            if is_one_run and all(place[:2] == (store, stack) for place in places):
                return store.matrices(stack)[0][first.start : last.stop].data, False
        return torch.empty(0, dtype=stored.dtype, device=self.engine.device), bool(places)

    def settle(self, received: ReceivedIds | None = None) -> None:
        """Takes in whatever was written into state dicts. All ranks call it, before the ids' lookup."""
        self.copies.settle(received)
        self.loans.settle()
        if received:
            self._point_out_lasting_loans()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """A script may write between a lookup and its update, and may go on holding what it was lent."""
        self.copies.before_update()
        self.loans.settle()
        yield
        self.loans.refresh_all()
        self.copies.after_update()

    def _point_out_lasting_loans(self) -> None:
        lent = self.copies.lent_tables() | self.loans.lent_tables()
        self._steps_lent = self._steps_lent + 1 if lent else 0
        if self._steps_lent == _STEPS_UNTIL_COLLECTING:
            # What holds them may be garbage in a cycle, which Python collects only now and then.
            gc.collect()
        if self._steps_lent == _STEPS_UNTIL_WARNING:
            warnings.warn(
                f"a state dict's shard of table {self.engine.tables[min(lent)].name!r} is still held, so the "
                "table is copied in every step, which is slow; delete the state dict and its shards",
                stacklevel=2,
            )

    def _home(self, table: int) -> torch.device:
        """Where the table's chunks and other ranks' shards are."""
        on_host = any(store.shape.key.host_cache is not None for store in self.engine.stores_of[table])
        return torch.device("cpu") if on_host and self.engine.device.type != "meta" else self.engine.device


def _rows_in_stack(store: Store, tiles: range, table: int, first_row: int) -> list[range]:
    own = (store.shape.tiles[n] for n in tiles if store.shape.held[n].table == table)
    return [
        range(tile["first_row"] - first_row, tile["first_row"] - first_row + tile["rows"]) for tile in own
    ]
