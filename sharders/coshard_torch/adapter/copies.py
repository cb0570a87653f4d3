"""Keeps a table's copies equal, where a group of ranks holds a tile and a state dict lists only the first.

A dynamic table's map of ids has such copies too, one for each band of columns.

A rank that may have been written to says so in its next header. All ranks then take the first copy's values,
before that batch is looked up.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard.schedule.transfers import Block
from coshard.schedule.wire import Signal
from coshard_torch.adapter.lent import Lent
from coshard_torch.state.mover import Mover
from coshard_torch.state.spread import Spread
from coshard_torch.step.ids import NO_FLAGS, ReceivedIds
from coshard_torch.tables.table_store import TableStore
from coshard_torch.upstream.torch import writes_to


class Copies:
    """Of a collection's `tables` that have such copies, under one plan."""

    def __init__(self, table_store: TableStore) -> None:
        self._store = table_store
        self._group = table_store.transport.group
        self.tables = [
            table for table, kinds in enumerate(table_store.tensors) if self.has_unlisted_copies(kinds[-1])
        ]
        self._lent: dict[tuple[int, int], Lent] = {}
        self._parameters: dict[int, tuple[Tensor, int]] = {}
        self._written_in_step: set[int] = set()

    def watch(self, table: int, weight: Tensor) -> None:
        """Writes through this parameter are passed on too."""
        if self.has_unlisted_copies(self._store.weights(table)):
            self._parameters[table] = weight, writes_to(weight)

    def lend(self, table: int, kind: int) -> Spread:
        if (table, kind) not in self._lent:
            self._lent[table, kind] = Lent(self._store.tensors[table][kind])
        return self._lent[table, kind].hand_out()

    def lent_tables(self) -> set[int]:
        return {table for table, _ in self._lent}

    def flags(self) -> Signal:
        """For the next header."""
        return Signal.WROTE_COPIES if self._lent or self._written_parameters() else NO_FLAGS

    def settle(self, received: ReceivedIds | None) -> None:
        """All ranks call it, before these ids are looked up."""
        if not self.tables:
            return
        if Signal.WROTE_COPIES in (self._flags_of_all_ranks() if received is None else received.flags):
            self.equalise(self.tables)
        elif written := self._written_parameters() | self._written_loans() | self._written_in_step:
            raise InputError(
                f"table {self._store.tables[min(written)].name!r} has copies on several ranks, and one was "
                "written while a prefetched batch was on its way; "
                "follow the write with load_state_dict on every rank"
            )

    def equalise(self, tables: Iterable[int]) -> None:
        """Gives every copy of these tables' tiles the values of the first."""
        chosen = list(tables)
        for table in chosen:
            self._store.open_for_writing(table)
        tensors = [each for table in chosen for each in self._store.tensors[table]]
        Mover(self._store.transport).move(list(_from_first_copies(tensors, self._group.rank)))
        for table in chosen:
            for kind in range(len(self._store.tensors[table])):
                self.note_equal(table, kind)

    def note_equal(self, table: int, kind: int) -> None:
        """For values that all copies have just been given."""
        self._written_in_step.discard(table)
        if kind == 0 and table in self._parameters:
            self.watch(table, self._parameters[table][0])
        if (lent := self._lent.pop((table, kind), None)) and lent.is_held():
            lent.remember()
            self._lent[table, kind] = lent

    def before_update(self) -> None:
        self._written_in_step |= self._written_loans()

    def after_change(self) -> None:
        """For what a step has changed, which it has done in all copies alike."""
        for (table, _), lent in self._lent.items():
            self._store.open_for_writing(table)
            lent.remember()

    def has_unlisted_copies(self, tensor: Spread) -> bool:
        """One that every rank holds whole is a plain tensor on each, as under stock sharders."""
        is_whole_everywhere = [len(block.holders) for block in tensor.blocks] == [self._group.size]
        return (tensor.has_copies or tensor.repeats > 0) and not is_whole_everywhere

    def _flags_of_all_ranks(self) -> Signal:
        group = self._group
        own = torch.tensor([self.flags()], dtype=torch.int32, device=group.device)
        return Signal(int(group.all_reduce(own, "max")))

    def _written_parameters(self) -> set[int]:
        return {table for table, (weight, writes) in self._parameters.items() if writes_to(weight) != writes}

    def _written_loans(self) -> set[int]:
        return {table for (table, _), lent in self._lent.items() if lent.was_written()}


def _from_first_copies(tensors: Iterable[Spread], rank: int) -> Iterator[tuple[Spread, Spread]]:
    """For each block that has copies: its first as a source, and the others as a target."""
    for tensor in tensors:
        if tensor.repeats:
            yield tensor.first_copies(rank), tensor
            continue
        for index, (ranges, holders) in enumerate(tensor.blocks):
            if len(holders) > 1:
                local = {0: tensor.local[index]} if index in tensor.local else {}
                first = replace(tensor, blocks=[Block(ranges, holders[:1])], local=local)
                yield first, replace(first, blocks=[Block(ranges, holders[1:])])
