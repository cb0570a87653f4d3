"""Tables under `update="step"` against the unsharded model: accumulating, clipping, scaling and refusing."""

import copy
import random
from unittest import mock

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import (
    construct_module_sharding_plan,
    data_parallel,
    get_default_sharders,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer

import coshard_torch
from coshard import Dynamic, Mesh, Replicate, Shard, Topology
from coshard.errors import InputError
from coshard.placement.layout import Layout, Region
from coshard_torch.adapter import blueprint
from coshard_torch.commands.clicks import GeneratedClicks
from coshard_torch.commands.comparison import compare
from coshard_torch.commands.model import Embeddings, shard, table_name
from coshard_torch.kernels.choice import backend_for
from coshard_torch.upstream.torch import apply_optimizer_in_backward, optimizers_in_backward
from tests.support.devices import needs_interpreter
from tests.support.dynamic import Tables, raw_bags, whole_state
from tests.support.layouts import layout, plan_of, random_plan
from tests.support.models import TABLES, Model, assert_same_weights, bags_of, loss_of, sharded
from tests.support.ranks import run_ranks

OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]
LAYOUTS = [layout([0, 1], Shard(0)), layout([0, 1], Replicate())]
LR = 0.1


def assert_same_norms(group, plan, order, **options):
    """Of two passes, which read many of the same rows."""
    tables = list(plan.tables.values())
    torch.manual_seed(0)
    reference = Embeddings(tables, torch.device("cpu"))
    unsharded = copy.deepcopy(reference)
    model = shard(unsharded, unsharded, plan, group, LR, **options)
    clicks = GeneratedClicks(tables, seed=0)
    for first in range(0, 10 * group.size, 5):
        batch = reference.batch(clicks.samples(first, 5), torch.device("cpu"))
        reference(batch.features).sin().sum().backward()
        if first // 5 % group.size == group.rank:
            (model(batch.to(group.device).features).sin().sum() * group.size).backward()
    found = {table_name(key): each.grad.norm(order).cpu() for key, each in model.named_parameters()}
    expected = {name: weight.grad.norm(order) for name, weight in reference.weights().items()}
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def random_cases(group, local, seeds, kernels):
    for seed in seeds:
        rng = random.Random(f"kept {group.size}/{seed}")
        settings = {"optimizer": OPTIMIZERS[seed % 4], "update": "step", "micro_batches": 1 + (seed + 2) % 3}
        plan = random_plan(rng, group.size, local, **settings)
        kernel = rng.choice(kernels)
        found = compare(plan, group, batch_size=7, seed=seed, kernel=kernel)
        assert all(each.passes for each in found), (seed, found)
        assert_same_norms(group, plan, rng.choice([1, 2, torch.inf]), kernel=kernel)


@pytest.mark.parametrize(
    ("world_size", "local", "seeds"),
    [
        (2, 2, range(4)),
        pytest.param(1, 1, range(4), marks=pytest.mark.slow),
        pytest.param(4, 2, range(8), marks=pytest.mark.slow),
    ],
)
def test_micro_batches_under_any_layouts_equal_one_large_batch_and_have_its_norms(world_size, local, seeds):
    run_ranks(world_size, random_cases, local, seeds, ["auto", "torch"], local=local)


def on_a_device(group, kernel):
    """The check at start-up is left out, since it is slow in Triton's interpreter and has its own test."""
    tables = [
        {"name": name, "num_embeddings": 12, "embedding_dim": 4, "pooling_factors": [2]} for name in "abc"
    ]
    layouts = [*LAYOUTS, Layout((Region(Mesh([1]), host_cache=0.2),))]
    plan = plan_of(tables, layouts, 2, optimizer="adam", update="step", micro_batches=2)
    with mock.patch.object(blueprint, "checked_backend", lambda *_: backend_for(group.device, kernel)):
        assert all(each.passes for each in compare(plan, group, batch_size=4, kernel=kernel))
        assert_same_norms(group, plan, 2, kernel=kernel)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["torch", pytest.param("triton", marks=needs_interpreter)])
def test_they_do_so_on_a_device_and_in_its_host_memory(kernel):
    run_ranks(2, on_a_device, kernel, standin={"triton": kernel == "triton"})


class Pair:
    """A sharded model, and an unsharded one whose tables torch's own SGD trains."""

    def __init__(self, group, **options):
        self.group = group
        self.model = sharded(Model(optimizer=torch.optim.SGD), LAYOUTS, group, update="step", **options)
        self.fused = self.model.fused_optimizer
        self.twin = Model()
        self.plain = torch.optim.SGD(self.twin.parameters(), lr=LR)

    def loss(self, step):
        return loss_of(self.model(bags_of(range(12)[self.group.rank :: 2], step))) * 2

    def backward(self, step):
        self.loss(step).backward()
        loss_of(self.twin(bags_of(range(12), step))).backward()

    def weights(self, name):
        return [each.sparse.embedding_bags[name].weight for each in (self.model.module, self.twin)]

    def step_and_compare(self, optimizer=None):
        (optimizer or self.fused).step()
        self.plain.step()
        self.plain.zero_grad()
        assert_same_weights(self.model, self.twin, self.group)


def tables_stand_still_until_the_step_which_uses_the_gradients_up(group):
    pair = Pair(group, kernel="fbgemm")
    pair.backward(0)
    pair.backward(1)
    assert_same_weights(pair.model, pair.twin, group)
    pair.step_and_compare()
    assert pair.weights("a")[0].grad is None
    pair.step_and_compare()


def every_way_to_zero_gradients_drops_them(group):
    pair = Pair(group)
    for zero in (pair.fused.zero_grad, pair.model.zero_grad, lambda: pair.model.zero_grad(set_to_none=False)):
        pair.loss(0).backward()
        zero()
        pair.backward(1)
        pair.step_and_compare()


def a_weights_own_optimizer_steps_and_zeroes_its_table_alone(group):
    pair = Pair(group)
    for stepped, zeroed in ("ab", "ba"):
        pair.backward(0)
        optimizers_in_backward(pair.weights(zeroed)[0])[0].zero_grad()
        pair.weights(zeroed)[1].grad = None
        pair.backward(1)
        kept = pair.weights(zeroed)[1].grad
        pair.weights(zeroed)[1].grad = None
        pair.step_and_compare(optimizers_in_backward(pair.weights(stepped)[0])[0])
        pair.weights(zeroed)[1].grad = kept
        pair.step_and_compare()


def a_table_gets_nothing_from_a_pass_in_which_it_is_frozen(group):
    pair = Pair(group)
    for step, name in enumerate("ab"):
        for weight in pair.weights(name):
            weight.requires_grad_(False)
        pair.backward(step)
        for weight in pair.weights(name):
            weight.requires_grad_(True)
    pair.step_and_compare()


def gradients_are_scaled_table_by_table_and_pass_by_pass(group):
    pair = Pair(group)
    for step in range(2):
        pair.backward(step)
        for weight in pair.weights("a"):
            weight.grad /= 3
            weight.grad *= 2
            weight.grad.data.mul_(0.9)
        norms = [clip_grad_norm_(weight, 0.5, foreach=True) for weight in pair.weights("b")]
        torch.testing.assert_close(*norms)
    pair.step_and_compare()


def torchrecs_clipper_works_under_a_scaler(group):
    pair = Pair(group)
    clipper = GradientClippingOptimizer(CombinedOptimizer([pair.fused]), GradientClipping.NORM, 0.5)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**90)
    for step in range(2):
        scaler.scale(pair.loss(step)).backward()
        loss_of(pair.twin(bags_of(range(12), step))).backward()
    scaler.step(clipper)
    assert clip_grad_norm_(pair.twin.parameters(), 0.5) > 0.5
    pair.step_and_compare()


def an_overflow_on_one_rank_skips_the_step_on_all(group):
    """The first is in a dense gradient that the ranks do not share."""
    pair = Pair(group, exchange_dtype="fp16")
    own = torch.nn.Parameter(torch.ones(()))
    dense = KeyedOptimizerWrapper({"own": own}, lambda given: torch.optim.SGD(given, lr=LR))
    optimizer = CombinedOptimizer([pair.fused, dense])
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    for in_dense, in_tables in ((torch.inf, 1), (1, 1e9)):
        dense.zero_grad()
        loss = pair.loss(0) * in_tables + own * in_dense if group.rank else pair.loss(0) + own
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert_same_weights(pair.model, pair.twin, group, tolerance=0)
    assert scaler.get_scale() == 1
    scaler.scale(pair.loss(0)).backward()
    assert clip_grad_norm_(pair.model.parameters(), 1).isfinite()


def dense_kernel_tables_get_their_gradients_in_each_pass(group):
    net = Model()
    twin = Model()
    apply_optimizer_in_backward(torch.optim.SGD, net.sparse.embedding_bags["a"].parameters(), {"lr": LR})
    placed = {"a": table_wise(1, compute_kernel="fused"), "b": data_parallel()}
    plan = ShardingPlan({"sparse": construct_module_sharding_plan(net.sparse, placed, None, 2, 2, "cpu")})
    model = DistributedModelParallel(net, plan=plan, sharders=coshard_torch.sharders(update="step"))
    for step in range(2):
        (loss_of(model(bags_of(range(12)[group.rank :: 2], step))) * 2).backward()
        loss_of(twin(bags_of(range(12), step))).backward()
    torch.testing.assert_close(*(clip_grad_norm_(each.parameters(), 0.5) for each in (model, twin)))
    model.fused_optimizer.step()
    torch.optim.SGD(net.sparse.embedding_bags["b"].parameters(), lr=LR).step()
    torch.optim.SGD(twin.parameters(), lr=LR).step()
    assert_same_weights(model, twin, group)


def learned_weights_get_their_gradients_in_each_pass(group):
    layouts = [layout([0, 1], Shard(0)), layout([1]), layout([0, 1], Replicate())]
    model = Tables("weighted", optimizer=torch.optim.SGD).sharded(layouts, group, update="step")
    twin = Tables("weighted", optimizer=torch.optim.SGD)
    factors = [torch.ones((), requires_grad=True) for _ in range(2)]
    for each, factor, samples in zip(
        (model, twin), factors, (range(group.rank, 24, 2), range(24)), strict=True
    ):
        bags = raw_bags(1, samples)
        weighted = KeyedJaggedTensor(bags.keys(), bags.values(), bags.weights() * factor, bags.lengths())
        (loss_of(each(weighted)) / len(samples)).backward()
    model.fused_optimizer.step()
    torch.testing.assert_close(group.all_reduce(factors[0].grad) / 2, factors[1].grad)
    torch.testing.assert_close(whole_state(model, group), whole_state(twin), atol=1e-5, rtol=0)


def dynamic_tables_with_room_learn_as_from_one_large_batch(group):
    policy = Dynamic("lfu", ttl_steps=1, admit_probability=0.8)
    layouts = [layout([0, 1], Shard(0)), layout([0, 1], Shard(1)), layout([0])]
    model = Tables(policy=policy).sharded(layouts, group, update="step")
    twin = Tables(policy=policy)
    for step in range(3):
        for part in range(3):
            features = raw_bags(step, range(24)[2 * part + group.rank :: 6], longest=1)
            (loss_of(model(features)) / 12).backward()
        model.fused_optimizer.step()
        (loss_of(twin(raw_bags(step, longest=1))) / 24).backward()
    found = [each.eval()(raw_bags(2, longest=1)).values() for each in (model, twin)]
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)
    assert found[0][:, :8].any()


def each_in_turn(group, cases, *arguments):
    for case in cases:
        case(group, *arguments)


def test_kept_gradients_act_as_those_of_the_unsharded_model():
    cases = [
        tables_stand_still_until_the_step_which_uses_the_gradients_up,
        every_way_to_zero_gradients_drops_them,
        a_weights_own_optimizer_steps_and_zeroes_its_table_alone,
        a_table_gets_nothing_from_a_pass_in_which_it_is_frozen,
        gradients_are_scaled_table_by_table_and_pass_by_pass,
        torchrecs_clipper_works_under_a_scaler,
        an_overflow_on_one_rank_skips_the_step_on_all,
        dense_kernel_tables_get_their_gradients_in_each_pass,
        learned_weights_get_their_gradients_in_each_pass,
        dynamic_tables_with_room_learn_as_from_one_large_batch,
    ]
    run_ranks(2, each_in_turn, cases)


def what_would_lose_or_misread_the_gradients(group, folder):
    pair = Pair(group)
    pair.backward(0)
    plan = plan_of(TABLES, LAYOUTS[::-1], 2)
    weight = pair.weights("a")[0]
    refused = {
        "a checkpoint would lose": lambda: coshard_torch.save_checkpoint(folder, pair.model),
        "a load would lose": lambda: coshard_torch.load_checkpoint(folder, pair.model),
        "a reshard would lose": lambda: coshard_torch.reshard(pair.model, plan),
        "gradient_clipping and max_gradient": lambda: clip_grad_value_(pair.model.parameters(), 1),
        "in_backward_optimizer_filter": torch.optim.SGD(pair.model.parameters(), lr=LR).step,
        "a norm of order 0": lambda: clip_grad_norm_(weight, 1, norm_type=0),
        "can only be set to None": lambda: setattr(weight, "grad", torch.zeros_like(weight)),
        "takes no closure": lambda: pair.fused.step(lambda: None),
    }
    for words, action in refused.items():
        with pytest.raises(InputError, match=words):
            action()
    pair.step_and_compare()


def a_script_that_never_steps_the_tables(group, folder):
    pair = Pair(group)
    with pytest.raises(InputError, match=r"8 backward passes and no step; call step\(\) on model.fused_opt"):
        for _ in range(9):
            pair.model.zero_grad()
            pair.loss(0).backward()
            pair.plain.step()
    loss = Pair(group).loss(0)
    with pytest.raises(InputError, match="256 backward passes and no step"):
        for _ in range(257):
            loss.backward(retain_graph=True)


def a_scaler_that_would_be_misled(group, folder):
    misleading = {
        "gradient_clipping would clip": {"fused_params": {"gradient_clipping": True}},
        "would miss an overflow": {"exchange_dtype": "int8"},
    }
    for words, options in misleading.items():
        pair = Pair(group, **options)
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(pair.loss(0)).backward()
        with pytest.raises(InputError, match=words):
            scaler.step(pair.fused)
    pair = Pair(group)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(pair.loss(0)).backward()
    with pytest.raises(InputError, match="has not unscaled the tables' gradients"):
        pair.fused.step()


def a_scaler_over_updates_in_backward(group, folder):
    model = sharded(Model(), LAYOUTS, group)
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(InputError, match=r'a GradScaler scales the loss.*pass update="step"'):
        scaler.scale(loss_of(model(bags_of(range(4))))).backward()
    assert_same_weights(model, Model(), group, tolerance=0)
    unrelated = sharded(Model(), LAYOUTS, group)
    loss_of(unrelated(bags_of(range(4)))).backward()
    assert unrelated.module.sparse.updates_of("a") == 1


def tables_that_stock_sharders_would_update(group, folder):
    sharders = coshard_torch.sharders(update="step")
    net = Model()
    placed = {"a": table_wise(0, compute_kernel="fused"), "b": table_wise(1, compute_kernel="dense")}
    plan = ShardingPlan({"sparse": construct_module_sharding_plan(net.sparse, placed, None, 2, 2, "cpu")})
    with pytest.raises(InputError, match='they have no update="step"'):
        DistributedModelParallel(net, plan=plan, sharders=sharders)
    bags = type(net.sparse)(net.sparse.embedding_bag_configs(), is_weighted=True)
    net.sparse = FeatureProcessedEmbeddingBagCollection(
        bags, PositionWeightedModuleCollection({"a": 4, "shared": 4})
    )
    plan = coshard_torch.Planner(Topology(2, "cpu")).plan(net, get_default_sharders())
    for entry in plan.plan["sparse"].values():
        entry.compute_kernel = "fused"
    with pytest.raises(InputError, match="FeatureProcessedEmbeddingBagCollection, which only stock sharders"):
        DistributedModelParallel(net, plan=plan, sharders=sharders)


def a_reshard_to_another_kind_of_update(group, folder):
    with pytest.raises(InputError, match="the plan has update: step, and the model runs with update: back"):
        coshard_torch.reshard(sharded(Model(), LAYOUTS, group), plan_of(TABLES, LAYOUTS, 2, update="step"))


def test_whatever_would_be_silently_wrong_is_refused(tmp_path):
    cases = [
        what_would_lose_or_misread_the_gradients,
        a_script_that_never_steps_the_tables,
        tables_that_stock_sharders_would_update,
        a_reshard_to_another_kind_of_update,
        a_scaler_that_would_be_misled,
        a_scaler_over_updates_in_backward,
    ]
    run_ranks(2, each_in_turn, cases, tmp_path)


def test_the_planner_takes_the_update_from_the_sharders():
    def planned(sharders, **options):
        planner = coshard_torch.Planner(Topology(2, "cpu"), **options)
        entry = planner.plan(Model(), sharders).plan["sparse"]
        return planner.last_plan.workload.update, entry.update_in, entry.micro_batches

    assert planned(coshard_torch.sharders()) == ("backward", "backward", 1)
    assert planned(coshard_torch.sharders(update="step")) == ("step", "step", 1)
    assert planned(coshard_torch.sharders(), micro_batches=4) == ("step", "step", 4)
    with pytest.raises(InputError, match="micro-batches and their overlap need"):
        planned(coshard_torch.sharders(update="backward"), micro_batches=4)
    with pytest.raises(InputError, match="update must be one of backward, step"):
        coshard_torch.sharders(update="later")
