"""Trains a small model on the running job, with the stores and collectives that training would use."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coshard.placement.layout import ExchangeName, Layout, Region
from coshard.placement.mesh import Mesh, Replicate, Shard
from coshard.placement.ranges import indices_at
from coshard.workload.table import Table
from coshard_torch.comm.group import Group
from coshard_torch.primitives.backend import Backend
from coshard_torch.primitives.data import Batch
from coshard_torch.step.autograd import PendingOutput
from coshard_torch.step.context import BatchShape, Settings
from coshard_torch.step.engine import Engine, Setup
from coshard_torch.step.vectors import Training
from coshard_torch.tables.optimizer import OptimizerSpec
from coshard_torch.transport.choice import transport_for

_SHAPES = ((300, 128), (3, 32), (500, 128), (40, 16), (200, 7))
_BAGS = 16
_STEPS = 3
_OPTIMIZER = OptimizerSpec("adagrad", lr=0.01, eps=1e-3)
_TOLERANCE = 1e-5


def training_fault(group: Group, backend: Backend, exchange: ExchangeName) -> str | None:
    """How this rank's outputs differ from those of plain torch on the CPU. All ranks call it."""
    tables = [
        Table(name=f"t{n}", num_embeddings=rows, embedding_dim=width)
        for n, (rows, width) in enumerate(_SHAPES)
    ]
    setup = Setup(list(_layouts(group.size, exchange)), group.size, Settings(), backend)
    engine = Engine(tables, [_OPTIMIZER] * len(tables), setup, transport_for(group))
    random = np.random.default_rng(0)
    weights = [torch.from_numpy(random.uniform(-0.5, 0.5, shape)).float() for shape in _SHAPES]
    _fill(engine, weights)
    optimizer = torch.optim.Adagrad(
        [each.requires_grad_() for each in weights], _OPTIMIZER.lr, eps=_OPTIMIZER.eps
    )
    shape = BatchShape(tuple(range(len(tables))), (_BAGS,) * len(tables))
    faults = []
    for step in range(_STEPS):
        # Every rank draws the batches of all, so that it can train the whole model by itself.
        batches = [_batch(random) for _ in range(group.size)]
        expected = [_pooled(weights, batch) for batch in batches]
        own = batches[group.rank]
        counts = engine.send_counts(Batch(own.ids.to(group.device), own.lengths.to(group.device)), shape)
        output = PendingOutput(engine, counts.wait_for_counts().wait_for_ids(), Training(), {}).wait()
        error = float((output.detach().cpu() - expected[group.rank].detach()).abs().max())
        if not error <= _TOLERANCE:
            faults.append(f"the output of step {step + 1} is off by {error:.2g}")
        # Gradients of one sign cannot cancel, which would leave Adagrad's step to rounding.
        output.backward(torch.ones_like(output))
        optimizer.zero_grad()
        torch.stack(expected).sum().backward()
        optimizer.step()
    return next(iter(faults), None)


def _layouts(world_size: int, exchange: ExchangeName) -> Iterator[Layout]:
    everyone = Mesh(range(world_size))
    yield Layout((Region(everyone, (Shard(0),)),), exchange)
    yield Layout((Region(everyone, (Replicate(),)),))
    yield Layout((Region(Mesh(range(min(world_size, 2))), (Shard(1),)),), exchange)
    yield Layout((Region(Mesh([0])),))
    yield Layout((Region(Mesh([world_size - 1])),), exchange)


def _fill(engine: Engine, weights: list[Tensor]) -> None:
    for store in engine.table_store.stores:
        for (table, tile), stack, rows in store.shape.places():
            ids = indices_at(tile.rows, np.arange(tile.height))
            values = weights[table][ids, tile.columns.start : tile.columns.stop]
            store.matrices(stack)[0][rows.start : rows.stop].copy_(values)


def _batch(random: np.random.Generator) -> Batch:
    lengths = random.integers(6, size=(len(_SHAPES), _BAGS))
    ids = [random.integers(rows, size=own.sum()) for (rows, _), own in zip(_SHAPES, lengths, strict=True)]
    return Batch(torch.from_numpy(np.concatenate(ids)), torch.from_numpy(lengths.ravel()))


def _pooled(weights: list[Tensor], batch: Batch) -> Tensor:
    lengths = batch.lengths.view(len(weights), _BAGS)
    by_table = zip(
        weights, batch.ids.split(lengths.sum(1).tolist()), lengths.cumsum(1) - lengths, strict=True
    )
    return torch.cat(
        [F.embedding_bag(ids, matrix, starts, mode="sum") for matrix, ids, starts in by_table], 1
    )
