"""The primitives on one accelerator, by table shape, against torch's embedding_bag. It needs no TorchRec.

python scripts/benchmarks/kernels.py
"""

import argparse
import statistics
from typing import NamedTuple

import torch
import torch.nn.functional as F

from coshard import Mesh, Shard
from coshard.placement.layout import Layout, Region
from coshard.workload.table import Table
from coshard_torch.comm.devices import detect_device
from coshard_torch.diagnostics.timing import copy_bandwidth
from coshard_torch.diagnostics.trial import PRIMITIVES, Case, run_trial
from coshard_torch.kernels.choice import backend_for
from coshard_torch.primitives.data import Batch
from coshard_torch.step.context import BatchShape
from coshard_torch.tables.optimizer import OptimizerSpec

TABLES = 10
ROUNDS = 5


class Shape(NamedTuple):
    """Ten tables alike. A `pooling` of 0 is a sequence, and `parts` is the number of row parts."""

    width: int = 128
    pooling: int = 10
    bags: int = 26_214
    rows: int = 1_677_721
    zipf: float = 0.0
    optimizer: str = "sgd"
    parts: int = 1
    exchange: str = "dense"


# NVIDIA publishes fbgemm's times for these two, in recsys-examples (corelib/dynamicemb/benchmark).
PUBLISHED = Shape(pooling=0, bags=104_857, zipf=1.05)
SHAPES = {
    "sequences, sgd": PUBLISHED,
    "sequences, adam": PUBLISHED._replace(optimizer="adam"),
    **{f"width {width}": Shape(width, rows=500_000) for width in (4, 16, 32, 64, 128, 256, 1024)},
    "bags of 1": Shape(pooling=1, bags=262_144),
    "bags of 100": Shape(pooling=100, bags=8192),
    "skewed": Shape(zipf=1.05),
    "100 rows": Shape(rows=100),
    "row-wise Adagrad": Shape(optimizer="rowwise_adagrad"),
    "Adagrad": Shape(optimizer="adagrad"),
    **{
        f"8 parts, {name}": Shape(zipf=1.05, parts=8, exchange=name) for name in ("dense", "sparse", "unique")
    },
}


def case_of(shape, shrink):
    rows = max(8, shape.rows // shrink)
    bags = max(1, shape.bags // shrink)
    each = max(shape.pooling, 1)
    kind = {"embedding_dim": shape.width, "pooling": "sum" if shape.pooling else "sequence"}
    tables = [Table(name=f"t{n}", num_embeddings=rows, **kind) for n in range(TABLES)]
    region = Region(Mesh(range(shape.parts)), (Shard(0),))
    generator = torch.Generator().manual_seed(0)
    chances = (torch.arange(1.0, rows + 1, dtype=torch.float64) ** -shape.zipf).cumsum(0)
    draws = torch.rand(TABLES * bags * each, generator=generator, dtype=torch.float64) * chances[-1]
    ids = torch.randperm(rows, generator=generator)[torch.searchsorted(chances, draws)]
    return Case(
        tables,
        [Layout((region,), shape.exchange)] * TABLES,
        OptimizerSpec(shape.optimizer, lr=1e-6, eps=1e-3),
        Batch(ids, torch.full((TABLES * bags,), each, dtype=torch.int32)),
        BatchShape(tuple(range(TABLES)), (bags,) * TABLES),
    )


def device_ms(action, device, ballast):
    """The device is first kept busy, so that the host has queued all of the action before it starts."""
    module = torch.get_device_module(device.type)
    times = []
    for _ in range(ROUNDS):
        start = module.Event(enable_timing=True)
        stop = module.Event(enable_timing=True)
        for _ in range(3):
            ballast.add_(1)
        start.record()
        action()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
    return statistics.median(times)


def measure(shape, device, kernel, ballast, shrink=1):
    calls = run_trial(case_of(shape, shrink), backend_for(device, kernel), device, keeps_results=False)
    times = dict.fromkeys(PRIMITIVES, 0.0)
    for call in calls:
        times[call.name] += device_ms(call.repeat, device, ballast)
    storage, bags, *_ = next(call for call in calls if call.name == "look_up").arguments
    matrix = storage.weights.view(storage.shape.rows, -1)

    def peer():
        if shape.pooling:
            return F.embedding_bag(bags.rows, matrix, bags.offsets, mode="sum", include_last_offset=True)
        return F.embedding(bags.rows, matrix)

    return times | {"torch's lookup": device_ms(peer, device, ballast)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="shapes whose name contains this")
    parser.add_argument("--kernel", default="auto")
    args = parser.parse_args()
    device = torch.device(detect_device(), 0)
    if device.type == "cpu":
        parser.error("there is no GPU or NPU; primitives.py times the primitives on a CPU")
    ballast = torch.zeros(2**28, device=device)
    print(f"A copy moves {copy_bandwidth(device, 2**32) / 1e6:,.0f} GB/s. Below are the device's median ms.")
    print(f"{'shape':18}", *(f"{name:>{max(len(name), 7)}}" for name in [*PRIMITIVES, "torch's lookup"]))
    for name, shape in SHAPES.items():
        if args.only in name:
            times = measure(shape, device, args.kernel, ballast)
            print(f"{name:18}", *(f"{ms:{max(len(each), 7)}.3f}" for each, ms in times.items()), flush=True)


if __name__ == "__main__":
    main()
