"""What the engine asks of a store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import cast

import torch
from torch import Tensor

from coshard.schedule.stores import Stack, StoreShape
from coshard_torch.primitives.data import Bags, Records, Vectors
from coshard_torch.stores.optimizer import OptimizerSpec

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def store_optimizer(shape: StoreShape) -> OptimizerSpec:
    """The schedule knows no torch, so to it an optimizer is only something that tiles have in common."""
    return cast(OptimizerSpec, shape.key.optimizer)


def needs_dense_gradient(shape: StoreShape) -> bool:
    return shape.key.copies != "one" or store_optimizer(shape).external


class Store(ABC):
    """`step` is the optimizer's count, which a checkpoint may set, and `updates` are those made here.

    Both are the same on every rank, whether or not the rank holds a tile.
    """

    def __init__(self, shape: StoreShape) -> None:
        self.shape, self.optimizer = shape, store_optimizer(shape)
        self.lr, self.step, self.updates = self.optimizer.lr, 0, 0

    def count_update(self) -> None:
        self.step, self.updates = self.step + 1, self.updates + 1

    @property
    def sums_gradients(self) -> bool:
        """Whether its gradient is made for every row, and summed over ranks, before it is used."""
        return needs_dense_gradient(self.shape)

    @abstractmethod
    def matrices(self, stack: Stack) -> list[Tensor]:
        """Views of a stack's weights, and then of each kind of its optimizer's state."""

    @abstractmethod
    def look_up(self, bags: Bags, replies: Records, vectors: Vectors, learns: bool) -> object:
        """Writes the replies. If it `learns`, the result is whatever `update` needs of this call."""

    @abstractmethod
    def update(self, bags: Bags, replies: Records, gradients: Vectors, scale: float, memo: object) -> None:
        """Trains the rows that were read, with their gradients times `scale`. Without a memo it makes do."""

    def flush(self) -> None:  # noqa: B027
        """Writes back and empties any cache, so that the matrices may be read and written."""
