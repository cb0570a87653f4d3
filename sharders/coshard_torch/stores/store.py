"""What the engine asks of a store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import cast

import torch
from torch import Tensor

from coshard.schedule.stores import Stack, StoreShape
from coshard_torch.primitives.data import Bags, Records, Vectors
from coshard_torch.stores.optimizer import OptimizerSpec, Step

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def store_optimizer(shape: StoreShape) -> OptimizerSpec:
    """The schedule knows no torch, so to it an optimizer is only something that tiles have in common."""
    return cast(OptimizerSpec, shape.key.optimizer)


def needs_dense_gradient(shape: StoreShape) -> bool:
    return shape.key.copies != "one" or store_optimizer(shape).external


class Store(ABC):
    """A rank's tiles of one type and optimizer, with that optimizer's state for their rows."""

    def __init__(self, shape: StoreShape) -> None:
        self.shape = shape
        self.optimizer = store_optimizer(shape)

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

    def write_back(self) -> None:  # noqa: B027
        """Brings the matrices up to date with any cache, so that they may be read."""

    def flush(self) -> None:  # noqa: B027
        """Writes back and empties any cache, so that the matrices may be written too."""
