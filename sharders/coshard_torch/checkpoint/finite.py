"""Finds the values that training has ruined."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from coshard_torch.checkpoint.entries import Entry, local_tensors


def not_finite(entries: Mapping[str, Entry]) -> list[str]:
    """Of this rank's parts of parameters and optimizer state. A buffer, such as a mask, may be infinite."""
    return [
        key
        for key, entry in entries.items()
        if entry.is_trained and not all(map(_is_finite, local_tensors(entry.value)))
    ]


def _is_finite(tensor: Tensor) -> bool:
    """The extremes tell, since they are NaN if any value is, and finding them takes no memory."""
    if not tensor.is_floating_point() or not tensor.numel() or tensor.is_meta:
        return True
    values = tensor.detach().float() if tensor.itemsize == 1 else tensor.detach()
    return bool(torch.stack(torch.aminmax(values)).isfinite().all())
