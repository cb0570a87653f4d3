"""The step that reads and trains one rank's share of a collection of tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from coshard.errors import CoshardError, InputError
from coshard.placement.layout import Layout
from coshard.schedule.routing import build_routing
from coshard.schedule.wire import Signal
from coshard.workload.dynamic import NO_COPIES
from coshard.workload.table import Table
from coshard_torch.comm.agreement import together
from coshard_torch.primitives.backend import Backend
from coshard_torch.primitives.data import Batch
from coshard_torch.step.accumulator import Accumulator
from coshard_torch.step.context import BatchShape, Settings, StepContext
from coshard_torch.step.ids import NO_FLAGS, CountsInFlight, ReceivedIds
from coshard_torch.step.replicas import ReplicaSets
from coshard_torch.step.threads import threads_of
from coshard_torch.step.vectors import OutputExchange, Training
from coshard_torch.tables.choice import make_store
from coshard_torch.tables.id_maps import dynamic_tables
from coshard_torch.tables.optimizer import OptimizerSpec
from coshard_torch.tables.table_store import Arrangement, TableStore
from coshard_torch.transport.transport import Transport


class Setup(NamedTuple):
    """All that a reshard may change."""

    layouts: Sequence[Layout]
    local_world_size: int
    settings: Settings
    backend: Backend


class Engine:
    """The tables must all be pooled or all sequences, and all weighted or none.

    `quantiles` are those of the dynamic tables' first values, by name. The default is TorchRec's.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        optimizers: Sequence[OptimizerSpec],
        setup: Setup,
        transport: Transport,
        quantiles: Mapping[str, tuple[float, ...]] | None = None,
    ) -> None:
        self.tables = tables
        self.optimizers = optimizers
        self.transport = transport
        self.group = transport.group
        self.device = transport.device
        self.threads = threads_of(self.group)
        # Without an input that needs a gradient, autograd would not call the backward pass.
        self.anchor = torch.empty(0, dtype=torch.float32, device=self.device, requires_grad=True)
        self._setup = setup
        self._replicas = ReplicaSets()
        self.context = self._new_context(setup)
        self._dynamic = dynamic_tables(tables, quantiles or {})
        arrangement = self._arrangement(setup, self.context)
        self.table_store = TableStore(tables, optimizers, self._dynamic, arrangement, transport.for_state())
        keeps_gradients = setup.settings.update == "step"
        self.accumulator = Accumulator(self.table_store, self._replicas) if keeps_gradients else None

    def reshard(self, setup: Setup, batch_bytes: int, spills: bool) -> None:
        """All ranks call it. Steps that are under way see a new context, and begin again under it."""
        context = together(self.group, lambda: self._new_context(setup))
        self._replicas.clear()
        try:
            self.table_store.rearrange(self._arrangement(setup, context), batch_bytes, spills)
        except CoshardError:
            # The old plan is back, but in new stores.
            self.context = self._new_context(self._setup)
            raise
        self.context = context
        self._setup = setup

    def send_counts(
        self, batch: Batch, shape: BatchShape, flags: Signal = NO_FLAGS, freezing: int = 0
    ) -> CountsInFlight:
        """`freezing` is a checksum of the tables that are frozen, on which the ranks must agree."""
        return CountsInFlight(self.context, batch, shape, flags, freezing)

    def send_refusal(self, refusal: str) -> CountsInFlight:
        """For a rank whose batch cannot be read, so that no other rank is left waiting for its counts."""
        nothing = torch.empty(0, dtype=torch.int64, device=self.device)
        shape = BatchShape((0,) * len(self.context.vector_layouts.dims), (0,))
        return CountsInFlight(self.context, Batch(nothing, nothing), shape, refusal=refusal)

    def is_current(self, received: ReceivedIds) -> bool:
        return received.asked.context is self.context

    def current(self, received: ReceivedIds) -> ReceivedIds:
        """Ids that were routed before a reshard went to the old holders, so they are routed again."""
        if self.is_current(received):
            return received
        return self.send_counts(received.asked.batch, received.asked.shape).wait_for_counts().wait_for_ids()

    def look_up(self, received: ReceivedIds, training: Training | None = None) -> OutputExchange:
        """Without `training` there can be no backward pass."""
        stores = self.table_store.stores
        replicas = None
        if training is not None:
            self._refuse_training_copies(training)
            later = self.accumulator.tables if self.accumulator else frozenset()
            replicas = self._replicas.without(training.frozen | later, self.context, stores)
        return OutputExchange(
            self.current(received), self.table_store, training or Training(), replicas, self.accumulator
        )

    def _refuse_training_copies(self, training: Training) -> None:
        for store in self.table_store.stores:
            key = store.shape.key
            if key.is_dynamic and key.copies != "one" and (trained := store.shape.tables - training.frozen):
                raise InputError(f"table {self.tables[min(trained)].name!r}: {NO_COPIES}, or freeze it")

    def _new_context(self, setup: Setup) -> StepContext:
        routing = build_routing(
            self.tables,
            setup.layouts,
            self.optimizers,
            self.group.rank,
            self.group.size,
            setup.local_world_size,
            setup.settings.bad_ids == "ignore",
        )
        return StepContext(
            self.tables, self.optimizers, routing, self.transport, setup.settings, setup.backend
        )

    def _arrangement(self, setup: Setup, context: StepContext) -> Arrangement:
        make = partial(
            make_store,
            kernel=setup.settings.kernel,
            backend=setup.backend,
            device=self.device,
            dynamic=self._dynamic,
        )
        return Arrangement(setup.layouts, context.routing.stores, make)
