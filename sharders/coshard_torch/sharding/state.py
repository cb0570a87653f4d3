"""An engine's weights and optimizer state, table by table, as the values of state dicts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard.schedule.stores import HeldTile
from coshard.schedule.transfers import Holding, tile_blocks
from coshard.schedule.wire import Signal
from coshard_torch.engine.engine import Engine
from coshard_torch.engine.ids import NO_FLAGS, ReceivedIds
from coshard_torch.resharding.sharded_tensors import (
    bands_of,
    from_state_value,
    is_viewable,
    shape_and_type,
    to_state_value,
)
from coshard_torch.resharding.stored import Stored, copy
from coshard_torch.sharding.dtensors import as_dtensor, from_dtensor
from coshard_torch.sharding.loans import Loans, fingerprint
from coshard_torch.stores.store import DTYPES, Store
from coshard_torch.upstream.torch import writes_to


def stored_tables(engine: Engine) -> list[list[Stored]]:
    """For each table: its weights, then each kind of optimizer state. All are views of the stores'."""
    views: dict[HeldTile, list[Tensor]] = {}
    for store in engine.stores:
        for stack in store.shape.stacks:
            matrices, first = store.matrices(stack), 0
            for each in store.shape.held[stack.tiles.start : stack.tiles.stop]:
                # Through `.data`, a view counts only the writes that are made through it, and no update.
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

    A state dict lists one copy of a tile that a group of ranks holds. A write into it is noticed, told to all
    ranks in the next header, and passed on to the other copies before they are read.
    """

    def __init__(self, engine: Engine, device_mesh: Any = None) -> None:
        self.engine, self.device_mesh, self.stored = engine, device_mesh, stored_tables(engine)
        self._stores: list[list[Store]] = [[] for _ in engine.tables]
        for store in engine.stores:
            for table in store.shape.tables:
                self._stores[table].append(store)
        self._loans = Loans(
            engine.group, {t.name: each for t, each in zip(engine.tables, self._stores, strict=True)}
        )
        # A table that every rank holds whole is a plain tensor on each, as under stock sharders.
        self._with_unlisted_copies = {
            number: [tensor for each in kinds for tensor in each.local.values()]
            for number, kinds in enumerate(self.stored)
            if any(len(block.holders) > 1 for block in kinds[0].blocks)
            and not self.is_whole_everywhere(number)
        }
        self._writes = {number: self._writes_to(number) for number in self._with_unlisted_copies}
        self._shown: dict[Stored, object] = {}

    def weights(self, table: int) -> Stored:
        return self.stored[table][0]

    def is_whole_everywhere(self, table: int) -> bool:
        blocks = self.weights(table).blocks
        return len(blocks) == 1 and len(blocks[0].holders) == self.engine.group.size

    def flush(self, table: int) -> None:
        for store in self._stores[table]:
            store.flush()

    def read(self, table: int, kind: int) -> Any:
        """It needs no other rank. `loans` says what happens where shards cannot be views."""
        engine, stored, described = self.engine, self.stored[table][kind], self.engine.tables[table]
        self.flush(table)
        if table in self._with_unlisted_copies and stored not in self._shown:
            self._shown[stored] = fingerprint(stored.local.values())
        if engine.optimizers[table].external:
            return stored.local[0]
        if is_viewable(stored, described.embedding_dim):
            value = to_state_value(stored, described.shape, engine.group, self._home(table))
            return value if self.device_mesh is None else as_dtensor(value, self.device_mesh)
        if self.device_mesh is not None:
            raise InputError(
                f"table {described.name!r} is dealt row by row, which a DTensor of shards cannot show; "
                "leave output_dtensor off, or use save_checkpoint"
            )
        return self._loans.lend(described, stored, self._home(table))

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
        self.flush(table)
        copy(engine.group, [(source, target)])
        self._loans.forget(target)
        if table in self._writes:
            self._writes[table] = self._writes_to(table)

    def local_weights(self, table: int) -> tuple[Tensor, bool]:
        """This rank's tiles as one matrix, and whether it has tiles that the matrix does not show."""
        stored = self.weights(table)
        places = [
            (store, stack, row)
            for store in self._stores[table]
            for stack in store.shape.stacks
            for row in _rows_in_stack(store, stack.tiles, table, stack.rows.start)
        ]
        if places:
            (store, stack, first), (_, _, last) = places[0], places[-1]
            is_one_run = last.stop - first.start == sum(len(rows) for *_, rows in places)
            if is_one_run and all(place[:2] == (store, stack) for place in places):
                return store.matrices(stack)[0][first.start : last.stop].data, False
        return torch.empty(0, dtype=stored.dtype, device=self.engine.device), bool(places)

    def watch(self, table: int, weight: Tensor) -> None:
        """Writes through this tensor are passed on to the table's other copies too."""
        if table in self._with_unlisted_copies:
            self._with_unlisted_copies[table].append(weight)
            self._writes[table] += writes_to(weight)

    def flags(self) -> Signal:
        """For the next header."""
        shown, self._shown = self._shown, {}
        has_changed = any(fingerprint(stored.local.values()) != before for stored, before in shown.items())
        return Signal.WROTE_COPIES if has_changed or self._written_copies() else NO_FLAGS

    def settle_loans(self) -> None:
        """A loan is written back into every copy, so that is no write to pass on."""
        written = self._written_copies()
        self._loans.settle()
        self._writes |= {table: self._writes_to(table) for table in self._writes if table not in written}

    def settle(self, received: ReceivedIds | None = None) -> None:
        """Takes in whatever was written into state dicts.

        All ranks call it, before these ids are looked up.
        """
        self.settle_loans()
        if not self._with_unlisted_copies:
            return
        if Signal.WROTE_COPIES in (self._flags_of_all_ranks() if received is None else received.flags):
            self.equalise(self._with_unlisted_copies)
        elif written := self._written_copies():
            raise InputError(
                f"table {self.engine.tables[written[0]].name!r} has copies on several ranks, and one was "
                "written while a prefetched batch was on its way; "
                "follow the write with load_state_dict on every rank"
            )

    def equalise(self, tables: Iterable[int]) -> None:
        """Gives every copy of these tables' tiles the values of the first."""
        chosen = list(tables)
        for table in chosen:
            self.flush(table)
        copy(self.engine.group, _from_first_copies(each for table in chosen for each in self.stored[table]))
        self._writes |= {table: self._writes_to(table) for table in chosen if table in self._writes}

    def note_writes(self) -> None:
        """For when all copies are known to be equal."""
        self._writes = {table: self._writes_to(table) for table in self._writes}

    def step(self, table: int) -> int:
        return max(store.step for store in self._stores[table])

    def set_step(self, table: int, step: int) -> None:
        for store in self._stores[table]:
            store.step = step

    def _flags_of_all_ranks(self) -> Signal:
        group = self.engine.group
        own = torch.tensor([self.flags()], dtype=torch.int32, device=group.device)
        return Signal(int(group.all_reduce(own, "max")))

    def _writes_to(self, table: int) -> int:
        return sum(map(writes_to, self._with_unlisted_copies.get(table, ())))

    def _written_copies(self) -> list[int]:
        return [table for table, writes in self._writes.items() if self._writes_to(table) != writes]

    def _home(self, table: int) -> torch.device:
        """Where the table's chunks and other ranks' shards are."""
        on_host = any(store.shape.key.host_cache is not None for store in self._stores[table])
        return torch.device("cpu") if on_host and self.engine.device.type != "meta" else self.engine.device


def _rows_in_stack(store: Store, tiles: range, table: int, first_row: int) -> list[range]:
    own = (store.shape.tiles[n] for n in tiles if store.shape.held[n].table == table)
    return [
        range(tile["first_row"] - first_row, tile["first_row"] - first_row + tile["rows"]) for tile in own
    ]


def _from_first_copies(arrangements: Iterable[Stored]) -> Iterator[tuple[Stored, Stored]]:
    """For each block that has copies: its first as a source, and the others as a target."""
    for stored in arrangements:
        for index, (ranges, holders) in enumerate(stored.blocks):
            if len(holders) > 1:
                local = {0: stored.local[index]} if index in stored.local else {}
                first, others = (
                    Stored([Holding(ranges, each)], local, stored.dtype, stored.per_row)
                    for each in (holders[:1], holders[1:])
                )
                yield first, others
