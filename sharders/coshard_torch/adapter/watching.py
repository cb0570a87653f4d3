"""Tells whether a script has reached a parameter's values, by any means, since it was last looked at."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from coshard_torch.adapter.optimizer import WeightWithGradient
from coshard_torch.upstream.torch import tree_leaves, without_torch_function

# What loops over a model's parameters commonly ask. None of it leads to the values.
_PROPERTIES = ("requires_grad", "grad", "shape", "ndim", "dtype", "device", "layout", "is_leaf", "is_meta")
_HARMLESS = {
    *(getattr(getattr(Tensor, name), access) for name in _PROPERTIES for access in ("__get__", "__set__")),
    *(getattr(Tensor, name) for name in ("requires_grad_", "numel", "size", "dim", "element_size")),
}


class Untouched(nn.Parameter):
    """A parameter has this class until anything else is done with it, and then its `plain_class` again."""

    plain_class: ClassVar[type[nn.Parameter]] = nn.Parameter

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in _HARMLESS:
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, Untouched):
                    each.__class__ = each.plain_class  # type: ignore[assignment]
        with without_torch_function():
            return function(*args, **(kwargs or {}))


class _UntouchedWithGradient(Untouched, WeightWithGradient):
    plain_class = WeightWithGradient


def watch(parameter: nn.Parameter) -> None:
    """One of any other class is left as it is, and so counts as touched."""
    for watched in (Untouched, _UntouchedWithGradient):
        if type(parameter) is watched.plain_class:
            parameter.__class__ = watched
