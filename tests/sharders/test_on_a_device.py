"""The whole step on a strict stand-in for an accelerator, which also counts what the host does."""

import contextlib
import itertools
import random
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.planner import Topology
from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist

import coshard
import coshard_torch
from coshard import InputError, Mesh, Replicate, Shard, Workload
from coshard.placement.layout import Layout, Region
from coshard.plan.shrink import shrink_plan
from coshard.schedule.sort_room import SortRoom
from coshard_torch import comm
from coshard_torch.commands import job
from coshard_torch.commands.comparison import compare
from coshard_torch.commands.model import with_module_names
from coshard_torch.kernels import choice
from coshard_torch.primitives.backend import REFERENCE
from tests.support import standin
from tests.support.batches import use_small_batches
from tests.support.devices import needs_interpreter
from tests.support.layouts import layout, plan_of, random_layout, random_plan
from tests.support.models import TABLES, Model, assert_same_weights, bags_of, loss_of, sharded, train
from tests.support.ranks import run_ranks
from tests.support.recorded import WORKLOADS
from tests.support.steps import ASCEND, WITH_TRITON, Batch, one_step

INTERLEAVED = layout([0, 1], Shard(0, split_factor=10**9))


def strictness(group):
    here, side = torch.ones(3).to(group.device), standin.Stream()
    with pytest.raises(RuntimeError, match="both npu and cpu"):
        here + torch.ones(3)
    standin.start_stepping()
    with torch.npu.stream(side):
        made = torch.zeros(3, device=group.device)
    with pytest.raises(RuntimeError, match="without waiting for the stream"):
        made + 1
    torch.npu.current_stream().wait_stream(side)
    with pytest.raises(RuntimeError, match="without record_stream"):
        made + 1
    made.record_stream(torch.npu.current_stream())
    with standin.counting() as usage:
        large = torch.tensor([2**24 + 1]).to(group.device, non_blocking=True)
        assert large.div(1, rounding_mode="trunc").item() == 2**24
        (made + 1).long().sort()
    assert usage.waits == {"upload from pageable memory": 1, "_local_scalar_dense": 1}
    assert (usage.uploads, usage.on_ai_cpu) == (1, {"sort": 1})


def test_the_stand_in_is_strict():
    run_ranks(1, strictness, standin=ASCEND)


def random_layouts_match(group):
    for seed, optimizer in enumerate(["sgd", "adagrad", "rowwise_adagrad", "adam"]):
        plan = shrink_plan(
            random_plan(random.Random(seed), 2, 1 + seed % 2, tables=3, optimizer=optimizer), 300
        )
        assert all(each.passes for each in compare(plan, group, batch_size=5)), seed


def test_random_layouts_match_the_unsharded_model_on_an_ascend():
    run_ranks(2, random_layouts_match, standin=ASCEND)


class WithLoss(Model):
    def forward(self, batch):
        output = self.sparse(batch.features)
        loss = 2 * sum((3 * output[key]).sin().sum() for key in ("a", "shared@a", "shared@b")) / 8
        return loss, loss.detach()


def pipelined_on_streams(group, kernel, kind):
    layouts = [layout([0, 1], Shard(0), exchange="unique"), layout([0, 1], Replicate())]
    reference = Model(optimizer=torch.optim.Adagrad, eps=1e-3)
    model = sharded(
        WithLoss(optimizer=torch.optim.Adagrad, eps=1e-3),
        layouts,
        group,
        kernel=kernel,
        fused_params={"prefetch_pipeline": True},
    )
    pipeline = kind(model, model.fused_optimizer, group.device)
    # TorchRec makes its streams only for devices that it knows.
    pipeline._memcpy_stream, pipeline._data_dist_stream = standin.Stream(), standin.Stream()
    pipeline._prefetch_stream, pipeline._default_stream = standin.Stream(), torch.npu.current_stream()
    pipeline._stream_context = torch.npu.stream
    standin.start_stepping()
    batches = iter([Batch(bags_of(range(12)[group.rank :: 2], step)) for step in range(3)])
    for _ in range(3):
        pipeline.progress(batches)
    train(reference, None, range(3))
    assert_same_weights(model, reference, group)


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("torch", TrainPipelineSparseDist),
        pytest.param("triton", TrainPipelineSparseDist, marks=needs_interpreter),
        ("torch", PrefetchTrainPipelineSparseDist),
    ],
)
def test_a_pipeline_orders_and_records_its_streams(kernel, kind):
    run_ranks(2, pipelined_on_streams, kernel, kind, standin={"triton": kernel == "triton"})


def pipelined_without_room(group, kernel):
    """Only rank 1 guesses wrongly, and it does so for every batch."""
    guesses = itertools.cycle([1, 10**6] if group.rank else [10**6])
    with mock.patch.object(SortRoom, "guess", side_effect=lambda _: next(guesses)) as guess:
        pipelined_on_streams(group, kernel, TrainPipelineSparseDist)
    return guess.call_count


@pytest.mark.parametrize("kernel", [pytest.param("triton", marks=needs_interpreter), "torch"])
def test_all_ranks_route_a_batch_again_if_one_had_no_room_for_it(kernel):
    counts = run_ranks(2, pipelined_without_room, kernel, standin={"triton": kernel == "triton"})
    assert min(counts) >= 2 * 3


def reshard_save_and_resume(group, folder):
    def build(layouts):
        return sharded(Model(optimizer=torch.optim.Adagrad, eps=1e-3), layouts, group)

    reference, rng = Model(optimizer=torch.optim.Adagrad, eps=1e-3), random.Random(0)
    model = build([layout([0]), INTERLEAVED])
    train(model, group, [0])
    use_small_batches(512)
    coshard_torch.reshard(model, plan_of(TABLES, [random_layout(rng, table, 2) for table in TABLES], 2))
    with standin.counting() as unmarked:
        train(model, group, [1])
    coshard_torch.save_checkpoint(folder, model, incremental=True)
    with standin.counting() as marked:
        train(model, group, [1])
    assert marked.waits == unmarked.waits
    coshard_torch.save_checkpoint(folder, model, incremental=True, wait=False)
    # Each rank lacks one of the tables.
    model = build([layout([1]), layout([0])])
    coshard_torch.load_checkpoint(folder, model)
    train(model, group, [2])
    train(reference, None, [0, 1, 1, 2])
    assert_same_weights(model, reference, group)


@pytest.mark.parametrize("backend", ["cpu:gloo,npu:hccl", "hccl", None])
def test_resharding_saving_and_resuming_whatever_back_end_was_named(backend, tmp_path):
    run_ranks(2, reshard_save_and_resume, tmp_path, standin=ASCEND, backend=backend)


def planned_device(group):
    planner = coshard_torch.Planner()
    planner.collective_plan(Model(device="meta"), coshard_torch.sharders(), dist.group.WORLD)
    return dist.get_backend(), planner.last_plan.machine.compute_device, planner.last_plan.machine.hbm_cap


def test_a_job_with_no_back_end_named_plans_for_its_accelerator():
    assert run_ranks(2, planned_device, standin=ASCEND, backend=None) == [("undefined", "npu", (2**36,))] * 2


@pytest.mark.parametrize(
    ("hardware", "stated", "gibibytes"),
    [("ascend-910b", None, 64), ("ascend-910b", 32, 32), (None, None, 128)],
)
def test_a_vendors_default_memory_does_not_override_the_profile(hardware, stated, gibibytes, monkeypatch):
    monkeypatch.setattr("torchrec.distributed.planner.types.HBM_CAP", 128 * 2**30)
    topology = Topology(2, "cuda", hbm_cap=stated and stated * 2**30)
    topology._compute_device = "npu"
    planner = coshard_torch.Planner(topology, hardware=hardware)
    planner.plan(Model(device="meta"), coshard_torch.sharders())
    assert planner.last_plan.machine.hbm_cap == (gibibytes * 2**30,)


def planned_for_two_gpus(name):
    plan = coshard.make_plan(
        Workload.load(WORKLOADS / f"{name}.json"), coshard.Topology(2, "cuda"), hardware="h200"
    )
    return with_module_names(shrink_plan(plan, 8))


@needs_interpreter
def test_a_step_waits_once_and_makes_at_most_25_launches():
    plans = [planned_for_two_gpus(name) for name in ("criteo_terabyte", "mlperf_dcnv2")]
    for plan, (routing, whole) in (
        pair
        for rank in run_ranks(2, one_step, plans, "auto", standin=WITH_TRITON)
        for pair in zip(plans, rank, strict=True)
    ):
        print(f"{whole.launches.total()} launches, {whole.uploads} uploads, {dict(whole.waits)}")
        assert not routing.waits
        assert whole.waits == {"copy to the host": 1}
        assert whole.launches["triton _look_up"]
        assert whole.launches.total() <= 25, whole.launches
        assert whole.launches.total() == sum(each.launches for each in plan.estimate.overheads)


@pytest.mark.parametrize("kernel", [pytest.param("triton", marks=needs_interpreter), "torch"])
def test_launches_and_waits_do_not_grow_with_the_tables(kernel):
    ways = [
        layout([0]),
        layout([1]),
        layout([0, 1], Replicate()),
        layout([0, 1], Shard(0), exchange="unique"),
    ]
    described = [{"name": f"t{n}", "num_embeddings": 8, "embedding_dim": 16} for n in range(24)]
    plans = [plan_of(described[:count], (ways * 6)[:count], 2) for count in (8, 24)]
    options = {"ascend": True, "triton": kernel == "triton"}
    for (routing, few), (_, many) in run_ranks(2, one_step, plans, kernel, standin=options):
        assert not routing.waits
        assert (many.launches, many.waits, many.uploads) == (few.launches, few.waits, few.uploads)


def test_the_reference_leaves_nothing_to_an_ascends_ai_cpu():
    plans = [planned_for_two_gpus("mlperf_dcnv2")]
    exchanges = [layout([0, 1], Shard(0), exchange=name) for name in ("dense", "sparse", "unique")]
    table = {
        "num_embeddings": 50,
        "embedding_dim": 8,
        "pooling": "mean",
        "data_type": "fp16",
        "pooling_factors": [3],
    }
    tables = [{"name": f"t{n}"} | table for n in range(4)]
    plans.append(plan_of(tables, [*exchanges, layout([0, 1], Replicate())], 2, optimizer="adam"))
    for routing, whole in run_ranks(2, one_step, plans, "auto", standin=ASCEND)[0]:
        assert not routing.waits
        assert not whole.on_ai_cpu
        assert set(whole.waits) == {"copy to the host", "nonzero"}
        assert not {"repeat_interleave", "_embedding_bag", "_embedding_bag_forward_only"} & set(
            whole.launches
        )


def with_a_plug_in(group, fault):
    calls = []

    def look_up(storage, bags, replies, vectors):
        calls.append(1)
        REFERENCE.look_up(storage, bags, replies, vectors)
        if fault == "wrong" and group.rank == 1:
            vectors.arena.add_(1e-3)
        if fault == "raises":
            raise OSError("no compiler")

    choice.plugged_in = lambda name: replace(comm.devices.NPU, primitives=lambda: {"look_up": look_up})
    said = {
        "wrong": "on rank 1: look_up differs from the reference",
        "raises": "on rank 0: OSError: no compiler",
    }
    with pytest.warns(UserWarning, match=said[fault]) if fault else contextlib.nullcontext():
        model = sharded(Model(optimizer=torch.optim.SGD), [layout([0]), layout([1])], group)
    checked, reference = len(calls), Model(optimizer=torch.optim.SGD)
    train(model, group, [0])
    train(reference, None, [0])
    assert_same_weights(model, reference, group)
    assert len(calls) - checked == (fault is None)


@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_a_back_end_is_used_only_if_it_passes_its_check_on_every_rank(fault):
    run_ranks(2, with_a_plug_in, fault, standin={})


def triton_by_name(group):
    with pytest.raises(InputError, match="the triton kernel cannot be used: it is not installed"):
        sharded(Model(), [layout([0])] * 2, group, kernel="triton")


def test_a_kernel_that_was_asked_for_by_name_is_never_replaced():
    run_ranks(1, triton_by_name, standin={})


def tables_in_host_memory(group, folder):
    shapes, rows = {"a": (20_000, 16), "b": (9, 16)}, 20_000
    tables = [TABLES[0] | {"num_embeddings": rows}, TABLES[1]]

    def build(*placements):
        on_host = Layout((Region(Mesh([0, 1]), placements, host_cache=0.1),))
        model = Model(optimizer=torch.optim.Adagrad, shapes=shapes, device="meta", eps=1e-3)
        return sharded(model, [on_host, layout([0])], group, tables)

    for placement in (Shard(0), Shard(0, split_factor=rows)):
        model = build(placement)
        loss_of(model(bags_of(range(4)).to(group.device))).backward()
        with standin.counting() as usage:
            value = model.state_dict()["sparse.embedding_bags.a.weight"]
        assert usage.largest_allocation < 1000
        assert {shard.tensor.device.type for shard in value.local_shards()} == {"cpu"}
        assert {shard.placement.device().type for shard in value.metadata().shards_metadata} == {"cpu"}
        coshard_torch.save_checkpoint(folder, model)
        coshard_torch.load_checkpoint(folder, build(Shard(1)))


def test_tables_in_host_memory_stay_there_in_a_state_dict(tmp_path):
    run_ranks(2, tables_in_host_memory, tmp_path, standin={})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "NCCL error in: x.cpp:1, unhandled system error\nLast error: no space in /dev/shm",
            "NCCL failed: .*/dev/shm",
        ),
        ("HCCL error: EI0006 getting socket failed", "HCCL failed: .*EI0006"),
        ("NCCL Watchdog caught collective operation timeout: ALLTOALL", "another rank died.*ALLTOALL"),
        (
            "[gloo/pair.cc:534] Connection closed by peer",
            r"another rank died, or was silent for 9 s \(Connection",
        ),
    ],
)
def test_a_failed_collective_is_reported_in_the_librarys_own_words(text, expected):
    assert re.match(expected, job.explain_failure(RuntimeError(text), 9), re.S)
    assert job.explain_failure(RuntimeError("shapes differ"), 9) is None
