"""A plan's `exchange_dtype` is what runs, and a sharder's codecs are what is planned."""

import pytest
import torch
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.planner import Topology
from torchrec.distributed.types import CommOp

import coshard_torch
from coshard.workload.codecs import Formats
from coshard_torch.adapter.exchange_formats import codecs_named
from tests.support.layouts import layout, plan_of
from tests.support.models import Model
from tests.support.ranks import outcomes_of
from tests.support.steps import stepper


def registry(*precisions, only=None, **more):
    return get_qcomm_codecs_registry(QCommsConfig(*precisions, **more), only, torch.device("cuda"))


@pytest.mark.parametrize("name", ["fp16/bf16", "fp8", "int8", "mx4", "mx4:16/int8"])
def test_the_priced_bytes_are_those_that_the_codecs_make(name):
    values = torch.linspace(-0.5, 0.5, 640)
    for codec, priced in zip(codecs_named(name, world_size=1), Formats.named(name), strict=True):
        encoded = codec.encode(values, [640])
        assert encoded.nbytes == 640 * priced.value_bytes
        assert codec.decode(encoded, [640]).tolist() == pytest.approx(values.tolist(), abs=0.13)


def test_the_priced_bytes_of_scaled_fp8_are_those_that_fbgemm_expects():
    """It encodes them only on a GPU."""
    for codec, priced in zip(codecs_named("fp8:256/fp8:30", 1), Formats.named("fp8:256/fp8:30"), strict=True):
        assert codec.encoded_size(7680) == pytest.approx(7680 * priced.value_bytes)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (registry(CommType.INT8, CommType.INT8), "int8"),
        (registry(CommType.FP8, CommType.BF16), "fp8/bf16"),
        (
            registry(CommType.FP8, CommType.FP8, fp8_quantize_dim=256, fp8_quantize_dim_bwd=64),
            "fp8:256/fp8:64",
        ),
        (registry(CommType.INT8, CommType.INT8, only=[CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL]), "fp32"),
    ],
)
def test_the_drop_in_planner_prices_the_sharders_codecs(given, name):
    """The model has bags and sequences, and the last registry leaves the sequences as they are."""
    planner = coshard_torch.Planner(Topology(2, "cpu"), 64)
    model = torch.nn.ModuleList(Model(sequences, device="meta") for sequences in (False, True))
    planner.plan(model, coshard_torch.sharders(qcomm_codecs_registry=given))
    assert planner.last_plan.exchange_dtype == name


def shard_only(group, plan):
    stepper(plan, group)


def test_a_format_that_the_device_lacks_is_refused_by_name_on_every_rank():
    table = {"name": "t", "num_embeddings": 8, "embedding_dim": 8}
    plan = plan_of([table], [layout([0])], 2, batch_size=4, exchange_dtype="fp8:256")
    for outcome in outcomes_of(2, shard_only, plan):
        assert "cannot be exchanged as fp8:256 on cpu" in str(outcome)


def test_means_are_refused_under_a_codec_on_every_rank():
    table = {"name": "t", "num_embeddings": 8, "embedding_dim": 8, "pooling": "mean"}
    plan = plan_of([table], [layout([0])], 2, batch_size=4, exchange_dtype="int8")
    for outcome in outcomes_of(2, shard_only, plan):
        assert "'t' is mean-pooled, and int8 would lose" in str(outcome)
