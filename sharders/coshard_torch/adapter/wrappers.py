"""A model without the wrappers that torch and TorchRec put around it and its parts.

Each wrapper adds a word to the names of what it holds, and checkpoints and plans must not depend on that.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardedModule

from coshard_torch.upstream.torch import children_of, compiled_or_recomputed


def layers_of(module: nn.Module) -> list[nn.Module]:
    """The wrappers from the outermost on, and last the module itself."""
    if isinstance(module, DistributedModelParallel | DistributedDataParallel):
        (inner,) = children_of(module).values()
        return [module, *layers_of(inner)]
    wrapped = compiled_or_recomputed(module)
    return [module] if wrapped is None else [module, *layers_of(wrapped)]


def walk(model: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its paths. A wrapper comes first, under the path of what it wraps."""
    layers = layers_of(model)
    yield from ((path, layer) for layer in layers)
    for name, child in children_of(layers[-1]).items():
        yield from walk(child, f"{path}.{name}".removeprefix("."))


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[nn.Module]:
    """Takes the wrappers of the model's parts out for a while. A sharded module hides its own."""
    taken = list(_wrapped_children(layers_of(model)[-1]))
    try:
        for parent, name, wrapper in taken:
            parent.register_module(name, layers_of(wrapper)[-1])
        yield layers_of(model)[-1]
    finally:
        for parent, name, wrapper in taken:
            parent.register_module(name, wrapper)


def _wrapped_children(parent: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    if isinstance(parent, ShardedModule):
        return
    for name, child in children_of(parent).items():
        bare = layers_of(child)[-1]
        if bare is not child:
            yield parent, name, child
        yield from _wrapped_children(bare)
