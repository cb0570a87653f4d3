"""What TorchRec's pipelines expect of a sharded module and its output, beyond the public interface."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.comm_ops import Request
from torchrec.distributed.types import ShardingType


class BackwardSite:
    """An output in which a pipeline finds the tensor whose hooks run while the tables' gradients travel.

    The pipeline asks for the exchange of one sharding type. A collection has one exchange for all of them.
    """

    hooked: Tensor | None
    _sharding_types = tuple(each.value for each in ShardingType)

    @property
    def _awaitables(self) -> list[Any]:
        request = Request(None, torch.device("cpu"))
        request.dummy_tensor = self.hooked
        return [SimpleNamespace(_tensor_awaitable=request)] * len(self._sharding_types)


def pipeline_moves_output(module: torch.nn.Module) -> bool:
    """Whether `EvalPipelineCPUSparse` has taken the module over, which calls `to` on whatever it gives."""
    return type(module.forward).__name__ == "CPUEmbeddingPipelinedForward"
