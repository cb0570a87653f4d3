"""A sharded table's first weights, which are the same under every plan."""

from __future__ import annotations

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
from coshard_torch.adapter.distributions import (
    SIMPLE_INIT_FUNCTIONS,
    Constant,
    Normal,
    Uniform,
    distribution_of,
)
from coshard_torch.adapter.state_dicts import StateDicts
from coshard_torch.comm.agreement import together
from coshard_torch.comm.devices import available_host_memory
from coshard_torch.state.mover import Mover
from coshard_torch.state.spread import Spread
from coshard_torch.tables.initial import fill_normal, fill_uniform
from coshard_torch.tables.table_store import TableStore


def initialize(
    state_dicts: StateDicts, configs: Sequence[Any], modules: Sequence[Any], path: str, seed: int
) -> None:
    """Keeps weights that exist, and draws those on `meta`. All ranks call it."""
    store = state_dicts.table_store
    everyone = range(store.transport.group.size)
    existing = [number for number, module in enumerate(modules) if not module.weight.is_meta]
    for number, (config, module) in enumerate(zip(configs, modules, strict=True)):
        if module.weight.is_meta:
            draw(store, number, config, path, seed)
            continue
        values = {0: module.weight.detach()}
        if number in store.dynamic:
            values |= {kind: module.id_map.get_buffer(name) for name, kind in store.map_kinds(number).items()}
            store.progress.clocks[number] = module.clock
        pairs = [(Spread.whole(each, everyone), store.tensors[number][kind]) for kind, each in values.items()]
        Mover(store.transport).move(pairs)
    # Each rank built its own unsharded model, and copies have to start alike.
    state_dicts.copies.equalise(existing)


@torch.no_grad()
def draw(store: TableStore, table: int, config: Any, path: str, seed: int) -> None:
    """Gives a table what its `init_fn` would give it unsharded. `path` is its collection's.

    A dynamic table is emptied, and its rows are drawn as their ids come.
    """
    weights = store.weights(table)
    group = store.transport.group
    name = f"{path}.{config.name}".removeprefix(".")
    store.open_for_writing(table)
    if table in store.dynamic:
        store.progress.clocks[table] = 0
        for kind in (0, *store.map_kinds(table).values()):
            for tensor in store.tensors[table][kind].local.values():
                tensor.zero_()
        return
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


def _fill_by_position(config: Any) -> Callable[..., object] | None:
    match distribution_of(config):
        case Uniform() as uniform:
            return partial(fill_uniform, **uniform._asdict())
        case Normal() as normal:
            return partial(fill_normal, **normal._asdict())
        case Constant(value):
            return lambda tensor, *_: tensor.fill_(value)
    return None


def _drawn_whole(config: Any, dtype: torch.dtype, name: str, seed: int) -> Tensor:
    shape = config.num_embeddings, config.embedding_dim
    size = shape[0] * shape[1] * dtype.itemsize
    # The function may well make a second tensor of that size.
    if 2 * size > (available := available_host_memory()):
        raise InputError(
            f"table {config.name!r}: its init_fn must be given the whole table of {format_bytes(size)}, "
            f"which is over half of the {format_bytes(available)} that rank 0's host has free; use "
            f"{SIMPLE_INIT_FUNCTIONS}, and write any special rows into the state dict"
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
