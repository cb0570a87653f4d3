"""What each format of the exchanged vectors costs, each way."""

from dataclasses import replace

import pytest

from coshard import HardwareProfile, InputError, Plan, Shard, Workload, make_plan
from coshard.cost.loads import Load
from tests.support.layouts import layout, machine, plan_of

LINK = 1e7
MEMORY = 1e9
BAGS = 1024
VALUES = BAGS * 128
TABLE = {"name": "t", "num_embeddings": 500, "embedding_dim": 128}


def planned(exchange_dtype, chosen, world=2, local=None):
    hardware = HardwareProfile(intra_host_bw=LINK, inter_host_bw=LINK / 10, hbm_mem_bw=MEMORY)
    plan = plan_of([TABLE], [chosen], world, local, batch_size=BAGS, exchange_dtype=exchange_dtype)
    return replace(plan, machine=machine(world, local, "cuda", hardware))


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("fp8", 1, 1),
        ("int8", 40 / 32, 40 / 32),
        ("fp8:30", 40 / 30, 40 / 30),
        ("mx4", 17 / 32, 17 / 32),
        ("int8/fp32", 40 / 32, 4),
        ("fp16/fp8:256", 2, 264 / 256),
    ],
)
def test_each_way_is_priced_at_its_own_bytes_with_their_scales(name, forward, backward):
    for chosen, *ranks in [(layout([0]), 2), (layout([0, 1], Shard(0), reduction="host"), 4, 2)]:
        plain, narrow = (planned(each, chosen, *ranks).estimate.timeline.phases for each in ("fp32", name))
        assert narrow["forward_exchange"] == pytest.approx(plain["forward_exchange"] * forward / 4)
        assert narrow["backward_exchange"] == pytest.approx(plain["backward_exchange"] * backward / 4)
    saved = planned("fp32", layout([0])).traffic() - planned(name, layout([0])).traffic()
    assert [saved[0, 1], saved[1, 0]] == pytest.approx([VALUES * (4 - forward), VALUES * (4 - backward)])


def test_a_value_is_converted_at_both_ends_of_its_trip():
    """Each rank holds a band. It encodes what it sends, and decodes as much."""
    plain, narrow = (planned(name, layout([0, 1], Shard(1))).estimate.cost for name in ("fp32", "fp8/fp32"))
    assert (narrow - plain)[Load.ASSEMBLY] == pytest.approx(VALUES * (4 + 1) / MEMORY)


@pytest.mark.parametrize(("given", "stored"), [("INT8 / int8", "int8"), ("mx4:32/FP8:64", "mx4/fp8:64")])
def test_a_plan_keeps_its_format_in_one_spelling(given, stored, tmp_path):
    make_plan(Workload(batch_size=8, exchange_dtype=given, tables=[TABLE]), "h100").save(
        tmp_path / "plan.json"
    )
    assert Plan.load(tmp_path / "plan.json").exchange_dtype == stored


@pytest.mark.parametrize("name", ["int8:64", "fp8:0", "fp16/", "fp16/bf16/fp32", "int4", 8])
def test_a_format_that_no_codec_has_is_refused(name):
    with pytest.raises(ValueError, match="is not known"):
        Workload(batch_size=8, exchange_dtype=name, tables=[TABLE])


@pytest.mark.parametrize("exchange_dtype", ["fp8", "mx4", "bf16/int8"])
def test_means_are_refused_under_a_codec(exchange_dtype):
    table = {"name": "query", "num_embeddings": 9, "embedding_dim": 8, "pooling": "mean"}
    workload = Workload(batch_size=8, exchange_dtype=exchange_dtype, tables=[table])
    with pytest.raises(InputError, match=f"'query' is mean-pooled, and {exchange_dtype} would lose"):
        make_plan(workload, "h100")
