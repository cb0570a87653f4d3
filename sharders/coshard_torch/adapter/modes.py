"""What torch is doing around a lookup: training, evaluating, recomputing or compiling."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn

from coshard.errors import InputError
from coshard_torch.upstream.torch import is_in_autograd_function, is_in_backward_pass

Function = TypeVar("Function", bound=Callable[..., Any])
# torch shows this to a script that asks for one graph.
_BETWEEN_GRAPHS = (
    "Coshard's lookups run between graphs; pass fullgraph=False, or compile only the dense modules"
)


def never_compiled(function: Function) -> Function:
    """A lookup's sizes depend on its ids, so `torch.compile` runs it as it is, between two graphs."""
    return cast(Function, torch.compiler.disable(function, reason=_BETWEEN_GRAPHS))


def gives_rows(collection: nn.Module) -> bool:
    """A pass that activation checkpointing repeats has given its ids their rows already."""
    return collection.training and torch.is_grad_enabled() and not is_in_backward_pass()


def refuse_reentrant_checkpointing(collection: nn.Module) -> None:
    if collection.training and is_in_autograd_function():
        raise InputError(
            "reentrant activation checkpointing looks ids up without gradients, so new ids would read zeros "
            "from a dynamic table; pass use_reentrant=False"
        )
