"""Every pipeline of the installed TorchRec, against a plain loop and against stock sharders."""

from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torchrec.distributed import DistributedModelParallel, train_pipeline
from torchrec.distributed.sharding_plan import (
    construct_module_sharding_plan,
    data_parallel,
    get_default_sharders,
    table_wise,
)
from torchrec.distributed.train_pipeline.pipeline_stage import PipelineStage, SparseDataDistUtil
from torchrec.distributed.types import ShardingPlan

import coshard_torch
from coshard import Replicate
from coshard.errors import InputError
from tests.support import standin
from tests.support.dynamic import whole_state
from tests.support.layouts import layout
from tests.support.models import Model, bags_of
from tests.support.pipelines import (
    KEYS,
    Batch,
    Clicks,
    Head,
    HostStream,
    accumulating_loop,
    assert_same_run,
    batches,
    dense_and_tables,
    dense_optimizer,
    installed_pipelines,
    lend_host_streams,
    plain_loop,
    sharded_clicks,
)
from tests.support.ranks import run_ranks
from tests.support.recorded import ROOT

PIPELINES = installed_pipelines()
KINDS = ["sum", "sequence"]
STEPS = range(6)


def made(name, model, optimizer, device, **options):
    pipeline = PIPELINES[name](model, optimizer, device, **options)
    # TorchRec makes none on a CPU, and its prefetching pipeline then skips a stage.
    pipeline._data_dist_stream = HostStream()
    return pipeline


def stashing(name, model, optimizer, device):
    from torchrec.distributed.memory_stashing import MemoryStashingManager

    pipeline = made(name, model, optimizer, device, site_fqn="sparse")
    MemoryStashingManager.set_streams(HostStream())
    return pipeline


def accumulating(name, model, optimizer, device):
    inner = train_pipeline.TrainPipelineSparseDist(model, optimizer, device)
    return PIPELINES[name](inner, optimizer, model, train_pipeline.GradientAccumulationConfig(num_steps=2))


class Staged:
    """`StagedTrainPipeline` only prepares batches, and leaves the step to the script."""

    def __init__(self, name, model, optimizer, device, then=None):
        self._model = model
        self._optimizer = optimizer
        stream = HostStream()
        util = SparseDataDistUtil(model, stream, **({f"{then}_stream": stream} if then else {}))
        stages = [PipelineStage("ids", util.start_sparse_data_dist, stream, util.wait_sdd_fill_callback)]
        if then:
            second = util.prefetch if then == "prefetch" else util.start_embedding_lookup
            stages.append(PipelineStage(then, second, stream))
        self._pipeline = PIPELINES[name](stages)

    def progress(self, given):
        loss, output = self._model(self._pipeline.progress(given))
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return output


class Use(NamedTuple):
    """One way to run a pipeline, and the arguments of the `plain_loop` that it must equal."""

    make: object = made
    loop: dict = {}  # noqa: RUF012
    trains: bool = True


def using(**options):
    return partial(made, **options)


USES = {
    "TrainPipelineBase": [Use()],
    "TrainPipelineSparseDist": [Use(), Use(trains=False)],
    "TrainPipelineSparseDistLite": [Use()],
    "TrainPipelineSparseDistT": [Use()],
    "PrefetchTrainPipelineSparseDist": [Use()],
    "TrainPipelineFusedSparseDist": [Use(), Use(using(embedding_lookup_after_data_dist=True))],
    "TrainPipelineSemiSync": [Use(), Use(using(start_batch=2), {"ahead_from": 2})],
    "TrainEvalHybridPipelineBase": [Use(), Use(trains=False)],
    "TrainPipelineSparseDistBwdOpt": [Use(using(site_fqn="sparse"))],
    "TrainPipelineSparseDistOptStash": [Use(stashing)],
    "TrainPipelineSparseDistEmbStash": [Use(using(site_fqn="top"))],
    "TrainPipelinePrefetchEMS": [Use(using(site_fqn="top"))],
    "TrainPipelinePEC": [Use()],
    "EvalPipelineSparseDist": [Use(trains=False)],
    "EvalPipelineFusedSparseDist": [Use(trains=False)],
    "EvalPipelineCPUSparse": [Use(trains=False), Use(using(pipeline_depth=1), trains=False)],
    "GradientAccumulationWrapper": [Use(accumulating, {"accumulated": 2})],
    "StagedTrainPipeline": [
        Use(Staged),
        Use(partial(Staged, then="prefetch")),
        Use(partial(Staged, then="embedding_lookup"), {"ahead_from": 0}),
    ],
}
# test_compiling.py runs these.
COMPILING = {"TrainPipelinePT2", "TrainPipelineSparseDistCompAutograd"}


def needs(name):
    return pytest.mark.skipif(name not in PIPELINES, reason=f"this TorchRec has no {name}")


def test_every_installed_pipeline_is_tested_and_in_the_manual():
    assert {"TrainPipelineSemiSync", "StagedTrainPipeline"} <= set(PIPELINES) <= set(USES) | COMPILING
    manual = (ROOT / "docs" / "pipelines.md").read_text(encoding="utf-8")
    assert [name for name in PIPELINES if f"`{name}`" not in manual] == []


def equals_a_plain_loop(group, name, use, kind):
    model = sharded_clicks(kind, group, layout([0, 1], Replicate()))
    twin = Clicks(kind)
    optimizer = dense_optimizer(model)
    if not use.trains:
        # Until they are trained, dynamic tables give only zeros.
        model(*batches(group, [0]))[0].backward()
        twin(*batches(None, [0]))[0].backward()
    pipeline = use.make(name, model.train(use.trains), optimizer, group.device)
    given = iter(batches(group, STEPS))
    losses = [pipeline.progress(given) for _ in STEPS]
    expected = plain_loop(twin.train(use.trains), STEPS, **use.loop)
    assert_same_run(model, losses, twin, expected, group)


def each_equals_a_plain_loop(group, kind):
    lend_host_streams()
    for name in sorted(set(PIPELINES) - COMPILING):
        for use in USES[name]:
            try:
                equals_a_plain_loop(group, name, use, kind)
            except BaseException as error:
                error.add_note(f"under {name}, as {use}")
                raise


@pytest.mark.parametrize("kind", KINDS)
def test_each_pipeline_equals_a_plain_loop_over_the_unsharded_model(kind):
    run_ranks(2, each_equals_a_plain_loop, kind)


def each_steps_the_tables(group):
    lend_host_streams()
    for name in sorted(set(PIPELINES) - COMPILING):
        for use in (each for each in USES[name] if each.trains):
            model = sharded_clicks("sum", group, layout([0, 1], Replicate()), update="step")
            optimizer = dense_optimizer(model) if name == STASHING else dense_and_tables(model)
            pipeline = use.make(name, model, optimizer, group.device)
            given = iter(batches(group, STEPS))
            losses = []
            for _ in STEPS:
                losses.append(pipeline.progress(given))
                if name == STASHING:
                    model.fused_optimizer.step()
            passes = use.loop.get("accumulated")
            twin = Clicks("sum", optimizer=None) if passes else Clicks("sum")
            expected = (
                accumulating_loop(twin, STEPS, passes) if passes else plain_loop(twin, STEPS, **use.loop)
            )
            try:
                assert_same_run(model, losses, twin, expected, group)
            except AssertionError as error:
                error.add_note(f"under {name}, as {use}")
                raise


@pytest.mark.slow
def test_each_pipeline_steps_tables_that_keep_their_gradients():
    run_ranks(2, each_steps_the_tables)


class Fixed(Model):
    """Fixed tables, which stock sharders can run too."""

    def __init__(self, sequences, optimizer=torch.optim.Adagrad):
        super().__init__(sequences, optimizer, shapes={"a": (40, 8), "b": (9, 8)}, eps=1e-3)
        self.sequences = sequences
        self.top = Head(ranks=2)

    def forward(self, batch):
        found = self.sparse(batch.features)
        keys = ["a", "shared@a", "shared@b"]
        loss = self.top([found[key].values() if self.sequences else found[key] for key in keys])
        return loss, loss.detach()


def under_a_stock_plan(net, placed, sharders):
    """Each rank keeps its own dense layer, since stock sharders' hook would step it while DDP is summing."""
    weights = {key: value.clone() for key, value in net.state_dict().items()}
    plan = ShardingPlan({"sparse": construct_module_sharding_plan(net.sparse, placed, None, 2, 2, "cpu")})
    model = DistributedModelParallel(net, plan=plan, sharders=sharders, init_data_parallel=False)
    model.load_state_dict(weights)
    return model


def run_fixed(group, model, optimizer, name, **options):
    pipeline = made(name, model, optimizer, group.device, **options)
    given = iter([Batch(bags_of(range(12)[group.rank :: 2], step)) for step in STEPS])
    return [pipeline.progress(given) for _ in STEPS], whole_state(model, group)


def equals_stock_sharders(group, name, options):
    lend_host_streams()
    placed = {"a": table_wise(0, compute_kernel="fused"), "b": table_wise(1, compute_kernel="fused")}
    for sequences in (False, True):
        found = []
        for sharders in (get_default_sharders(), coshard_torch.sharders()):
            model = under_a_stock_plan(Fixed(sequences), placed, sharders)
            found.append(run_fixed(group, model, dense_optimizer(model), name, **options))
        torch.testing.assert_close(*found, atol=1e-5, rtol=1e-5)
        assert not torch.equal(model.module.top.linear.weight, Fixed(sequences).top.linear.weight)


HOOKING = "TrainPipelineSparseDistBwdOpt"
STASHING = "TrainPipelineSparseDistOptStash"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("TrainPipelineSemiSync", {"start_batch": 2, "stash_gradients": True}),
        pytest.param(HOOKING, {"site_fqn": "sparse"}, marks=needs(HOOKING)),
    ],
)
def test_a_pipeline_that_reorders_the_step_does_so_as_under_stock_sharders(name, options):
    run_ranks(2, equals_stock_sharders, name, options)


def steps_a_dense_table(group):
    lend_host_streams()
    placed = {"a": data_parallel(), "b": data_parallel()}
    found = []
    for name, options in (("TrainPipelineBase", {}), (HOOKING, {"site_fqn": "sparse"})):
        model = under_a_stock_plan(Fixed(False, optimizer=None), placed, coshard_torch.sharders())
        found.append(run_fixed(group, model, torch.optim.SGD(model.parameters(), lr=0.1), name, **options))
    torch.testing.assert_close(*found)
    first = Fixed(False).sparse.embedding_bags["a"].weight
    assert not torch.equal(model.module.sparse.embedding_bags["a"].weight, first)


@needs(HOOKING)
def test_the_optimizer_in_the_backward_hook_steps_tables_on_the_dense_kernel():
    run_ranks(2, steps_a_dense_table)


def hooks_the_backward_exchange(group):
    lend_host_streams()
    model = sharded_clicks("sum", group)
    weight = model.module.sparse.embedding_bags["d"].weight
    pipeline = stashing(STASHING, model, dense_optimizer(model), group.device)
    seen = []
    pipeline.register_backward_hook(
        pipeline._output_dist_site, lambda _: seen.append(weight.detach().clone())
    )
    pipeline.progress(iter(batches(group, STEPS)))
    (before_update,) = seen
    assert not torch.equal(before_update, weight)


@needs(STASHING)
def test_any_other_hook_on_the_backward_exchange_runs_before_the_update():
    run_ranks(2, hooks_the_backward_exchange)


def stashes_the_tables_state(group):
    lend_host_streams()
    model = sharded_clicks("sum", group)
    pipeline = stashing(STASHING, model, model.fused_optimizer, group.device)
    with pytest.raises(InputError, match=r"OptStash .* give it only the dense optimizer"):
        pipeline.progress(iter(batches(group, STEPS)))


@needs(STASHING)
def test_a_pipeline_that_would_free_the_tables_optimizer_state_is_refused():
    run_ranks(2, stashes_the_tables_state)


def looks_up_in_a_thread(group):
    lend_host_streams()
    model = sharded_clicks("sum", group).eval()
    pipeline = made("EvalPipelineCPUSparse", model, dense_optimizer(model), group.device, multi_thread=True)
    with pytest.raises(InputError, match=r"EvalPipelineCPUSparse .* pass multi_thread=False"):
        pipeline.progress(iter(batches(group, STEPS)))


@needs("EvalPipelineCPUSparse")
def test_a_pipeline_that_looks_ids_up_in_a_second_thread_is_refused_on_several_ranks():
    run_ranks(2, looks_up_in_a_thread)


class Event:
    """Of the stand-in device."""

    def record(self):
        self.seen = torch.npu.current_stream().seen.copy()

    def wait(self):
        torch.npu.current_stream().wait_stream(self)


def looks_up_on_another_stream(group, kind, name, options, loop):
    torch.npu.Event = Event
    standin.Stream.record_event = lambda stream: SimpleNamespace(seen=stream.seen.copy())
    standin.Stream.wait_event = standin.Stream.wait_stream
    device_module = torch.get_device_module
    # TorchRec asks for CUDA's module where it has made no stream itself.
    torch.get_device_module = lambda *_: device_module(group.device)
    model = sharded_clicks(kind, group, layout([0, 1], Replicate()), kernel="torch")
    pipeline = PIPELINES[name](model, dense_optimizer(model), group.device, **options)
    pipeline._memcpy_stream = standin.Stream()
    pipeline._data_dist_stream = standin.Stream()
    pipeline._emb_lookup_stream = standin.Stream()
    pipeline._stream_context = torch.npu.stream
    torch.npu.synchronize()
    given = iter(batches(group, range(3)))
    standin.start_stepping()
    losses = [pipeline.progress(given) for _ in range(3)]
    twin = Clicks(kind)
    assert_same_run(model, losses, twin, plain_loop(twin, range(3), **loop), group)


@pytest.mark.parametrize(
    ("kind", "name", "options", "loop"),
    [
        ("mean", "TrainPipelineFusedSparseDist", {}, {}),
        ("sequence", "TrainPipelineSemiSync", {"start_batch": 1}, {"ahead_from": 1}),
    ],
)
def test_streams_are_ordered_and_recorded_where_ids_are_looked_up_on_another(kind, name, options, loop):
    run_ranks(2, looks_up_on_another_stream, kind, name, options, loop, standin={})


def loops_over_sequences(group):
    found = sharded_clicks("sequence", group).module.sparse(batches(group, [0])[0].features)
    assert list(found) == KEYS
    assert "x" in found
    assert "z" not in found


def test_a_script_can_loop_over_the_keys_of_sequences():
    run_ranks(1, loops_over_sequences)
