"""A learning rate that the run changed comes back after a restart, and one that is set anew stays.

The two are told apart by the rate that the script begins with. If it is the one that the saved run began
with, the script is the same, and the run goes on where it stopped.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from coshard.errors import InputError
from coshard_torch.adapter.optimizer import OwnOptimizer
from coshard_torch.checkpoint.manifest import OptimizerRecord, RateRecord, is_same_rate
from coshard_torch.checkpoint.optimizers import ParameterState
from coshard_torch.checkpoint.rate_records import has_own_rate, of_own_optimizer, own_record, rate_record
from coshard_torch.upstream.torch import schedulers_in
from coshard_torch.upstream.torchrec import stock_kernel_of


@dataclass(frozen=True)
class _Group:
    """A live parameter group, by one of its parameters, with its own record and those of the checkpoint."""

    state: ParameterState
    live: RateRecord
    saved: dict[str, RateRecord]

    def goes_on_from(self, saved: RateRecord) -> bool:
        return is_same_rate(self.live.first_lr, saved.first_lr)

    def is_in_doubt(self) -> bool:
        """It has a rate of its own that is not the saved one, and what it began with was never seen."""
        return any(
            saved.first_from == "default"
            and is_same_rate(saved.first_lr, self.state.declared_lr or 0.0)
            and not self.goes_on_from(saved)
            and not is_same_rate(saved.lr, self.live.lr)
            for saved in self.saved.values()
        )

    def was_changed_by_run(self) -> bool:
        return any(
            self.goes_on_from(each) and not is_same_rate(each.lr, each.first_lr)
            for each in self.saved.values()
        )


@dataclass(frozen=True)
class _OwnRate:
    """What the optimizer that a table's weight carries is to have. With no `rate`, it is as if never used."""

    state: ParameterState
    rate: RateRecord | None
    is_in_use: bool

    @classmethod
    def decided(cls, state: ParameterState, live: RateRecord, saved: RateRecord) -> _OwnRate:
        began_with = saved.own.first_lr if saved.own else state.declared_lr or 0.0
        is_newly_scheduled = saved.own is None and live.own and live.own.first_from == "scheduler"
        goes_on = is_same_rate(own_record(state).first_lr, began_with) and not is_newly_scheduled
        wanted = saved if goes_on else live
        return cls(state, wanted.own, wanted.uses_own)

    def apply(self) -> None:
        """It follows the groups' rates, since a change of those ends a table's own."""
        own = of_own_optimizer(self.state)
        if self.rate:
            _set_group(own.group, self.rate)
        elif has_own_rate(self.state):
            own.group["lr"] = own.declared_lr
        if self.is_in_use:
            own.optimizer.step()
        elif isinstance(own.optimizer, OwnOptimizer):
            own.optimizer.yield_to_shared_rate(forgets_own=self.rate is None)


class RateChanges:
    """Making it decides on each group's rate, or refuses, and changes nothing."""

    def __init__(
        self, states: Sequence[ParameterState], records: Mapping[str, OptimizerRecord], is_scheduled: bool
    ) -> None:
        by_optimizer: dict[Any, dict[int, _Group]] = {}
        self._own_rates: list[_OwnRate] = []
        for state in states:
            saved = records[state.name].rate if state.name in records else None
            if saved and (live := rate_record(state)):
                if state.own_optimizer:
                    self._own_rates.append(_OwnRate.decided(state, live, saved))
                elif saved.own and saved.uses_own and not state.is_fused:
                    saved = saved.own
                groups = by_optimizer.setdefault(state.grouping, {})
                groups.setdefault(state.group_number, _Group(state, live, {})).saved[state.name] = saved
        self._changes: list[tuple[ParameterState, RateRecord]] = []
        for groups in by_optimizer.values():
            self._decide(list(groups.values()), is_scheduled)

    def apply(self, stateful: Iterable[Any]) -> None:
        """It follows the loading of `stateful`, whose schedulers were given their old base rates."""
        for state, saved in self._changes:
            _set_rate(state, saved)
        for own_rate in self._own_rates:
            own_rate.apply()
        for owner in (each for each in stateful if isinstance(each, LRScheduler)):
            for scheduler in schedulers_in(owner):
                if hasattr(scheduler, "base_lrs"):
                    scheduler.base_lrs = [group["initial_lr"] for group in scheduler.optimizer.param_groups]

    def _decide(self, groups: list[_Group], is_scheduled: bool) -> None:
        run_changes_rates = is_scheduled or any(group.was_changed_by_run() for group in groups)
        if not run_changes_rates and all(group.is_in_doubt() for group in groups):
            name, saved = next(iter(groups[0].saved.items()))
            raise InputError(
                f"the learning rate of {name} was {saved.lr:g} and is {groups[0].live.lr:g}, and it is not "
                "known whether the run or the script changed it; make the optimizer with the saved rates, "
                "and set any others after loading"
            )
        for group in groups:
            goes_on_anyway = run_changes_rates and group.is_in_doubt()
            wanted = {
                name: saved if goes_on_anyway or group.goes_on_from(saved) else group.live
                for name, saved in group.saved.items()
            }
            (first, rate), *others = wanted.items()
            shares_a_kernel = stock_kernel_of(group.state.optimizer) is not None
            differing = (
                name
                for name, each in others
                if not is_same_rate(each.lr, rate.lr)
                or (shares_a_kernel and not is_same_rate(each.in_use, rate.in_use))
            )
            if other := next(differing, None):
                raise InputError(
                    f"{first} and {other} had come to different learning rates, and now share one; give them "
                    "different rates to begin with, and set the saved ones after loading"
                )
            self._changes.append((group.state, rate))


def _set_rate(state: ParameterState, saved: RateRecord) -> None:
    _set_group(state.group, saved)
    if kernel := stock_kernel_of(state.optimizer):
        kernel.set_learning_rate(saved.in_use)


def _set_group(group: dict[str, Any], saved: RateRecord) -> None:
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(saved.lr)
    else:
        group["lr"] = saved.lr
    if saved.first_from == "scheduler":
        # A scheduler that is made after the load would otherwise begin again from the present rate.
        group.setdefault("initial_lr", saved.first_lr)
    if saved.momentum is not None and "betas" in group:
        group["betas"] = (saved.momentum, *group["betas"][1:])
    elif saved.momentum is not None:
        group["momentum"] = saved.momentum
