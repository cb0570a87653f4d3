"""Fixed cases for trials on a real device: small ones that reach every path, and a large one to time."""

from collections.abc import Sequence
from typing import Any

import torch

from coshard.placement.buckets import BUCKET_ROWS
from coshard.placement.layout import ExchangeName, Layout, Region
from coshard.placement.mesh import Mesh, Shard
from coshard.workload.dynamic import Dynamic, DynamicUse
from coshard.workload.table import Table
from coshard_torch.diagnostics.trial import Case
from coshard_torch.primitives.data import Batch
from coshard_torch.primitives.hashing import mix
from coshard_torch.step.context import BatchShape
from coshard_torch.tables.optimizer import OptimizerSpec

_WHOLE = (Region(Mesh([0])),)
_INTERLEAVED = (Region(Mesh([0, 1, 2]), (Shard(0, split_factor=2),)),)
_GRID = (Region(Mesh([[0, 1], [2, 3]]), (Shard(1), Shard(0))),)


def case_like(
    table: Table, optimizer: OptimizerSpec, widths: Sequence[int], bags: int = 12, longest: int = 5
) -> Case:
    """Tables of this one's kind and of these widths, under every exchange.

    One has few rows, each read often.
    """
    names: list[ExchangeName] = ["dense", "unique", *["sparse"] * table.pooled]  # type: ignore[list-item]
    layouts = [Layout(_WHOLE), *(Layout(_INTERLEAVED, name) for name in names), Layout(_GRID)]
    rows = [2, *[30] * (len(layouts) - 1)]
    if table.dynamic:
        rows = [BUCKET_ROWS, *[6 * BUCKET_ROWS] * (len(layouts) - 1)]
    common = table.model_dump(include={"data_type", "pooling", "weighted", "dynamic"})
    tables = [
        Table(name=f"t{n}", num_embeddings=count, embedding_dim=widths[n % len(widths)], **common)
        for n, count in enumerate(rows)
    ]
    return _case(tables, layouts, optimizer, bags, range(longest + 1))


def small_cases() -> dict[str, Case]:
    def table(**fields: Any) -> Table:
        return Table(name="t", num_embeddings=1, embedding_dim=1, **fields)

    adagrad = OptimizerSpec("adagrad", 0.1, 1e-3)
    by_row = OptimizerSpec("rowwise_adagrad", 0.1, 1e-3)
    choosy = Dynamic("lfu", ttl_steps=20, admit_probability=0.8)
    return {
        "bags": case_like(table(), by_row, [128, 44, 16], bags=40),
        "means in fp16": case_like(table(pooling="mean", data_type="fp16"), OptimizerSpec(lr=0.1), [16, 7]),
        "weighted bags": case_like(table(weighted=True), OptimizerSpec("adam", 0.1, 1e-3), [32, 200]),
        "sequences": case_like(table(pooling="sequence"), adagrad, [64]),
        "dynamic bags": case_like(table(dynamic=True), by_row, [16, 44]),
        "dynamic sequences": case_like(table(pooling="sequence", dynamic=choosy), adagrad, [32]),
    }


def large_case(scale: int) -> Case:
    """Eight tables of width 128, half of them split by rows, with bags of 1 to 15 ids. Two are dynamic."""
    tables = [
        Table(
            name=f"t{n}",
            dynamic=DynamicUse() if n >= 6 else None,
            num_embeddings=20_000 * scale,
            embedding_dim=128,
        )
        for n in range(8)
    ]
    layouts = [Layout(_WHOLE), Layout((Region(Mesh([0, 1]), (Shard(0),)),))] * 4
    return _case(tables, layouts, OptimizerSpec("rowwise_adagrad", 1e-6, 1e-3), 512 * scale, range(1, 16))


def _case(
    tables: list[Table], layouts: list[Layout], optimizer: OptimizerSpec, bags: int, lengths: range
) -> Case:
    made: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    by_key = torch.randint(lengths.start, lengths.stop, (len(tables), bags), dtype=torch.int32, **made)
    counts = by_key.sum(dim=1).tolist()
    by_table = [torch.randint(t.num_embeddings, (n,), **made) for t, n in zip(tables, counts, strict=True)]
    ids = torch.cat([mix(each) if t.dynamic else each for t, each in zip(tables, by_table, strict=True)])
    weights = torch.rand(len(ids), dtype=torch.float32, **made) if tables[0].weighted else None
    shape = BatchShape(tuple(range(len(tables))), (bags,) * len(tables))
    return Case(tables, layouts, optimizer, Batch(ids, by_key.flatten(), weights), shape)
