"""FSDP2 for the dense part beside our sharders, and the example that resumes under it."""

import os
import re

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchrec.distributed import TrainPipelineSparseDist

from coshard.errors import InputError
from tests.support.commands import torchrun
from tests.support.pipelines import Clicks, batches, dense_optimizer, plain_loop, sharded_clicks
from tests.support.ranks import run_ranks
from tests.support.recorded import ROOT


def around_the_whole_model(group):
    mesh = init_device_mesh("cpu", (group.size,))
    with pytest.raises(InputError, match=r"table 'd' is sharded already.* ignored_params"):
        fully_shard(sharded_clicks("sum", group, with_ddp=False).module, mesh=mesh)
    model = sharded_clicks("sum", group, with_ddp=False)
    fully_shard(model.module, mesh=mesh, ignored_params=set(model.module.sparse.parameters()))
    pipeline = TrainPipelineSparseDist(model, dense_optimizer(model), group.device)
    given = iter(batches(group, range(4)))
    losses = group.all_reduce(torch.stack([pipeline.progress(given) for _ in range(4)])) / group.size
    torch.testing.assert_close(losses, torch.stack(plain_loop(Clicks("sum"), range(4))), atol=1e-5, rtol=1e-5)


def test_fsdp2_around_the_whole_model_must_ignore_the_tables():
    run_ranks(2, around_the_whole_model)


def losses_by_step(ranks, *arguments):
    done = torchrun(
        ranks, ROOT / "examples" / "fsdp_resume.py", *arguments, env=os.environ | {"TORCH_LOGS": "graph_code"}
    )
    assert done.returncode == 0, done.stderr
    assert "torch.tanh(" in done.stderr, "the dense layers are in no compiled graph"
    return {int(step): float(loss) for step, loss in re.findall(r"^step (\d+): loss (.*)", done.stdout, re.M)}


@pytest.mark.slow
def test_a_run_that_resumes_on_another_number_of_ranks_has_the_same_losses(tmp_path):
    uninterrupted = losses_by_step(1, tmp_path / "whole")
    # It goes on for two steps while its last save is written, and those are trained again.
    before = losses_by_step(2, tmp_path / "stopped", "--until", 10)
    after = losses_by_step(1, tmp_path / "stopped")
    assert list(before) == list(range(10))
    assert list(after) == list(range(8, 16))
    assert before | after == pytest.approx(uninterrupted, abs=1e-5)
    assert uninterrupted[15] < 0.75 * uninterrupted[0]
