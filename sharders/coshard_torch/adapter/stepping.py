"""A collection's side of `update="step"`: what its optimizers and its tables' `.grad` do, and the guards."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from coshard.errors import InputError
from coshard_torch.adapter.awaitables import outside_inference_mode
from coshard_torch.adapter.gradients import TableGradient
from coshard_torch.adapter.scaling import ScalerWatch
from coshard_torch.adapter.state_dicts import StateDicts
from coshard_torch.step.accumulator import Accumulator
from coshard_torch.step.engine import Engine
from coshard_torch.transport.codecs import Quantised

STEP_THE_TABLES = "call step() on model.fused_optimizer, or put that in your CombinedOptimizer"
# Unless the plan has more micro-batches: how many backward passes may follow another optimizer's step, and
# how many there may be in all, before the tables take theirs.
_MOST_STEPS_OF_OTHERS = 8
_MOST_PASSES = 256


class _StepCount:
    """Of all of torch's optimizers in the process, since a collection does not know its model's."""

    def __init__(self) -> None:
        self.steps = 0
        register_optimizer_step_post_hook(self._count)

    def _count(self, *_: object) -> None:
        self.steps += 1


_step_count = cache(_StepCount)


class Stepping:
    """All ranks make the same calls. Tables go by their numbers."""

    def __init__(
        self, engine: Engine, accumulator: Accumulator, state_dicts: StateDicts, scalers: ScalerWatch
    ) -> None:
        self.accumulator = accumulator
        self._engine = engine
        self._state_dicts = state_dicts
        self._gradients: dict[int, TableGradient] = {}
        self._scalers = scalers
        self._steps_seen = _step_count().steps
        # By table, since its last step.
        self._passes = np.zeros(len(engine.tables), dtype=np.int64)
        self._steps_of_others = np.zeros_like(self._passes)

    def gradient_of(self, table: int) -> TableGradient | None:
        if table not in self.accumulator.pending:
            return None
        if table not in self._gradients:
            name = self._engine.tables[table].name
            self._gradients[table] = TableGradient.of(self, table, name, self._engine.device)
        return self._gradients[table]

    def set_gradient(self, table: int, value: Tensor | None) -> None:
        if value is None:
            self.zero_grad([table])
        elif value is not self._gradients.get(table):
            raise InputError(
                f"table {self._engine.tables[table].name!r} keeps its gradient for the fused optimizer, so "
                "its .grad can only be set to None"
            )

    def step(self, tables: Collection[int]) -> None:
        self._note_step(tables)
        if pending := frozenset(self.accumulator.pending.intersection(tables)):
            self._scalers.refuse_step_without_scaler()
            with torch.no_grad(), self._state_dicts.updating():
                outside_inference_mode(lambda: self.accumulator.step(pending))

    def zero_grad(self, tables: Collection[int]) -> None:
        self.accumulator.drop(tables)

    def norm(self, table: int, order: float) -> Tensor:
        if table not in self.accumulator.pending:
            return torch.zeros((), device=self._engine.device)
        with torch.no_grad():
            return self.accumulator.norm(table, order)

    def multiply(self, table: int, factor: Tensor | float) -> None:
        if table in self.accumulator.pending:
            with torch.no_grad():
                self.accumulator.multiply(table, factor)

    def share_overflow(self, found: Tensor) -> None:
        if any(spec.max_gradient < math.inf for spec in self._engine.optimizers):
            raise InputError(
                "gradient_clipping would clip the tables' gradients before the GradScaler unscales them; "
                "clip by the norm instead, after unscale_()"
            )
        if isinstance(self._engine.context.codecs.backward, Quantised):
            raise InputError(
                "fbgemm's codecs clamp the tables' gradients, so the GradScaler would miss an overflow; "
                "use the exchange_dtype fp32, bf16 or fp16"
            )
        self._scalers.has_unscaled = True
        if self.accumulator.pending:
            # The step may be skipped, and counts all the same.
            self._note_step(self.accumulator.pending)
            self.accumulator.share_overflow(found)

    def admit_backward_pass(self, frozen: frozenset[int], micro_batches: int) -> None:
        """Tables that are never stepped would not train, and their gradients would fill the memory."""
        steps = _step_count().steps
        trained = list(self.accumulator.tables - frozen)
        if steps != self._steps_seen:
            self._steps_of_others[trained] += self._passes[trained] > 0
        self._steps_seen = steps
        is_left_out = self._steps_of_others >= max(_MOST_STEPS_OF_OTHERS, micro_batches)
        is_left_out |= self._passes >= max(_MOST_PASSES, micro_batches)
        if is_left_out[trained].any():
            table = trained[is_left_out[trained].argmax()]
            raise InputError(
                f'under update="step", table {self._engine.tables[table].name!r} has had '
                f"{self._passes[table]} backward passes and no step; {STEP_THE_TABLES}. If a step is meant "
                "to have more, plan with that many micro_batches"
            )
        self._passes[trained] += 1

    def refuse_pending(self, action: str) -> None:
        self.accumulator.forget_skipped_step()
        if pending := self.accumulator.pending:
            raise InputError(
                f"table {self._engine.tables[min(pending)].name!r} has gradients that {action} would lose; "
                "call the fused optimizer's step() or zero_grad() first"
            )

    def _note_step(self, tables: Collection[int]) -> None:
        self._passes[list(tables)] = 0
        self._steps_of_others[list(tables)] = 0
