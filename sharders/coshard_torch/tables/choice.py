"""Which kind of store holds a rank's tiles."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec

import torch

from coshard.errors import InputError
from coshard.schedule.stores import ALIGNMENT, WIDEST_PLAIN, StoreShape
from coshard_torch.kernels.choice import KernelName, backend_for
from coshard_torch.primitives.backend import REFERENCE, Backend
from coshard_torch.tables.flat import FlatStore
from coshard_torch.tables.host import HostStore
from coshard_torch.tables.id_maps import DynamicTable
from coshard_torch.tables.store import Store, needs_dense_gradient, store_optimizer

# fbgemm's CPU backward numbers rows with int32.
_MOST_CPU_ROWS = 2**31 - 1


def make_store(
    shape: StoreShape,
    kernel: KernelName,
    backend: Backend,
    device: torch.device,
    dynamic: Mapping[int, DynamicTable],
) -> Store:
    is_wanted = kernel == "fbgemm" or (kernel == "auto" and _fbgemm_is_quickest(shape, backend, device))
    # Replicas need their gradient in hand to sum it, and rounding that is the same on every copy.
    needs_flat_store = needs_dense_gradient(shape) or shape.key.is_dynamic
    if is_wanted and shape.stacks and not needs_flat_store and device.type != "meta":
        obstacle = fbgemm_obstacle(shape, device)
        if obstacle is None:
            from coshard_torch.tables.fbgemm import FbgemmStore

            return FbgemmStore(shape, backend, device)
        if kernel == "fbgemm":
            raise InputError(f"the fbgemm kernel cannot be used: {obstacle}; pass kernel='auto'")
    if shape.key.host_cache is None or device.type in ("cpu", "meta"):
        return FlatStore(shape, backend, device, dynamic)
    on_host = backend_for(torch.device("cpu"), "torch" if kernel == "torch" else "auto")
    return HostStore(shape, on_host, backend, dynamic)


def _fbgemm_is_quickest(shape: StoreShape, backend: Backend, device: torch.device) -> bool:
    """It gives all of a call's widths the same number of bags, so it would work on padding if they differ."""
    if backend is REFERENCE:
        return True
    return device.type != "cpu" and (shape.answers_every_bag or len(shape.stacks) == 1)


def fbgemm_obstacle(shape: StoreShape, device: torch.device) -> str | None:
    on_cpu = device.type == "cpu"
    optimizer = store_optimizer(shape)
    widest = shape.stacks[0].width
    odd = [stack.width for stack in shape.stacks if stack.width % ALIGNMENT]
    obstacles = {
        f"it does not run on {device.type}": device.type not in ("cpu", "cuda"),
        "it is not installed": _fbgemm_build() is None,
        "its CPU build is installed": not on_cpu and _fbgemm_build() == "cpu",
        f"the width {max(odd, default=0)} is not a multiple of {ALIGNMENT}": bool(odd),
        f"the width {widest} is over {WIDEST_PLAIN}": not on_cpu and widest > WIDEST_PLAIN,
        f"it takes at most {_MOST_CPU_ROWS:,} rows on CPU": on_cpu and shape.rows > _MOST_CPU_ROWS,
        "it has no Adam on CPU": on_cpu and optimizer.has_momenta,
        "it ignores weight decay on CPU": on_cpu and optimizer.weight_decay != 0,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def _fbgemm_build() -> str | None:
    return import_module("fbgemm_gpu").__variant__ if find_spec("fbgemm_gpu") else None
