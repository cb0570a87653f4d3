"""The tables' optimizers: the one that `fused_optimizer` shows, and the one that each weight carries."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torchrec.optim.fused import EmptyFusedOptimizer, FusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, OptimizerWrapper

from coshard.errors import InputError
from coshard_torch.adapter.live_state import GroupParameters, LiveTensor, OfOwnTables, live_states
from coshard_torch.adapter.state_dicts import StateDicts
from coshard_torch.adapter.stepping import Stepping
from coshard_torch.tables.progress import Progress
from coshard_torch.upstream.torch import optimizers_in_backward
from coshard_torch.upstream.torchrec import wrapped_by


class WeightWithGradient(nn.Parameter):
    """Under `update="step"`. torch would want a real `.grad` to have the shape of this rank's tiles."""

    @property
    def grad(self) -> Tensor | None:
        own = self._own_optimizer()
        return own.stepping.gradient_of(own.number) if own and own.stepping else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if (own := self._own_optimizer()) and own.stepping:
            own.stepping.set_gradient(own.number, value)

    def _own_optimizer(self) -> OwnOptimizer | None:
        """A copy of the weight has none."""
        return next((each for each in optimizers_in_backward(self) if isinstance(each, OwnOptimizer)), None)


class _TableWithGradient(LiveTensor):
    """The same, for a table as `fused_optimizer` lists it."""

    stepping: Stepping

    @property
    def grad(self) -> Tensor | None:
        return self.stepping.gradient_of(self._table)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.stepping.set_gradient(self._table, value)


class _OfTables(FusedOptimizer):
    """Without `stepping`, tables are updated during backward, and this only carries rates and state.

    `numbers` has the table that each parameter stands for.
    """

    def __init__(
        self,
        state_dicts: StateDicts,
        params: Mapping[str, Tensor],
        numbers: Mapping[Tensor, int],
        groups: list[Any],
        stepping: Stepping | None,
    ) -> None:
        self.stepping = stepping
        store = state_dicts.table_store
        self._progress = store.progress
        self._numbers = list(numbers.values())
        self.specs = {parameter: store.optimizers[number] for parameter, number in numbers.items()}
        state = {parameter: live_states(state_dicts, number) for parameter, number in numbers.items()}
        super().__init__(params, state, groups)
        self.params = OfOwnTables(params, {key: numbers[each] for key, each in params.items()}, state_dicts)
        self.state = OfOwnTables(state, numbers, state_dicts)
        for group in groups:
            members = GroupParameters(self.state.is_own)
            members += group["params"]
            group["params"] = members

    def step(self, closure: Any = None) -> None:
        if self.stepping and closure:
            raise InputError('under update="step", the tables\' optimizer takes no closure; call it yourself')
        if self.stepping:
            self.stepping.step(self._numbers)

    def zero_grad(self, set_to_none: bool = False) -> None:
        if self.stepping:
            self.stepping.zero_grad(self._numbers)

    def set_optimizer_step(self, step: int) -> None:
        self._progress.steps[self._numbers] = step

    def update_hyper_parameters(self, params_dict: dict[str, Any]) -> None:
        if unknown := sorted(set(params_dict) - {"lr"}):
            raise InputError(f"only lr can change during training, not {', '.join(unknown)}")
        for group in self.param_groups:
            group.update(params_dict)

    def tell_wrappers(self) -> None:
        """After a reshard, they are given the tables that have come to this rank."""
        for wrapper in list(self.params.wrappers):
            _renew_copies(wrapper)


class TablesOptimizer(_OfTables):
    """There is a parameter group for each distinct optimizer. Its `lr` is read at every update."""

    def __init__(self, state_dicts: StateDicts, prefix: str, stepping: Stepping | None) -> None:
        store = state_dicts.table_store
        params: dict[str, Tensor] = {}
        numbers: dict[Tensor, int] = {}
        for number, (table, spec) in enumerate(zip(store.tables, store.optimizers, strict=True)):
            if not spec.external:
                weights = _listed_table(state_dicts, number, stepping)
                params[f"{prefix}.{table.name}.weight"] = weights
                numbers[weights] = number
                store.progress.groups[spec]["params"].append(weights)
        groups = [group for group in store.progress.groups.values() if group["params"]]
        super().__init__(state_dicts, params, numbers, groups, stepping)


def _renew_copies(optimizer: Any) -> None:
    """From the innermost wrapper outwards, since each has copied what the one within it had."""
    if isinstance(optimizer, CombinedOptimizer):
        for _, member in optimizer.optimizers:
            _renew_copies(member)
    elif isinstance(optimizer, OptimizerWrapper):
        _renew_copies(inner := wrapped_by(optimizer))
        optimizer.params.update(inner.params)
        optimizer.state.update(inner.state)


def _listed_table(state_dicts: StateDicts, number: int, stepping: Stepping | None) -> LiveTensor:
    if stepping is None:
        return LiveTensor.of(state_dicts, number, kind=0)
    table = _TableWithGradient.of(state_dicts, number, kind=0)
    table.stepping = stepping
    return table


class OwnOptimizer(_OfTables):
    """Of one table. As in TorchRec its key is empty, so a `CombinedOptimizer` can give it the weight's."""

    def __init__(
        self, state_dicts: StateDicts, number: int, weight: Tensor, stepping: Stepping | None
    ) -> None:
        self._group = _OwnGroup(state_dicts.table_store.progress, number, weight)
        self.number = number
        super().__init__(state_dicts, {"": weight}, {weight: number}, [self._group], stepping)

    @property
    def has_own_rate(self) -> bool:
        return self._group.has_own_rate

    @property
    def rate_in_use(self) -> float:
        return self._progress.rate_of(self.number)

    def step(self, closure: Any = None) -> None:
        self._use_own_rate()
        super().step(closure)

    def zero_grad(self, set_to_none: bool = False) -> None:
        self._use_own_rate()
        super().zero_grad(set_to_none)

    def _use_own_rate(self) -> None:
        """As under stock sharders, either call puts its rate back in use."""
        if self.has_own_rate:
            self._progress.give_own_rate(self.number, self._group["lr"])

    def yield_to_shared_rate(self, forgets_own: bool) -> None:
        self._progress.end_own_rate(self.number)
        if forgets_own:
            self._group.has_own_rate = False

    def __reduce__(self) -> Any:
        """A pickled weight is only values, and must not take the whole collection with it."""
        return EmptyFusedOptimizer, ()


class _OwnGroup(UserDict[str, Any]):
    """It shows the rate that the table shares with others, until it is given one."""

    def __init__(self, progress: Progress, number: int, weight: Tensor) -> None:
        super().__init__()
        self.data = {"params": [weight], "lr": None}
        self.has_own_rate = False
        self._progress = progress
        self._number = number

    def __getitem__(self, key: str) -> Any:
        if key == "lr" and not self.has_own_rate:
            return self._progress.rate_of(self._number)
        return self.data[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.data[key] = value
        if key == "lr":
            self.has_own_rate = True
            self._progress.give_own_rate(self._number, value)

    def __repr__(self) -> str:
        return repr(dict(self))
