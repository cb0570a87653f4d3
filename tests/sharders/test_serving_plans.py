"""Plans for TorchRec's quantised sharders, run by those sharders."""

import pytest
import torch
from torchrec import PoolingType
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.quant_embedding import QuantEmbeddingCollectionSharder
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.shard import _shard_modules
from torchrec.distributed.types import ShardingEnv
from torchrec.inference.modules import quantize_inference_model
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias_for_types

import coshard
import coshard_torch
from tests.support.models import Model, bags_of

SHAPES = {"a": (40, 64), "b": (9, 64)}


@pytest.fixture(autouse=True)
def on_the_cpu():
    """Without this, TorchRec's quantised sharders put every shard on a GPU."""
    set_propogate_device(True)
    yield
    set_propogate_device(False)


def quantised(sequences=False, bits=8, scales_apart=True, **config):
    model = Model(sequences, shapes=SHAPES, config=config)
    if scales_apart:
        quant_prep_enable_quant_state_dict_split_scale_bias_for_types(model, [type(model.sparse)])
    return quantize_inference_model(model, quantization_dtype=torch.quint4x2 if bits == 4 else torch.int8)


def sharders():
    return [QuantEmbeddingBagCollectionSharder(), QuantEmbeddingCollectionSharder()]


def assert_serves(make, plan):
    model, reference, features = make(), make(), bags_of(range(12)).permute([2, 0])
    model = _shard_modules(model, ShardingEnv.from_local(2, 0), torch.device("cpu"), plan, sharders())
    model.load_state_dict(
        {key: value for key, value in reference.state_dict().items() if "tbes" not in key}, strict=False
    )
    found, expected = model(features), reference(features)
    for key in expected.keys():  # noqa: SIM118 (a KeyedTensor cannot be iterated)
        pair = [
            each[key] if isinstance(each[key], torch.Tensor) else each[key].values()
            for each in (found, expected)
        ]
        torch.testing.assert_close(*pair, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("sequences", "wanted"),
    [(False, None), (False, "column_wise"), (False, "row_wise"), (True, None), (True, "row_wise")],
)
def test_the_drop_in_plans_for_quantised_sharders(sequences, wanted):
    constraints = {name: ParameterConstraints([wanted], min_partition=32) for name in SHAPES if wanted}
    planner = coshard_torch.Planner(Topology(2, "cpu"), constraints=constraints)
    plan = planner.plan(quantised(sequences), sharders())
    assert {entry.compute_kernel for entry in plan.plan["sparse"].values()} == {"quant"}
    assert planner.last_plan.workload.inference
    assert_serves(lambda: quantised(sequences), plan)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("kind", ["table_wise", "column_wise", "row_wise"])
def test_a_saved_plan_for_inference_runs_on_a_quantised_model(bits, kind, tmp_path):
    tables = [
        {"name": name, "num_embeddings": rows, "embedding_dim": width, "data_type": f"int{bits}"}
        for name, (rows, width) in SHAPES.items()
    ]
    rules = [{"tables": "*", "layouts": kind, "band_widths": [32, 32] if kind == "column_wise" else [64]}]
    workload = coshard.Workload(batch_size=12, inference=True, tables=tables, constraints=rules)
    coshard.make_plan(workload, coshard.Topology(2, "cpu")).save(tmp_path / "plan.json")
    plan = coshard_torch.sharding_plan(tmp_path / "plan.json", quantised(bits=bits), sharders())
    assert {entry.sharding_type for entry in plan.plan["sparse"].values()} == {kind}
    assert_serves(lambda: quantised(bits=bits), plan)


def test_a_row_that_holds_its_own_scale_is_not_cut_by_columns():
    """TorchRec would take the row's 80 bytes for 80 columns."""
    model = quantised(scales_apart=False)
    plan = coshard_torch.Planner(Topology(2, "cpu")).plan(model, sharders())
    assert "column_wise" not in {entry.sharding_type for entry in plan.plan["sparse"].values()}


def test_a_mean_is_not_cut_by_rows():
    """TorchRec's quantised sharders would add up the means of the parts."""

    def make():
        return quantised(pooling=PoolingType.MEAN)

    def planned(*types):
        constraints = {name: ParameterConstraints(list(types), pooling_factors=[90.0]) for name in SHAPES}
        return coshard_torch.Planner(Topology(2, "cpu"), constraints=constraints).plan(make(), sharders())

    assert_serves(make, planned("row_wise", "table_wise"))
    with pytest.raises(AssertionError, match="not close"):
        assert_serves(
            make,
            EmbeddingShardingPlanner(
                Topology(2, "cpu"), constraints={name: ParameterConstraints(["row_wise"]) for name in SHAPES}
            ).plan(make(), sharders()),
        )
    with pytest.raises(PlannerError, match=r"table 'a'.*mean"):
        planned("row_wise")
