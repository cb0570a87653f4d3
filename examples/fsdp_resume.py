"""Trains under FSDP2 and torch.compile, saves without waiting, and resumes on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/fsdp_resume.py CHECKPOINTS --until 8
torchrun --standalone --nproc-per-node 3 examples/fsdp_resume.py CHECKPOINTS
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.optim.lr_scheduler import CosineAnnealingLR
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

import coshard_torch

ROWS = {"user": 2000, "item": 500}
DIM = 16
# Each rank takes an equal share of it, so the number of ranks must divide it.
GLOBAL_BATCH_SIZE = 240
STEPS = 16
STEPS_BETWEEN_SAVES = 4


class Top(nn.Module):
    """It has a `forward` of its own, because torch does not compile a bare `Sequential` under FSDP2."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(len(ROWS) * DIM, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, vectors):
        return self.layers(vectors).flatten()


class ClickModel(nn.Module):
    def __init__(self, device):
        super().__init__()
        tables = [EmbeddingBagConfig(rows, DIM, name, feature_names=[name]) for name, rows in ROWS.items()]
        self.bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.top = Top().to(device)

    def forward(self, features):
        return self.top(self.bags(features).values())


def batch_of(step, device):
    """This rank's share of a global batch that depends only on the step."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.stack(
        [torch.randint(rows, (GLOBAL_BATCH_SIZE,), generator=generator) for rows in ROWS.values()]
    )
    own = ids.unflatten(1, (dist.get_world_size(), -1))[:, dist.get_rank()]
    features = KeyedJaggedTensor(list(ROWS), own.flatten(), lengths=torch.ones_like(own).flatten())
    clicks = (own[1] % 3 == 0).float()
    return features.to(device), clicks.to(device)


def sharded_model(device):
    torch.manual_seed(0)
    model = ClickModel(device)
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.bags.parameters(), {"lr": 0.1, "eps": 1e-3})
    sharders = coshard_torch.sharders()
    planner = coshard_torch.Planner(batch_size=GLOBAL_BATCH_SIZE // dist.get_world_size())
    plan = planner.collective_plan(model, sharders, dist.GroupMember.WORLD)
    # FSDP2 takes the place of the DDP that TorchRec would put around the dense part.
    model = DistributedModelParallel(
        model, device=device, plan=plan, sharders=sharders, init_data_parallel=False
    )
    fully_shard(model.module.top, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    return model


def main(checkpoints, until):
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    model = sharded_model(device)
    optimizer = torch.optim.Adam(model.module.top.parameters(), lr=0.02, eps=1e-3)
    schedulers = {
        "dense": CosineAnnealingLR(optimizer, STEPS),
        "tables": CosineAnnealingLR(model.fused_optimizer, STEPS),
    }
    restored = coshard_torch.load_checkpoint(checkpoints, model, optimizer, stateful=schedulers)
    compiled = torch.compile(model)

    saving = None
    for step in range(restored.step if restored else 0, until):
        features, clicks = batch_of(step, device)
        loss = nn.functional.binary_cross_entropy_with_logits(compiled(features), clicks)
        loss.backward()
        for scheduler in schedulers.values():
            scheduler.optimizer.step()
            scheduler.optimizer.zero_grad()
            scheduler.step()
        if (step + 1) % STEPS_BETWEEN_SAVES == 0:
            saving = coshard_torch.save_checkpoint(
                checkpoints, model, optimizer, stateful=schedulers, step=step + 1, wait=False
            )
        mean_loss = loss.detach() / dist.get_world_size()
        dist.all_reduce(mean_loss)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {mean_loss:.7f}")
    if saving:
        saving.result()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoints", help="the folder to save into, and to resume from")
    parser.add_argument("--until", type=int, default=STEPS, help="stop before this step")
    main(**vars(parser.parse_args()))
