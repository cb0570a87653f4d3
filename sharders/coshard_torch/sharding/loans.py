"""State-dict values for tables whose shards cannot be views, such as large ones that are dealt row by row.

Such a value is *lent*. Making it costs nothing and needs no other rank. When its shards are first asked for,
all ranks together copy the table into contiguous chunks. These then act as views would: what is written into
them reaches the table before it is next used, and they follow its updates. The loan ends at the first step at
which no rank holds a chunk.
"""

from __future__ import annotations

import time
import uuid
from dataclasses import dataclass, field
from typing import Any

import torch

from coshard.errors import InputError
from coshard_torch.comm.group import Group
from coshard_torch.engine.engine import Engine
from coshard_torch.resharding.sharded_tensors import (
    shard_metadata,
    state_size,
    to_state_value,
    viewable_blocks,
)
from coshard_torch.resharding.stored import Stored, copy
from coshard_torch.sharding.lent import Lent
from coshard_torch.upstream.torch import LazyShardedTensor, job_store, timeout_of

_LONGEST_WAIT_SECONDS = 120.0
_POLL_SECONDS = 0.002


@dataclass(frozen=True, eq=False)
class _Loan:
    """`values` has what each state dict was given since the last step."""

    table: int
    chunks: Lent
    values: dict[object, Any] = field(default_factory=dict)


class Loans:
    """A collection's loans, by the arrangement that each stands for. They are the same on every rank."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._group = engine.group
        self._name = _common_name(engine.group)
        self._meetings = 0
        self._open: dict[Stored, _Loan] = {}

    def lend(self, table: int, stored: Stored, home: torch.device) -> Any:
        shape = self._engine.tables[table].shape
        chunks = Stored(viewable_blocks(stored, shape[1]), {}, stored.dtype, stored.per_row)
        borrower = object()
        return LazyShardedTensor.of(
            lambda: self._fetch(table, stored, home, borrower),
            shard_metadata(chunks, shape, self._group, home),
            state_size(chunks, shape),
            stored.dtype,
            self._group.process_group,
        )

    def chunks_of(self, table: int, stored: Stored, home: torch.device) -> Stored:
        """A copy that is no loan. All ranks make it together."""
        blocks = viewable_blocks(stored, self._engine.tables[table].embedding_dim)
        chunks = Stored.allocate(blocks, stored, self._group.rank, home)
        self._copy(table, stored, chunks)
        return chunks

    def lent_tables(self) -> set[int]:
        return {loan.table for loan in self._open.values()}

    def settle(self) -> None:
        """Takes in what was written, and ends the loans that no rank holds. All ranks call it."""
        if not self._open:
            return
        for loan in self._open.values():
            loan.values.clear()
        were_written = self._on_any_rank([loan.chunks.was_written() for loan in self._open.values()])
        are_held = self._on_any_rank([loan.chunks.is_held() for loan in self._open.values()])
        for stored, was_written, is_held in zip(list(self._open), were_written, are_held, strict=True):
            if was_written:
                self._take_in(stored)
            if not is_held:
                del self._open[stored]

    def refresh(self, stored: Stored) -> None:
        """For values that have just been overwritten."""
        if loan := self._open.get(stored):
            self._copy(loan.table, stored, loan.chunks.stored)
            loan.chunks.remember()

    def refresh_all(self) -> None:
        for stored in self._open:
            self.refresh(stored)

    def _fetch(self, table: int, stored: Stored, home: torch.device, borrower: object) -> Any:
        loan = self._open.get(stored)
        if loan and borrower in loan.values:
            return loan.values[borrower]
        self._meet(table)
        if loan:
            self._take_in(stored)
        else:
            loan = self._open[stored] = _Loan(table, Lent(self.chunks_of(table, stored, home)))
        shape = self._engine.tables[table].shape
        loan.values[borrower] = to_state_value(loan.chunks.hand_out(), shape, self._group, home)
        return loan.values[borrower]

    def _take_in(self, stored: Stored) -> None:
        """The table may have been written as well, through its parameter."""
        loan = self._open[stored]
        loan.chunks.refresh_unwritten(lambda target: self._copy(loan.table, stored, target))
        self._copy(loan.table, loan.chunks.stored, stored)

    def _copy(self, table: int, source: Stored, target: Stored) -> None:
        self._engine.flush(table)
        copy(self._group, [(source, target)])

    def _on_any_rank(self, own: list[bool]) -> list[bool]:
        return [any(each) for each in zip(*self._group.all_gather_data(own), strict=True)]

    def _meet(self, table: int) -> None:
        """Waits for all ranks outside any collective, so that a rank that came alone can still back out."""
        store = job_store()
        name = self._engine.tables[table].name
        key = f"coshard/{self._name}/{self._meetings}/{name}"
        size = self._group.size
        patience = min(timeout_of(self._group.process_group, self._group.device) / 2, _LONGEST_WAIT_SECONDS)
        deadline = time.monotonic() + patience
        if store.add(key, 1) == size:
            store.set(f"{key}/met", "")
        while not store.check([f"{key}/met"]):
            if time.monotonic() > deadline and store.add(key, -1) < size - 1:
                raise InputError(
                    f"table {name!r} is dealt row by row, so its shards in a state dict are made by "
                    f"all ranks together, and no other rank asked within {patience:g} s; read them on "
                    "every rank, or plan the table without the layout 'interleaved'"
                )
            time.sleep(_POLL_SECONDS)
        self._meetings += 1


def _common_name(group: Group) -> str:
    """Rank 0's random name, which keeps this collection's meetings apart from any other's."""
    own = torch.tensor(list(uuid.uuid4().bytes), dtype=torch.uint8, device=group.device)
    return bytes(group.broadcast(own).tolist()).hex()
