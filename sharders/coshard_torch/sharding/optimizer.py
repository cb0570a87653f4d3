"""The tables' optimizer, as `DistributedModelParallel.fused_optimizer` shows it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torchrec.optim.fused import FusedOptimizer

from coshard.errors import InputError
from coshard_torch.sharding.state import TableStates


@dataclass(frozen=True)
class LiveState:
    """`CombinedOptimizer` bypasses an optimizer's own `state_dict`, but calls that of a state's value."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], None]


class TablesOptimizer(FusedOptimizer):
    """Tables are updated during backward, so this only carries learning rates and state.

    There is a parameter group for each distinct optimizer. Its `lr` is read at every lookup.
    """

    def __init__(self, states: Callable[[], TableStates], prefix: str) -> None:
        self._states = states
        engine = states().engine
        params, state = {}, {}
        self._shown_steps: dict[int, tuple[torch.Tensor, int]] = {}
        self._groups: dict[object, dict[str, Any]] = {}
        for number, (table, spec) in enumerate(zip(engine.tables, engine.optimizers, strict=True)):
            if spec.external:
                continue
            # Only a key: a table's real parts change when the model is resharded.
            handle = params[f"{prefix}.{table.name}.weight"] = torch.empty(0)
            state[handle] = {
                f"{table.name}.{each.name}": self._tensor(number, kind)
                for kind, each in enumerate(spec.states, start=1)
            }
            if spec.has_momenta:
                state[handle][f"{table.name}.step"] = self._step_count(number)
            self._groups.setdefault(spec, {"params": [], "lr": spec.lr})["params"].append(handle)
        super().__init__(params, state, list(self._groups.values()))

    def push_changes(self) -> None:
        """Hands the stores their learning rates, and any step count that was written into a state dict."""
        while self._shown_steps:
            self._take_step_count(next(iter(self._shown_steps)))
        for store in self._states().engine.stores:
            if group := self._groups.get(store.optimizer):
                store.lr = float(group["lr"])

    def step(self, closure: Any = None) -> None:
        """The update was made during backward."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        """No gradient is kept."""

    def set_optimizer_step(self, step: int) -> None:
        for store in self._states().engine.stores:
            store.step = step

    def update_hyper_parameters(self, params_dict: dict[str, Any]) -> None:
        if unknown := sorted(set(params_dict) - {"lr"}):
            raise InputError(f"only lr can change during training, not {', '.join(unknown)}")
        for group in self.param_groups:
            group.update(params_dict)

    def _tensor(self, table: int, kind: int) -> LiveState:
        return LiveState(
            lambda: self._states().read(table, kind), lambda value: self._states().write(table, kind, value)
        )

    def _step_count(self, table: int) -> LiveState:
        def show() -> torch.Tensor:
            step = self._states().step(table)
            shown, at_step = self._shown_steps.get(table, (None, None))
            if shown is None or at_step != step:
                shown = torch.tensor(float(step))
                self._shown_steps[table] = shown, step
            return shown

        def load(value: Any) -> None:
            self._shown_steps.pop(table, None)
            self._states().set_step(table, int(value))

        return LiveState(show, load)

    def _take_step_count(self, table: int) -> None:
        shown, step = self._shown_steps.pop(table)
        if int(shown) != step:
            self._states().set_step(table, int(shown))
