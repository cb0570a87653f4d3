"""Finds the values that training has ruined."""

import torch
from torch import Tensor


def is_finite(tensor: Tensor) -> bool:
    """The extremes tell, since they are NaN if any value is, and finding them takes no memory."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    values = tensor.float() if tensor.itemsize == 1 else tensor
    return bool(torch.stack(torch.aminmax(values)).isfinite().all())
