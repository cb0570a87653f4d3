"""The tables' optimizer, as `DistributedModelParallel.fused_optimizer` shows it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchrec.optim.fused import FusedOptimizer

from coshard.errors import InputError
from coshard_torch.adapter.state_dicts import StateDicts
from coshard_torch.tables.optimizer import OptimizerSpec


@dataclass(frozen=True)
class LiveState:
    """`CombinedOptimizer` bypasses an optimizer's own `state_dict`, but calls that of a state's value."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


class TablesOptimizer(FusedOptimizer):
    """Tables are updated during backward, so this only carries learning rates and state.

    There is a parameter group for each distinct optimizer. Its `lr` is read at every update.
    """

    def __init__(self, state_dicts: StateDicts, prefix: str) -> None:
        self._state_dicts = state_dicts
        store = state_dicts.table_store
        self._progress = store.progress
        self.specs: dict[Tensor, OptimizerSpec] = {}
        params = {}
        state = {}
        for number, (table, spec) in enumerate(zip(store.tables, store.optimizers, strict=True)):
            if spec.external:
                continue
            # Only a key: a table's real parts change when the model is resharded.
            handle = params[f"{prefix}.{table.name}.weight"] = torch.empty(0)
            self.specs[handle] = spec
            state[handle] = {
                f"{table.name}.{each.name}": self._tensor(number, kind)
                for kind, each in enumerate(spec.states, start=1)
            }
            if spec.has_momenta:
                state[handle][f"{table.name}.step"] = self._step_count(number)
            self._progress.groups[spec]["params"].append(handle)
        super().__init__(
            params, state, [group for group in self._progress.groups.values() if group["params"]]
        )

    def step(self, closure: Any = None) -> None:
        """The update was made during backward."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        """No gradient is kept."""

    def set_optimizer_step(self, step: int) -> None:
        self._progress.steps.fill(step)

    def update_hyper_parameters(self, params_dict: dict[str, Any]) -> None:
        if unknown := sorted(set(params_dict) - {"lr"}):
            raise InputError(f"only lr can change during training, not {', '.join(unknown)}")
        for group in self.param_groups:
            group.update(params_dict)

    def _tensor(self, table: int, kind: int) -> LiveState:
        return LiveState(
            partial(self._state_dicts.read, table, kind), partial(self._state_dicts.write, table, kind)
        )

    def _step_count(self, table: int) -> LiveState:
        count = torch.from_numpy(self._progress.steps[table : table + 1]).view(())
        return LiveState(lambda: count, lambda value: count.fill_(int(value)))
