"""How far each table's optimizer has come, apart from the state that lies beside its rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from coshard.schedule.id_map import tick
from coshard.workload.dynamic import Dynamic
from coshard_torch.tables.optimizer import OptimizerSpec, Step
from coshard_torch.tables.store import Store


class Progress:
    """It is the same on every rank, and under every plan.

    `steps` counts each table's updates. `groups` has a parameter group for each distinct optimizer, and a
    script changes its `lr`. `clocks` are those of the dynamic tables, whose `policies` go by their numbers.
    """

    def __init__(self, optimizers: Sequence[OptimizerSpec], policies: Mapping[int, Dynamic]) -> None:
        self._policies = policies
        self.clocks = np.zeros((len(optimizers), 2), dtype=np.int64)
        self.steps = np.zeros(len(optimizers), dtype=np.int64)
        self.groups: dict[OptimizerSpec, dict[str, Any]] = {
            spec: {"params": [], "lr": spec.lr} for spec in optimizers
        }

    def next_steps(self, store: Store, frozen: frozenset[int], scale: float) -> dict[Step, frozenset[int]]:
        """The steps that a store takes next, each with the tables that take it.

        There is one, unless Adam's counts differ because a table was frozen for a while or added later.
        """
        lr = float(self.groups[store.optimizer]["lr"])
        trained = store.shape.tables - frozen
        if not store.optimizer.has_momenta:
            return {Step(lr, 1 + int(self.steps[min(trained)]), scale): trained}
        tables = np.array(list(trained))
        counts = self.steps[tables]
        return {
            Step(lr, 1 + count, scale): frozenset(tables[counts == count].tolist())
            for count in sorted(set(counts.tolist()))
        }

    def count_step(self, frozen: frozenset[int]) -> None:
        self.steps += 1
        if frozen:
            self.steps[list(frozen)] -= 1
        for table in self._policies.keys() - frozen:
            tick(self.clocks[table], self._policies[table])
