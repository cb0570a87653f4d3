"""Puts an `OutputExchange` into autograd's graph as two nodes, so that the dense model can run between them.

forward    (lookups) ─▶ _Sent ─▶ ... dense model ... ─▶ _Received ─▶ output
backward   (updates) ◀─ _Sent ◀─ ... dense model ... ◀─ _Received ◀─ its gradient
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from coshard.errors import CoshardError
from coshard_torch.step.engine import Engine
from coshard_torch.step.ids import ReceivedIds
from coshard_torch.step.streams import current_stream, hand_over, on_stream
from coshard_torch.step.vectors import OutputExchange, Training
from coshard_torch.upstream.torch import graph_is_retained

Function = TypeVar("Function", bound=Callable[..., Any])
# Compiled autograd would trace the backward stages, whose sizes depend on the ids.
_between_graphs: Callable[[Function], Function] = torch.compiler.disable(
    reason="Coshard updates tables between graphs; pass fullgraph=False"
)


class PendingOutput:
    """A lookup whose backward pass updates the tables, if gradients are enabled.

    `external` has, by number, the weights of the tables that take a gradient in place of an update.
    A hook on `token` runs while the output's gradient travels.
    """

    def __init__(
        self, engine: Engine, received: ReceivedIds, training: Training, external: Mapping[int, Tensor]
    ) -> None:
        is_trained = torch.is_grad_enabled()
        stream = current_stream(engine.device)
        hand_over(received.stream, stream, received)
        self.exchange = engine.look_up(received, training if is_trained else None)
        self._step = _Step(engine, self.exchange, list(external), stream)
        inputs = engine.anchor, received.asked.batch.weights, *external.values()
        self.token = _send(self._step, *inputs) if is_trained else None

    def wait(self) -> Tensor:
        with self._step.lock:
            if self.token is None:
                return self._step.finish_forward()
            return _receive(self._step, self.token)


class _Step:
    """What the two nodes share. Each stage runs on the lookup's `stream`, whichever the model runs on."""

    def __init__(self, engine: Engine, exchange: OutputExchange, external: list[int], stream: Any) -> None:
        self.exchange = exchange
        self.lock = engine.threads.lock
        self._engine = engine
        self._external = external
        self._stream = stream
        self._model_stream = stream

    def finish_forward(self) -> Tensor:
        self._model_stream = current_stream(self._engine.device)
        with on_stream(self._stream):
            output = self.exchange.finish_forward()
        hand_over(self._stream, self._model_stream, output)
        return output

    def start_backward(self, gradient: Tensor) -> None:
        hand_over(self._model_stream, self._stream, gradient)
        with self.lock, on_stream(self._stream):
            if not self._engine.is_current(self.exchange.received):
                # The tables have moved since the lookup. The output's layout has not, so the gradient fits.
                training = self.exchange.training._replace(inserts=False)
                self.exchange = self._engine.look_up(self.exchange.received, training)
                self.exchange.finish_forward()
            self.exchange.start_backward(gradient)

    def finish_backward(self) -> tuple[Tensor | None, ...]:
        with self.lock, on_stream(self._stream), self.exchange.training.around_update():
            found = self.exchange.finish_backward()
        hand_over(self._stream, self._model_stream, found.weights, *found.tables.values())
        return None, found.weights, *map(found.tables.get, self._external)


class _Sent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, anchor: Tensor, *_: Tensor | None) -> Tensor:
        ctx.step = step
        return anchor.new_empty(0)

    @staticmethod
    @_between_graphs
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_step_of(ctx).finish_backward()


class _Received(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, token: Tensor) -> Tensor:
        ctx.step = step
        # Detached, it is no view, so the model may change it in place.
        return step.finish_forward().detach()

    @staticmethod
    @_between_graphs
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        _step_of(ctx).start_backward(gradients[0].detach())
        return None, gradients[0].new_empty(0)


def _step_of(ctx: Any) -> _Step:
    """A node lets go of the step's ids as autograd lets go of saved tensors."""
    step: _Step | None = ctx.step
    if step is None:
        raise CoshardError(
            "this lookup's backward pass has run already; to run it twice, pass retain_graph=True"
        )
    if not graph_is_retained():
        ctx.step = None
    return step


_send: Callable[..., Tensor] = _Sent.apply
_receive: Callable[..., Tensor] = _Received.apply
