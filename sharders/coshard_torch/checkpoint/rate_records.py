"""What a checkpoint records of each learning rate: its value, and the one that its run began with."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from coshard_torch.adapter.optimizer import OwnOptimizer
from coshard_torch.checkpoint.manifest import RateRecord, is_same_rate
from coshard_torch.checkpoint.optimizers import ParameterState
from coshard_torch.upstream.torchrec import stock_kernel_of

# For each optimizer that a save or a load has met: the first rate of each group, and whether it is a guess.
_first_rates: WeakKeyDictionary[Any, dict[int, tuple[float, bool]]] = WeakKeyDictionary()


def note_first_rates(states: Iterable[ParameterState]) -> None:
    """For a load, even one that finds nothing. It comes before training, so the rates are the script's."""
    for state in filter(_has_rate, states):
        _note_first_rate(state)
        if has_own_rate(state):
            _note_first_rate(of_own_optimizer(state))


def rate_record(state: ParameterState) -> RateRecord | None:
    if not _has_rate(state):
        return None
    record = _group_record(state)
    in_use = _rate_in_use(state)
    own = own_record(state) if state.own_optimizer else None
    changes = {
        "in_kernel": None if is_same_rate(in_use, record.lr) else in_use,
        "own": own if has_own_rate(state) else None,
    }
    return record.model_copy(update=changes)


def _note_first_rate(state: ParameterState) -> None:
    known = _first_rates.setdefault(state.grouping, {})
    known.setdefault(state.group_number, (float(state.group["lr"]), False))


def _group_record(state: ParameterState) -> RateRecord:
    group = state.group
    lr = float(group["lr"])
    momentum = None
    if "max_momentum" in group:
        momentum = group["betas"][0] if "betas" in group else group["momentum"]
    if "initial_lr" in group:
        return RateRecord(
            lr=lr, first_lr=float(group["initial_lr"]), first_from="scheduler", momentum=momentum
        )
    # A group may have been given a rate of its own, and torch keeps no trace of that.
    is_guess = len(state.grouping.param_groups) > 1 and not state.is_fused
    declared = lr if state.declared_lr is None else state.declared_lr
    known = _first_rates.setdefault(state.grouping, {})
    first_lr, is_guess = known.setdefault(state.group_number, (declared, is_guess and declared != lr))
    return RateRecord(lr=lr, first_lr=first_lr, first_from="default" if is_guess else "script")


def of_own_optimizer(state: ParameterState) -> ParameterState:
    return replace(state, optimizer=state.own_optimizer, grouping=state.own_optimizer, group_number=0)


def own_record(state: ParameterState) -> RateRecord:
    return _group_record(of_own_optimizer(state))


def has_own_rate(state: ParameterState) -> bool:
    """Whether the script has used the optimizer that the table's weight carries."""
    if isinstance(state.own_optimizer, OwnOptimizer):
        return state.own_optimizer.has_own_rate
    if state.own_optimizer is None:
        return False
    (group,) = state.own_optimizer.param_groups
    return "initial_lr" in group or not is_same_rate(float(group["lr"]), state.declared_lr or 0.0)


def _rate_in_use(state: ParameterState) -> float:
    if isinstance(state.own_optimizer, OwnOptimizer):
        return state.own_optimizer.rate_in_use
    kernel = stock_kernel_of(state.optimizer)
    return float(kernel.get_learning_rate() if kernel else state.group["lr"])


def _has_rate(state: ParameterState) -> bool:
    return state.group.get("lr") is not None
