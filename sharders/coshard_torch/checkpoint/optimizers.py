"""Finds the state of every optimizer of a model, however many there are and however they are wrapped."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer
from torchrec.optim import CombinedOptimizer, KeyedOptimizer
from torchrec.optim.fused import FusedOptimizer

from coshard.errors import InputError
from coshard_torch.adapter.live_state import OfOwnTables
from coshard_torch.adapter.optimizer import TablesOptimizer
from coshard_torch.checkpoint.keys import MODEL
from coshard_torch.checkpoint.model_parts import LiveTable, fused_optimizers, parameter_names
from coshard_torch.upstream.torch import optimizers_in_backward
from coshard_torch.upstream.torchrec import stock_first_rates, stock_kernel_of, stock_shards_of

# Schedulers keep these in an optimizer's groups.
_SCHEDULERS_OWN = {"params", "param_names", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"}
_OUTSIDE = "outside_the_model"


@dataclass(frozen=True)
class ParameterState:
    """One optimizer's state for one parameter. A second optimizer's has "#2" added to its `name`, and so on.

    `grouping` is the optimizer whose group `group_number` has the parameter's learning rate. That is
    `optimizer`, or a wrapper that hands its rates down. `table` is the parameter's name as a table, and
    `own_optimizer` the one that a fused table's weight carries. `dense_shards` is the table, if it is sharded
    and not fused.
    """

    name: str
    parameter: Tensor
    optimizer: Any
    grouping: Any
    group_number: int = -1
    table: str | None = None
    declared_lr: float | None = None
    own_optimizer: Any = None
    dense_shards: Any = None

    @property
    def live(self) -> dict[str, Any]:
        return dict(_of_all_tables(self.optimizer.state).get(self.parameter, {}))

    @property
    def group(self) -> dict[str, Any]:
        return self.grouping.param_groups[self.group_number] if self.group_number >= 0 else {}

    @property
    def is_fused(self) -> bool:
        return isinstance(self.optimizer, FusedOptimizer)

    @property
    def is_outside_model(self) -> bool:
        return self.name.partition("#")[0] == _OUTSIDE

    @property
    def is_adam(self) -> bool:
        return isinstance(self.optimizer, torch.optim.Adam | torch.optim.SparseAdam)

    @property
    def kind(self) -> str:
        """For a table, it is the same under every sharder."""
        if isinstance(self.optimizer, TablesOptimizer):
            name: str = self.optimizer.specs[self.parameter].name
        elif kernel := stock_kernel_of(self.optimizer):
            name = kernel.optimizer.name
        elif self.table and self.is_adam:
            name = "adam"
        elif isinstance(self.grouping, KeyedOptimizer):
            # What it wraps has records of its own, and depends on the plan.
            name = type(self.grouping).__name__
        else:
            name = "+".join(type(each).__name__ for each in nested([self.grouping]))
        return name.lower().replace("_", "").removeprefix("exact") if self.table else name

    def group_state(self) -> dict[str, dict[str, Any]]:
        """Some optimizers count in their groups: whatever is there, and is no argument of theirs, is state.

        It is saved with the group's first parameter. This gives the group, by the name of each such state.
        """
        if isinstance(self.optimizer, KeyedOptimizer) or type(self.optimizer).__module__.startswith("torch."):
            return {}
        kinds = (kind for kind in type(self.optimizer).__mro__ if kind is not object)
        arguments = {name for kind in kinds for name in inspect.signature(kind.__init__).parameters}  # type: ignore[misc]
        for group in self.optimizer.param_groups:
            if group["params"] and group["params"][0] is self.parameter:
                return dict.fromkeys(sorted(set(group) - arguments - _SCHEDULERS_OWN - {"lr"}), group)
        return {}


def listed(optimizers: Any) -> list[Any]:
    """One optimizer, or any nesting of lists and dicts of them, as a flat list."""
    if hasattr(optimizers, "param_groups"):
        return [optimizers]
    if isinstance(optimizers, Iterable) and not isinstance(optimizers, str):
        members = optimizers.values() if isinstance(optimizers, Mapping) else optimizers
        return [found for each in members for found in listed(each)]
    if optimizers is None:
        return []
    raise InputError(f"a {type(optimizers).__name__} is no optimizer; pass it in stateful=")


def nested(optimizers: Iterable[Any]) -> Iterator[Any]:
    """Each optimizer, after all that it wraps."""
    for optimizer in optimizers:
        yield from nested(_inside(optimizer))
        yield optimizer


def parameter_states(
    model: nn.Module, tables: Mapping[str, LiveTable], optimizers: list[Any]
) -> list[ParameterState]:
    """Those of the model's fused optimizers, of optimizers applied in backward, and of `optimizers`."""
    names = parameter_names(model)
    by_name = {name: parameter for parameter, name in names.items()}
    in_backward = [each for parameter in names for each in optimizers_in_backward(parameter)]
    others = [*(each for each in in_backward if not isinstance(each, FusedOptimizer)), *optimizers]
    stock_rates: dict[Any, float] = {}
    for collection in dict.fromkeys(table.collection for table in tables.values()):
        stock_rates |= stock_first_rates(collection)
    found = []
    seen = set()
    uses = Counter[str]()
    for path, optimizer in (*fused_optimizers(model), *(("", each) for each in others)):
        for state in _states_of(optimizer, f"{path}.".removeprefix("."), names):
            # A script's own keys may name a table otherwise than the model does.
            name = names[state.parameter] if MODEL + names.get(state.parameter, "") in tables else state.name
            table = tables.get(MODEL + name)
            identity = id(state.optimizer.state), id(state.parameter)
            if identity in seen or _is_fused_elsewhere(state) or (table and uses[name]):
                continue
            seen.add(identity)
            uses[name] += 1
            found.append(
                replace(
                    state,
                    name=f"{name}#{uses[name]}" if uses[name] > 1 else name,
                    table=table.name if table else None,
                    declared_lr=stock_rates.get(state.optimizer, _declared_lr(state)),
                    dense_shards=stock_shards_of(table.collection, table.name)
                    if table and not state.is_fused
                    else None,
                    own_optimizer=_carried_by(by_name.get(name)),
                )
            )
    return found


def _of_all_tables(entries: Mapping[Any, Any]) -> Mapping[Any, Any]:
    return entries.data if isinstance(entries, OfOwnTables) else entries


def _carried_by(weight: Tensor | None) -> Any:
    """Under stock sharders, a rank that has no shard of the table is given an optimizer without groups."""
    applied = optimizers_in_backward(weight) if weight is not None else []
    return next((each for each in applied if isinstance(each, FusedOptimizer) and each.param_groups), None)


def _is_fused_elsewhere(state: ParameterState) -> bool:
    """A script may give its own optimizer all parameters, though the fused ones never get a gradient."""
    applied = optimizers_in_backward(state.parameter)
    return not state.is_fused and any(isinstance(each, FusedOptimizer) for each in applied)


def _declared_lr(state: ParameterState) -> float | None:
    if isinstance(state.optimizer, TablesOptimizer):
        spec = state.optimizer.specs.get(state.parameter)
        return spec.lr if spec else None
    default = getattr(state.grouping, "defaults", {}).get("lr")
    return None if default is None else float(default)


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
        names = {
            parameter: f"{prefix}{key}".removesuffix(".")
            for key, parameter in _of_all_tables(optimizer.params).items()
        }
    grouped = [
        (number, each) for number, group in enumerate(optimizer.param_groups) for each in group["params"]
    ]
    group_of = {id(parameter): number for number, parameter in grouped}
    wrapped = [state for each in _inside(optimizer) for state in _states_of(each, prefix, names)]
    for state in wrapped:
        # TorchRec's wrappers show the groups and the state of what they wrap. Any other's are its own.
        if is_keyed or id(state.parameter) not in group_of:
            yield state
        else:
            yield replace(state, grouping=optimizer, group_number=group_of[id(state.parameter)])
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        # It lists every rank's parameters, and has no state but that of this rank's share.
        return
    shown = {id(state.parameter) for state in wrapped} if is_keyed else set()
    own = names if is_keyed else [parameter for _, parameter in grouped]
    for parameter in own if hasattr(optimizer, "state") else ():
        if id(parameter) not in shown:
            yield ParameterState(
                name=names.get(parameter, _OUTSIDE),
                parameter=parameter,
                optimizer=optimizer,
                grouping=optimizer,
                group_number=group_of.get(id(parameter), -1),
            )
