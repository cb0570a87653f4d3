"""Which back end is meant for a device. `diagnostics.start_up` checks it there before it is used."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import Literal

import torch

from coshard.errors import InputError
from coshard_torch.comm.devices import plugged_in
from coshard_torch.primitives.backend import REFERENCE, Backend

KernelName = Literal["auto", "numba", "triton", "fbgemm", "torch"]


def backend_for(device: torch.device, kernel: KernelName) -> Backend:
    """fbgemm is a kind of store and not a back end, so beside it the primitives are chosen as for auto."""
    if kernel == "torch" or device.type == "meta":
        return REFERENCE
    is_named = kernel in ("numba", "triton")
    plug_in = None if is_named or device.type == "cpu" else plugged_in(device.type)
    if plug_in and plug_in.primitives:
        return Backend(device.type, **plug_in.primitives())
    name = kernel if is_named else "numba" if device.type == "cpu" else "triton"
    if obstacle := obstacle_to(name, device):
        if is_named:
            raise InputError(f"the {name} kernel cannot be used: {obstacle}; pass kernel='auto'")
        return REFERENCE
    if name == "numba":
        from coshard_torch.kernels.numba import NUMBA

        return NUMBA
    from coshard_torch.kernels.triton import TRITON

    return TRITON


def obstacle_to(name: str, device: torch.device) -> str | None:
    on_cpu = device.type == "cpu"
    runs = on_cpu if name == "numba" else not on_cpu or os.environ.get("TRITON_INTERPRET") == "1"
    if not runs:
        return f"it does not run on {device.type}"
    return None if find_spec(name) else "it is not installed"
