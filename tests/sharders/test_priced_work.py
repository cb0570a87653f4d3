"""A step on the stand-in makes the launches, the calls and the sorts that its plan priced."""

from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, get_args

import pytest

import coshard
from coshard import HardwareProfile, Replicate, Shard, Topology, Workload
from coshard.cost.loads import Load
from coshard.plan.shrink import shrink_plan
from coshard.schedule.sort_room import SPARE_ENTRIES
from coshard.topology.hardware import Rates
from coshard.workload.optimizers import TimedOptimizer
from coshard_torch.adapter.exchange_formats import codecs_named
from coshard_torch.commands.measuring import generated_batch
from coshard_torch.diagnostics.trial import PRIMITIVES
from coshard_torch.kernels.numba import NUMBA
from coshard_torch.primitives.backend import REFERENCE, Backend
from coshard_torch.primitives.data import Batch
from coshard_torch.step.autograd import PendingOutput
from coshard_torch.step.context import BatchShape, Settings
from coshard_torch.step.engine import Engine, Setup
from coshard_torch.step.vectors import Training
from coshard_torch.tables.optimizer import OptimizerSpec
from coshard_torch.transport.choice import transport_for
from tests.support import standin
from tests.support.layouts import layout, machine, plan_of
from tests.support.ranks import run_ranks
from tests.support.recorded import WORKLOADS

pytest.importorskip("triton")

BATCH = 32
QUICK = ("criteo_terabyte", "mlperf_dcnv2", "nvidia_tiny", "sequences", "taobao")
EXAMPLES = [
    pytest.param(path.stem, marks=[pytest.mark.slow] * (path.stem not in QUICK))
    for path in sorted(WORKLOADS.iterdir())
]


class Work(NamedTuple):
    """The keys that routing sorts, and those that the updates do."""

    usage: standin.Usage
    routed: list
    updated: list


def steps_of(plan, group, kernel, backend):
    """For each collection, its engine, a batch and the shape of that."""
    for _, members in groupby(sorted(plan.tables.values(), key=collection_of), collection_of):
        tables = list(members)
        optimizers = [OptimizerSpec(table.optimizer or "sgd") for table in tables]
        settings = Settings(kernel, codecs=codecs_named(plan.exchange_dtype, plan.world_size))
        setup = Setup(
            [plan.layouts[table.name] for table in tables], plan.machine.pod_ranks, settings, backend
        )
        engine = Engine(tables, optimizers, setup, transport_for(group))
        batch = generated_batch(tables, BATCH, 0, group)
        features = sum(len(table.pooling_factors) for table in tables)
        yield engine, batch, BatchShape(tuple(range(features)), (BATCH,) * features)


def collection_of(table):
    return str(table.collection)


def finish(engine, received, plan):
    if plan.workload.inference:
        engine.look_up(received).finish_forward()
    else:
        output = PendingOutput(engine, received, Training(0.5), {}).wait()
        output.backward(output.detach())


def triton_without_its_kernels():
    """They are counted, and the references do their work, which takes Triton's interpreter far longer."""
    from coshard_torch.kernels.triton import TRITON

    def both(name):
        def call(*arguments):
            getattr(TRITON, name)(*arguments)
            with standin.uncounted():
                return getattr(REFERENCE, name)(*arguments)

        return call

    return Backend("triton", **{name: both(name) for name in PRIMITIVES})


def work_on_the_device(group, plan):
    routed = []
    updated = []
    steps = list(steps_of(plan, group, "auto", triton_without_its_kernels()))
    with standin.counting() as usage:
        for engine, batch, shape in steps:
            with standin.counting() as routing:
                # The sharders keep a copy, since a loader may refill its buffers.
                kept = Batch(batch.ids.clone(), batch.lengths.clone())
                received = engine.send_counts(kept, shape).wait_for_counts().wait_for_ids()
            with standin.counting() as rest:
                finish(engine, received, plan)
            routed += routing.sorted
            updated += rest.sorted
    return Work(usage, routed, updated)


def calls_of_fbgemm(group, plan):
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen

    calls = []
    forward = SplitTableBatchedEmbeddingBagsCodegen.forward
    SplitTableBatchedEmbeddingBagsCodegen.forward = lambda *given: calls.append(1) or forward(*given)
    for engine, batch, shape in steps_of(plan, group, "fbgemm", NUMBA):
        finish(engine, engine.send_counts(batch, shape).wait_for_counts().wait_for_ids(), plan)
    return len(calls)


def priced(plan, load, *units):
    """By rank, how many units of these kinds of work the plan pays for."""
    rates = {
        name: dict.fromkeys(get_args(TimedOptimizer), float(name in units))
        if isinstance(rate, dict)
        else float(name in units)
        for name, rate in Rates.of_bandwidth(1, 1)
    }
    counting = machine(plan.world_size, plan.machine.pod_ranks, "npu", HardwareProfile(rates=Rates(**rates)))
    return replace(plan, machine=counting).estimate.cost[load]


def example_plan(name, **settings):
    """For two devices that have room for it, with tables that are then made small."""
    workload = Workload.load(WORKLOADS / f"{name}.json")
    roomy = HardwareProfile.preset("ascend-910c").model_copy(update={"hbm_cap": 2**48})
    plan = shrink_plan(coshard.make_plan(workload, Topology(2, "npu"), hardware=roomy), 200)
    # Generated ids are shuffled by a hash, which would leave a third of so few rows unread.
    tables = [
        dict(table) | {"access": table.access and table.access.model_copy(update={"shuffled": False})}
        for table in plan.workload.tables
    ]
    small = plan.workload.replace(tables=tables, batch_size=BATCH, global_batch_size=None, **settings)
    return replace(plan, workload=small)


def assert_runs_as_priced(plan):
    standing_in = {"ascend": True, "triton": True, "interprets": False}
    ranks = run_ranks(
        plan.world_size, work_on_the_device, plan, standin=standing_in, local=plan.machine.pod_ranks
    )
    busiest = max((each.usage for each in ranks), key=lambda usage: usage.launches.total())
    assert busiest.launches.total() == sum(each.launches for each in plan.estimate.overheads), (
        busiest.launches
    )
    assert busiest.waits.total() == sum(each.waits for each in plan.estimate.overheads), busiest.waits
    assert not any(each.usage.on_ai_cpu for each in ranks)
    return ranks


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_examples_launches_and_sorted_ids(name):
    plan = example_plan(name)
    to_route = priced(plan, Load.ROUTING, "split_id")
    to_update = priced(plan, Load.UPDATE, "update_id")
    for rank, work in enumerate(assert_runs_as_priced(plan)):
        # Bags have random lengths, and repeats are random too.
        assert (
            0.95 * to_route[rank]
            <= sum(work.routed)
            <= 1.05 * to_route[rank] + SPARE_ENTRIES * len(work.routed)
        )
        assert sum(work.updated) == pytest.approx(to_update[rank], rel=0.05)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_examples_calls_of_fbgemm(name):
    # On a CPU, fbgemm has no Adam.
    plan = example_plan(name, optimizer="adagrad")
    stores = [each for each in plan.estimate.overheads if each.name == "a store"]
    assert max(run_ranks(2, calls_of_fbgemm, plan)) == sum(each.calls for each in stores)


TABLE = {"name": "t", "num_embeddings": 256, "embedding_dim": 8, "pooling_factors": [3]}
BY_ROWS = layout(range(4), Shard(0))
KINDS = {
    "whole": (TABLE, layout([0]), {}),
    "sparse": (TABLE, replace(BY_ROWS, exchange="sparse"), {}),
    "unique means": (TABLE | {"pooling": "mean"}, replace(BY_ROWS, exchange="unique"), {}),
    "copies": (TABLE, layout(range(4), Replicate()), {}),
    "copies under Adam": (TABLE, layout(range(4), Replicate()), {"optimizer": "adam"}),
    "copies in groups": (TABLE, layout([[0, 1], [2, 3]], Replicate(), Shard(0)), {}),
    "relays": (TABLE, layout([[0, 1], [2, 3]], Shard(0, 0), Shard(0, 1), reduction="host"), {}),
    "fp16 exchange": (TABLE, BY_ROWS, {"exchange_dtype": "fp16"}),
    "int8 exchange": (TABLE, BY_ROWS, {"exchange_dtype": "int8"}),
    "inference": (TABLE, BY_ROWS, {"inference": True}),
    "dynamic": (TABLE | {"dynamic": True}, BY_ROWS, {}),
    "dynamic under LFU": (TABLE | {"dynamic": {"eviction": "lfu"}}, layout([0], exchange="unique"), {}),
    "dynamic inference": (TABLE | {"dynamic": True}, BY_ROWS, {"inference": True}),
    "an odd band": (TABLE | {"embedding_dim": 7}, layout([0], Shard(1)), {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_launches_of_each_kind_of_table(kind):
    table, chosen, settings = KINDS[kind]
    tables = [table, TABLE | {"name": "beside it"}]
    assert_runs_as_priced(
        plan_of(tables, [chosen, BY_ROWS], 4, 2, device="npu", batch_size=BATCH, **settings)
    )


def test_a_single_device_assembles_nothing():
    assert_runs_as_priced(plan_of([TABLE], [layout([0])], 1, device="npu", batch_size=BATCH))
