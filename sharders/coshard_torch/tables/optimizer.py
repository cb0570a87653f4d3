"""The optimizers that are fused into the update, each as an `UpdateRule` for every step."""

import math
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from coshard.workload.optimizers import NativeOptimizer
from coshard_torch.primitives.data import NOISE_LEVELS, UpdateRule


class State(NamedTuple):
    """One kind of optimizer state: TorchRec's name for it, its buffer in `Storage`, and its shape."""

    name: str
    buffer: str
    per_row: bool = False


class Step(NamedTuple):
    """Update `number` of a table, which counts from 1, with its gradients times `scale`."""

    lr: float
    number: int
    scale: float


# A smaller eps is zero in fp32, at least on a device that flushes subnormal numbers.
_LEAST_EPS = 1.2e-38
_STATES = {
    "sgd": (),
    "adagrad": (State("momentum1", "squares"),),
    "rowwise_adagrad": (State("momentum1", "squares", per_row=True),),
    "adam": (State("momentum1", "momenta"), State("exp_avg_sq", "squares")),
    "partial_rowwise_adam": (State("momentum1", "momenta"), State("exp_avg_sq", "squares", per_row=True)),
}


@dataclass(frozen=True)
class OptimizerSpec:
    """The defaults are fbgemm's, as in TorchRec. Weight decay acts only on the rows that were read.

    An `external` table is not updated: its gradient is handed to the model's own optimizer. `frozen` only
    keeps tables that began so in a store of their own, which a step can then skip.
    """

    name: NativeOptimizer = "sgd"
    lr: float = 0.01
    eps: float = 1e-8
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    decoupled_decay: bool = True
    initial_accumulator: float = 0.0
    max_gradient: float = math.inf
    frozen: bool = False
    external: bool = False
    stochastic_rounding: bool = True
    fbgemm_options: tuple[tuple[str, Any], ...] = ()

    @property
    def states(self) -> tuple[State, ...]:
        return _STATES[self.name]

    @property
    def has_momenta(self) -> bool:
        return len(self.states) == 2

    @property
    def needs_rows_read(self) -> bool:
        """Whether a row that was read with a zero gradient changes, unlike one that was not read.

        Without an eps, it does so by becoming 0 / 0.
        """
        return self.has_momenta or self.weight_decay != 0 or (bool(self.states) and self.eps < _LEAST_EPS)

    def rule(self, step: Step) -> UpdateRule:
        first, second = self.betas if self.has_momenta else (0.0, 0.0)
        return UpdateRule(
            rate=step.lr / (1 - first**step.number),
            scale=float(step.scale),
            l2_decay=0.0 if self.decoupled_decay else float(self.weight_decay),
            weights_kept=1.0 - step.lr * self.weight_decay * self.decoupled_decay,
            has_momenta=self.has_momenta,
            momenta_kept=float(first),
            has_squares=bool(self.states),
            squares_per_row=any(state.per_row for state in self.states),
            squares_kept=float(second) if self.has_momenta else 1.0,
            squares_gain=1.0 - second,
            squares_correction=1 / (1 - second**step.number),
            eps=float(self.eps),
            salt=zlib.crc32(str(step.number).encode()) % NOISE_LEVELS if self.stochastic_rounding else -1,
        )
