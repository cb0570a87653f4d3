"""Measures saving, loading and resharding on two CPU ranks. Run it under torchrun.

memory     the peak that each adds, on every kind of layout
time       beside stock sharders with `torch.distributed.checkpoint`, and the stall of `wait=False`
increment  the bytes of an incremental save after 1% of the rows were trained
tracking   the step of the shrunken models, and the share of it that marking its rows takes
"""

import argparse
import gc
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from common import SHRUNKEN, Inputs, Step, added_peak, shrunken, spread
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.optim import RowWiseAdagrad

import coshard
import coshard_torch
from coshard import Mesh, Replicate, Shard
from coshard.placement.layout import Layout, Region
from coshard_torch import comm, load_checkpoint, save_checkpoint
from coshard_torch.commands.job import quiet_torchrec
from coshard_torch.tables.store import Store
from coshard_torch.upstream.torch import apply_optimizer_in_backward

WIDTH = 64
TABLES = 2
RANKS = Mesh([0, 1])
KINDS = ["table-wise", "row-wise", "column-wise", "interleaved", "blocks", "regions", "replicated"]
REPEATS = 5


def layout_of(kind, number, rows):
    half = range(rows // 2)
    regions = {
        "table-wise": [Region(Mesh([number % 2]))],
        "row-wise": [Region(RANKS, (Shard(0),))],
        "column-wise": [Region(RANKS, (Shard(1),))],
        "interleaved": [Region(RANKS, (Shard(0, split_factor=rows),))],
        "blocks": [Region(RANKS, (Shard(0, split_factor=1024),))],
        "regions": [Region(RANKS, (Shard(1),), half), Region(RANKS, (Shard(0),), range(half.stop, rows))],
        "replicated": [Region(RANKS, (Replicate(),))],
    }
    return Layout(tuple(regions[kind]))


class Case:
    """Tables under row-wise Adagrad, of which each rank has `gib`."""

    def __init__(self, kind, gib):
        self.kind = kind
        self.rows = int(gib * 2**30 / (4 * WIDTH + 4) * (1 if kind == "replicated" else 2) / TABLES)
        self.names = [f"t{number}" for number in range(TABLES)]

    def plan(self, kind, target="coshard"):
        tables = [{"name": name, "num_embeddings": self.rows, "embedding_dim": WIDTH} for name in self.names]
        workload = coshard.Workload(
            batch_size=8,
            optimizer="rowwise_adagrad",
            tables=tables,
            constraints=[{"tables": "*", "column_splits": True}],
        )
        machine = coshard.make_plan(workload, coshard.Topology(2, "cpu")).machine
        layouts = {name: layout_of(kind, number, self.rows) for number, name in enumerate(self.names)}
        return coshard.Plan(workload, machine, target, layouts)

    def model(self, target="coshard"):
        configs = [EmbeddingBagConfig(self.rows, WIDTH, name, feature_names=[name]) for name in self.names]
        model = torch.nn.ModuleDict({"bags": EmbeddingBagCollection(configs, device=torch.device("meta"))})
        apply_optimizer_in_backward(RowWiseAdagrad, model.parameters(), {"lr": 0.1})
        sharders = coshard_torch.sharders() if target == "coshard" else get_default_sharders()
        plan = coshard_torch.sharding_plan(self.plan(self.kind, target), model, sharders)
        return DistributedModelParallel(model, device=torch.device("cpu"), plan=plan, sharders=sharders)

    def train(self, model, share, seed):
        """One step, in which both ranks read the same share of the rows."""
        ids = torch.randperm(self.rows, generator=torch.Generator().manual_seed(seed))[
            : int(share * self.rows)
        ]
        lengths = torch.ones(TABLES * len(ids), dtype=torch.int32)
        features = KeyedJaggedTensor(self.names, ids.repeat(TABLES), lengths=lengths)
        model.module.bags(features).values().sum().backward()


def memory(args, group, folder):
    yield "layout, reshard to, and the MiB added by save, load and reshard on the rank that added most"
    for kind, other in zip(KINDS, [*KINDS[1:-1], KINDS[0], KINDS[1]], strict=True):
        yield f"{kind:12} {other:12} " + " ".join(
            f"{each / 2**20:5.0f}" for each in peaks(kind, other, args, group, folder)
        )


def peaks(kind, other, args, group, folder):
    case = Case(kind, args.gib)
    model = case.model()
    plan = case.plan(other)
    actions = [
        lambda: save_checkpoint(folder / kind, model),
        lambda: load_checkpoint(folder / kind, model),
        lambda: coshard_torch.reshard(model, plan),
    ]
    found = [max(group.all_gather_data(added_peak(action))) for action in actions]
    remove(folder / kind, group)
    return found


def times(args, group, folder):
    yield "layout, median (least to most) of: stock's time over ours to save, and to load; stall over a save"
    for kind in ("table-wise", "row-wise", "column-wise", "interleaved"):
        yield f"{kind:12} {timed_beside_stock(kind, args, group, folder)}"


def timed_beside_stock(kind, args, group, folder):
    ours = Case(kind, args.gib).model()
    # Stock sharders cannot deal rows one by one.
    stock = Case("row-wise" if kind == "interleaved" else kind, args.gib).model("torchrec")

    def state():
        return {"model": stock.state_dict(), "optimizer": stock.fused_optimizer.state_dict()}

    def stock_load():
        dcp.load(loaded := state(), checkpoint_id=folder / "stock")
        stock.load_state_dict(loaded["model"])

    save_checkpoint(folder / "first", ours, wait=False).result()
    remove(folder / "first", group)
    saves = []
    loads = []
    stalls = []
    own_seconds = []
    for _ in range(REPEATS):
        stock_save = seconds(lambda: dcp.save(state(), checkpoint_id=folder / "stock"), group)
        save = seconds(lambda: save_checkpoint(folder / "ours", ours), group)
        load = seconds(lambda: load_checkpoint(folder / "ours", ours), group)
        saves.append(stock_save / save)
        loads.append(seconds(stock_load, group) / load)
        stalls.append(seconds(lambda: save_checkpoint(folder / "ours", ours, wait=False), group) / save)
        own_seconds.append((save, load))
        load_checkpoint(folder / "ours", ours)
        remove(folder / "ours", group)
        remove(folder / "stock", group)
    save, load = map(statistics.median, zip(*own_seconds, strict=True))
    return f"{spread(saves)}  {spread(loads)}  {spread(stalls)}  ours: {save:.2f} s and {load:.2f} s"


def increment(args, group, folder):
    yield "layout, an increment's bytes over a full save's, and its time: by comparing, and then by marks"
    for kind in KINDS:
        yield f"{kind:12} {increments_of(kind, args, group, folder / kind)}"


def increments_of(kind, args, group, folder):
    case = Case(kind, args.gib)
    model = case.model()
    full_seconds = seconds(lambda: save_checkpoint(folder, model), group)
    shares = []
    for seed in range(2):
        case.train(model, 0.01, seed)
        shares.append(seconds(lambda: save_checkpoint(folder, model, incremental=True), group) / full_seconds)
    full, *increments = (
        sum(file.stat().st_size for file in each.iterdir()) for each in sorted(folder.iterdir())
    )
    remove(folder, group)
    return "   ".join(
        f"{size / full:.2%} in {share:.0%}" for size, share in zip(increments, shares, strict=True)
    )


def tracking(args, group, folder):
    yield "model, ids, and the time that marking adds to the embedding step"
    for name in SHRUNKEN:
        for ids in ("uniform", "skewed"):
            yield f"{name:16} {ids:8} {share_of_marking(shrunken(name, ids), group, folder)}"


def share_of_marking(workload, group, folder):
    """It is timed within the step, since a few percent would be lost in the noise between two runs."""
    step = Step(coshard.make_plan(workload, coshard.Topology(2, "cpu")), group, Inputs(workload, group))
    save_checkpoint(folder / "tracked", step.model, incremental=True)
    remove(folder / "tracked", group)
    mark = Store.mark
    spent = []

    def timed_mark(*arguments):
        began = time.perf_counter()
        mark(*arguments)
        spent.append(time.perf_counter() - began)

    shares = []
    with mock.patch.object(Store, "mark", timed_mark):
        for _ in range(2 + 4 * REPEATS):
            spent.clear()
            whole = step.timed(1) / 1000
            marking = max(group.all_gather_data(sum(spent)))
            shares.append(100 * marking / (whole - marking))
    return f"{spread(shares[2:])} %"


def seconds(action, group):
    gc.collect()
    group.barrier()
    began = time.perf_counter()
    action()
    return max(group.all_gather_data(time.perf_counter() - began))


def remove(folder, group):
    group.barrier()
    if group.rank == 0:
        shutil.rmtree(folder)
    group.barrier()


def main():
    parts = {"memory": memory, "time": times, "increment": increment, "tracking": tracking}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--gib", type=float, default=0.5, help="of tables on each rank")
    args = parser.parse_args()
    quiet_torchrec()
    warnings.simplefilter("ignore")
    comm.init("cpu", timeout=3600)
    group = comm.world()
    folder = Path(group.broadcast_data(tempfile.mkdtemp() if group.rank == 0 else None))
    for line in parts[args.part](args, group, folder):
        if group.rank == 0:
            print(line, flush=True)
    remove(folder, group)
    comm.release()


if __name__ == "__main__":
    main()
