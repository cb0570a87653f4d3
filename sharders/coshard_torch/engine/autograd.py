"""Puts an `OutputExchange` into autograd's graph as two nodes, so that the dense model can run between them.

forward    (lookups) ─▶ _Sent ─▶ ... dense model ... ─▶ _Received ─▶ output
backward   (updates) ◀─ _Sent ◀─ ... dense model ... ◀─ _Received ◀─ its gradient
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from coshard.errors import CoshardError
from coshard_torch.engine.vectors import OutputExchange


class PendingOutput:
    """`anchor` is any tensor that needs a gradient.

    Without one, autograd would not call the backward pass.
    """

    def __init__(self, exchange: OutputExchange, anchor: Tensor, shape: tuple[int, ...]) -> None:
        self._exchange, self._shape = exchange, shape
        self.heights = exchange.layout.host.heights
        self._token = _send(exchange, anchor) if torch.is_grad_enabled() else None

    def wait(self) -> Tensor:
        if self._token is None:
            return self._exchange.finish_forward().view(self._shape)
        return _receive(self._exchange, self._shape, self._token)


class _Sent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: OutputExchange, anchor: Tensor) -> Tensor:
        ctx.exchange = exchange
        return anchor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, None]:
        exchange, ctx.exchange = ctx.exchange, None
        exchange.finish_backward()
        return None, None


class _Received(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: OutputExchange, shape: tuple[int, ...], token: Tensor) -> Tensor:
        ctx.exchange = exchange
        # Detached, it is no view, so the model may change it in place.
        return exchange.finish_forward().view(shape).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        exchange, ctx.exchange = ctx.exchange, None
        if exchange is None:
            raise CoshardError(
                "the tables are updated during backward, so it can run only once for each lookup"
            )
        exchange.start_backward(gradients[0].detach().contiguous().view(-1))
        return None, None, gradients[0].new_empty(0)


_send: Callable[..., Tensor] = _Sent.apply
_receive: Callable[..., Tensor] = _Received.apply
