"""A plan's sharded tables against the unsharded ones: outputs, and weights after a few steps."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coshard.placement.layout import Layout
from coshard.plan.model import Plan
from coshard.schedule.groups import even_runs
from coshard.workload.codecs import Formats
from coshard.workload.table import Table
from coshard_torch.adapter.dynamic import DynamicCollection
from coshard_torch.adapter.modules import ShardedCollection
from coshard_torch.adapter.renewed import forget_renewed_rows
from coshard_torch.adapter.unsharded import UnshardedTable
from coshard_torch.comm.group import Group
from coshard_torch.commands.clicks import GeneratedClicks
from coshard_torch.commands.model import EPS, Embeddings, shard, take_step, unfused_optimizers
from coshard_torch.commands.passes import micro_batches_of
from coshard_torch.state.sharded_tensors import from_state_value
from coshard_torch.state.spread import Spread

STEPS = 3
_LEARNING_RATE = 0.1
_BETAS = (0.9, 0.999)
_TOLERANCES = {"fp32": 1e-5, "fp16": 1e-2, "bf16": 5e-2, "int8": 5e-2, "fp8": 0.25, "mx4": 0.5}


@dataclass(frozen=True)
class Mismatch:
    """The largest errors in a table. Where values exceed 1, they are relative to the largest."""

    table: str
    outputs: float
    weights: float
    tolerance: float

    @property
    def passes(self) -> bool:
        return self.outputs <= self.tolerance and self.weights <= self.tolerance


class ReferenceOptimizer:
    """Dense and slow, to be plainly right. Adam moves only rows that were read, and a row-wise optimizer
    keeps an accumulator for each band of the layout.
    """

    def __init__(self, table: Table, layout: Layout, weight: Tensor) -> None:
        self._traits = table.optimizer_traits
        self._weight = weight
        self._strips = layout.strips(table.shape)
        self._first, self._second = torch.zeros(2, *table.shape)
        self._steps = 0

    @torch.no_grad()
    def step(self, rows_read: Tensor) -> None:
        self._steps += 1
        if (renewed := forget_renewed_rows(self._weight)) is not None:
            self._first[renewed] = 0
            self._second[renewed] = 0
        assert self._weight.grad is not None
        change = self._weight.grad[rows_read].float()
        self._weight.grad = None
        squares = change**2
        for strip in self._strips if self._traits.per_row else []:
            inside = (rows_read >= strip.rows.start) & (rows_read < strip.rows.stop)
            band = inside, slice(strip.columns.start, strip.columns.stop)
            squares[band] = squares[band].mean(dim=1, keepdim=True)
        if self._traits.timed_as == "adam":
            self._first[rows_read] = _BETAS[0] * self._first[rows_read] + (1 - _BETAS[0]) * change
            self._second[rows_read] = _BETAS[1] * self._second[rows_read] + (1 - _BETAS[1]) * squares
            first, second = (
                m[rows_read] / (1 - b**self._steps)
                for m, b in zip((self._first, self._second), _BETAS, strict=True)
            )
            change = first / (second.sqrt() + EPS)
        elif self._traits.timed_as != "sgd":
            self._second[rows_read] += squares
            change = change / (self._second[rows_read].sqrt() + EPS)
        self._weight[rows_read] -= _LEARNING_RATE * change


def compare(plan: Plan, group: Group, batch_size: int, seed: int = 0, **options: Any) -> list[Mismatch]:
    """Trains both on generated ids. Every rank holds the unsharded tables, and gets the same answer."""
    torch.manual_seed(seed)
    tables = list(plan.tables.values())
    reference = Embeddings(tables, torch.device("cpu"))
    unsharded = copy.deepcopy(reference)
    for collection in reference.children():
        if isinstance(collection, DynamicCollection):
            collection.is_reference = True
    dynamic = {each.described.name: each for each in reference.modules() if isinstance(each, UnshardedTable)}
    sharded = shard(unsharded, unsharded, plan, group, _LEARNING_RATE, **options)
    if plan.runner.is_stock:
        # Stock sharders draw new weights for tables that are on the CPU.
        sharded.load_state_dict(reference.state_dict())
    unfused = unfused_optimizers(sharded, plan.tables, _LEARNING_RATE)
    # In fp32 whatever the tables are, since the unsharded modules round more than the sharded ones.
    weights = reference.float().weights()
    optimizers = {t.name: ReferenceOptimizer(t, plan.layouts[t.name], weights[t.name]) for t in tables}
    clicks = GeneratedClicks(tables, seed)
    total = batch_size * group.size
    mine = even_runs(total, group.size)[group.rank]
    spans = [table.embedding_dim * len(table.pooling_factors) for table in reference.tables]
    errors = torch.zeros(len(tables), 2)
    # In a full bucket, which ids keep their rows depends on how a step's ids are divided.
    passes = 1 if dynamic else plan.workload.micro_batches
    for step in range(STEPS):
        everything = clicks.samples(step * total, total)
        expected = reference(reference.batch(everything, torch.device("cpu")).features)
        parts = micro_batches_of(clicks.samples(step * total + mine.start, len(mine)), passes)
        found = torch.cat([sharded(reference.batch(each, group.device).features) for each in parts])
        direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(seed + step)) / total
        own = slice(mine.start, mine.stop)
        (expected * direction).sum().backward()
        (found * direction[own].to(group.device) * group.size).sum().backward()
        take_step([*unfused, sharded.fused_optimizer])
        pairs = zip(
            found.detach().cpu().split(spans, dim=1), expected[own].detach().split(spans, dim=1), strict=True
        )
        errors[:, 0] = errors[:, 0].maximum(torch.tensor([_error(*pair) for pair in pairs]))
        ids = iter(everything.ids)
        for table in tables:
            read = torch.from_numpy(np.unique(np.concatenate([next(ids) for _ in table.pooling_factors])))
            optimizers[table.name].step(dynamic[table.name].find(read)[1] if table.dynamic else read)

    held = dict(_stored_weights(sharded, group))
    for number, table in enumerate(reference.tables):
        for index, tensor in held[table.name].local.items():
            rows, (columns,) = held[table.name].blocks[index].ranges
            wanted = weights[table.name].detach()[
                [row for run in rows for row in run], columns.start : columns.stop
            ]
            errors[number, 1] = max(float(errors[number, 1]), _error(tensor.cpu(), wanted))
    worst = group.all_reduce(errors.to(group.device), "max").tolist()
    on_the_way = max(_TOLERANCES[each.precision] for each in Formats.named(plan.exchange_dtype))
    return [
        Mismatch(table.name, outputs, trained, max(_TOLERANCES[table.data_type], on_the_way))
        for table, (outputs, trained) in zip(reference.tables, worst, strict=True)
    ]


def _stored_weights(model: Any, group: Group) -> Iterator[tuple[str, Spread]]:
    """Under our sharders every copy of every tile, and under stock ones what their state dict shows."""
    for collection in model.module.children():
        if isinstance(collection, ShardedCollection):
            table_store = collection.engine.table_store
            for number, table in enumerate(table_store.tables):
                table_store.open_for_reading(number)
                yield table.name, table_store.weights(number)
        else:
            for key, value in collection.state_dict().items():
                yield key.split(".")[-2], from_state_value(value, group)


def _error(found: Tensor, expected: Tensor) -> float:
    error = (found.float() - expected).abs().max() / expected.abs().max().clamp(min=1)
    return float(error.nan_to_num(nan=torch.inf))
