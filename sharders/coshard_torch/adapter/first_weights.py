"""A sharded table's first weights, which are the same under every plan."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from coshard.errors import InputError
from coshard.files.quantities import format_bytes
from coshard.schedule.transfers import Block
from coshard_torch.adapter.state_dicts import StateDicts
from coshard_torch.comm.agreement import together
from coshard_torch.comm.devices import available_host_memory
from coshard_torch.state.mover import Mover
from coshard_torch.state.spread import Spread
from coshard_torch.tables.initial import fill_normal, fill_uniform
from coshard_torch.tables.table_store import TableStore

# These draw each value by itself, so they can be drawn by position.
_BY_POSITION = (
    nn.init.uniform_,
    nn.init.normal_,
    nn.init.trunc_normal_,
    nn.init.constant_,
    nn.init.zeros_,
    nn.init.ones_,
)


def initialize(
    state_dicts: StateDicts, configs: Sequence[Any], weights: Sequence[Tensor], path: str, seed: int
) -> None:
    """Keeps weights that exist, and draws those on `meta`. All ranks call it."""
    store = state_dicts.table_store
    everyone = range(store.transport.group.size)
    for number, (config, weight) in enumerate(zip(configs, weights, strict=True)):
        if weight.is_meta:
            draw(store, number, config, path, seed)
        else:
            Mover(store.transport).move([(Spread.whole(weight.detach(), everyone), store.weights(number))])
    # Each rank built its own unsharded model, and copies have to start alike.
    state_dicts.copies.equalise(number for number, weight in enumerate(weights) if not weight.is_meta)


@torch.no_grad()
def draw(store: TableStore, table: int, config: Any, path: str, seed: int) -> None:
    """Gives a table what its `init_fn` would give it unsharded. `path` is its collection's."""
    weights = store.weights(table)
    group = store.transport.group
    name = f"{path}.{config.name}".removeprefix(".")
    store.open_for_writing(table)
    if fill := _fill_by_position(config):
        for index, tensor in weights.local.items():
            rows, (columns,) = weights.blocks[index].ranges
            fill(tensor, rows, columns, name, seed)
        return
    # One rank draws every such table, because a function may use generators that torch does not know.
    whole = together(
        group, lambda: {} if group.rank else {0: _drawn_whole(config, weights.dtype, name, seed)}
    )
    everything = Block(([range(config.num_embeddings)], [range(config.embedding_dim)]), (0,))
    Mover(store.transport).move([(replace(weights, blocks=[everything], local=whole), weights)])


def _fill_by_position(config: Any) -> Callable[..., None] | None:
    """TorchRec turns `weight_init_min` and `weight_init_max` into a partial `uniform_`."""
    given = partial(config.init_fn)
    if given.func not in _BY_POSITION or given.args or given.keywords.get("generator"):
        return None
    call = inspect.signature(given.func).bind(None, **given.keywords)
    call.apply_defaults()
    arguments = call.arguments
    if given.func is nn.init.uniform_:
        return partial(fill_uniform, low=arguments["a"], high=arguments["b"])
    if given.func is nn.init.normal_:
        return partial(fill_normal, mean=arguments["mean"], std=arguments["std"])
    if given.func is nn.init.trunc_normal_:
        bounds = {"low": arguments["a"], "high": arguments["b"]}
        return partial(fill_normal, mean=arguments["mean"], std=arguments["std"], **bounds)
    return lambda tensor, *_: given(tensor)


def _drawn_whole(config: Any, dtype: torch.dtype, name: str, seed: int) -> Tensor:
    shape = config.num_embeddings, config.embedding_dim
    size = shape[0] * shape[1] * dtype.itemsize
    # The function may well make a second tensor of that size.
    if 2 * size > (available := available_host_memory()):
        raise InputError(
            f"table {config.name!r}: its init_fn must be given the whole table of {format_bytes(size)}, "
            f"which is over half of the {format_bytes(available)} that rank 0's host has free; use "
            "torch.nn.init's uniform_, normal_, trunc_normal_ or constant_, with functools.partial for "
            "their arguments, and write any special rows into the state dict"
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
        # An unsharded table has these values when its function is called.
        weight = nn.Parameter(torch.randn(shape, dtype=dtype, device="cpu"))
        try:
            config.init_fn(weight)
        except Exception as error:  # Whatever it was, the other ranks must not be left waiting.
            raise InputError(f"table {config.name!r}: its init_fn failed with {error!r}; mend it") from error
    return weight.detach()
