"""Which back end serves a device."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Literal

import torch

from coshard.errors import InputError
from coshard_torch.primitives.backend import REFERENCE, Backend

KernelName = Literal["auto", "numba", "fbgemm", "torch"]


def backend_for(device: torch.device, kernel: KernelName) -> Backend:
    """fbgemm is a kind of store and not a back end, so beside it the other primitives are chosen as for
    auto.
    """
    if kernel == "numba" and (obstacle := _numba_obstacle(device)):
        raise InputError(f"the numba kernel cannot be used: {obstacle}; pass kernel='auto'")
    if kernel == "torch" or _numba_obstacle(device):
        return REFERENCE
    from coshard_torch.backends.numba import NUMBA

    return NUMBA


def _numba_obstacle(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"it does not run on {device.type}"
    return None if find_spec("numba") else "it is not installed"
