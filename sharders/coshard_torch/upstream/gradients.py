"""What torch's scaler and clippers do with gradients, beyond their public interface."""

import gc
import sys
import weakref
from typing import Any

import torch
from torch.amp import grad_scaler

# By the names under which they reach `__torch_function__`, the calls that take a list of gradients.
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
FOR_EACH = {"_foreach_mul_": "mul_", "_foreach_div_": "div_", "_foreach_zero_": "zero_"}
NORM_OF_EACH = "_foreach_norm"


def without_values(kind: type[torch.Tensor], device: torch.device) -> Any:
    """A tensor of one fp32 value that has no memory. Whatever would read it reaches `__torch_dispatch__`."""
    return torch.Tensor._make_wrapper_subclass(kind, (1,), dtype=torch.float32, device=device)


class Scalers:
    """The process's `GradScaler`s.

    To search the heap takes a while. But each enabled scaler refers to one function, so the search is made
    only when that function's count of references has changed, or a scaler has gone.
    """

    def __init__(self) -> None:
        self._found: weakref.WeakSet[Any] = weakref.WeakSet()
        # The function's module has one reference, and so has the call that counts them.
        self._counts = (2, 0)

    def used(self) -> list[Any]:
        """Those that have scaled a loss."""
        references = sys.getrefcount(grad_scaler._refresh_per_optimizer_state)
        if (references, len(self._found)) != self._counts:
            everything = gc.get_objects()
            self._found = weakref.WeakSet(x for x in everything if issubclass(type(x), torch.amp.GradScaler))
            self._counts = (references, len(self._found))
        if not self._found:
            return []
        return [each for each in self._found if getattr(each, "_scale", None) is not None]
