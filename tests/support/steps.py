"""Single steps under a plan, with what they send and what they ask of the host."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from coshard_torch import comm
from coshard_torch.commands.clicks import GeneratedClicks
from coshard_torch.commands.model import Embeddings, shard
from tests.support import standin
from tests.support.ranks import run_ranks

ASCEND = {"ascend": True}
WITH_TRITON = {"triton": True}


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking):
        return Batch(self.features.to(device, non_blocking))

    def record_stream(self, stream):
        for tensor in (self.features.values(), self.features.lengths()):
            tensor.record_stream(stream)


def one_step(group, plans, kernel):
    """For each plan, what the host did within `input_dist`, and in the whole step.

    A first step does the most.
    """
    found = []
    for plan in plans:
        tables = Embeddings(list(plan.tables.values()), torch.device("meta"))
        # The back end's check at start-up has tests of its own, and is slow in Triton's interpreter.
        with mock.patch("coshard_torch.diagnostics.start_up._fault", return_value=None):
            bags = shard(tables, tables, plan, group, lr=0.1, kernel=kernel).module.bags
        samples = GeneratedClicks(tables.tables, 0).samples(group.rank, 1)
        features, context = tables.batch(samples, group.device).features["bags"], bags.create_context()
        with standin.counting() as whole:
            with standin.counting() as routing:
                started = bags.input_dist(context, features)
            output = bags.compute_and_output_dist(context, started.wait().wait()).values()
            output.backward(output.detach())
        found.append((routing, whole))
    return found


def stepper(plan, group):
    tables, size = list(plan.tables.values()), plan.workload.batch_size
    embeddings = Embeddings(tables, torch.device("meta"))
    # Traffic does not depend on the weights, and drawing a million rows takes longer than the step.
    with mock.patch("coshard_torch.adapter.first_weights.fill_uniform"):
        model = shard(embeddings, embeddings, plan, group, lr=0.1)
    features = embeddings.batch(
        GeneratedClicks(tables, 0).samples(group.rank * size, size), group.device
    ).features
    return lambda: model(features).sum().backward()


def one_step_of_each(group, plans):
    found = []
    for plan in plans:
        step = stepper(plan, group)
        with comm.metering() as traffic:
            step()
        found.append(([traffic.sent[peer] for peer in range(group.size)], traffic.calls.total()))
    return found


def counted(plans, local=None):
    """For each plan, `[sender, receiver]` bytes and the number of collectives."""
    by_rank = run_ranks(plans[0].world_size, one_step_of_each, plans, metered=True, local=local)
    return [(np.array([sent for sent, _ in ranks]), ranks[0][1]) for ranks in zip(*by_rank, strict=True)]
