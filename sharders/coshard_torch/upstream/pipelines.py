"""What TorchRec's pipelines expect of a sharded module and its output, beyond the public interface."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torchrec.distributed import train_pipeline
from torchrec.distributed.comm_ops import Request
from torchrec.distributed.types import ShardingType


class BackwardSite:
    """An output in which a pipeline finds the tensor whose hooks run while the tables' gradients travel.

    The pipeline asks for the exchange of one sharding type. A collection has one exchange for all of them.
    """

    hook_site: Any
    _sharding_types = tuple(each.value for each in ShardingType)

    @property
    def _awaitables(self) -> list[Any]:
        request = Request(None, torch.device("cpu"))
        request.dummy_tensor = self.hook_site
        return [SimpleNamespace(_tensor_awaitable=request)] * len(self._sharding_types)


def pipelined_forward(module: torch.nn.Module) -> object:
    """What a pipeline has put in the place of the module's `forward`, if anything."""
    return vars(module).get("forward")


def calling_pipeline() -> Any:
    """The pipeline whose method is running, or None. A module is not told which has taken it over."""
    frame = inspect.currentframe()
    while frame:
        # Reading a frame's locals keeps them alive, so the script's own frames are passed over.
        is_theirs = frame.f_globals.get("__package__") == train_pipeline.__name__
        if is_theirs and isinstance(found := frame.f_locals.get("self"), train_pipeline.TrainPipeline):
            return found
        frame = frame.f_back
    return None


def compiles_backward_whole(pipeline: Any) -> bool:
    return bool(getattr(pipeline, "compiled_autograd_options", {}).get("fullgraph"))


def looks_up_in_thread(pipeline: Any) -> bool:
    return getattr(pipeline, "_sparse_executor", None) is not None


def steps_in_hook(pipeline: Any) -> bool:
    return _is_a(pipeline, "TrainPipelineSparseDistBwdOpt")


def stashed_parameters(pipeline: Any) -> list[torch.Tensor]:
    """Those whose optimizer state it frees between steps."""
    if not _is_a(pipeline, "TrainPipelineSparseDistOptStash"):
        return []
    return [parameter for group in pipeline._optimizer.param_groups for parameter in group["params"]]


def moves_output(pipeline: Any) -> bool:
    """Whether it calls `to` on whatever a collection gives."""
    return _is_a(pipeline, "EvalPipelineCPUSparse")


def after_backward(action: Callable[[], Any]) -> None:
    """Call it during a backward pass. The action follows the callbacks that end it, such as DDP's."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    # Others may still be queued after this call, but not after the callbacks have begun to run.
    queue(lambda: queue(action))


def _is_a(pipeline: Any, name: str) -> bool:
    """By name, since older releases lack the class."""
    return any(kind.__name__ == name for kind in type(pipeline).__mro__)
