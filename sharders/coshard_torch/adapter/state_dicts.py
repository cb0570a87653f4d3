"""A table store's weights and optimizer state, table by table, as the values of TorchRec's state dicts."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from coshard.errors import InputError
from coshard.schedule.transfers import Block
from coshard_torch.adapter.aliases import Aliases
from coshard_torch.adapter.copies import Copies
from coshard_torch.adapter.dtensors import as_dtensor, from_dtensor
from coshard_torch.adapter.loans import Loans
from coshard_torch.state.mover import Mover
from coshard_torch.state.sharded_tensors import (
    as_per_row,
    from_state_value,
    is_viewable,
    is_whole_everywhere,
    shard_metadata,
    to_state_value,
    viewable_blocks,
)
from coshard_torch.state.spread import Spread
from coshard_torch.step.ids import ReceivedIds
from coshard_torch.tables.table_store import TableStore
from coshard_torch.upstream.torch import Shard, ShardedTensor, ShardMetadata

_STEPS_UNTIL_COLLECTING = 3
_STEPS_UNTIL_WARNING = 20


class StateDicts:
    """Kind 0 of a table is its weights. Every rank makes one together.

    Most shards of a state dict are views. `copies` and `loans` make the others act as if they were.
    """

    def __init__(self, table_store: TableStore, device_mesh: Any = None) -> None:
        self.table_store = table_store
        self._group = table_store.transport.group
        self._device_mesh = device_mesh
        self._views = [Aliases() for _ in table_store.tables]
        self._is_for_checkpoint = False
        self._steps_lent = 0
        self.copies = Copies(table_store)
        self.loans = Loans(table_store)

    def read(self, table: int, kind: int) -> Any:
        """It needs no other rank."""
        spread = self.table_store.tensors[table][kind]
        if self._is_for_checkpoint:
            return spread
        if self._device_mesh is None or self.table_store.optimizers[table].external:
            return self._value(table, kind)
        if not is_viewable(spread):
            raise InputError(
                f"table {self._name(table)!r} is dealt row by row, which a DTensor of shards cannot show; "
                "leave output_dtensor off, or use save_checkpoint"
            )
        return as_dtensor(self._value(table, kind), self._device_mesh)

    def describe(self, table: int, kind: int) -> tuple[list[ShardMetadata], tuple[int, ...]]:
        """Its shards and its shape. A tensor that every rank holds whole is one shard, on this rank."""
        spread = self.table_store.tensors[table][kind]
        if is_whole_everywhere(spread, self._group):
            spread = replace(spread, blocks=[Block(spread.blocks[0].ranges, (self._group.rank,))])
        elif not is_viewable(spread):
            spread = replace(spread, blocks=viewable_blocks(spread), local={})
        return shard_metadata(spread, self._group), spread.flat_shape

    def local_shards(self, table: int, kind: int) -> list[Shard]:
        value = self._value(table, kind)
        if isinstance(value, ShardedTensor):
            return value.local_shards()
        (whole,), _ = self.describe(table, kind)
        return [Shard(value, whole)]

    def has_local_shards(self, table: int) -> bool:
        """All ranks count as having some of a table that they must read or load together."""
        spread = self.table_store.weights(table)
        return bool(spread.local) or not is_viewable(spread) or self.copies.has_unlisted_copies(spread)

    def write(self, table: int, kind: int, value: Any) -> None:
        """Takes a whole tensor, a `ShardedTensor` under any layout, or a `DTensor` under this one."""
        target = self.table_store.tensors[table][kind]
        if value is not target:
            try:
                source = self._as_spread(value, target)
            except InputError as error:
                raise InputError(f"table {self._name(table)!r}: {error}") from None
            self.table_store.open_for_writing(table)
            Mover(self.table_store.transport).move([(source, target)])
        self.loans.refresh(target)
        self.copies.note_equal(table, kind)

    def is_held(self, table: int) -> bool:
        """Whether the script could still write into a state dict that it was given."""
        return self._views[table].are_held() or table in self._lent_tables()

    @contextmanager
    def for_checkpoint(self, writes: bool) -> Iterator[None]:
        """Meanwhile `read` gives the store's own `Spread`s. A load fills them, and hands them to `write`."""
        self.settle()
        for table in range(len(self.table_store.tables)):
            if writes:
                self.table_store.open_for_writing(table)
            else:
                self.table_store.open_for_reading(table)
        self._is_for_checkpoint = True
        try:
            yield
        finally:
            self._is_for_checkpoint = False

    @contextmanager
    def resharding(self) -> Iterator[None]:
        """What was lent belongs to the old plan, and would keep its memory."""
        self.settle()
        del self.copies, self.loans
        try:
            yield
        finally:
            self.copies = Copies(self.table_store)
            self.loans = Loans(self.table_store)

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
        self.copies.after_change()

    def _value(self, table: int, kind: int) -> Any:
        spread = self.table_store.tensors[table][kind]
        self.table_store.open_for_writing(table)
        if self.table_store.optimizers[table].external:
            return spread.local[0]
        if not is_viewable(spread):
            return self.loans.lend(table, kind)
        has_copies = self.copies.has_unlisted_copies(spread) and spread.device.type != "meta"
        shown = self.copies.lend(table, kind) if has_copies else self._views[table].of(spread)
        return to_state_value(shown, self._group)

    def _as_spread(self, value: Any, target: Spread) -> Spread:
        source = from_state_value(from_dtensor(value, target, self._group), self._group)
        rows = target.shape[0]
        width = target.shape[-1]
        if target.per_row and source.shape == (rows,):
            return as_per_row(source, (rows, width), [range(width)])
        if source.shape != target.flat_shape:
            raise InputError(f"expected the shape {target.flat_shape}, not {source.shape}")
        return as_per_row(source, (rows, width), target.bands) if target.per_row else source

    def _lent_tables(self) -> set[int]:
        return self.copies.lent_tables() | self.loans.lent_tables()

    def _point_out_lasting_loans(self) -> None:
        lent = self._lent_tables()
        self._steps_lent = self._steps_lent + 1 if lent else 0
        if self._steps_lent == _STEPS_UNTIL_COLLECTING:
            # What holds them may be garbage in a cycle, which Python collects only now and then.
            gc.collect()
        if self._steps_lent == _STEPS_UNTIL_WARNING:
            warnings.warn(
                f"a state dict's shard of table {self._name(min(lent))!r} is still held, so the table is "
                "copied in every step, which is slow; delete the state dict and its shards",
                stacklevel=2,
            )

    def _name(self, table: int) -> str:
        return self.table_store.tables[table].name
