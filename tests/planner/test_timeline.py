"""A step's phases against closed forms, and the presets against published measurements."""

import json
import statistics
from dataclasses import replace
from functools import partial

import pytest

from coshard import (
    Cluster,
    HardwareProfile,
    InputError,
    NoPlanError,
    Replicate,
    Topology,
    Workload,
    make_plan,
)
from coshard.cost.loads import Load
from coshard.report.summary import notes
from coshard.topology.files import read_preset
from coshard.topology.presets import preset_names
from tests.support.layouts import layout, machine, plan_of
from tests.support.recorded import ROOT

LINKS = HardwareProfile(intra_host_bw=1e8, inter_host_bw=1e7, hbm_mem_bw=1e9, latency=0.01)
LEFT_OUT = json.loads((ROOT / "tests" / "data" / "nccl_left_out.json").read_text())
GIB = 2**30


def table(name="t", dim=128, pooling=1, rows=10**6, **more):
    return {"name": name, "num_embeddings": rows, "embedding_dim": dim, "pooling_factors": [pooling], **more}


def on(hardware, tables, layouts, world=2, local=None, **settings):
    plan = plan_of(tables, layouts, world, local, **{"batch_size": 1024} | settings)
    return replace(plan, machine=machine(world, local, "cuda", hardware))


def phases(*arguments, **settings):
    return on(*arguments, **settings).estimate.timeline.phases


def test_ranks_wait_for_the_slowest_in_every_phase():
    """One rank is busy looking up, and the other sending.

    Their sums are alike, and the step is far longer.
    """
    plan = on(LINKS, [table("deep", 32, 60), table("wide", 512)], [layout([0]), layout([1])])
    found, cost = plan.estimate.timeline.phases, plan.estimate.cost
    assert (
        found["forward_exchange"] == found["backward_exchange"] == pytest.approx(0.01 + 1024 * 512 * 4 / 1e8)
    )
    assert found["update"] == pytest.approx(cost[Load.UPDATE, 0])
    assert plan.step_ms == pytest.approx(sum(found.values()), rel=1e-5)
    assert plan.step_ms > 1.1 * plan.estimate.loads[:, 0].mean()


def test_a_reader_is_busy_for_as_long_as_it_receives():
    busy = on(LINKS, [table()], [layout([0])], world=4).estimate.busy["forward_exchange"]
    assert busy == pytest.approx([0.01 + each * 1024 * 512 / 1e8 for each in (3, 1, 1, 1)])


def test_the_two_levels_of_links_work_at_once():
    assert phases(LINKS, [table()], [layout([0])], 8, 4)["forward_exchange"] == pytest.approx(
        0.01 + 4 * 1024 * 512 / 1e7
    )


def test_stock_sharders_have_a_collective_for_each_type():
    tables, layouts = (
        [table("a"), table("b", constraints={"layouts": "column_wise"})],
        [layout([0]), layout([1])],
    )
    ours, stock = (
        phases(LINKS, tables, layouts, target=each)["forward_exchange"] for each in ("coshard", "torchrec")
    )
    assert stock == pytest.approx(2 * ours)


def test_no_step_is_shorter_than_the_time_to_issue_it():
    slow_host = LINKS.model_copy(update={"launch": 0.5, "host_wait": 2})
    plan = on(slow_host, [table()], [layout([0])])
    assert plan.step_ms == (15 + 4) * 0.5 + 2
    assert any("to issue a step" in note for note in notes(plan))


@pytest.mark.parametrize("dense_ms", [0.01, 50])
def test_a_pipeline_hides_the_ids_behind_the_dense_model_and_holds_more_of_them(dense_ms):
    plain, piped = (
        on(LINKS, [table(pooling=100)], [layout([0])], dense_ms=dense_ms, pipeline=each)
        for each in ("none", "sparse_dist")
    )
    ahead = sum(plain.estimate.timeline.phases[name] for name in ("routing", "ids_exchange"))
    assert plain.estimate.step_ms - piped.estimate.step_ms == pytest.approx(min(ahead, dense_ms))
    assert piped.samples_per_second == pytest.approx(2048 * 1000 / piped.step_ms)
    assert (piped.estimate.cost[Load.BUFFERS] - plain.estimate.cost[Load.BUFFERS])[1] == 1024 * 101 * 8


def exchange_ms(plan):
    return sum(plan.estimate.timeline.lengths[f"{way}_exchange"] for way in ("forward", "backward"))


@pytest.mark.parametrize("dense_ms", [0, 0.004, 1])
def test_overlap_hides_all_exchanges_but_the_first_and_the_last_as_far_as_the_dense_model_lasts(dense_ms):
    settings = {"dense_ms": dense_ms, "update": "step", "micro_batches": 4}
    plain = on(LINKS, [table()], [layout([0])], **settings)
    overlapped = on(LINKS, [table()], [layout([0])], pipeline="overlapped", **settings)
    hidden = min(0.75 * exchange_ms(plain), dense_ms)
    assert plain.estimate.timeline.device_ms - overlapped.estimate.timeline.device_ms == pytest.approx(hidden)


def test_each_micro_batch_pays_the_exchanges_latency_and_copies_are_summed_once():
    tables = [table(), table("small", rows=100)]
    layouts = [layout([0]), layout([0, 1], Replicate())]
    one, four = (on(LINKS, tables, layouts, update="step", micro_batches=count) for count in (1, 4))
    assert exchange_ms(four) - exchange_ms(one) == pytest.approx(3 * 2 * LINKS.latency)
    assert four.estimate.timeline.phases["all_reduce"] == one.estimate.timeline.phases["all_reduce"]
    assert (one.estimate.collectives, four.estimate.collectives) == (5, 4 * 4 + 1)


def test_repeated_ids_are_merged_only_within_a_micro_batch():
    tables = [table(rows=10)]
    one, four = (
        on(LINKS, tables, [layout([0], exchange="unique")], update="step", micro_batches=count)
        for count in (1, 4)
    )
    assert four.traffic()[0, 1] == pytest.approx(4 * one.traffic()[0, 1])
    assert exchange_ms(four) == pytest.approx(4 * exchange_ms(one))


def test_kept_gradients_take_memory_on_their_holder():
    def buffers(**settings):
        return on(LINKS, [table(pooling=10)], [layout([0])], **settings).estimate.cost[Load.BUFFERS]

    kept = 2 * 1024 * (10 * 8 + 8 + 128 * 4)
    sorting = 2 * 1024 * 10 * 24
    assert (buffers(update="step") - buffers()).tolist() == [kept, 0]
    passing = buffers() - [sorting, 0]
    assert buffers(update="step", micro_batches=4) == pytest.approx(passing / 4 + [sorting + 2 * kept, 0])
    overlapped = buffers(update="step", micro_batches=4, pipeline="overlapped")
    assert overlapped == pytest.approx(passing * 3 / 4 + 256 * 10 * 8 + [sorting + 2 * kept, 0])


def test_the_search_spends_the_time_that_overlap_hides():
    """Copies spare the vectors their trip, and cost an all-reduce that nothing hides."""
    tables = [table(f"t{n}", rows=3000) for n in range(2)]
    workload = Workload(batch_size=4096, dense_ms=5, update="step", micro_batches=8, tables=tables)
    links = LINKS.model_copy(update={"inter_host_latency": 0.001})
    plain, overlapped = (
        make_plan(workload.replace(pipeline=each), Cluster([Topology(1, "cuda")] * 2), hardware=links)
        for each in ("none", "overlapped")
    )
    assert (
        overlapped.lower_bound_ms <= overlapped.step_ms < replace(overlapped, layouts=plain.layouts).step_ms
    )


def test_micro_batches_need_kept_gradients_which_are_in_the_digest_and_need_our_sharders():
    for settings in ({"micro_batches": 2}, {"pipeline": "overlapped"}):
        with pytest.raises(ValueError, match="set update: step"):
            on(LINKS, [table()], [layout([0])], **settings)
    kept = on(LINKS, [table()], [layout([0])], update="step")
    assert kept.digest != on(LINKS, [table()], [layout([0])]).digest
    with pytest.raises(InputError, match="update: step needs --target coshard"):
        make_plan(kept.workload, Topology(2, "cuda"), target="torchrec")


def test_the_plan_minimises_the_time_that_is_not_hidden():
    """Copies spare the ids their trip, which a pipeline hides anyway."""
    workload = Workload(
        batch_size=4096, dense_ms=90, tables=[table(f"t{n}", 4, 200, 60_000) for n in range(2)]
    )
    plain, piped = (
        make_plan(workload.replace(pipeline=each), Cluster([Topology(1, "cuda")] * 2), hardware=LINKS)
        for each in ("none", "sparse_dist")
    )
    assert piped.step_ms <= replace(piped, layouts=plain.layouts).step_ms
    assert piped.estimate.timeline.hidden_ms > 0


@pytest.mark.parametrize("collective", ["all_to_all", "all_reduce"])
@pytest.mark.parametrize("preset", LEFT_OUT["ms"])
def test_collectives_are_predicted_at_sizes_that_the_presets_leave_out(preset, collective):
    errors = []
    for ranks, times in LEFT_OUT["ms"][preset][collective].items():
        for size, measured in zip(LEFT_OUT["sizes"], times, strict=True):
            world, rows = int(ranks), size // 512
            if collective == "all_reduce":
                found = phases(preset, [table(rows=rows)], [layout(range(world), Replicate())], world)[
                    "all_reduce"
                ]
            else:
                tables, layouts = [table(f"t{n}") for n in range(world)], [layout([n]) for n in range(world)]
                found = phases(preset, tables, layouts, world, batch_size=rows // world)["forward_exchange"]
            errors.append(abs(found / measured - 1))
    print(f"{preset} {collective}: median {statistics.median(errors):.1%}, most {max(errors):.1%}")
    assert statistics.median(errors) < 0.1


def test_latency_grows_with_the_ranks():
    hardware = LINKS.model_copy(
        update={"inter_host_latency": 0.03, "peer_latency": 0.002, "hop_latency": 0.1}
    )
    for world, doublings in [(8, 1), (64, 4)]:
        tiny = partial(phases, hardware, [table(rows=1, dim=1)], world=world, local=4, batch_size=1)
        exchange = tiny([layout([0])])["forward_exchange"]
        all_reduce = tiny([layout(range(world), Replicate())])["all_reduce"]
        assert exchange == pytest.approx(0.03 + 0.002 * (world - 4), rel=1e-3)
        assert all_reduce == pytest.approx(0.03 + 0.1 * doublings, rel=1e-3)


@pytest.mark.parametrize(("message_bytes", "slow_bytes"), [(1024, 1024), (2**19, 4096)])
def test_the_start_of_each_message_between_hosts_is_slow(message_bytes, slow_bytes):
    hardware = LINKS.model_copy(update={"slow_start": 4096})
    found = phases(hardware, [table()], [layout([0])], 16, 4, batch_size=message_bytes // 512)
    assert found["forward_exchange"] == pytest.approx(0.01 + 12 * (message_bytes + slow_bytes) / 1e7)


def test_latency_grows_within_a_pod_as_it_did_among_the_ranks_that_were_timed():
    host, rack = (read_preset("gb200").machine(hosts=hosts) for hosts in (1, 16))
    sweeps = HardwareProfile.preset("gb200").sweeps
    for name, steps in [("all_to_all", 60 / 2), ("all_reduce", 4)]:
        timed = getattr(sweeps, name)
        added = getattr(rack, name)[0][1] - getattr(host, name)[0][1]
        assert added == pytest.approx(steps * (timed[4][0] - timed[2][0]), rel=1e-3)
        assert added > 0


def test_the_h100_meets_nccls_published_times_on_many_hosts():
    """From issues 1469 and 1531 of NVIDIA/nccl. The latencies were set from these."""
    summed = phases("h100", [table(rows=8)], [layout(range(128), Replicate())], 128, 8)
    tables = [table(f"t{n}") for n in range(64)]
    exchanged = phases("h100", tables, [layout([n]) for n in range(64)], 64, 8, batch_size=256)
    assert summed["all_reduce"] == pytest.approx(0.077, rel=0.1)
    assert exchanged["forward_exchange"] == pytest.approx(0.338, rel=0.1)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in preset_names()
        if read_preset(name).hardware and read_preset(name).compute_device != "cpu"
    ],
)
def test_no_device_preset_falls_back_on_a_bare_default(name):
    assert read_preset(name).model_copy(update={"pod_size": 1}).machine(hosts=2).bare_defaults == ()


def test_a_profile_that_lacks_a_figure_says_so():
    plan = on(HardwareProfile(hbm_cap=GIB, hbm_mem_bw=1e9, intra_host_bw=1e8), [table()], [layout([0])], 4, 2)
    assert any("inter_host_bw" in note and "intra" not in note for note in notes(plan))


def test_the_hosts_of_a_pod_share_the_fast_links():
    workload = Workload(batch_size=1024, tables=[table(constraints={"ranks": [0], "exchanges": "dense"})])
    hosts = [Topology(4, "cuda")] * 4
    for pod_size, ms in [(4, 15 / 1e8), (2, 8 / 1e7), (None, 12 / 1e7)]:
        plan = make_plan(
            workload.replace(constraints={"tables": "*", "min_width": 128}),
            Cluster(hosts, pod_size=pod_size),
            hardware=LINKS,
        )
        assert plan.estimate.timeline.phases["forward_exchange"] == pytest.approx(0.01 + 1024 * 512 * ms)
    assert read_preset("gb200").machine(hosts=32).pod_size == 16
    with pytest.raises(InputError, match=r"pod_size.*must divide the 4 hosts"):
        make_plan(workload, Cluster(hosts, pod_size=3))


def test_a_hosts_ranks_share_its_memory_and_its_bandwidth():
    wanted = {"layouts": "table_wise", "memory": "host", "host_cache": 0}
    hardware = HardwareProfile(host_ddr_cap=400 * GIB, host_ddr_bw=4e7, hbm_to_ddr_mem_bw=3e7)

    def planned(gib):
        workload = Workload(batch_size=8, tables=[table(rows=gib * GIB // 512, constraints=wanted)])
        return make_plan(workload, Topology(4, "cuda"), hardware=hardware)

    assert planned(390).machine.fetch_bw == 1e7
    with pytest.raises(NoPlanError, match="host memory are missing on host 0"):
        planned(410)
