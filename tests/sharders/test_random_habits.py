"""Seeded sequences of what jobs do, on our sharders and on the unsharded model."""

import io
import random

import pytest
import torch
from torchrec.distributed import TrainPipelineSparseDist

import coshard_torch
from tests.support.habits import (
    LAYOUTS,
    ROWS,
    A,
    Net,
    assert_agree,
    batch,
    plan_with,
    shard,
    write_into,
)
from tests.support.ranks import run_ranks
from tests.support.seeds import quick_and_slow


class Job:
    """The same habits on our sharders and on the unsharded model."""

    def __init__(self, group, seed, folder):
        self.group, self.rng, self.folder, self.steps = group, random.Random(seed), folder / str(seed), 0
        kind = self.rng.choice([torch.optim.SGD, torch.optim.Adagrad])
        kernel = self.rng.choice(["auto", "auto", "fbgemm"])
        self.model, self.twin = shard(Net(kind), self.some_layout(), group, kernel=kernel), Net(kind)
        self.dense, self.twins_dense = (
            torch.optim.Adam(net.top.parameters(), 0.01, eps=1e-3) for net in (self.model.module, self.twin)
        )
        self.saved = None

    def some_layout(self):
        return self.rng.choice(list(LAYOUTS.values()))

    def step_twin(self):
        self.twins_dense.zero_grad()
        self.twin(batch(None, self.steps))[0].backward()
        self.twins_dense.step()
        self.steps += 1

    def train(self):
        self.dense.zero_grad()
        loss, _ = self.model(batch(self.group, self.steps))
        if self.rng.random() < 0.2:
            self.reshard()
        loss.backward()
        self.dense.step()
        self.step_twin()

    def pipelined(self):
        pipeline = TrainPipelineSparseDist(self.model, self.dense, self.group.device)
        batches = iter([batch(self.group, self.steps + step) for step in range(3)])
        for _ in range(3):
            pipeline.progress(batches)
            self.step_twin()
            self.rng.choice([self.reshard, self.freeze, self.save, self.load, lambda: None])()
        pipeline.detach()

    def evaluate(self):
        with self.rng.choice([torch.no_grad, torch.inference_mode])():
            loss = self.model.module(batch(self.group, 99))[0]
        torch.testing.assert_close(self.group.all_reduce(loss.clone()) / 4, self.twin(batch(None, 99))[1])

    def freeze(self):
        name, is_trained = self.rng.choice("ab"), self.rng.random() < 0.5
        for net in (self.model.module, self.twin):
            net.sparse.embedding_bags[name].requires_grad_(is_trained)

    def warm_start(self):
        source = torch.rand(ROWS, 16, generator=torch.Generator().manual_seed(self.steps)) - 0.5
        for net in (self.model, self.twin):
            write_into(net.state_dict()[A], source)

    def reshard(self):
        coshard_torch.reshard(self.model, plan_with(self.some_layout()))

    def twins_optimizers(self):
        return [
            self.twins_dense,
            *(each for table in self.twin.sparse.parameters() for each in table._in_backward_optimizers),
        ]

    def save(self):
        if self.steps:
            coshard_torch.save_checkpoint(self.folder, self.model, self.dense)
            torch.save(
                [each.state_dict() for each in (self.twin, *self.twins_optimizers())], saved := io.BytesIO()
            )
            self.saved = saved.getvalue()

    def load(self):
        if self.saved:
            coshard_torch.load_checkpoint(self.folder, self.model, self.dense)
            for each, state in zip(
                (self.twin, *self.twins_optimizers()), torch.load(io.BytesIO(self.saved)), strict=True
            ):
                each.load_state_dict(state)


def random_habits(group, seeds, folder):
    habits = ["train"] * 3 + ["pipelined", "evaluate", "freeze", "warm_start", "reshard", "save", "load"]
    for seed in seeds:
        job, done = Job(group, seed, folder), []
        try:
            for _ in range(10):
                done.append(job.rng.choice(habits))
                getattr(job, done[-1])()
            assert_agree(job.model, job.twin, group)
        except BaseException as error:
            error.add_note(f"with the seed {seed}, after {done}")
            raise


@pytest.mark.parametrize("seeds", quick_and_slow(8, 16))
def test_random_sequences_of_habits_agree_with_the_unsharded_model(seeds, tmp_path):
    run_ranks(4, random_habits, seeds, tmp_path, local=2)
