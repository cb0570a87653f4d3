"""Where in a batch a collection's input lies, so that it can be found in the next batch too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torchrec import KeyedJaggedTensor

Path = tuple[Any, ...]
_DEEPEST = 4


def path_to(wanted: object, batch: Any, depth: int = _DEEPEST) -> Path | None:
    """By keys, indices and attributes. None if that very object is not in the batch."""
    if batch is wanted:
        return ()
    for step, member in _members(batch) if depth else ():
        if (rest := path_to(wanted, member, depth - 1)) is not None:
            return step, *rest
    return None


def found_at(path: Path, batch: Any) -> Any:
    """None if this batch has nothing there."""
    for step in path:
        batch = dict(_members(batch)).get(step)
    return batch


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif not isinstance(value, Tensor | KeyedJaggedTensor):
        names = (*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ()))
        yield from ((name, getattr(value, name, None)) for name in names)
