"""State-dict values for tables whose shards cannot be views, such as large ones that are dealt row by row.

Such a value is *lent*. Making it costs nothing and needs no other rank. When its shards are first asked for,
all ranks together copy the table into contiguous chunks. At the next step the loan ends, and whatever was
written into the chunks is copied back.
"""

from __future__ import annotations

import time
import uuid
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard.workload.table import Table
from coshard_torch.comm.group import Group
from coshard_torch.resharding.sharded_tensors import (
    shard_metadata,
    state_size,
    to_state_value,
    viewable_blocks,
)
from coshard_torch.resharding.stored import Stored, copy
from coshard_torch.stores.store import Store
from coshard_torch.upstream.torch import LazyShardedTensor, job_store, timeout_of, writes_to

_LONGEST_WAIT_SECONDS = 120.0
_POLL_SECONDS = 0.002


@dataclass(frozen=True, eq=False)
class _Loan:
    table: Table
    chunks: Stored
    value: Any
    updates: int
    fingerprint: list[tuple[int, int]]


class Loans:
    """A collection's loans, by the arrangement that each stands for. They are the same on every rank."""

    def __init__(self, group: Group, stores_by_table: Mapping[str, Sequence[Store]]) -> None:
        self._group, self._stores = group, stores_by_table
        self._name, self._meetings = _common_name(group), 0
        self._open: dict[Stored, _Loan] = {}
        self._ended: list[tuple[Table, weakref.ref[Tensor], int]] = []

    def lend(self, table: Table, stored: Stored, home: torch.device) -> Any:
        chunks = Stored(viewable_blocks(stored, table.embedding_dim), {}, stored.dtype, stored.per_row)
        shards, size = shard_metadata(chunks, table.shape, self._group, home), state_size(chunks, table.shape)
        return LazyShardedTensor.of(
            lambda: self._fetch(table, stored, chunks, home),
            shards,
            size,
            stored.dtype,
            self._group.process_group,
        )

    def settle(self) -> None:
        """Ends every loan. All ranks call it."""
        if self._ended:
            self._refuse_late_writes()
        if not self._open:
            return
        loans, self._open = self._open, {}
        changed = [fingerprint(loan.chunks.local.values()) != loan.fingerprint for loan in loans.values()]
        anywhere = map(any, zip(*self._group.all_gather_data(changed), strict=True))
        for (stored, loan), was_written in zip(loans.items(), anywhere, strict=True):
            self._watch(loan)
            if was_written and loan.updates != self._updates(loan.table):
                raise InputError(_late_write(loan.table))
            if was_written:
                self._flush(loan.table)
                copy(self._group, [(loan.chunks, stored)])

    def forget(self, stored: Stored) -> None:
        """For a table that has just been overwritten."""
        if loan := self._open.pop(stored, None):
            self._watch(loan)

    def _fetch(self, table: Table, stored: Stored, like: Stored, home: torch.device) -> Any:
        if stored in self._open and self._open[stored].updates == self._updates(table):
            return self._open[stored].value
        self._meet(table)
        if stored in self._open:
            self.settle()
        self._flush(table)
        chunks = Stored.allocate(like.blocks, like, self._group.rank, home)
        copy(self._group, [(stored, chunks)])
        value = to_state_value(chunks, table.shape, self._group, home)
        self._open[stored] = _Loan(
            table, chunks, value, self._updates(table), fingerprint(chunks.local.values())
        )
        return value

    def _updates(self, table: Table) -> int:
        return sum(store.updates for store in self._stores[table.name])

    def _flush(self, table: Table) -> None:
        for store in self._stores[table.name]:
            store.flush()

    def _meet(self, table: Table) -> None:
        """Waits for all ranks outside any collective, so that a rank that came alone can still back out."""
        store, key, size = (
            job_store(),
            f"coshard/{self._name}/{self._meetings}/{table.name}",
            self._group.size,
        )
        patience = min(timeout_of(self._group.process_group, self._group.device) / 2, _LONGEST_WAIT_SECONDS)
        deadline = time.monotonic() + patience
        if store.add(key, 1) == size:
            store.set(f"{key}/met", "")
        while not store.check([f"{key}/met"]):
            if time.monotonic() > deadline and store.add(key, -1) < size - 1:
                raise InputError(
                    f"table {table.name!r} is dealt row by row, so its shards in a state dict are made by "
                    f"all ranks together, and no other rank asked within {patience:g} s; read them on "
                    "every rank, or plan the table without the layout 'interleaved'"
                )
            time.sleep(_POLL_SECONDS)
        self._meetings += 1

    def _watch(self, loan: _Loan) -> None:
        tensors = [shard.tensor for shard in loan.value.local_shards()]
        self._ended += [(loan.table, weakref.ref(tensor), writes_to(tensor)) for tensor in tensors]

    def _refuse_late_writes(self) -> None:
        alive = [
            (table, tensor, writes) for table, kept, writes in self._ended if (tensor := kept()) is not None
        ]
        self._ended = [(table, weakref.ref(tensor), writes_to(tensor)) for table, tensor, _ in alive]
        for table, tensor, writes in alive:
            if writes_to(tensor) != writes:
                raise InputError(_late_write(table))


def _common_name(group: Group) -> str:
    """Rank 0's random name, which keeps this collection's meetings apart from any other's."""
    own = torch.tensor(list(uuid.uuid4().bytes), dtype=torch.uint8, device=group.device)
    return bytes(group.broadcast(own).tolist()).hex()


def _late_write(table: Table) -> str:
    return (
        f"a shard of table {table.name!r} was written after the table had moved on, and for this layout "
        "it is only a copy; take the shards from the state dict again, between two steps"
    )


def fingerprint(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """Changes with any write. torch does not count one through `.data` or NumPy, so the values are summed
    too.
    """
    return [(writes_to(each), 0 if each.is_meta else _sum_of_bits(each)) for each in tensors]


def _sum_of_bits(tensor: Tensor) -> int:
    """In the bits' own type, which wraps around.

    A wider one would first be given a copy of the whole tensor.
    """
    bits = tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int16)
    return int(bits.sum(dtype=bits.dtype))
