"""One rank's share of a collection of tables, and the step that reads and trains it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from coshard.placement.layout import Layout
from coshard.schedule.routing import build_routing
from coshard.workload.model import Table
from coshard_torch.comm.group import Group
from coshard_torch.engine.autograd import PendingOutput
from coshard_torch.engine.context import BatchShape, Settings, StepContext
from coshard_torch.engine.ids import CountsInFlight, ReceivedIds
from coshard_torch.engine.replicas import Replicas
from coshard_torch.engine.vectors import OutputExchange
from coshard_torch.primitives.backend import Backend
from coshard_torch.primitives.data import Batch
from coshard_torch.stores.choice import make_store
from coshard_torch.stores.optimizer import OptimizerSpec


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
        self.context = context = StepContext(tables, self.routing, group, device, settings, backend)
        self.stores = [make_store(shape, settings.kernel, backend, device) for shape in self.routing.stores]
        self._replicas = Replicas(context, self.stores)
        self._total_width = sum(table.embedding_dim * len(table.pooling_factors) for table in tables)
        self._anchor = torch.empty(0, device=device, requires_grad=True)

    def send_counts(self, batch: Batch, shape: BatchShape) -> CountsInFlight:
        return CountsInFlight(self.context, batch, shape)

    def look_up(self, received: ReceivedIds, gradient_scale: float = 1.0) -> PendingOutput:
        """Its backward pass updates the tables, with gradients times `gradient_scale`.

        The output is `[id, dim]` for sequences, feature after feature. For bags it is `[sample, all dims]`,
        unless features differ in their numbers of bags: then it is flat, with each one's `[bag, dim]` in
        turn.
        """
        exchange = OutputExchange(self.context, self.stores, self._replicas, received, gradient_scale)
        layout = exchange.layout.host
        shape: tuple[int, ...] = (layout.output_size,)
        if not self.context.pooled:
            shape = int(layout.heights.sum()), self.tables[0].embedding_dim
        elif received.shaped.side_by_side:
            shape = int(layout.heights[0]), self._total_width
        return PendingOutput(exchange, self._anchor, shape)
