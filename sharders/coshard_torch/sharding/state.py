"""An engine's weights and optimizer state, table by table, under TorchRec's keys."""

from __future__ import annotations

from typing import Any

import torch

from coshard.errors import InputError
from coshard.schedule.stores import HeldTile
from coshard.schedule.transfers import tile_blocks
from coshard_torch.engine.engine import Engine
from coshard_torch.resharding.sharded_tensors import (
    bands_of,
    from_state_value,
    shape_and_type,
    to_state_value,
)
from coshard_torch.resharding.stored import Stored, copy
from coshard_torch.stores.store import DTYPES, Store


def stored_tables(engine: Engine) -> list[list[Stored]]:
    """For each table: its weights, then each kind of optimizer state. All are views of the stores'."""
    views: dict[HeldTile, list[torch.Tensor]] = {}
    for store in engine.stores:
        for stack in store.shape.stacks:
            matrices, first = store.matrices(stack), 0
            for each in store.shape.held[stack.tiles.start : stack.tiles.stop]:
                views[each] = [matrix[first : first + each.tile.height] for matrix in matrices]
                first += each.tile.height
    result = []
    for number, (table, layout, optimizer) in enumerate(
        zip(engine.tables, engine.layouts, engine.optimizers, strict=True)
    ):
        tiles = layout.tiles(table.shape)
        held = [HeldTile(number, tile) for tile in tiles]
        mine = {index: views[each] for index, each in enumerate(held) if each in views}
        kinds = [(DTYPES[table.data_type], False)]
        kinds += [(torch.float32, state.per_row) for state in optimizer.states]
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
    """Reads and writes an engine's tables as state-dict values. Kind 0 is the weights."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.stored = stored_tables(engine)
        self._stores: list[list[Store]] = [[] for _ in engine.tables]
        for store in engine.stores:
            for table in store.shape.tables:
                self._stores[table].append(store)

    def flush(self, table: int) -> None:
        for store in self._stores[table]:
            store.flush()

    def read(self, table: int, kind: int) -> Any:
        engine = self.engine
        self.flush(table)
        return to_state_value(
            self.stored[table][kind], engine.tables[table].shape, engine.group, engine.device
        )

    def write(self, table: int, kind: int, value: Any) -> None:
        """Takes a whole tensor, or a `ShardedTensor` in any arrangement."""
        target, described = self.stored[table][kind], self.engine.tables[table]
        bands = None
        if target.per_row:
            whole_rows = shape_and_type(value)[0] == (described.num_embeddings,)
            bands = (
                [range(described.embedding_dim)]
                if whole_rows
                else bands_of(target.blocks, described.embedding_dim)
            )
        try:
            source = from_state_value(value, described.shape, bands, self.engine.group)
        except InputError as error:
            raise InputError(f"table {described.name!r}: {error}") from None
        self.flush(table)
        copy(self.engine.group, [(source, target)])

    def step(self, table: int) -> int:
        return max(store.step for store in self._stores[table])

    def set_step(self, table: int, step: int) -> None:
        for store in self._stores[table]:
            store.step = step
