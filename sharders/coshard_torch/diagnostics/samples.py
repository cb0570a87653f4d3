"""Fixed cases for trials on a real device: small ones that reach every path, and large ones."""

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
# An accelerator needs this much more work than a CPU core before its fixed costs fade.
_ACCELERATOR_SCALE = 16
# At an accelerator's scale that makes over 2²² ids, and over 65,535 blocks of work for each kernel on rows.
_BAGS_PAST_LIMITS = 35_000


def scale_for(device: torch.device) -> float:
    return 1 if device.type == "cpu" else _ACCELERATOR_SCALE


def case_like(
    table: Table, optimizer: OptimizerSpec, widths: Sequence[int], bags: int = 12, longest: int = 5
) -> Case:
    """Tables of this one's kind and of these widths, under every exchange.

    The first has few rows and longer bags, so that each of its rows is read often.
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
    lengths = [range(4 * longest + 1), *[range(longest + 1)] * (len(tables) - 1)]
    return _case(tables, layouts, optimizer, bags, lengths)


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


def cases_past_limits(scale: float) -> dict[str, Case]:
    """They have more programs, ids and values than some accelerators' software takes at once."""
    bags = max(1, int(_BAGS_PAST_LIMITS * scale))
    rows = max(3 * BUCKET_ROWS, bags // BUCKET_ROWS * BUCKET_ROWS)
    optimizer = OptimizerSpec("sgd", 0.1)
    narrow = Table(name="t", num_embeddings=rows, embedding_dim=4)
    # It takes as many programs as a width of 128, and half the memory.
    wide = Table(name="t", num_embeddings=rows, embedding_dim=68)
    dynamic = Table(name="t", num_embeddings=rows, embedding_dim=4, dynamic=DynamicUse())
    return {
        "many ids": _case([narrow], [Layout(_INTERLEAVED, "unique")], optimizer, bags, [range(4, 13)]),
        "many bags": _case([wide], [Layout(_WHOLE, "sparse")], optimizer, bags, [range(1, 3)]),
        "many raw ids": _case([dynamic], [Layout(_WHOLE)], optimizer, bags, [range(1, 4)]),
    }


def large_case(scale: float) -> Case:
    """Eight tables of width 128, half of them split by rows, with skewed ids in bags of 1 to 15.

    Two are dynamic.
    """
    tables = [
        Table(
            name=f"t{n}",
            dynamic=DynamicUse() if n >= 6 else None,
            num_embeddings=max(2, int(320 * scale)) * BUCKET_ROWS,
            embedding_dim=128,
        )
        for n in range(8)
    ]
    layouts = [Layout(_WHOLE), Layout((Region(Mesh([0, 1]), (Shard(0),)),))] * 4
    optimizer = OptimizerSpec("rowwise_adagrad", 1e-6, 1e-3)
    return _case(tables, layouts, optimizer, max(1, int(1024 * scale)), [range(1, 16)] * 8, skew=3)


def _case(
    tables: list[Table],
    layouts: list[Layout],
    optimizer: OptimizerSpec,
    bags: int,
    lengths: list[range],
    skew: float = 1,
) -> Case:
    """Each table has its own range of `lengths`. An id is a uniform draw to the power `skew`."""
    made: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    by_key = [torch.randint(each.start, each.stop, (bags,), dtype=torch.int32, **made) for each in lengths]
    by_table = []
    for table, own in zip(tables, by_key, strict=True):
        draws = torch.rand(int(own.sum()), dtype=torch.float64, **made) ** skew
        rows = (draws * table.num_embeddings).long()
        by_table.append(mix(rows) if table.dynamic else rows)
    ids = torch.cat(by_table)
    weights = torch.rand(len(ids), dtype=torch.float32, **made) if tables[0].weighted else None
    shape = BatchShape(tuple(range(len(tables))), (bags,) * len(tables))
    return Case(tables, layouts, optimizer, Batch(ids, torch.cat(by_key), weights), shape)
