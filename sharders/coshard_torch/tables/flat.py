"""A store in flat buffers, which the primitives of a back end read and train."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from coshard.schedule.stores import Stack, StoreShape
from coshard_torch.primitives.backend import Backend
from coshard_torch.primitives.data import Bags, Records, Storage, Vectors, allocate
from coshard_torch.primitives.tables import matrix_of
from coshard_torch.tables.id_maps import DynamicTable, IdMaps
from coshard_torch.tables.optimizer import Step
from coshard_torch.tables.store import DTYPES, Store


class FlatStore(Store):
    """It is the only kind that can hold replicas, since it can hand out a gradient before applying it.

    Nor can any other give a row to another id in the course of a step.
    """

    def __init__(
        self, shape: StoreShape, backend: Backend, device: torch.device, dynamic: Mapping[int, DynamicTable]
    ) -> None:
        super().__init__(shape)
        self._backend = backend
        buffers = dict.fromkeys(("momenta", "squares"), allocate(0, torch.float32, device))
        for state in self.optimizer.states:
            made = allocate(shape.rows if state.per_row else shape.values, torch.float32, device)
            buffers[state.buffer] = made.fill_(self.optimizer.initial_accumulator)
        weights = allocate(shape.values, DTYPES[shape.key.data_type], device)
        self.storage = Storage(shape, Records(shape.tiles, device), weights, **buffers)
        if shape.key.is_dynamic and shape.stacks:
            weights.zero_()
            self.id_maps = IdMaps(self.storage, dynamic, self.optimizer.initial_accumulator, backend)

    def matrices(self, stack: Stack) -> list[Tensor]:
        found = [matrix_of(self.storage.weights, stack)]
        for state in self.optimizer.states:
            matrix = matrix_of(getattr(self.storage, state.buffer), stack, state.per_row)
            found.append(matrix.squeeze(1) if state.per_row else matrix)
        return found

    def take(self, shape: StoreShape) -> None:
        super().take(shape)
        self.storage = self.storage._replace(
            shape=shape, tiles=Records(shape.tiles, self.storage.tiles.device)
        )

    def release(self) -> None:
        super().release()
        del self.storage

    def look_up(self, bags: Bags, replies: Records, vectors: Vectors, expected: Step | None) -> None:
        if self.shape.stacks:
            self._backend.look_up(self.storage, bags, replies, vectors)

    def update(self, bags: Bags, replies: Records, gradients: Vectors, step: Step, memo: object) -> None:
        if self.shape.stacks:
            self._backend.update(self.storage, bags, replies, gradients, self.optimizer.rule(step))

    def sum_gradients(self, bags: Bags, replies: Records, gradients: Vectors, sums: Tensor) -> None:
        if self.shape.stacks:
            self._backend.sum_gradients(self.storage, bags, replies, gradients, sums)

    def apply(self, sums: Tensor, reads: Tensor, step: Step) -> None:
        if self.shape.stacks:
            self._backend.apply(self.storage, sums, reads, self.optimizer.rule(step))
