"""The tables' optimizers: the one that `fused_optimizer` shows, and the one that each weight carries."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torchrec.optim.fused import EmptyFusedOptimizer, FusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, OptimizerWrapper

from coshard.errors import InputError
from coshard_torch.adapter.live_state import GroupParameters, LiveTensor, OfOwnTables, live_states
from coshard_torch.adapter.state_dicts import StateDicts
from coshard_torch.tables.progress import Progress
from coshard_torch.upstream.torchrec import wrapped_by


class _InBackward(FusedOptimizer):
    """Tables are updated during backward, so this only carries learning rates and state.

    `numbers` has the table that each parameter stands for.
    """

    def __init__(
        self,
        state_dicts: StateDicts,
        params: Mapping[str, Tensor],
        numbers: Mapping[Tensor, int],
        groups: list[Any],
    ) -> None:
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
        """The update was made during backward."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        """No gradient is kept."""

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


class TablesOptimizer(_InBackward):
    """There is a parameter group for each distinct optimizer. Its `lr` is read at every update."""

    def __init__(self, state_dicts: StateDicts, prefix: str) -> None:
        store = state_dicts.table_store
        params: dict[str, Tensor] = {}
        numbers: dict[Tensor, int] = {}
        for number, (table, spec) in enumerate(zip(store.tables, store.optimizers, strict=True)):
            if not spec.external:
                weights = params[f"{prefix}.{table.name}.weight"] = LiveTensor.of(state_dicts, number, kind=0)
                numbers[weights] = number
                store.progress.groups[spec]["params"].append(weights)
        groups = [group for group in store.progress.groups.values() if group["params"]]
        super().__init__(state_dicts, params, numbers, groups)


def _renew_copies(optimizer: Any) -> None:
    """From the innermost wrapper outwards, since each has copied what the one within it had."""
    if isinstance(optimizer, CombinedOptimizer):
        for _, member in optimizer.optimizers:
            _renew_copies(member)
    elif isinstance(optimizer, OptimizerWrapper):
        _renew_copies(inner := wrapped_by(optimizer))
        optimizer.params.update(inner.params)
        optimizer.state.update(inner.state)


class OwnOptimizer(_InBackward):
    """Of one table. As in TorchRec its key is empty, so a `CombinedOptimizer` can give it the weight's."""

    def __init__(self, state_dicts: StateDicts, number: int, weight: Tensor) -> None:
        self._group = _OwnGroup(state_dicts.table_store.progress, number, weight)
        self._number = number
        super().__init__(state_dicts, {"": weight}, {weight: number}, [self._group])

    @property
    def has_own_rate(self) -> bool:
        return self._group.has_own_rate

    @property
    def rate_in_use(self) -> float:
        return self._progress.rate_of(self._number)

    def step(self, closure: Any = None) -> None:
        """As under stock sharders, this puts its rate back in use."""
        if self.has_own_rate:
            self._progress.give_own_rate(self._number, self._group["lr"])

    def zero_grad(self, set_to_none: bool = False) -> None:
        self.step()

    def yield_to_shared_rate(self, forgets_own: bool) -> None:
        self._progress.end_own_rate(self._number)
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
