"""A group of one rank that needs no process group, for running the engine outside a job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coshard_torch.comm.group import Group, Pending, Reduce


class Alone(Group):
    """It has only the collectives that the engine and checkpoints use, each of which returns its input."""

    def __init__(self, device: torch.device) -> None:
        self.process_group = None
        self.name = "alone"
        self.ranks = (0,)
        self.rank = 0
        self.device = device

    @property
    def local_size(self) -> int:
        return 1

    def all_gather_data(self, data: Any) -> list[Any]:
        return [data]

    def start_all_reduce(self, tensor: Tensor, op: Reduce = "sum") -> Pending[Tensor]:
        return Pending([], tensor)

    def start_all_to_all(
        self, tensor: Tensor, send: Sequence[int], receive: Sequence[int], out: Tensor | None = None
    ) -> Pending[Tensor]:
        return Pending([], tensor.clone() if out is None else out.copy_(tensor))
