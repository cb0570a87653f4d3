"""Finds the state of every optimizer of a model, however many there are and however they are wrapped."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrec.optim import CombinedOptimizer, KeyedOptimizer
from torchrec.optim.fused import FusedOptimizer

from coshard.errors import InputError
from coshard_torch.checkpoint.keys import table_name
from coshard_torch.upstream.torch import optimizers_in_backward

# Schedulers keep these in an optimizer's groups. Like the learning rate, they are the script's to set.
_SCHEDULERS_OWN = {"params", "param_names", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"}


@dataclass(frozen=True)
class ParameterState:
    """`name` is the parameter's, with "#2" added for the second optimizer that keeps state for it, and so
    on.
    """

    name: str
    parameter: Tensor
    optimizer: Any

    @property
    def live(self) -> dict[str, Any]:
        return dict(self.optimizer.state.get(self.parameter, {}))

    @property
    def group(self) -> dict[str, Any]:
        groups = (g for g in self.optimizer.param_groups if any(p is self.parameter for p in g["params"]))
        return next(groups, {})

    def state_in_group(self) -> list[str]:
        """Some optimizers count in their groups: whatever is there, and is no argument of theirs, is state.

        It is saved with the group's first parameter.
        """
        firsts = [
            group
            for group in self.optimizer.param_groups
            if group["params"] and group["params"][0] is self.parameter
        ]
        if (
            not firsts
            or isinstance(self.optimizer, KeyedOptimizer)
            or type(self.optimizer).__module__.startswith("torch.")
        ):
            return []
        kinds = (kind for kind in type(self.optimizer).__mro__ if kind is not object)
        arguments = {name for kind in kinds for name in inspect.signature(kind.__init__).parameters}  # type: ignore[misc]
        return sorted(set(firsts[0]) - arguments - _SCHEDULERS_OWN - {"lr"})

    def is_adam(self) -> bool:
        return isinstance(self.optimizer, torch.optim.Adam | torch.optim.SparseAdam)


def listed(optimizers: Any) -> list[Any]:
    """One optimizer, or any nesting of lists and dicts of them, as a flat list."""
    if hasattr(optimizers, "param_groups"):
        return [optimizers]
    if isinstance(optimizers, Iterable) and not isinstance(optimizers, str):
        members = optimizers.values() if isinstance(optimizers, Mapping) else optimizers
        return [found for each in members for found in listed(each)]
    if optimizers is None:
        return []
    raise InputError(f"a {type(optimizers).__name__} is no optimizer; put its state into extra=")


def parameter_states(model: nn.Module, optimizers: list[Any]) -> list[ParameterState]:
    """Those of the model's fused optimizer, of optimizers applied in backward, and of `optimizers`."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    fused = [model.fused_optimizer] if hasattr(model, "fused_optimizer") else []
    in_backward = [
        each
        for parameter, name in names.items()
        for each in optimizers_in_backward(parameter)
        if not (fused and (table_name(name) or isinstance(each, FusedOptimizer)))
    ]
    found, seen, uses = [], set(), Counter[str]()
    for optimizer in (*fused, *in_backward, *optimizers):
        for state in _states_of(optimizer, "", names):
            identity = id(state.optimizer.state), id(state.parameter)
            is_fused_elsewhere = fused and table_name(state.name) and optimizers_in_backward(state.parameter)
            if identity in seen or is_fused_elsewhere or (uses[state.name] and table_name(state.name)):
                continue
            seen.add(identity)
            uses[state.name] += 1
            suffix = f"#{uses[state.name]}" if uses[state.name] > 1 else ""
            found.append(ParameterState(state.name + suffix, state.parameter, state.optimizer))
    return found


def tell_of_loading(optimizers: Iterable[Any]) -> None:
    """TorchRec's warm-up, for one, sets its learning rate from the state that was loaded."""
    for optimizer in optimizers:
        tell_of_loading(_inside(optimizer))
        if isinstance(optimizer, KeyedOptimizer):
            optimizer.post_load_state_dict()


def _inside(optimizer: Any) -> list[Any]:
    """The optimizers that this one wraps, under whatever attribute."""
    if isinstance(optimizer, CombinedOptimizer):
        return [child for _, child in optimizer.optimizers]
    values = (value if isinstance(value, list | tuple) else [value] for value in vars(optimizer).values())
    return [
        each for group in values for each in group if isinstance(each, Optimizer) and each is not optimizer
    ]


def _states_of(optimizer: Any, prefix: str, names: Mapping[Any, str]) -> Iterator[ParameterState]:
    if isinstance(optimizer, CombinedOptimizer):
        for path, child in optimizer.optimizers:
            yield from _states_of(child, f"{prefix}{path}." if path else prefix, names)
        return
    is_keyed = isinstance(optimizer, KeyedOptimizer)
    if is_keyed:
        names = {parameter: f"{prefix}{key}".removesuffix(".") for key, parameter in optimizer.params.items()}
    wrapped = [state for each in _inside(optimizer) for state in _states_of(each, prefix, names)]
    yield from wrapped
    # TorchRec's wrappers show the state of what they wrap. Any other wrapper's state is its own.
    shown = {id(state.parameter) for state in wrapped} if is_keyed else set()
    own = (
        names
        if is_keyed
        else [parameter for group in optimizer.param_groups for parameter in group["params"]]
    )
    for parameter in own if hasattr(optimizer, "state") else ():
        if id(parameter) not in shown:
            yield ParameterState(names.get(parameter, "outside_the_model"), parameter, optimizer)
