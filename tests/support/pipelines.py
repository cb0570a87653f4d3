"""TorchRec's pipelines on a CPU, and a model with dynamic and fixed tables to run under them."""

import contextlib
import importlib
import pkgutil
from dataclasses import dataclass
from unittest import mock

import torch
from torch import nn
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import DistributedModelParallel, train_pipeline
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.streamable import Pipelineable

import coshard_torch
from coshard import Shard
from coshard_torch.adapter.unsharded import UnshardedTable
from coshard_torch.commands.model import take_step
from tests.support.dynamic import LR, SAMPLES, Tables, raw_bags, whole_state
from tests.support.layouts import layout

KEYS = ["x", "y@d", "y@e", "small@e", "small@f"]


def installed_pipelines():
    """By name, every class of the package that has `progress`, except the abstract one."""
    modules = [
        importlib.import_module(f"{train_pipeline.__name__}.{each.name}")
        for each in pkgutil.iter_modules(train_pipeline.__path__)
        if not each.ispkg
    ]
    return {
        name: kind
        for module in modules
        for name, kind in vars(module).items()
        if isinstance(kind, type) and hasattr(kind, "progress") and kind is not train_pipeline.TrainPipeline
    }


class HostStream:
    """A stream or an event of a CPU, whose work is always done."""

    device = torch.device("cpu")

    def __init__(self, *_, **__):
        pass

    def _is_done(self, *_):
        return True

    wait = wait_stream = wait_event = record = record_event = synchronize = query = _is_done


def lend_host_streams():
    """Most pipelines ask for CUDA's streams and pinned memory on any device. This is for ranks only."""
    stream = HostStream()
    empty_like = torch.empty_like
    for module in (torch.cpu, torch.cuda):
        module.Stream = module.Event = HostStream
        module.current_stream = lambda *_: stream
        module.stream = lambda _: contextlib.nullcontext()
    torch.cuda.current_device = lambda: 0
    torch.cuda.set_device = torch.Tensor.record_stream = lambda *_: None
    torch.empty_like = lambda *given, pin_memory=False, **options: empty_like(*given, **options)
    # A move to an accelerator is a copy, so a pipeline may refill the buffer that it moved.
    KeyedTensor.to = lambda own, **_: KeyedTensor(own.keys(), own.length_per_key(), own.values().clone())


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking=False, **_):
        return Batch(self.features.to(device, non_blocking))

    def record_stream(self, stream):
        self.features.record_stream(stream)


def batches(group, steps):
    """This rank's share of each global batch, or all of it if there is no group. Their sizes differ."""
    share = slice(group.rank, None, group.size) if group else slice(None)
    return [Batch(raw_bags(step, range(SAMPLES - step)[share], longest=3)) for step in steps]


class Head(nn.Module):
    """The ranks' mean of its loss is the loss of the global batch."""

    def __init__(self, ranks):
        super().__init__()
        self.linear = nn.Linear(8, 3)
        self.scale = ranks / SAMPLES

    def forward(self, vectors):
        return (3 * self.linear(torch.cat(vectors))).sin().sum() * self.scale


class Clicks(Tables):
    def __init__(self, kind, ranks=1, **options):
        super().__init__(kind, **options)
        self.top = Head(ranks)

    def forward(self, batch):
        loss = self.loss_of(self.sparse(batch.features))
        return loss, loss.detach()

    def loss_of(self, found):
        return self.top([found[key].values() if self.kind == "sequence" else found[key] for key in KEYS])


def sharded_clicks(kind, group, fixed=None, with_ddp=True, **options):
    """The dynamic tables are split by rows and kept whole. `fixed` is the layout of the other one."""
    model = Clicks(kind, group.size)
    everywhere = list(range(group.size))
    layouts = [layout(everywhere, Shard(0)), layout([group.size - 1]), fixed or layout([0])]
    sharders = coshard_torch.sharders(**options)
    plan = coshard_torch.sharding_plan(model.plan(layouts, group), model, sharders)
    return DistributedModelParallel(
        model, device=group.device, plan=plan, sharders=sharders, init_data_parallel=with_ddp
    )


def dense_optimizer(model):
    return torch.optim.SGD(getattr(model, "module", model).top.parameters(), lr=0.02)


def dense_and_tables(model):
    dense = KeyedOptimizerWrapper(dict(model.module.top.named_parameters()), lambda _: dense_optimizer(model))
    return CombinedOptimizer([model.fused_optimizer, dense])


def accumulating_loop(twin, steps, micro_batches):
    """The losses of an unsharded model that was made without an optimizer. Its clocks tick once a step."""
    optimizers = [dense_optimizer(twin), torch.optim.Adagrad(twin.sparse.parameters(), lr=LR, eps=1e-3)]
    dynamic = [each for each in twin.modules() if isinstance(each, UnshardedTable)]
    given = batches(None, steps)
    losses = []
    for first in range(0, len(given), micro_batches):
        own = [twin(batch)[0] for batch in given[first : first + micro_batches]]
        with mock.patch.object(UnshardedTable, "tick"):
            sum(own).backward()
        for table in dynamic:
            table.tick()
        take_step(optimizers)
        losses += [each.detach() for each in own]
    return losses


def plain_loop(twin, steps, ahead_from=None, accumulated=1):
    """The unsharded model's losses. From the step `ahead_from` on, the next lookup precedes the update."""
    optimizer = dense_optimizer(twin)
    given = batches(None, steps)
    losses = []
    early = None
    for step, batch in enumerate(given):
        found = twin.sparse(batch.features) if early is None else early
        looks_ahead = ahead_from is not None and ahead_from <= step < len(given) - 1
        early = twin.sparse(given[step + 1].features) if looks_ahead else None
        loss = twin.loss_of(found)
        losses.append(loss.detach())
        if twin.training:
            loss.backward()
        if twin.training and (step + 1) % accumulated == 0:
            optimizer.step()
            optimizer.zero_grad()
    return losses


def assert_same_run(model, losses, twin, expected, group):
    mean = group.all_reduce(torch.stack(losses)).cpu() / group.size
    torch.testing.assert_close(mean, torch.stack(expected), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(whole_state(model, group), whole_state(twin), atol=1e-5, rtol=0)
