"""Gives fresh optimizer state to the rows of an unsharded dynamic table that have changed hands.

A module is not told which optimizer trains it. So the rows are noted, and any optimizer that is about to
step that weight resets them. The hooks for this are added when the first row is noted.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

# By weight, whether each row has changed hands since its optimizer's last step.
_renewed = WeakIdKeyDictionary()


def note_renewed_rows(weight: Tensor, rows: Tensor) -> None:
    _add_hooks()
    if weight not in _renewed:
        _renewed[weight] = torch.zeros(len(weight), dtype=torch.bool, device=rows.device)
    _renewed[weight][rows] = True
    if weight.grad is not None:
        weight.grad[rows] = 0


def forget_renewed_rows(weight: Tensor) -> Tensor | None:
    """Gives a flag for each row, if any was noted."""
    renewed: Tensor | None = _renewed.pop(weight, None)
    return renewed


@torch.no_grad()
def reset_renewed_rows(optimizer: Any, *_: object) -> None:
    for group, weight in _noted_in(optimizer):
        for name, state in optimizer.state.get(weight, {}).items():
            if isinstance(state, Tensor) and state.shape[:1] == weight.shape[:1]:
                first = group.get("initial_accumulator_value", 0) if name == "sum" else 0
                state[_renewed[weight].to(state.device)] = first


def _forget_after_step(optimizer: Any, *_: object) -> None:
    """Not before, since the optimizer may only wrap the one that has the state."""
    for _group, weight in _noted_in(optimizer):
        forget_renewed_rows(weight)


def _noted_in(optimizer: Any) -> list[tuple[dict[str, Any], Tensor]]:
    groups = optimizer.param_groups if _renewed else ()
    return [(group, weight) for group in groups for weight in group["params"] if weight in _renewed]


@cache
def _add_hooks() -> None:
    register_optimizer_step_pre_hook(reset_renewed_rows)
    register_optimizer_step_post_hook(_forget_after_step)
