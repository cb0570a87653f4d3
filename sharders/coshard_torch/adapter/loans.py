"""State-dict values for tables whose shards cannot be views, such as large ones that are dealt row by row.

Such a value is *lent*. Making it costs nothing and needs no other rank. When its shards are first asked for,
all ranks together copy the table into contiguous chunks. These then act as views would: what is written into
them reaches the table before it is next used, and they follow its updates. The loan ends at the first step at
which no rank holds a chunk.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import Any

from coshard.errors import InputError
from coshard_torch.adapter.lent import Lent
from coshard_torch.comm.agreement import common_name
from coshard_torch.state.mover import Mover
from coshard_torch.state.sharded_tensors import shard_metadata, to_state_value, viewable_blocks
from coshard_torch.state.spread import Spread
from coshard_torch.tables.table_store import TableStore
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
    """A collection's loans under one plan, by the tensor that each stands for. All ranks have the same."""

    def __init__(self, table_store: TableStore) -> None:
        self._store = table_store
        self._group = table_store.transport.group
        self._name = common_name(self._group)
        self._meetings = 0
        self._open: dict[Spread, _Loan] = {}

    def lend(self, table: int, kind: int) -> Any:
        tensor = self._store.tensors[table][kind]
        chunks = replace(tensor, blocks=viewable_blocks(tensor), local={})
        borrower = object()
        return LazyShardedTensor.of(
            lambda: self._fetch(table, tensor, borrower),
            shard_metadata(chunks, self._group),
            chunks.flat_shape,
            tensor.dtype,
            self._group.process_group,
        )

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
        for tensor, was_written, is_held in zip(list(self._open), were_written, are_held, strict=True):
            if was_written:
                self._take_in(tensor)
            if not is_held:
                del self._open[tensor]

    def refresh(self, tensor: Spread) -> None:
        """For values that have just been overwritten."""
        if loan := self._open.get(tensor):
            self._copy(loan.table, tensor, loan.chunks.spread)
            loan.chunks.remember()

    def refresh_all(self) -> None:
        for tensor in self._open:
            self.refresh(tensor)

    def _fetch(self, table: int, tensor: Spread, borrower: object) -> Any:
        loan = self._open.get(tensor)
        if loan and borrower in loan.values:
            return loan.values[borrower]
        self._meet(table)
        if loan:
            self._take_in(tensor)
        else:
            chunks = tensor.with_blocks(viewable_blocks(tensor), self._group.rank)
            self._copy(table, tensor, chunks)
            loan = self._open[tensor] = _Loan(table, Lent(chunks))
        loan.values[borrower] = to_state_value(loan.chunks.hand_out(), self._group)
        return loan.values[borrower]

    def _take_in(self, tensor: Spread) -> None:
        """The table may have been written as well, through its parameter."""
        loan = self._open[tensor]
        loan.chunks.refresh_unwritten(lambda target: self._copy(loan.table, tensor, target))
        self._copy(loan.table, loan.chunks.spread, tensor)

    def _copy(self, table: int, source: Spread, target: Spread) -> None:
        self._store.open_for_writing(table)
        Mover(self._store.transport).move([(source, target)])

    def _on_any_rank(self, own: list[bool]) -> list[bool]:
        return [any(each) for each in zip(*self._group.all_gather_data(own), strict=True)]

    def _meet(self, table: int) -> None:
        """Waits for all ranks outside any collective, so that a rank that came alone can still back out."""
        store = job_store()
        name = self._store.tables[table].name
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
