"""Trains a click model with dynamic tables under a plan, on CPU ranks, and saves a checkpoint.

torchrun --standalone --nproc-per-node 2 train.py LOG PLAN CHECKPOINTS
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from model import auc, bags_of, dense_model, held_out, labels_of, read_log
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

import coshard
import coshard_torch

EPOCHS = 2
BATCHES = 10


class ClickModel(nn.Module):
    """Each table is read by the log's column of the same name."""

    def __init__(self, tables):
        super().__init__()
        self.names = sorted(tables)
        self.sparse = coshard_torch.DynamicEmbeddingBagCollection(
            [EmbeddingBagConfig(*table.shape, name, feature_names=[name]) for name, table in tables.items()],
            dynamic={name: coshard.Dynamic() for name in tables},
            device=torch.device("meta"),
        )
        self.top = dense_model(sum(table.embedding_dim for table in tables.values()))

    def forward(self, features):
        pooled = self.sparse(features)
        return self.top(torch.cat([pooled[name] for name in self.names], dim=1))


def features_of(samples, columns):
    bags = [bags_of(samples, name, column.separator) for name, column in columns.items()]
    ids, lengths = map(torch.cat, zip(*bags, strict=True))
    return KeyedJaggedTensor(list(columns), ids, lengths=lengths)


def main(log, plan_file, checkpoints):
    dist.init_process_group("gloo")
    plan = coshard.Plan.load(plan_file)
    columns = plan.workload.data.ids
    torch.manual_seed(0)
    model = ClickModel(plan.tables)
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.sparse.parameters(), {"lr": 0.05})
    model = DistributedModelParallel(
        model, plan=coshard_torch.sharding_plan(plan, model), sharders=coshard_torch.sharders()
    )
    dense_optimizer = torch.optim.Adam(model.module.top.parameters(), lr=0.01)

    samples = read_log(log)
    training = [sample for number, sample in enumerate(samples) if number % 5 != 4]
    for step in range(EPOCHS * BATCHES):
        batch = training[step % BATCHES :: BATCHES][dist.get_rank() :: dist.get_world_size()]
        scores = model(features_of(batch, columns))
        nn.functional.binary_cross_entropy_with_logits(scores, labels_of(batch)).backward()
        dense_optimizer.step()
        dense_optimizer.zero_grad()
    coshard_torch.save_checkpoint(checkpoints, model, dense_optimizer, step=EPOCHS * BATCHES)

    stats = coshard_torch.dynamic_stats(model)
    with torch.no_grad():
        scores = model(features_of(held_out(samples), columns))
    if dist.get_rank() == 0:
        for name, each in stats.items():
            print(f"{name}: {each}")
        print(f"trained: held-out AUC {auc(scores, labels_of(held_out(samples))):.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
