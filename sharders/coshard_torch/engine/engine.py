"""One rank's share of a collection of tables, and the step that reads and trains it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

import torch

from coshard.placement.layout import Layout
from coshard.schedule.routing import build_routing
from coshard.schedule.wire import Signal
from coshard.workload.table import Table
from coshard_torch.comm.group import Group
from coshard_torch.engine.context import BatchShape, Settings, StepContext
from coshard_torch.engine.ids import NO_FLAGS, CountsInFlight, ReceivedIds
from coshard_torch.engine.progress import Progress
from coshard_torch.engine.replicas import Replicas
from coshard_torch.engine.threads import threads_of
from coshard_torch.engine.vectors import OutputExchange, Training
from coshard_torch.primitives.backend import Backend
from coshard_torch.primitives.data import Batch
from coshard_torch.stores.choice import make_store
from coshard_torch.stores.optimizer import OptimizerSpec
from coshard_torch.stores.store import Store


class Engine:
    """The tables must all be pooled or all sequences, and all weighted or none. Weights start unset."""

    def __init__(
        self,
        tables: Sequence[Table],
        layouts: Sequence[Layout],
        optimizers: Sequence[OptimizerSpec],
        group: Group,
        local_world_size: int,
        device: torch.device,
        settings: Settings,
        backend: Backend,
    ) -> None:
        self.tables, self.layouts, self.optimizers = tables, layouts, optimizers
        self.group, self.device, self.settings = group, device, settings
        self.routing = build_routing(
            tables,
            layouts,
            optimizers,
            group.rank,
            group.size,
            local_world_size,
            settings.bad_ids == "ignore",
        )
        self.context = StepContext(tables, optimizers, self.routing, group, device, settings, backend)
        self.stores = [make_store(shape, settings.kernel, backend, device) for shape in self.routing.stores]
        self.stores_of: list[list[Store]] = [[] for _ in tables]
        for store in self.stores:
            for table in store.shape.tables:
                self.stores_of[table].append(store)
        self.progress = Progress(optimizers)
        self.threads = threads_of(group)
        self._replicas: dict[tuple[bool, ...], Replicas] = {}
        # Without an input that needs a gradient, autograd would not call the backward pass.
        self.anchor = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
        self.successor: Engine | None = None

    def latest(self) -> Engine:
        """The engine that has the tables now. Resharding hands them to a successor."""
        return self.successor.latest() if self.successor else self

    def flush(self, table: int) -> None:
        """Lets the table's matrices be read and written."""
        for store in self.stores_of[table]:
            store.flush()

    def send_counts(
        self, batch: Batch, shape: BatchShape, flags: Signal = NO_FLAGS, freezing: int = 0
    ) -> CountsInFlight:
        """`freezing` is a checksum of the tables that are frozen, on which the ranks must agree."""
        return CountsInFlight(self.context, batch, shape, flags, freezing)

    def send_refusal(self, refusal: str) -> CountsInFlight:
        """In place of `send_counts`, on a rank whose batch cannot be read, so that no other rank is left
        waiting.
        """
        nothing = torch.empty(0, dtype=torch.int64, device=self.device)
        shape = BatchShape((0,) * len(self.context.vector_layouts.dims), (0,))
        return CountsInFlight(self.context, Batch(nothing, nothing), shape, refusal=refusal)

    def current(self, received: ReceivedIds) -> ReceivedIds:
        """Ids that were routed before a reshard went to the old holders, so they are routed again."""
        asked = received.asked
        return (
            received
            if asked.context is self.context
            else self.send_counts(asked.batch, asked.shape).wait().wait()
        )

    def look_up(self, received: ReceivedIds, training: Training | None = None) -> OutputExchange:
        """Without `training` there can be no backward pass."""
        replicas = None
        if training is not None:
            is_summed = tuple(s.sums_gradients and not s.shape.tables <= training.frozen for s in self.stores)
            if is_summed not in self._replicas:
                self._replicas[is_summed] = Replicas(self.context, list(compress(self.stores, is_summed)))
            replicas = self._replicas[is_summed]
        return OutputExchange(
            self.current(received), self.stores, self.progress, training or Training(), replicas
        )
