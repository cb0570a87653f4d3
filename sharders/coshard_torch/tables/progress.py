"""How far each table's optimizer has come, apart from the state that lies beside its rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from coshard.schedule.id_map import tick
from coshard.workload.dynamic import Dynamic
from coshard_torch.tables.optimizer import OptimizerSpec, Step
from coshard_torch.tables.store import Store


class _OwnRate(NamedTuple):
    """`lr` may be a tensor that is changed in place. It holds while the table's group stays at `shared`."""

    lr: Any
    shared: float


class Progress:
    """It is the same on every rank, and under every plan.

    `steps` counts each table's updates. `groups` has a parameter group for each distinct optimizer, and a
    script changes its `lr`. A table may be given a rate of its own, which holds until its group's changes.
    `clocks` are those of the dynamic tables, whose `policies` go by their numbers.
    """

    def __init__(self, optimizers: Sequence[OptimizerSpec], policies: Mapping[int, Dynamic]) -> None:
        self._policies = policies
        self._optimizers = optimizers
        self._own_rates: dict[int, _OwnRate] = {}
        self.clocks = np.zeros((len(optimizers), 2), dtype=np.int64)
        self.steps = np.zeros(len(optimizers), dtype=np.int64)
        self.groups: dict[OptimizerSpec, dict[str, Any]] = {
            spec: {"params": [], "lr": spec.lr} for spec in optimizers
        }

    def rate_of(self, table: int) -> float:
        shared = self._shared_rate(table)
        own = self._own_rates.get(table)
        return float(own.lr) if own and own.shared == shared else shared

    def give_own_rate(self, table: int, lr: Any) -> None:
        self._own_rates[table] = _OwnRate(lr, self._shared_rate(table))

    def end_own_rate(self, table: int) -> None:
        self._own_rates.pop(table, None)

    def next_steps(self, store: Store, frozen: frozenset[int], scale: float) -> dict[Step, frozenset[int]]:
        """The steps that a store takes next, each with the tables that take it.

        There is one, unless a table has a rate of its own, or Adam's counts differ because a table was frozen
        for a while or added later.
        """
        trained = store.shape.tables - frozen
        by_rate = self._by_rate(store.optimizer, trained)
        if not store.optimizer.has_momenta:
            number = 1 + int(self.steps[min(trained)])
            return {Step(lr, number, scale): tables for lr, tables in by_rate.items()}
        found = {}
        for lr, alike in by_rate.items():
            tables = np.array(list(alike))
            counts = self.steps[tables]
            for count in sorted(set(counts.tolist())):
                found[Step(lr, 1 + count, scale)] = frozenset(tables[counts == count].tolist())
        return found

    def count_step(self, frozen: frozenset[int]) -> None:
        self.steps += 1
        self._own_rates = {
            table: own for table, own in self._own_rates.items() if own.shared == self._shared_rate(table)
        }
        if frozen:
            self.steps[list(frozen)] -= 1
        for table in self._policies.keys() - frozen:
            tick(self.clocks[table], self._policies[table])

    def _by_rate(self, optimizer: OptimizerSpec, tables: frozenset[int]) -> dict[float, frozenset[int]]:
        if not self._own_rates:
            return {float(self.groups[optimizer]["lr"]): tables}
        by_rate = defaultdict(list)
        for table in sorted(tables):
            by_rate[self.rate_of(table)].append(table)
        return {lr: frozenset(alike) for lr, alike in by_rate.items()}

    def _shared_rate(self, table: int) -> float:
        return float(self.groups[self._optimizers[table]]["lr"])
