"""`torch.compile` on a whole sharded model, and the two pipelines that compile."""

import pytest
import torch
from torch._dynamo.exc import Unsupported
from torch.profiler import ProfilerActivity, profile
from torchrec.distributed.train_pipeline import (
    TorchCompileConfig,
    TrainPipelinePT2,
    TrainPipelineSparseDist,
    TrainPipelineSparseDistCompAutograd,
)

from coshard.errors import InputError
from tests.support.dynamic import whole_state
from tests.support.pipelines import (
    KEYS,
    Clicks,
    assert_same_run,
    batches,
    dense_optimizer,
    plain_loop,
    sharded_clicks,
)
from tests.support.ranks import run_ranks

KINDS = ["sum", "sequence"]
STEPS = range(12)
# By then every size has changed once, and has been compiled as a variable.
SETTLED = 7


class Graphs(list):
    """A back end that notes the operations of each graph."""

    def __call__(self, graph, _):
        self.append([getattr(node.target, "__name__", node.target) for node in graph.graph.nodes])
        return graph


def compiled_by_inductor(group, kind, is_piped):
    torch.compiler.reset()
    model = sharded_clicks(kind, group)
    optimizer = dense_optimizer(model)
    given = iter(batches(group, STEPS))
    if is_piped:
        model.compile()
        pipeline = TrainPipelineSparseDist(model, optimizer, group.device)
    else:
        compiled = torch.compile(model)

    def step():
        if is_piped:
            return pipeline.progress(given)
        optimizer.zero_grad()
        loss, output = compiled(next(given))
        loss.backward()
        optimizer.step()
        return output

    losses = [step() for _ in STEPS[:SETTLED]]
    with torch.compiler.set_stance("fail_on_recompile"), profile(activities=[ProfilerActivity.CPU]) as seen:
        losses += [step() for _ in STEPS[SETTLED:]]
    names = [event.name for event in seen.events()]
    assert sum("Call CompiledFxGraph" in name for name in names) == 2 * len(STEPS[SETTLED:])
    assert not {"aten::sin", "aten::cos", "aten::linear"} & set(names)
    twin = Clicks(kind)
    assert_same_run(model, losses, twin, plain_loop(twin, STEPS), group)


def compiled_with_and_without_a_pipeline(group, kind):
    # A fork drops torch's thread pool. This makes it again, before autograd's threads race to do so.
    torch.set_num_threads(1)
    for is_piped in (False, True):
        compiled_by_inductor(group, kind, is_piped)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_inductor_compiles_the_dense_part_as_one_graph_for_all_batch_sizes(kind):
    run_ranks(2, compiled_with_and_without_a_pipeline, kind, timeout=240)


def reads_the_output_in_a_loop(group):
    sparse = sharded_clicks("sum", group).module.sparse

    def loss_of(features):
        found = sparse(features)
        loss = 0
        for key in KEYS:
            loss = loss + found[key].sin().sum()
        return loss

    graphs = Graphs()
    features = batches(group, [0])[0].features
    torch.testing.assert_close(torch.compile(loss_of, backend=graphs)(features), loss_of(features))
    assert [graph.count("sin") for graph in graphs] == [len(KEYS)]
    torch.compiler.reset()
    with pytest.raises(Unsupported, match="pass fullgraph=False"):
        torch.compile(loss_of, backend=graphs, fullgraph=True)(features)


def test_a_loop_over_the_output_is_one_graph_and_fullgraph_names_the_remedy():
    run_ranks(1, reads_the_output_in_a_loop)


def averaging_optimizer(model, group):
    """For a model without DDP."""

    def average(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = group.all_reduce(parameter.grad) / group.size

    optimizer = dense_optimizer(model)
    optimizer.register_step_pre_hook(average)
    return optimizer


def under_compiling_pipelines(group, compiles_backward):
    for kind in KINDS:
        torch.compiler.reset()
        graphs = Graphs()
        # torch's compiled autograd refuses DDP.
        model = sharded_clicks(kind, group, with_ddp=not compiles_backward)
        if compiles_backward:
            model._compiled_autograd_options = {"backend": graphs, "dynamic": True, "fullgraph": False}
            pipeline = TrainPipelineSparseDistCompAutograd(
                model, averaging_optimizer(model, group), group.device
            )
        else:
            config = TorchCompileConfig(backend=graphs)
            pipeline = TrainPipelinePT2(model, dense_optimizer(model), group.device, config)
        given = iter(batches(group, range(6)))
        losses = [pipeline.progress(given) for _ in range(6)]
        assert any(("SinBackward0" if compiles_backward else "sin") in graph for graph in graphs), graphs
        twin = Clicks(kind)
        assert_same_run(model, losses, twin, plain_loop(twin, range(6)), group)


@pytest.mark.slow
@pytest.mark.parametrize("compiles_backward", [False, True], ids=["PT2", "CompAutograd"])
def test_a_pipeline_that_compiles_equals_a_plain_loop(compiles_backward):
    run_ranks(2, under_compiling_pipelines, compiles_backward)


def asks_for_one_backward_graph(group):
    model = sharded_clicks("sum", group, with_ddp=False)
    before = whole_state(model, group)
    pipeline = TrainPipelineSparseDistCompAutograd(model, dense_optimizer(model), group.device)
    with pytest.raises(InputError, match=r'TrainPipelineSparseDistCompAutograd .*"fullgraph": False'):
        pipeline.progress(iter(batches(group, STEPS)))
    torch.testing.assert_close(whole_state(model, group), before, atol=0, rtol=0)


def test_the_backward_pass_as_one_graph_is_refused_before_any_step():
    run_ranks(1, asks_for_one_backward_graph)
