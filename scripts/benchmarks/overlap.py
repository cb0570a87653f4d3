"""Overlapped micro-batches against the same batch without overlap, and against our model.

scripts/benchmarks/slow-links 2 1 200 python -m coshard_torch.calibrate --seconds 25 -o cluster.json
scripts/benchmarks/slow-links 2 1 200 python scripts/benchmarks/overlap.py --topology cluster.json
"""

import argparse
import statistics
import time
from dataclasses import replace
from functools import partial

import torch
from common import spread, start
from torch import nn
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper

import coshard
from coshard_torch import OverlappedPipeline, comm
from coshard_torch.commands.clicks import GeneratedClicks
from coshard_torch.commands.model import Embeddings, shard, with_module_names
from coshard_torch.commands.passes import micro_batches_of

TABLES = 16
WIDTH = 128
SAMPLES = 4096
MICRO_BATCHES = 4
LAYER_WIDTH = 256
TRIAL_DEPTH = 4
WAYS = {
    "one batch": {},
    "accumulated": {"update": "step", "micro_batches": MICRO_BATCHES},
    "overlapped": {"update": "step", "micro_batches": MICRO_BATCHES, "pipeline": "overlapped"},
}
CPU = torch.device("cpu")


class Dense(nn.Module):
    """One layer again and again, so that summing its gradient takes little of the link."""

    def __init__(self, depth):
        super().__init__()
        self.layer = nn.Linear(LAYER_WIDTH, LAYER_WIDTH)
        self.depth = depth

    def forward(self, vectors):
        values = vectors.view(-1, LAYER_WIDTH)
        for _ in range(self.depth):
            values = values + self.layer(values).relu() / self.depth
        return values.square().mean()


class Model(nn.Module):
    def __init__(self, tables, depth):
        super().__init__()
        self.sparse = Embeddings(tables, torch.device("meta"))
        self.dense = Dense(depth)

    def forward(self, batch):
        loss = self.dense(self.sparse(batch.features))
        return loss, loss.detach()


def timed(action, group):
    """The ms on the slowest rank."""
    group.barrier()
    began = time.perf_counter()
    action()
    return float(group.all_reduce(torch.tensor(1000 * (time.perf_counter() - began)), "max"))


def dense_alone(depth, passes):
    dense = Dense(depth)
    vectors = torch.randn(SAMPLES // passes, TABLES * WIDTH, requires_grad=True)

    def run():
        for _ in range(passes):
            dense(vectors).backward()

    return run


def planned(topology, **settings):
    tables = [
        {"name": f"t{number}", "num_embeddings": 100_000, "embedding_dim": WIDTH, "pooling_factors": [4]}
        for number in range(TABLES)
    ]
    workload = coshard.Workload(batch_size=SAMPLES, optimizer="rowwise_adagrad", tables=tables, **settings)
    return with_module_names(coshard.make_plan(workload, topology))


def step_of(plan, depth, group):
    tables = list(plan.tables.values())
    net = Model(tables, depth)
    samples = GeneratedClicks(tables, seed=0).samples(group.rank * SAMPLES, SAMPLES)
    batches = [net.sparse.batch(each, CPU) for each in micro_batches_of(samples, plan.workload.micro_batches)]
    model = shard(net, net.sparse, plan, group, lr=1e-6)
    dense = KeyedOptimizerWrapper(dict(net.dense.named_parameters()), partial(torch.optim.SGD, lr=1e-6))
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])
    if plan.workload.pipeline == "overlapped":
        pipeline = OverlappedPipeline(model, optimizer, CPU)
        return lambda: pipeline.progress(iter(batches))

    def plain_step():
        optimizer.zero_grad()
        for batch in batches:
            model(batch)[0].backward()
        optimizer.step()

    return plain_step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    args, group, say = start(parser)
    phases = planned(args.topology).estimate.timeline.phases
    exchange_ms = phases["forward_exchange"] + phases["backward_exchange"]
    trial = dense_alone(TRIAL_DEPTH, MICRO_BATCHES)
    depth = max(1, round(TRIAL_DEPTH * exchange_ms / min(timed(trial, group) for _ in range(5))))
    plans = {way: planned(args.topology, dense_ms=exchange_ms, **settings) for way, settings in WAYS.items()}
    actions = {way: step_of(plan, depth, group) for way, plan in plans.items()}
    # The dense model is timed in the same rounds, so that the machine's load is the same for it.
    actions |= {passes: dense_alone(depth, passes) for passes in (1, MICRO_BATCHES)}
    # In the first two steps, the kernels are loaded and DDP arranges its buckets.
    rounds = [[timed(action, group) for action in actions.values()] for _ in range(2 + args.rounds)][2:]
    times = dict(zip(actions, zip(*rounds, strict=True), strict=True))
    say(f"The exchange is modelled at {exchange_ms:.0f} ms. The dense model has {depth} layers.")
    for way, plan in plans.items():
        dense_ms = statistics.median(times[plan.workload.micro_batches])
        plans[way] = priced = replace(plan, workload=plan.workload.replace(dense_ms=dense_ms))
        error = priced.step_ms / statistics.median(times[way]) - 1
        say(
            f"{way:12} dense {dense_ms:.0f} ms, step {spread(times[way])} ms,",
            f"modelled {priced.step_ms:.0f} ms ({error:+.1%})",
        )
    for way in ("one batch", "accumulated"):
        ratios = [
            plain / overlapped for plain, overlapped in zip(times[way], times["overlapped"], strict=True)
        ]
        modelled = plans[way].step_ms / plans["overlapped"].step_ms
        say(f"Overlapped, times as fast as {way}: {spread(ratios)}, modelled {modelled:.2f}")
    comm.release()


if __name__ == "__main__":
    main()
