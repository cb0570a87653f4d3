"""Refuses the state of one optimizer for another, which would train differently from it or fail later."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from coshard_torch.checkpoint.keys import IN_GROUP, OPTIMIZER, state_key
from coshard_torch.checkpoint.optimizers import ParameterState
from coshard_torch.checkpoint.saved import Saved
from coshard_torch.upstream.torchrec import stock_kernel_of

_REMEDY = "use the optimizer that saved it, or pass weights_only=True to start this one afresh"


def check_optimizers(saved: Saved, states: Sequence[ParameterState]) -> None:
    by_optimizer: dict[object, list[ParameterState]] = {}
    for state in states:
        by_optimizer.setdefault(state.grouping, []).append(state)
        if (record := saved.optimizers.get(state.name)) and record.kind != state.kind:
            raise saved.refusal(
                f"{state.name} was trained with another optimizer, {record.kind} and not {state.kind}; "
                f"{_REMEDY}"
            )
    for members in by_optimizer.values():
        _check_presence(saved, members)
        _check_names(saved, [state for state in members if not state.table])
        _check_shared_count(saved, members)


def _check_presence(saved: Saved, members: Sequence[ParameterState]) -> None:
    """A checkpoint with no optimizer state at all is a warm start. One that has some was meant to resume."""
    is_missing = not any(state.table or state.name in saved.optimizers for state in members)
    if is_missing and saved.optimizers and saved.has_optimizer_state:
        raise saved.refusal(
            f"it was saved without the optimizer of {members[0].name}; leave that optimizer out of this "
            "call to start it afresh, and pass it to save_checkpoint from now on"
        )


def _check_names(saved: Saved, members: Iterable[ParameterState]) -> None:
    """An option such as `amsgrad` changes the state too, and a plain folder names no kinds."""
    needed_by_form: dict[tuple[int, int], set[str] | None] = {}
    for state in members:
        found = {name for name in saved.states_of(state.name) if not name.startswith(IN_GROUP)}
        form = state.group_number, state.parameter.ndim
        if found and form not in needed_by_form:
            needed_by_form[form] = _names_after_a_step(state)
        if not found or (needed := needed_by_form[form]) is None:
            continue
        if lacking := sorted(needed - found):
            raise saved.refusal(
                f"it lacks {OPTIMIZER}{state.name}.{lacking[0]}, and so is another optimizer's; {_REMEDY}"
            )
        if state.name not in saved.optimizers and (unused := sorted(found - needed)):
            raise saved.refusal(
                f"it has {OPTIMIZER}{state.name}.{unused[0]}, which this optimizer lacks; {_REMEDY}"
            )


def _names_after_a_step(state: ParameterState) -> set[str] | None:
    """torch's optimizers make their state at the first step, so a twin takes one on a few values."""
    kind = type(state.optimizer)
    if not kind.__module__.startswith("torch.optim") or kind in (torch.optim.LBFGS, torch.optim.SparseAdam):
        return None
    values = torch.ones((2,) * state.parameter.ndim, device="cpu")
    values.grad = values.clone()
    on_cpu = {"params": [values], "lr": 0.1, "foreach": False, "fused": False, "capturable": False}
    options = {name: value for name, value in state.group.items() if name != "param_names"}
    twin = kind([options | on_cpu])
    twin.step()
    return {name for name, value in twin.state[values].items() if value is not None}


def _check_shared_count(saved: Saved, members: Sequence[ParameterState]) -> None:
    """One of stock sharders' kernels has one step count for all of its tables."""
    if not stock_kernel_of(members[0].optimizer) or "adam" not in members[0].kind:
        return
    keys = [state_key(state.name, state.table, "step") for state in members]
    if len({int(saved.read(key)) for key in keys if key in saved.own_key}) > 1:
        raise saved.refusal(
            f"Adam's step counts differ among {', '.join(str(state.table) for state in members)}, and stock "
            "sharders keep one for all of them; use Coshard's sharders"
        )
