"""A learning rate that the run changed comes back after a restart, and one that is set anew stays.

The two are told apart by the rate that the script begins with. If it is the one that the saved run began
with, the script is the same, and the run goes on where it stopped.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import isclose
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from coshard.errors import InputError
from coshard_torch.checkpoint.manifest import OptimizerRecord, RateRecord
from coshard_torch.checkpoint.optimizers import ParameterState
from coshard_torch.upstream.torch import schedulers_in
from coshard_torch.upstream.torchrec import stock_kernel_of

# For each optimizer that a save or a load has met: the first rate of each group, and whether it is a guess.
_first_rates: WeakKeyDictionary[Any, dict[int, tuple[float, bool]]] = WeakKeyDictionary()
# Stock sharders keep rates in fp32.
_TOLERANCE = 1e-6


def note_first_rates(states: Iterable[ParameterState]) -> None:
    """For a load, even one that finds nothing. It comes before training, so the rates are the script's."""
    for state in filter(_has_rate, states):
        known = _first_rates.setdefault(state.grouping, {})
        known.setdefault(state.group_number, (float(state.group["lr"]), False))


def rate_record(state: ParameterState) -> RateRecord | None:
    if not _has_rate(state):
        return None
    group = state.group
    lr = float(group["lr"])
    momentum = None
    if "max_momentum" in group:
        momentum = group["betas"][0] if "betas" in group else group["momentum"]
    kernel = stock_kernel_of(state.optimizer)
    in_kernel = kernel.get_learning_rate() if kernel and not _same(kernel.get_learning_rate(), lr) else None
    if "initial_lr" in group:
        first_lr = float(group["initial_lr"])
        return RateRecord(
            lr=lr, first_lr=first_lr, first_from="scheduler", momentum=momentum, in_kernel=in_kernel
        )
    # A group may have been given a rate of its own, and torch keeps no trace of that.
    is_guess = len(state.grouping.param_groups) > 1 and not state.is_fused
    declared = lr if state.declared_lr is None else state.declared_lr
    known = _first_rates.setdefault(state.grouping, {})
    first_lr, is_guess = known.setdefault(state.group_number, (declared, is_guess and declared != lr))
    return RateRecord(
        lr=lr, first_lr=first_lr, first_from="default" if is_guess else "script", in_kernel=in_kernel
    )


@dataclass(frozen=True)
class _Group:
    """A live parameter group, by one of its parameters, with its own record and those of the checkpoint."""

    state: ParameterState
    live: RateRecord
    saved: dict[str, RateRecord]

    def goes_on_from(self, saved: RateRecord) -> bool:
        return _same(self.live.first_lr, saved.first_lr)

    def is_in_doubt(self) -> bool:
        """It has a rate of its own that is not the saved one, and what it began with was never seen."""
        return any(
            saved.first_from == "default"
            and _same(saved.first_lr, self.state.declared_lr or 0.0)
            and not self.goes_on_from(saved)
            and not _same(saved.lr, self.live.lr)
            for saved in self.saved.values()
        )

    def was_changed_by_run(self) -> bool:
        return any(
            self.goes_on_from(each) and not _same(each.lr, each.first_lr) for each in self.saved.values()
        )


class RateChanges:
    """Making it decides on each group's rate, or refuses, and changes nothing."""

    def __init__(
        self, states: Sequence[ParameterState], records: Mapping[str, OptimizerRecord], is_scheduled: bool
    ) -> None:
        by_optimizer: dict[Any, dict[int, _Group]] = {}
        for state in states:
            saved = records[state.name].rate if state.name in records else None
            if saved and (live := rate_record(state)):
                groups = by_optimizer.setdefault(state.grouping, {})
                groups.setdefault(state.group_number, _Group(state, live, {})).saved[state.name] = saved
        self._changes: list[tuple[ParameterState, RateRecord]] = []
        for groups in by_optimizer.values():
            self._decide(list(groups.values()), is_scheduled)

    def apply(self, stateful: Iterable[Any]) -> None:
        """It follows the loading of `stateful`, whose schedulers were given their old base rates."""
        for state, saved in self._changes:
            _set_rate(state, saved)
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
            if other := next((name for name, each in others if not _same(each.lr, rate.lr)), None):
                raise InputError(
                    f"{first} and {other} had come to different learning rates, and now share one; give them "
                    "different rates to begin with, and set the saved ones after loading"
                )
            self._changes.append((group.state, rate))


def _has_rate(state: ParameterState) -> bool:
    return state.group.get("lr") is not None


def _same(first: float, second: float) -> bool:
    return isclose(first, second, rel_tol=_TOLERANCE)


def _set_rate(state: ParameterState, saved: RateRecord) -> None:
    group = state.group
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
    if kernel := stock_kernel_of(state.optimizer):
        kernel.set_learning_rate(saved.lr if saved.in_kernel is None else saved.in_kernel)
