"""What a collection does differently for the pipeline that has taken it over, and what it refuses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard_torch.adapter.live_state import LiveTensor
from coshard_torch.upstream import pipelines


class MovableSequences(dict[str, Any]):
    """For a pipeline that looks ids up on the host, and moves the output as it would a `KeyedTensor`."""

    def to(self, device: torch.device, non_blocking: bool = False) -> dict[str, Any]:
        return {key: sequence.to(device, non_blocking) for key, sequence in self.items()}


@dataclass(frozen=True)
class LateHooks:
    """Stands in for a tensor, and runs its hooks once the backward pass has ended.

    While the tables' gradients travel, DDP and FSDP2 are still summing the dense ones, and the layers before
    the lookup have none yet. An optimizer that stepped then would train each rank differently.
    """

    tensor: Tensor

    def register_hook(self, hook: Callable[[Tensor], object]) -> None:
        self.tensor.register_hook(lambda gradient: pipelines.after_backward(lambda: hook(gradient)))


@dataclass(frozen=True)
class Caller:
    """`forward` is what the pipeline has put on the collection. Without a pipeline it is None."""

    forward: object = None
    steps_in_hook: bool = False
    moves_output: bool = False

    @classmethod
    def behind(cls, forward: object, ranks: int) -> Caller:
        """Call it from within the pipeline's first batch."""
        pipeline = pipelines.calling_pipeline()
        _refuse_settings(pipeline, ranks)
        return cls(forward, pipelines.steps_in_hook(pipeline), pipelines.moves_output(pipeline))

    def hook_site(self, token: Tensor | None) -> Tensor | LateHooks | None:
        return LateHooks(token) if self.steps_in_hook and token is not None else token

    def sequences(self, by_key: dict[str, Any]) -> dict[str, Any]:
        return MovableSequences(by_key) if self.moves_output else by_key


def _refuse_settings(pipeline: object, ranks: int) -> None:
    name = type(pipeline).__name__
    if pipelines.compiles_backward_whole(pipeline):
        raise InputError(
            f"{name} asks for the backward pass as one graph, and the tables are updated between graphs; "
            'before you make the pipeline, set model._compiled_autograd_options = {"fullgraph": False}'
        )
    if any(isinstance(each, LiveTensor) for each in pipelines.stashed_parameters(pipeline)):
        raise InputError(
            f"{name} would free the tables' optimizer state, which their update needs; "
            "give it only the dense optimizer"
        )
    if pipelines.looks_up_in_thread(pipeline) and ranks > 1:
        raise InputError(
            f"{name} would look ids up in a second thread, and on several ranks the two threads' messages "
            "could be mixed; pass multi_thread=False"
        )
