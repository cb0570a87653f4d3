"""What a table's `init_fn` draws from, if it draws each value by itself."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from coshard.errors import InputError

SIMPLE_INIT_FUNCTIONS = (
    "torch.nn.init's uniform_, normal_, trunc_normal_ or constant_, "
    "with functools.partial for their arguments"
)
_NORMAL_INTERVALS = 4096
# The outermost quantiles of a normal distribution are infinite, so these stand for them.
_TAIL = 1 / (8 * _NORMAL_INTERVALS)


class Uniform(NamedTuple):
    low: float
    high: float


class Normal(NamedTuple):
    mean: float
    std: float
    low: float = -math.inf
    high: float = math.inf


class Constant(NamedTuple):
    value: float


def distribution_of(config: Any) -> Uniform | Normal | Constant | None:
    """TorchRec turns `weight_init_min` and `weight_init_max` into a partial `uniform_`."""
    given = partial(config.init_fn)
    make: dict[object, Callable[..., Uniform | Normal | Constant]] = {
        nn.init.uniform_: lambda a, b, **_: Uniform(a, b),
        nn.init.normal_: lambda mean, std, **_: Normal(mean, std),
        nn.init.trunc_normal_: lambda mean, std, a, b, **_: Normal(mean, std, a, b),
        nn.init.constant_: lambda val, **_: Constant(val),
        nn.init.zeros_: lambda **_: Constant(0.0),
        nn.init.ones_: lambda **_: Constant(1.0),
    }
    if given.func not in list(make) or given.args or given.keywords.get("generator"):
        return None
    call = inspect.signature(given.func).bind(None, **given.keywords)
    call.apply_defaults()
    return make[given.func](**call.arguments)


def quantiles_of(config: Any) -> tuple[float, ...]:
    """For a dynamic table, whose rows are drawn one by one as their ids come."""
    match distribution_of(config):
        case Uniform(low, high):
            return low, high
        case Constant(value) | Normal(value, 0):
            return value, value
        case Normal(mean, std, low, high):
            normal = NormalDist(mean, std)
            first = normal.cdf(low)
            fractions = np.linspace(0, 1, _NORMAL_INTERVALS + 1).clip(_TAIL, 1 - _TAIL)
            shares = (first + fractions * (normal.cdf(high) - first)).clip(1e-16, 1 - 1e-16)
            return tuple(min(max(normal.inv_cdf(share), low), high) for share in shares.tolist())
    raise InputError(
        f"table {config.name!r} is dynamic, so each row is drawn alone when its id comes, which its init_fn "
        f"cannot do; use {SIMPLE_INIT_FUNCTIONS}"
    )
