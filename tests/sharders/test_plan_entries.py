"""What a `ShardingPlan` says to scripts, and what Coshard's sharders make of a stock one."""

import pytest
import torch
from torchrec import PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    get_default_sharders,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan, ShardingType
from torchrec.optim import RowWiseAdagrad, optimizers
from torchrec.optim.optimizers import in_backward_optimizer_filter

import coshard
import coshard_torch
from coshard import InputError
from coshard_torch import Planner, load_checkpoint, save_checkpoint
from tests.support.devices import needs_torchrec
from tests.support.models import TABLES, Model, assert_same_weights, train
from tests.support.ranks import run_ranks

HOSTS = Topology(8, "cuda", local_world_size=4)
LARGE = {"a": (10**7, 256), "b": (9, 16)}


@pytest.mark.parametrize("asked", [each.value for each in ShardingType])
def test_a_sharding_type_that_is_given_as_a_constraint_comes_back(asked):
    planner = Planner(HOSTS, constraints={"a": ParameterConstraints([asked])})
    plan = planner.plan(Model(device="meta", shapes={"a": (10**6, 256)}), coshard_torch.sharders())
    assert plan.plan["sparse"]["a"].sharding_type == asked


@pytest.mark.parametrize("kind", ["interleaved", "group_copies", "co_sharded"])
def test_a_layout_that_torchrec_lacks_has_the_nearest_of_its_types(kind):
    workload = coshard.Workload(batch_size=8, tables=TABLES, constraints=[{"tables": "*", "layouts": [kind]}])
    plan = coshard.make_plan(workload, coshard.Cluster([coshard.Topology(2, "cpu")] * 2))
    entry = coshard_torch.sharding_plan(plan, Model(device="meta")).plan["sparse"]["a"]
    is_in_one_host = kind == "co_sharded" and len(entry.ranks) == 2
    assert entry.sharding_type == ("table_row_wise" if is_in_one_host else "row_wise")


def planned(wanted, optimizer=None, has_enumerator=True):
    given = (
        {"enumerator": EmbeddingEnumerator(HOSTS, 8192, wanted)}
        if has_enumerator
        else {"constraints": wanted}
    )
    skewed = coshard.Workload(batch_size=8, tables=[each | {"access": {"zipf": 1.2}} for each in TABLES])
    planner = Planner(HOSTS, 8192, workload=skewed, **given)
    planner.plan(Model(device="meta", shapes=LARGE, optimizer=optimizer), coshard_torch.sharders())
    return planner.last_plan


def test_an_enumerator_that_rules_nothing_out_gives_the_plan_of_its_constraints():
    wanted = {"a": ParameterConstraints(pooling_factors=[1, 2], stochastic_rounding=False)}
    with_enumerator = planned(wanted)
    assert with_enumerator.digest == planned(wanted, has_enumerator=False).digest
    assert not with_enumerator.tables["a"].options


def test_what_an_enumerator_does_not_offer_is_not_taken():
    wanted = {
        "a": ParameterConstraints(["table_wise"], ["fused_uvm"], pooling_factors=[40, 2]),
        "b": ParameterConstraints(compute_kernels=["fused"]),
    }
    plan = planned(wanted)
    assert plan.describe("a").startswith("table-wise") and plan.describe("a").endswith("0% cached")
    assert not plan.layouts["b"].has_copies(LARGE["b"])


@pytest.mark.parametrize(("types", "bands"), [(None, 1), (["column_wise"], 2)])
def test_an_enumerator_has_columns_cut_under_a_row_wise_optimizer_only_by_asking(types, bands):
    plan = planned({"a": ParameterConstraints(types, pooling_factors=[40, 2])}, RowWiseAdagrad)
    assert len({strip.columns for strip in plan.layouts["a"].strips(LARGE["a"])}) == bands


@pytest.mark.parametrize(
    ("optimizer", "values"),
    [
        (optimizers.PartialRowWiseAdam, 257),
        (optimizers.PartialRowWiseLAMB, 257),
        (optimizers.LarsSGD, 256),
        (optimizers.LAMB, 512),
    ],
)
def test_an_optimizer_is_priced_at_its_true_state(optimizer, values):
    planner = Planner(HOSTS, constraints={"a": ParameterConstraints(["table_wise"], ["fused"])})
    planner.plan(Model(device="meta", shapes={"a": (10**6, 256)}, optimizer=optimizer))
    assert planner.last_plan.tables["a"].grown_bytes == 10**6 * 4 * (256 + values)


def test_an_optimizer_without_a_kernel_is_refused_by_the_planner():
    with pytest.raises(PlannerError, match="no kernel for lamb"):
        Planner(HOSTS).plan(Model(device="meta", optimizer=optimizers.LAMB), coshard_torch.sharders())


@needs_torchrec((1, 8), "stashes no weights")
def test_stashed_weights_are_refused_under_our_sharders_and_resident_under_stock_ones():
    model = Model(device="meta", config={"stash_weights": True})
    with pytest.raises(PlannerError, match="stash_weights"):
        Planner(HOSTS).plan(model, coshard_torch.sharders())
    stashing, plain = Planner(HOSTS), Planner(HOSTS)
    stashing.plan(model)
    plain.plan(Model(device="meta"))
    assert stashing.last_plan.digest == plain.last_plan.digest


def by_hand(model, **entries):
    return ShardingPlan({"sparse": construct_module_sharding_plan(model.sparse, entries, None, 2, 2, "cpu")})


def run_by_hand(group):
    for optimizer, entries in [
        (None, {"a": table_wise(1), "b": row_wise()}),
        (torch.optim.SGD, {"a": table_wise(1), "b": data_parallel()}),
    ]:
        trained = []
        for sharders in (get_default_sharders(), coshard_torch.sharders()):
            model = Model(optimizer=optimizer)
            weights = model.state_dict()
            model = DistributedModelParallel(model, plan=by_hand(model, **entries), sharders=sharders)
            model.load_state_dict(weights)
            unfused = dict(in_backward_optimizer_filter(model.named_parameters()))
            train(model, group, range(2), optimizers=[torch.optim.SGD(unfused.values(), 0.1)])
            trained.append(sorted(unfused))
        reference = Model(optimizer=torch.optim.SGD)
        train(reference, None, range(2))
        assert trained[0] == trained[1]
        assert_same_weights(model, reference, group)

    model = Model(sequences=True)
    with pytest.raises(InputError, match="no sound kernel for sequences"):
        DistributedModelParallel(
            model, plan=by_hand(model, a=table_wise(1), b=table_wise(0)), sharders=coshard_torch.sharders()
        )

    for options, config, message in [
        ({"exchange_dtype": "fp16"}, None, "have no exchange_dtype"),
        (
            {},
            {"pooling": PoolingType.MEAN},
            "stock sharders run its collection, and table 'b' is mean-pooled",
        ),
    ]:
        model = Model(config=config)
        plan = by_hand(model, a=table_wise(1), b=row_wise())
        with pytest.raises(InputError, match=message):
            DistributedModelParallel(model, plan=plan, sharders=coshard_torch.sharders(**options))


def test_tables_on_the_dense_kernel_stay_with_the_scripts_optimizer():
    run_ranks(2, run_by_hand)


def test_a_table_that_is_sharded_on_the_dense_kernel_is_not_imported_as_a_fused_one():
    model = Model(device="meta")
    with pytest.raises(InputError, match="cannot shard a table on the dense kernel"):
        coshard_torch.import_plan(by_hand(model, a=table_wise(1), b=row_wise()), model, Topology(2, "cpu"))


def resumed_on_the_dense_kernel(group, kind, folder):
    reference = Model()
    train(reference, None, range(5), optimizers=[kind(reference.parameters(), 0.1, eps=1e-3)])
    layouts = [table_wise(1), row_wise(), column_wise([1, 0, 1, 1]), data_parallel(), table_wise(0)]
    for step, entry in enumerate(layouts):
        model = Model()
        plan = by_hand(model, a=entry, b=table_wise(step % 2))
        model = DistributedModelParallel(model, plan=plan, sharders=coshard_torch.sharders())
        optimizer = kind(model.parameters(), 0.1, eps=1e-3)
        if not load_checkpoint(folder, model, optimizer, keep_output_order=False):
            model.load_state_dict(Model().state_dict())
        train(model, group, [step], optimizers=[optimizer])
        save_checkpoint(folder, model, optimizer)
    assert_same_weights(model, reference, group)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
def test_the_state_of_a_table_that_is_sharded_on_the_dense_kernel_loads_under_any_plan(kind, tmp_path):
    run_ranks(2, resumed_on_the_dense_kernel, kind, tmp_path)


@pytest.mark.parametrize("sharders", [get_default_sharders, coshard_torch.sharders], ids=["stock", "ours"])
@pytest.mark.parametrize("is_stored", [False, True])
def test_on_one_rank_a_data_parallel_table_stays_so(sharders, is_stored):
    model = Model(device="meta", optimizer=torch.optim.SGD)
    topology = Topology(1, "cpu")
    wanted = {"a": ParameterConstraints(["data_parallel"]), "b": ParameterConstraints(["table_wise"])}
    running = EmbeddingShardingPlanner(topology, constraints=wanted).plan(model, get_default_sharders())
    start = coshard_torch.import_plan(running, model, topology) if is_stored else running
    entries = Planner(topology, start_from=start).plan(model, sharders()).plan["sparse"].values()
    assert [(each.sharding_type, each.compute_kernel) for each in entries] == [
        ("data_parallel", "dense"),
        ("table_wise", "fused"),
    ]


def test_tables_that_lose_their_fused_optimizer_on_a_cpu_are_pointed_out():
    with pytest.warns(UserWarning, match="no adam on a CPU, so 2 tables"):
        Planner(Topology(2, "cpu")).plan(Model(device="meta", optimizer=torch.optim.Adam))
