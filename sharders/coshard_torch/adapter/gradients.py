"""What a table's `.grad` is under `update="step"`, for torch's scaler and clippers.

The real gradient is sparse, and spread over the ranks. Those tools only take its norm, test it and scale it,
so a `TableGradient` does just that much, and refuses the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard_torch.upstream.gradients import FOR_EACH, NORM_OF_EACH, UNSCALE, without_values
from coshard_torch.upstream.torch import tree_leaves, without_torch_function


class Keeper(Protocol):
    """Whoever has the real gradients. Tables go by their numbers."""

    def norm(self, table: int, order: float) -> Tensor: ...

    def multiply(self, table: int, factor: Tensor | float) -> None: ...

    def zero_grad(self, tables: list[int]) -> None: ...

    def share_overflow(self, found: Tensor) -> None: ...


class TableGradient(Tensor):
    """It has one value on every rank, so no rank passes over it as empty."""

    keeper: Keeper
    table: int
    table_name: str

    @classmethod
    def of(cls, keeper: Keeper, table: int, name: str, device: torch.device) -> TableGradient:
        made: TableGradient = without_values(cls, device)
        made.keeper = keeper
        made.table = table
        made.table_name = name
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the kept gradient of table {self.table_name!r}>"

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        first = args[0] if args else None
        if name == UNSCALE:
            return _unscale(function, *args)
        if name == NORM_OF_EACH:
            return [torch.linalg.vector_norm(each, *args[1:], **kwargs) for each in args[0]]
        if name in FOR_EACH and not any(isinstance(each, list | tuple) for each in args[1:]):
            return [getattr(each, FOR_EACH[name])(*args[1:]) for each in args[0]]
        if isinstance(first, cls) and function == Tensor.data.__get__:  # type: ignore[attr-defined]
            return first
        if isinstance(first, cls) and name in _METHODS:
            return _METHODS[name](*args, **kwargs)
        with without_torch_function():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        gradient = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        _refuse(gradient, operator.overloadpacket.__name__)


def _refuse(gradient: TableGradient, operation: str) -> NoReturn:
    remedy = (
        "to clip its values, give the table fbgemm's gradient_clipping and max_gradient"
        if "clamp" in operation
        else "give other optimizers only the parameters that in_backward_optimizer_filter lets through"
    )
    raise InputError(
        f"table {gradient.table_name!r} keeps its gradient for the fused optimizer, where it can only be "
        f"scaled, zeroed or measured by a norm, and not given to {operation}; {remedy}"
    )


def _norm(gradient: TableGradient, ord: Any = 2, *others: Any, **named: Any) -> Tensor:
    order = named.get("p", ord)
    order = 2.0 if order in (None, "fro") else float(order)
    if not 0 < order <= math.inf or named.get("dim") is not None or any(others):
        _refuse(gradient, f"a norm of order {order:g} or along a dim")
    return gradient.keeper.norm(gradient.table, order).to(named.get("dtype") or torch.float32)


def _multiply(gradient: TableGradient, factor: Any) -> TableGradient:
    if isinstance(factor, Tensor) and (factor.numel() != 1 or isinstance(factor, TableGradient)):
        _refuse(gradient, "a product with more than one number")
    gradient.keeper.multiply(gradient.table, factor.reshape(()) if isinstance(factor, Tensor) else factor)
    return gradient


def _divide(gradient: TableGradient, divisor: Any) -> TableGradient:
    return _multiply(gradient, 1 / divisor)


def _zero(gradient: TableGradient) -> TableGradient:
    gradient.keeper.zero_grad([gradient.table])
    return gradient


def _unscale(unscale: Callable[..., None], gradients: list[Tensor], found: Tensor, factor: Tensor) -> None:
    """The others come first, so that the ranks also agree on an overflow that only one of them has there."""
    ours = {id(each): each for each in gradients if isinstance(each, TableGradient)}
    if others := [each for each in gradients if id(each) not in ours]:
        unscale(others, found, factor)
    for keeper in dict.fromkeys(each.keeper for each in ours.values()):
        keeper.share_overflow(found)
    for each in ours.values():
        _multiply(each, factor)


_METHODS: dict[str, Callable[..., Tensor]] = {
    "detach": lambda gradient: gradient,
    "zero_": _zero,
    "norm": _norm,
    "linalg_norm": _norm,
    "linalg_vector_norm": _norm,
    "mul_": _multiply,
    "div_": _divide,
    "__idiv__": _divide,
}
