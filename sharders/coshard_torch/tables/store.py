"""What the engine asks of a store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import cast

import torch
from torch import Tensor

from coshard.schedule.stores import Stack, StoreShape
from coshard_torch.primitives.backend import Backend
from coshard_torch.primitives.data import Bags, Records, Vectors, allocate
from coshard_torch.tables.id_maps import IdMaps
from coshard_torch.tables.optimizer import OptimizerSpec, Step

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def store_optimizer(shape: StoreShape) -> OptimizerSpec:
    """The schedule knows no torch, so to it an optimizer is only something that tiles have in common."""
    return cast(OptimizerSpec, shape.key.optimizer)


def needs_dense_gradient(shape: StoreShape) -> bool:
    return shape.key.copies != "one" or store_optimizer(shape).external


class Store(ABC):
    """A rank's tiles of one type and optimizer, with that optimizer's state for their rows.

    Once they are started, `marks` say of each row whether it has been updated. A store of dynamic tiles has
    `id_maps`.
    """

    def __init__(self, shape: StoreShape) -> None:
        self.shape = shape
        self.optimizer = store_optimizer(shape)
        self.marks: Tensor | None = None
        self.id_maps: IdMaps | None = None

    @property
    def sums_gradients(self) -> bool:
        """Whether its gradient is made for every row, and summed over ranks, before it is used."""
        return needs_dense_gradient(self.shape)

    @abstractmethod
    def matrices(self, stack: Stack) -> list[Tensor]:
        """Views of a stack's weights, and then of each kind of its optimizer's state."""

    @abstractmethod
    def look_up(self, bags: Bags, replies: Records, vectors: Vectors, expected: Step | None) -> object:
        """Writes the replies. If a step is `expected`, the result is a memo that spares `update` work."""

    @abstractmethod
    def update(self, bags: Bags, replies: Records, gradients: Vectors, step: Step, memo: object) -> None:
        """Trains the rows that were read. Without a memo it makes do."""

    def start_marks(self, device: torch.device) -> None:
        if self.marks is None:
            self.marks = allocate(self.shape.rows, torch.bool, device)
        self.marks.zero_()

    def mark(self, bags: Bags, backend: Backend) -> None:
        """It follows each update, and each lookup that stamps rows."""
        if self.marks is not None and self.shape.stacks:
            replies = self.shape.replies
            backend.mark(self.marks, bags.rows[bags.id_edges[replies.start] : bags.id_edges[replies.stop]])

    def can_take(self, shape: StoreShape) -> bool:
        """Whether another plan's store has the same tiles in the same places.

        Copies within a group never stay, since a write into the old plan's shards would reach only one.
        """
        return (shape.key, shape.held) == (self.shape.key, self.shape.held) and shape.key.copies != "some"

    def take(self, shape: StoreShape) -> None:
        self.shape = shape

    def release(self) -> None:
        """Lets go of the memory, though a step that is under way may still hold the store."""
        self.marks = None
        self.id_maps = None

    def write_back(self) -> None:  # noqa: B027
        """Brings the matrices up to date with any cache, so that they may be read."""

    def flush(self) -> None:  # noqa: B027
        """Writes back and empties any cache, so that the matrices may be written too."""
