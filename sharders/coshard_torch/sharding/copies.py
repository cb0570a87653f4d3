"""Keeps a table's copies equal, where a group of ranks holds a tile and a state dict lists only the first.

A rank that may have been written to says so in its next header. All ranks then take the first copy's values,
before that batch is looked up.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard.schedule.transfers import Holding
from coshard.schedule.wire import Signal
from coshard_torch.engine.engine import Engine
from coshard_torch.engine.ids import NO_FLAGS, ReceivedIds
from coshard_torch.resharding.stored import Stored, copy
from coshard_torch.sharding.lent import Lent
from coshard_torch.upstream.torch import writes_to


class Copies:
    """`stored` has each table's weights, and then its optimizer's state."""

    def __init__(self, engine: Engine, stored: Sequence[Sequence[Stored]]) -> None:
        self._engine = engine
        self._stored = stored
        # A table that every rank holds whole is a plain tensor on each, as under stock sharders.
        self.tables = [number for number, kinds in enumerate(stored) if self._has_unlisted_copies(kinds[0])]
        self._lent: dict[tuple[int, int], Lent] = {}
        self._parameters: dict[int, tuple[Tensor, int]] = {}
        self._written_in_step: set[int] = set()

    def watch(self, table: int, weight: Tensor) -> None:
        """Writes through this parameter are passed on too."""
        if table in self.tables:
            self._parameters[table] = weight, writes_to(weight)

    def lend(self, table: int, kind: int) -> Stored:
        if (table, kind) not in self._lent:
            self._lent[table, kind] = Lent(self._stored[table][kind])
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
                f"table {self._engine.tables[min(written)].name!r} has copies on several ranks, and one was "
                "written while a prefetched batch was on its way; "
                "follow the write with load_state_dict on every rank"
            )

    def equalise(self, tables: Iterable[int]) -> None:
        """Gives every copy of these tables' tiles the values of the first."""
        chosen = list(tables)
        for table in chosen:
            self._engine.flush(table)
        copy(self._engine.group, _from_first_copies(each for table in chosen for each in self._stored[table]))
        for table in chosen:
            for kind in range(len(self._stored[table])):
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

    def after_update(self) -> None:
        for (table, _), lent in self._lent.items():
            self._engine.flush(table)
            lent.remember()

    def _has_unlisted_copies(self, stored: Stored) -> bool:
        is_whole_everywhere = [len(block.holders) for block in stored.blocks] == [self._engine.group.size]
        return not is_whole_everywhere and any(len(block.holders) > 1 for block in stored.blocks)

    def _flags_of_all_ranks(self) -> Signal:
        group = self._engine.group
        own = torch.tensor([self.flags()], dtype=torch.int32, device=group.device)
        return Signal(int(group.all_reduce(own, "max")))

    def _written_parameters(self) -> set[int]:
        return {table for table, (weight, writes) in self._parameters.items() if writes_to(weight) != writes}

    def _written_loans(self) -> set[int]:
        return {table for (table, _), lent in self._lent.items() if lent.was_written()}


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
