"""Adds up the gradients of replicated tiles, so that every copy takes the same step.

`coshard.schedule.replica_layout` draws the buffer of dense gradients, and how groups of ranks sum theirs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from coshard.cost.timeline import PhaseName
from coshard.schedule.replica_layout import dense_gradients, group_sums
from coshard_torch.comm.group import Pending
from coshard_torch.comm.ring import ring_all_reduce
from coshard_torch.primitives.data import Bags, DeviceAssembly, Records, Vectors
from coshard_torch.primitives.indexing import Runs
from coshard_torch.step.context import StepContext
from coshard_torch.step.phases import phase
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
        with phase(PhaseName.UPDATE):
            dense = self._own_sums(bags, replies, gradients)
        if not (self.size_on_all and self.context.settings.all_reduce == "native"):
            return SumsInFlight(self, dense, None)
        with phase(PhaseName.ALL_REDUCE):
            return SumsInFlight(self, dense, self.context.transport.start_sum(dense[: self.size_on_all]))

    def _own_sums(self, bags: Bags, replies: Records, gradients: Vectors) -> Tensor:
        if not self.stores:
            return gradients.arena
        dense = self.context.transport.buffer(self.spans[-1].reads.stop, torch.float32).zero_()
        for store, span in zip(self.stores, self.spans, strict=True):
            store.sum_gradients(bags, replies, gradients, dense[span.values])
            if span.reads.stop > span.reads.start:
                first, stop = bags.id_edges[[store.shape.replies.start, store.shape.replies.stop]].tolist()
                dense[span.reads].index_fill_(0, bags.rows[first:stop], 1)
        return dense

    def sum_in_groups(self, dense: Tensor) -> None:
        if self._groups is None:
            return
        message, runs, sums = self._groups
        backend = self.context.backend
        transport = self.context.transport
        with phase(PhaseName.ALL_REDUCE):
            arena = transport.buffer(message.stop, dense.dtype)
            backend.scatter(arena, dense, runs)
            transport.start(arena, message).wait()
            backend.assemble(arena, dense, sums)
            backend.scatter(arena, dense, sums)
            transport.start(arena, message.reversed()).wait()
            backend.assemble(arena, dense, runs)


class ReplicaSets:
    """The `Replicas` for each choice of tables to train, under the present plan."""

    def __init__(self) -> None:
        self._known: dict[tuple[bool, ...], Replicas] = {}

    def without(self, tables: frozenset[int], context: StepContext, stores: Sequence[Store]) -> Replicas:
        is_summed = tuple(store.sums_gradients and not store.shape.tables <= tables for store in stores)
        if is_summed not in self._known:
            self._known[is_summed] = Replicas(context, list(compress(stores, is_summed)))
        return self._known[is_summed]

    def clear(self) -> None:
        """It comes before a reshard."""
        self._known.clear()


class SumsInFlight:
    def __init__(self, replicas: Replicas, dense: Tensor, all_reduce: Pending[Tensor] | None) -> None:
        self._replicas = replicas
        self._dense = dense
        self._all_reduce = all_reduce
        self._is_summed = False

    def by_store(self) -> dict[Store, Tensor]:
        """Waits for the sums. Each is laid out as its store's weights are."""
        self._wait()
        pairs = zip(self._replicas.stores, self._replicas.spans, strict=True)
        return {store: self._dense[span.values] for store, span in pairs}

    def apply(self, next_steps: Callable[[Store], dict[Step, frozenset[int]]]) -> dict[int, Tensor]:
        """Waits for the sums, and takes the step on every copy. Gives the gradients of external tables."""
        self._wait()
        with phase(PhaseName.UPDATE):
            return self._take_steps(next_steps)

    def _wait(self) -> None:
        if self._is_summed:
            return
        if self._replicas.size_on_all:
            with phase(PhaseName.ALL_REDUCE):
                self._sum_on_all_ranks()
        self._replicas.sum_in_groups(self._dense)
        self._is_summed = True

    def _sum_on_all_ranks(self) -> None:
        if self._all_reduce:
            self._all_reduce.wait()
        else:
            on_all = self._dense[: self._replicas.size_on_all]
            on_all.copy_(ring_all_reduce(on_all, self._replicas.context.group))

    def _take_steps(self, next_steps: Callable[[Store], dict[Step, frozenset[int]]]) -> dict[int, Tensor]:
        replicas = self._replicas
        dense = self._dense
        handed_on: dict[int, Tensor] = {}
        for store, span in zip(replicas.stores, replicas.spans, strict=True):
            steps = next_steps(store)
            if not store.optimizer.external:
                for step, tables in steps.items():
                    sums = dense[span.values], dense[span.reads]
                    is_for_all = tables == store.shape.tables
                    store.apply(*(sums if is_for_all else _only_of(tables, store, *sums)), step)
                continue
            (step,) = steps
            tiles = store.shape.tiles
            gradients = (dense[span.values] * step.scale).to(store.storage.weights.dtype)
            parts = gradients.split((tiles["rows"] * tiles["width"]).tolist())
            handed_on |= {
                held.table: part.view(held.tile.height, -1)
                for held, part in zip(store.shape.held, parts, strict=True)
            }
        return handed_on


def _only_of(tables: frozenset[int], store: Store, sums: Tensor, reads: Tensor) -> tuple[Tensor, Tensor]:
    """As if no row of the store's other tables had been read. Without `reads`, zero gradients say that."""
    is_kept = np.array([held.table in tables for held in store.shape.held], dtype=np.float32)
    tiles = store.shape.tiles
    if len(reads):
        return sums, reads * Runs(tiles["rows"], reads.device).repeat(is_kept)
    return sums.where(Runs(tiles["rows"] * tiles["width"], sums.device).repeat(is_kept) > 0, 0), reads
