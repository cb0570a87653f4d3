"""Under `update="step"`, all that lies between a collection's backward passes and its optimizer's step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coshard.cost.timeline import PhaseName
from coshard_torch.primitives.data import Bags
from coshard_torch.step.freezing import without_tables
from coshard_torch.step.kept import KeptGradients
from coshard_torch.step.norms import table_norms
from coshard_torch.step.phases import phase
from coshard_torch.step.replicas import ReplicaSets, SumsInFlight
from coshard_torch.step.streams import current_stream, hand_over, on_stream
from coshard_torch.step.threads import threads_of
from coshard_torch.step.updates import update_store
from coshard_torch.tables.optimizer import Step
from coshard_torch.tables.store import Store
from coshard_torch.tables.table_store import TableStore


class _Travelling(NamedTuple):
    tables: frozenset[int]
    arrive: Callable[[], KeptGradients]


class Accumulator:
    """It serves `tables`, which are all but the external ones. Those in `pending` have gradients.

    All ranks make the same calls. Scaling a table's gradient only changes its factor, which the update
    applies.
    """

    def __init__(self, table_store: TableStore, replicas: ReplicaSets) -> None:
        self.tables = frozenset(n for n, spec in enumerate(table_store.optimizers) if not spec.external)
        self.pending: set[int] = set()
        self._store = table_store
        self._replicas = replicas
        self._device = table_store.transport.device
        self._group = table_store.transport.group
        self._lock = threads_of(self._group).lock
        self._stream: Any = None
        self._travelling: list[_Travelling] = []
        self._kept: list[KeptGradients] = []
        self._factors: Tensor | None = None
        self._overflow: Tensor | None = None
        self._sums: SumsInFlight | None = None
        self._norms: dict[float, Tensor] = {}

    def expect(self, tables: frozenset[int], arrive: Callable[[], KeptGradients]) -> None:
        """A backward pass calls it, on its lookup's stream. `arrive` waits for its gradients."""
        stream = current_stream(self._device)
        hand_over(self._stream, stream, *self._kept, self._factors, self._overflow)
        self._stream = stream
        self.forget_skipped_step()
        self._apply_factors()
        self._forget_results()
        self._travelling.append(_Travelling(tables, arrive))
        self.pending |= tables

    def receive(self, leaving: int = 0) -> None:
        """Waits for the gradients that are on their way, except those of the last `leaving` passes."""
        with self._working():
            while len(self._travelling) > leaving:
                tables, arrive = self._travelling.pop(0)
                kept = arrive()
                self._kept += [kept] if tables else []

    def multiply(self, table: int, factor: Tensor | float) -> None:
        with self._working(factor):
            if self._factors is None:
                self._factors = self._ones()
            self._factors[table : table + 1].mul_(factor)
            self._norms = {}

    def norm(self, table: int, order: float) -> Tensor:
        """All tables' norms are found at once, so only the first call has a collective."""
        stream = current_stream(self._device)
        with self._working():
            if order not in self._norms:
                kept = self._merged()
                of_copies = self._sums_of_copies().by_store()
                factors = self._ones() if self._factors is None else self._factors
                self._norms[order] = table_norms(kept, self._bags(), of_copies, factors, order)
            found = self._norms[order][table].clone()
        hand_over(self._stream, stream, found)
        return found

    def share_overflow(self, found: Tensor) -> None:
        """Sets a `GradScaler`'s flag on all ranks, if it is set on any or a gradient is not finite there."""
        with self._working(found):
            self.receive()
            # Where the sizes' sum is finite, so is the sum of any row's gradients.
            sizes = torch.stack([torch.linalg.vector_norm(each.values, 1) for each in self._kept]).sum()
            own = torch.maximum((~sizes.isfinite()).float(), found.reshape(()))
            found.copy_(self._group.all_reduce(own.view(1), "max").view_as(found))
            # Not a copy, since another collection may yet set it.
            self._overflow = found

    def forget_skipped_step(self) -> None:
        """A step that a `GradScaler` has skipped uses the gradients up, as any other does."""
        if self._overflow is not None:
            with self._working():
                if self._overflow.item():
                    self._clear()
                self._overflow = None

    def drop(self, tables: Collection[int]) -> None:
        if self.pending.isdisjoint(tables):
            return
        with self._working():
            self.receive()
            self.pending.difference_update(tables)
            for kept in self._kept:
                kept.tables = kept.tables.difference(tables)
            self._kept = [kept for kept in self._kept if kept.tables]
            if not self.pending:
                self._clear()

    def step(self, tables: frozenset[int]) -> None:
        """Trains these tables, which must be pending, and drops their gradients."""
        with self._working():
            kept = self._merged()
            sums = self._sums_of_copies()
            others = frozenset(range(len(self._store.tables))) - tables
            next_steps = self._steps_of(tables, kept.scale)
            stores = [s for s in self._store.stores if s.shape.tables & tables and not s.sums_gradients]
            with phase(PhaseName.UPDATE):
                requests = self._bags(), kept.replies
                if any(store.shape.tables & others for store in stores):
                    requests = without_tables(others, kept.context.routing, *requests)
                for store in stores:
                    update_store(kept.context, store, next_steps(store), requests, kept.gradients)
            sums.apply(next_steps)
            self._store.count_step(others)
            self.drop(tables)

    def _steps_of(
        self, tables: frozenset[int], scale: float
    ) -> Callable[[Store], dict[Step, frozenset[int]]]:
        by_factor = defaultdict(set)
        # HOST WAIT, if a scaler or a clipper has been at work.
        factors = None if self._factors is None else self._factors.tolist()
        for table in tables:
            by_factor[factors[table] if factors else 1.0].add(table)

        def next_steps(store: Store) -> dict[Step, frozenset[int]]:
            found: dict[Step, frozenset[int]] = {}
            for factor, alike in by_factor.items():
                if store.shape.tables & alike:
                    found |= self._store.progress.next_steps(
                        store, store.shape.tables - alike, scale * factor
                    )
            return found

        return next_steps

    def _merged(self) -> KeptGradients:
        self.receive()
        if len(self._kept) > 1:
            with phase(PhaseName.UPDATE):
                self._kept = [KeptGradients.merged(self._kept)]
        return self._kept[0]

    def _bags(self) -> Bags:
        return self._store.resolve(self._merged().bags, inserting=None)

    def _sums_of_copies(self) -> SumsInFlight:
        """They are summed once a step, however many passes it has."""
        if self._sums is None:
            kept = self._merged()
            idle = frozenset(range(len(self._store.tables))) - kept.tables
            replicas = self._replicas.without(idle, kept.context, self._store.stores)
            self._sums = replicas.start_summing(kept.bags, kept.replies, kept.gradients)
        return self._sums

    def _apply_factors(self) -> None:
        """What was scaled so far must not pass its factor on to the gradients that come next."""
        if self._factors is not None:
            self.receive()
            factors = self._factors.tolist()
            for kept in self._kept:
                kept.multiply(factors)
            self._factors = None

    def _ones(self) -> Tensor:
        return torch.ones(len(self._store.tables), dtype=torch.float32, device=self._device)

    def _clear(self) -> None:
        self.pending.clear()
        self._kept = []
        self._factors = None
        self._overflow = None
        self._forget_results()

    def _forget_results(self) -> None:
        self._sums = None
        self._norms = {}

    @contextmanager
    def _working(self, *given: object) -> Iterator[None]:
        """On the lookups' stream, so that the next lookup comes after the update."""
        stream = current_stream(self._device)
        on_device = [each for each in given if isinstance(each, Tensor) and not each.is_cpu]
        if self._stream is not None:
            hand_over(stream, self._stream, *on_device)
        with self._lock, on_stream(self._stream):
            yield
        hand_over(self._stream, stream)
