"""Adds up the gradients of replicated tiles, so that every copy takes the same step.

`coshard.schedule.replica_layout` draws the buffer of dense gradients, and how groups of ranks sum theirs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from coshard.schedule.replica_layout import dense_gradients, group_sums
from coshard_torch.comm.group import Pending
from coshard_torch.comm.ring import ring_all_reduce
from coshard_torch.primitives.data import Bags, DeviceAssembly, Records, Vectors
from coshard_torch.primitives.indexing import Runs
from coshard_torch.step.context import StepContext
from coshard_torch.tables.flat import FlatStore
from coshard_torch.tables.optimizer import Step
from coshard_torch.tables.store import Store


class Replicas:
    """Stores whose dense gradients are summed. Those that every rank holds come first in the buffer."""

    def __init__(self, context: StepContext, stores: Sequence[Store]) -> None:
        self.context = context
        flat = [store for store in stores if isinstance(store, FlatStore)]
        on_some = [store for store in flat if store.shape.key.copies == "some"]
        on_all = [store for store in flat if store not in on_some]
        self.stores = on_all + on_some
        self.spans = dense_gradients(
            [s.shape for s in self.stores], [s.optimizer.needs_rows_read for s in self.stores]
        )
        self.size_on_all = self.spans[len(on_all) - 1].reads.stop if on_all and context.group.size > 1 else 0
        self._groups = None
        if on_some:
            group = context.group
            found = group_sums([s.shape for s in on_some], self.spans[len(on_all) :], group.rank, group.size)
            self._groups = (
                found.message,
                DeviceAssembly.of(found.runs, context.device),
                DeviceAssembly.of(found.sums, context.device),
            )

    def start_summing(self, bags: Bags, replies: Records, gradients: Vectors) -> SumsInFlight:
        dense = gradients.arena.new_zeros(self.spans[-1].reads.stop) if self.stores else gradients.arena
        for store, span in zip(self.stores, self.spans, strict=True):
            store.sum_gradients(bags, replies, gradients, dense[span.values])
            if span.reads.stop > span.reads.start:
                first, stop = bags.id_edges[[store.shape.replies.start, store.shape.replies.stop]].tolist()
                dense[span.reads].index_fill_(0, bags.rows[first:stop], 1)
        starts_now = self.size_on_all and self.context.settings.all_reduce == "native"
        pending = self.context.group.start_all_reduce(dense[: self.size_on_all]) if starts_now else None
        return SumsInFlight(self, dense, pending)

    def sum_in_groups(self, dense: Tensor) -> None:
        if self._groups is None:
            return
        message, runs, sums = self._groups
        backend = self.context.backend
        transport = self.context.transport
        arena = transport.buffer(message.stop, dense.dtype)
        backend.scatter(arena, dense, runs)
        transport.start(arena, message).wait()
        backend.assemble(arena, dense, sums)
        backend.scatter(arena, dense, sums)
        transport.start(arena, message.reversed()).wait()
        backend.assemble(arena, dense, runs)


class SumsInFlight:
    def __init__(self, replicas: Replicas, dense: Tensor, all_reduce: Pending[Tensor] | None) -> None:
        self._replicas = replicas
        self._dense = dense
        self._all_reduce = all_reduce

    def apply(self, next_steps: Callable[[Store], dict[Step, frozenset[int]]]) -> dict[int, Tensor]:
        """Waits for the sums, and takes the step on every copy. Gives the gradients of external tables."""
        replicas = self._replicas
        dense = self._dense
        if self._all_reduce:
            self._all_reduce.wait()
        elif replicas.size_on_all:
            dense[: replicas.size_on_all] = ring_all_reduce(
                dense[: replicas.size_on_all], replicas.context.group
            )
        replicas.sum_in_groups(dense)
        handed_on: dict[int, Tensor] = {}
        for store, span in zip(replicas.stores, replicas.spans, strict=True):
            steps = next_steps(store)
            if not store.optimizer.external:
                for step, tables in steps.items():
                    reads = (
                        dense[span.reads] if len(steps) == 1 else _reads_of(tables, store, dense[span.reads])
                    )
                    store.apply(dense[span.values], reads, step)
                continue
            (step,) = steps
            tiles = store.shape.tiles
            sums = (dense[span.values] * step.scale).to(store.storage.weights.dtype)
            parts = sums.split((tiles["rows"] * tiles["width"]).tolist())
            handed_on |= {
                held.table: part.view(held.tile.height, -1)
                for held, part in zip(store.shape.held, parts, strict=True)
            }
        return handed_on


def _reads_of(tables: frozenset[int], store: Store, reads: Tensor) -> Tensor:
    """As if no row of the store's other tables had been read."""
    is_kept = np.array([held.table in tables for held in store.shape.held], dtype=np.float32)
    return reads * Runs(store.shape.tiles["rows"], reads.device).repeat(is_kept)
