"""Trains the click model under a plan, on CPU ranks, and saves a checkpoint.

torchrun --standalone --nproc-per-node 2 train.py LOG PLAN CHECKPOINTS
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from model import ClickModel, auc, features_of, held_out, labels_of, read_log
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel

import coshard
import coshard_torch

EPOCHS, BATCHES = 2, 10


def main(log, plan_file, checkpoints):
    dist.init_process_group("gloo")
    rank, ranks, plan = dist.get_rank(), dist.get_world_size(), coshard.Plan.load(plan_file)
    hashes = {
        name: {"rows": plan.tables[name].num_embeddings, "salt": ids.salt, "separator": ids.separator}
        for name, ids in plan.workload.data.ids.items()
    }
    torch.manual_seed(0)
    model = ClickModel({name: table.shape for name, table in plan.tables.items()})
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.sparse.parameters(), {"lr": 0.05})
    model = DistributedModelParallel(
        model, plan=coshard_torch.sharding_plan(plan, model), sharders=coshard_torch.sharders()
    )
    dense_optimizer = torch.optim.Adam(model.module.top.parameters(), lr=0.01)

    samples = read_log(log)
    training = [sample for number, sample in enumerate(samples) if number % 5 != 4]
    for step in range(EPOCHS * BATCHES):
        batch = training[step % BATCHES :: BATCHES][rank::ranks]
        scores = model(features_of(batch, hashes))
        torch.nn.functional.binary_cross_entropy_with_logits(scores, labels_of(batch)).backward()
        dense_optimizer.step()
        dense_optimizer.zero_grad()
    coshard_torch.save_checkpoint(checkpoints, model, dense_optimizer, step=EPOCHS * BATCHES)

    with torch.no_grad():
        scores = model(features_of(held_out(samples), hashes))
    if rank == 0:
        print(f"trained: held-out AUC {auc(scores, labels_of(held_out(samples))):.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
