"""What a script does around a step trains the same model under any plan, or is refused by name."""

import random
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.optim import RowWiseAdagrad, optimizers

import coshard_torch
from coshard import InputError, Replicate, Shard
from coshard_torch.upstream.torch import apply_optimizer_in_backward
from tests.support.habits import ROWS, A, Net, batch, rows_seen, shard
from tests.support.layouts import layout, plan_of
from tests.support.models import TABLES, Model, bags_of, sharded, train, whole
from tests.support.ranks import run_ranks

BY_ROWS = [layout([0, 1], Shard(0))] * 2


def wide(optimizer):
    return Model(optimizer=optimizer, device="meta", shapes={"a": (10**6, 512)})


def bands_under(planner, model, sharders):
    planner.plan(model, sharders)
    (chosen,) = planner.last_plan.layouts.values()
    return len({strip.columns for strip in chosen.strips((10**6, 512))})


def planner_with(**options):
    return coshard_torch.Planner(Topology(8, "cuda"), batch_size=8192, **options)


@pytest.mark.parametrize("optimizer", [RowWiseAdagrad, optimizers.PartialRowWiseAdam, optimizers.LAMB])
def test_columns_are_not_cut_under_a_row_wise_optimizer_and_the_gain_is_told(optimizer):
    with pytest.warns(
        UserWarning, match=r"column_splits=True would take the modelled step from .* \(\d+% less"
    ):
        assert bands_under(planner_with(), wide(optimizer), get_default_sharders()) == 1


def test_columns_are_cut_if_the_flag_a_constraint_or_the_running_plan_asks():
    warnings.simplefilter("error", UserWarning)
    asking = planner_with(column_splits=True)
    assert bands_under(asking, wide(RowWiseAdagrad), get_default_sharders()) > 1
    for planner in (
        planner_with(start_from=asking.last_plan),
        planner_with(constraints={"a": ParameterConstraints(sharding_types=["column_wise"])}),
    ):
        assert bands_under(planner, wide(RowWiseAdagrad), get_default_sharders()) > 1


def with_bands_for_another_optimizer(group):
    model = Model(optimizer=RowWiseAdagrad)
    sharders = coshard_torch.sharders()
    plan = plan_of(TABLES, [layout([0, 1], Shard(1))] * 2, 2, optimizer="sgd")
    with pytest.raises(InputError, match="give the table column_splits: true"):
        entries = coshard_torch.sharding_plan(plan, model, sharders)
        DistributedModelParallel(model, plan=entries, sharders=sharders)


def test_bands_that_were_planned_for_another_optimizer_are_refused():
    run_ranks(2, with_bands_for_another_optimizer)


def tie_tables(model, a):
    model.other = Model(sequences=True).sparse
    model.other.embeddings["a"].weight = a.weight


def tie_memory(model, a):
    model.other = Model().sparse
    model.other.embedding_bags["a"].weight.data = a.weight.data


def tie_a_layer(model, a):
    model.head = nn.Linear(16, 40)
    model.head.weight = a.weight


@pytest.mark.parametrize("tie", [tie_tables, tie_memory, tie_a_layer])
@pytest.mark.parametrize("sharders", [coshard_torch.sharders, get_default_sharders])
def test_tied_tables_are_refused(tie, sharders):
    model = Model()
    tie(model, model.sparse.embedding_bags["a"])
    with pytest.raises(PlannerError, match="table 'a' shares its weight with"):
        coshard_torch.Planner(Topology(2, "cpu")).plan(model, sharders())


@pytest.mark.parametrize("sharders", [coshard_torch.sharders, get_default_sharders])
def test_a_saved_plan_keeps_what_constraints_gave_the_kernel(tmp_path, sharders):
    wanted = ParameterConstraints(output_dtype=DataType.FP16, stochastic_rounding=False, enforce_hbm=True)
    planner = coshard_torch.Planner(Topology(2, "cpu"), constraints=dict.fromkeys("ab", wanted))
    planned = planner.plan(Model(), sharders())
    planner.last_plan.save(tmp_path / "plan.json")
    saved = coshard_torch.sharding_plan(tmp_path / "plan.json", Model(), sharders())
    entry = saved.plan["sparse"]["a"]
    assert entry == planned.plan["sparse"]["a"]
    settings = vars(entry) if sharders is get_default_sharders else entry.fused_params
    assert (settings["output_dtype"].name, settings["stochastic_rounding"]) == ("FP16", False)


def scored_by_threads(group):
    twin = Model()
    model = sharded(Model(), [layout([0])] * 2, group)

    @torch.no_grad()
    def is_right(seed):
        features = bags_of(range(4), seed).permute(random.Random(seed).sample(range(3), 3))
        return torch.allclose(model(features).values(), twin(features).values(), atol=1e-6)

    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(400)))


def called_by_a_second_thread(group):
    model = sharded(Model(), BY_ROWS, group)
    model(bags_of(range(2))).values()
    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match="call the model from one thread"):
        pool.submit(model.module, bags_of(range(2))).result()


def test_threads_get_their_own_rows_on_one_rank_and_are_refused_on_several():
    run_ranks(1, scored_by_threads)
    run_ranks(2, called_by_a_second_thread)


def weighted():
    torch.manual_seed(0)
    bags = EmbeddingBagCollection([EmbeddingBagConfig(40, 16, "a", feature_names=["a"])], is_weighted=True)
    apply_optimizer_in_backward(torch.optim.SGD, bags.parameters(), {"lr": 0.1})
    return nn.ModuleDict({"sparse": bags})


def with_refilled_buffers(group):
    tables = [TABLES[0] | {"weighted": True}]
    for exchange in ("dense", "sparse", "unique"):
        found = []
        for refills in (False, True):
            model = sharded(weighted(), [layout([0, 1], Shard(0), exchange=exchange)], group, tables)
            ids = torch.arange(0, 40, 5)
            weights = torch.linspace(1, 2, 8)
            lengths = torch.tensor([3, 1, 2, 2], dtype=torch.int32)
            loss = model.module.sparse(KeyedJaggedTensor(["a"], ids, weights, lengths)).values().sin().sum()
            for buffer in (ids, weights, lengths) if refills else ():
                buffer.numpy()[:] = 2
            # After a reshard, the backward pass reads the batch once more.
            coshard_torch.reshard(model, plan_of(tables, [layout([1, 0], Shard(0), exchange=exchange)], 2))
            loss.backward()
            found.append(whole(model.state_dict()[A], group))
        assert torch.equal(*found), exchange


def test_a_loader_may_refill_its_buffers_before_the_backward_pass():
    run_ranks(2, with_refilled_buffers)


def at_the_edges_of_the_wire(group):
    tables = [{"name": "a", "num_embeddings": 40, "embedding_dim": 16}]
    twin = Model(shapes={"a": (40, 16)})
    model = sharded(Model(shapes={"a": (40, 16)}), [layout([0])], group, tables)
    for longest in (2**8 - 1, 2**8, 2**15 - 1, 2**15):
        lengths = torch.tensor([longest, 1, 2, 0])
        features = KeyedJaggedTensor(["a", "shared"], torch.arange(longest + 3) % 40, lengths=lengths)
        torch.testing.assert_close(model(features).values(), twin(features).values(), atol=1e-2, rtol=1e-3)


def test_a_bag_that_just_fills_or_overflows_a_narrow_integer_arrives_whole():
    run_ranks(2, at_the_edges_of_the_wire)


def out_of_step(group):
    model = sharded(Model(optimizer=torch.optim.SGD), BY_ROWS, group)
    keys = ["a", "shared", "a" if group.rank else "other"]
    with pytest.raises(ValueError, match=r"'a'.* twice"):
        model(KeyedJaggedTensor(keys, torch.arange(3), lengths=torch.ones(3, dtype=torch.int32))).values()
    model.module.sparse.embedding_bags["a"].requires_grad_(group.rank == 0)
    with pytest.raises(InputError, match="frozen"):
        train(model, group, range(1))


def test_a_key_that_stands_twice_and_freezing_on_one_rank_are_refused_on_all():
    run_ranks(2, out_of_step)


def without_eps(group):
    found = []
    for chosen in (layout([0, 1], Shard(0)), layout([0, 1], Replicate())):
        model = shard(Net(eps=0.0), chosen, group)
        model(batch(group, 0))[0].backward()
        found.append(rows_seen(model))
    torch.testing.assert_close(*found)


def test_copies_step_only_the_rows_that_were_read():
    run_ranks(2, without_eps)


def between_lookup_and_update(group):
    """fbgemm has a cache only on a GPU, so this watches the calls that decide what happens to it."""
    calls = []
    look_up = SplitTableBatchedEmbeddingBagsCodegen.forward

    def noted(*arguments):
        sums = look_up(*arguments)
        calls.append("lookup")
        position = len(calls)
        if sums.grad_fn:
            # An update is noted as the list of the calls that came between its lookup and itself.
            sums.grad_fn.register_prehook(lambda _: calls.append(calls[position:]))
        return sums

    SplitTableBatchedEmbeddingBagsCodegen.forward = noted
    SplitTableBatchedEmbeddingBagsCodegen.reset_cache_states = lambda _: calls.append("cache emptied")
    model = shard(Net(), layout([0]), group, kernel="fbgemm")
    for action in (model.state_dict, model.fused_optimizer.state_dict, lambda: rows_seen(model)):
        loss, _ = model(batch(group, 0))
        action()
        loss.backward()
        assert calls[-1] == []


def test_fbgemms_update_never_goes_to_cache_slots_that_have_changed_hands():
    run_ranks(2, between_lookup_and_update)


def holding_shards(group):
    model = shard(Net(), layout([0, 1], Shard(0, split_factor=ROWS)), group)
    (held,) = model.state_dict()[A].local_shards()
    with pytest.warns(UserWarning, match="shard of table 'a' is still held"):
        for step in range(20):
            model(batch(group, step))[0].backward()
    first = held.metadata.shard_offsets[0]
    assert torch.equal(held.tensor, rows_seen(model)[first : first + len(held.tensor)])


def test_shards_that_are_held_follow_the_training_and_their_cost_is_told():
    run_ranks(2, holding_shards)
