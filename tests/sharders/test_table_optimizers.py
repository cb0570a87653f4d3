"""What scripts find in `fused_optimizer`, and in the optimizer that a table's weight carries."""

import io

import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torch.optim.lr_scheduler import ExponentialLR
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer

import coshard_torch
from coshard import InputError, Replicate, Shard
from coshard_torch import load_checkpoint, save_checkpoint
from coshard_torch.upstream.torch import ShardedTensor, optimizers_in_backward
from tests.support.layouts import layout, plan_of
from tests.support.models import (
    ANY_BANDS,
    TABLES,
    Model,
    assert_same_weights,
    sharded,
    train,
    under_stock_sharders,
)
from tests.support.ranks import run_ranks

A, B = (f"sparse.embedding_bags.{name}.weight" for name in "ab")
WHOLE = [layout([0]), layout([1])]
TOGETHER = [layout([0]), layout([0])]
BY_ROWS = [layout([0, 1], Shard(0))] * 2
COPIES = [layout([0, 1], Replicate())] * 2


def adagrad():
    return Model(optimizer=torch.optim.Adagrad, eps=1e-3)


def own_optimizer(model, name):
    return optimizers_in_backward(getattr(model, "module", model).sparse.embedding_bags[name].weight)[0]


def assert_shows(tensor, expected):
    assert isinstance(tensor, ShardedTensor) and tensor.size() == expected.shape
    assert tensor.local_shards()
    for shard in tensor.local_shards():
        (row, column), (height, width) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
        part = expected[row : row + height, column : column + width]
        torch.testing.assert_close(shard.tensor, part.detach(), atol=1e-5, rtol=1e-5)


def shown_under_each_plan(group):
    model = sharded(adagrad(), WHOLE, group)
    reference = adagrad()
    optimizer = GradientClippingOptimizer(CombinedOptimizer([model.fused_optimizer]), GradientClipping.NORM)
    kept = dict(optimizer.params)
    assert list(kept) == [[A], [B]][group.rank]
    for step, layouts in enumerate([WHOLE, BY_ROWS, COPIES, [layout([0, 1], Shard(1))] * 2]):
        coshard_torch.reshard(model, plan_of(TABLES, layouts, 2, constraints=ANY_BANDS))
        train(model, group, [step], optimizers=[optimizer])
        train(reference, None, [step])
        shown = model.fused_optimizer.params
        assert len(shown) == (2 if step else 1)
        assert all(shown[key] is tensor for key, tensor in kept.items())
        for key, tensor in shown.items():
            name = key.split(".")[-2]
            weight = reference.sparse.embedding_bags[name].weight
            assert_shows(tensor, weight)
            squares = own_optimizer(reference, name).state[weight]["sum"]
            assert_shows(model.fused_optimizer.state[tensor][f"{name}.momentum1"], squares)
        assert list(optimizer.state_dict()["state"]) == [A, B]

    for shard in model.fused_optimizer.params[A].local_shards():
        shard.tensor.zero_()
    reference.sparse.embedding_bags["a"].weight.data.zero_()
    assert_same_weights(model, reference, group)
    torch.save(dict(model.named_parameters()), io.BytesIO())


def test_the_fused_optimizer_shows_this_ranks_tables_and_their_state_through_reshards():
    run_ranks(2, shown_under_each_plan)


def with_own_rates(group, optimizer, kernel):
    def trained(model, group, shared):
        own_optimizer(model, "a").param_groups[0]["lr"] = 0.0
        train(model, group, [0], optimizers=shared)
        own_optimizer(model, "a").param_groups[0]["lr"] = 0.3
        scheduler = ExponentialLR(own_optimizer(model, "b"), 0.5)
        for step in (1, 2):
            train(model, group, [step], optimizers=[own_optimizer(model, "b"), *shared])
            scheduler.step()
        for each in shared or [own_optimizer(model, name) for name in "ab"]:
            each.param_groups[0]["lr"] = 0.07
        train(model, group, [3])
        return model

    arguments = {} if optimizer is torch.optim.SGD else {"eps": 1e-3}
    reference = trained(Model(optimizer=optimizer, **arguments), None, [])
    for layouts in (TOGETHER, BY_ROWS, COPIES):
        model = sharded(Model(optimizer=optimizer, **arguments), layouts, group, kernel=kernel)
        assert_same_weights(trained(model, group, [model.fused_optimizer]), reference, group)


@pytest.mark.parametrize(
    ("optimizer", "kernel"), [(torch.optim.SGD, "fbgemm"), (torch.optim.Adagrad, "auto")]
)
def test_the_optimizer_that_a_weight_carries_sets_that_tables_rate_alone(optimizer, kernel):
    run_ranks(2, with_own_rates, optimizer, kernel)


def scheduled(model, group, steps, scheduler):
    for step in steps:
        train(model, group, [step], optimizers=[scheduler.optimizer])
        scheduler.step()
        if step == 0:
            own_optimizer(model, "a").param_groups[0]["lr"] = 0.02


def resumed_with_own_rates(group, folder):
    def started(model):
        scheduler = ExponentialLR(own_optimizer(model, "b"), 0.5)
        load_checkpoint(folder, model, stateful={"scheduler": scheduler})
        return model, scheduler

    reference, scheduler = started(adagrad())
    scheduled(reference, None, range(4), scheduler)
    model, scheduler = started(sharded(adagrad(), BY_ROWS, group))
    scheduled(model, group, range(2), scheduler)
    save_checkpoint(folder, model, stateful={"scheduler": scheduler})

    model, scheduler = started(sharded(adagrad(), COPIES, group))
    scheduled(model, group, range(2, 4), scheduler)
    assert_same_weights(model, reference, group)

    own_optimizer(model, "a").param_groups[0]["lr"] = 0.9
    load_checkpoint(folder, model, stateful={"scheduler": scheduler})
    assert [own_optimizer(model, name).param_groups[0]["lr"] for name in "ab"] == pytest.approx([0.02, 0.025])

    unsharded, _ = started(adagrad())
    assert [own_optimizer(unsharded, name).param_groups[0]["lr"] for name in "ab"] == pytest.approx(
        [0.02, 0.025]
    )

    # Stock sharders have one rate for the tables of a kernel.
    stock = under_stock_sharders(adagrad(), plan_of(TABLES, TOGETHER, 2, None, "torchrec"))
    with pytest.raises(InputError, match="had come to different learning rates"):
        load_checkpoint(folder, stock)


def test_a_tables_own_rate_comes_back_from_a_checkpoint(tmp_path):
    run_ranks(2, resumed_with_own_rates, tmp_path)


def composed(model):
    carried = [(key, optimizers_in_backward(weight)[0]) for key, weight in model.named_parameters()]
    return CombinedOptimizer(carried)


def moved_through_own_optimizers(group):
    source = sharded(adagrad(), BY_ROWS, group)
    train(source, group, [0])
    target = sharded(adagrad(), WHOLE, group)
    target.load_state_dict(source.state_dict())
    composed(target).load_state_dict(source.fused_optimizer.state_dict())
    train(target, group, [1])
    reference = adagrad()
    train(reference, None, [0, 1])
    assert_same_weights(target, reference, group)


def test_the_weights_optimizers_together_have_the_fused_optimizers_state():
    run_ranks(2, moved_through_own_optimizers)


def with_replaced_buffers(group):
    make_buffers = fbgemm.apply_split_helper

    def starting_at_a_half(register, keep, *arguments, **named):
        def filled(name, buffer):
            keep(
                name, torch.nn.Parameter(torch.full_like(buffer, 0.5)) if name == "momentum1_host" else buffer
            )

        make_buffers(register, filled, *arguments, **named)

    fbgemm.apply_split_helper = starting_at_a_half
    model = sharded(adagrad(), BY_ROWS, group)
    reference = Model(optimizer=torch.optim.Adagrad, eps=1e-3, initial_accumulator_value=0.5)
    train(model, group, [0])
    train(reference, None, [0])
    assert_same_weights(model, reference, group)


def test_accumulators_start_where_a_framework_has_made_fbgemms_start():
    run_ranks(2, with_replaced_buffers)


def wrapped_within_another(group):
    def started():
        model = sharded(adagrad(), WHOLE, group)
        clipping = GradientClippingOptimizer(model.fused_optimizer, GradientClipping.NORM)
        return model, CombinedOptimizer([GradientClippingOptimizer(clipping, GradientClipping.VALUE)])

    source, saving = started()
    assert list(saving.state_dict()["state"]) == [[A], [B]][group.rank]
    target, loading = started()
    for model in (source, target):
        coshard_torch.reshard(model, plan_of(TABLES, BY_ROWS, 2))
    train(source, group, [0])
    target.load_state_dict(source.state_dict())
    loading.load_state_dict(saving.state_dict())
    train(target, group, [1])
    reference = adagrad()
    train(reference, None, [0, 1])
    assert_same_weights(target, reference, group)


def test_a_wrapper_within_a_combined_optimizer_has_the_state_of_the_tables_that_a_reshard_brings():
    run_ranks(2, wrapped_within_another)
