"""Reading and writing state dicts, in every kind of layout, against the unsharded model."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor
from torchrec.distributed.types import ShardingEnv

import coshard_torch
from coshard import InputError
from coshard_torch.adapter import loans
from coshard_torch.upstream.torch import ShardedTensor
from tests.support.habits import (
    LAYOUTS,
    ROWS,
    A,
    Net,
    assert_agree,
    batch,
    over_all_layouts,
    rows_seen,
    shard,
    train,
    write_into,
)
from tests.support.ranks import run_ranks


def warm_start(group, chosen):
    model, twin = shard(Net(), chosen, group), Net()
    train(model, twin, group, [0])
    for number, through in enumerate([lambda tensor: tensor, lambda tensor: tensor.data]):
        source, value = (
            torch.rand(ROWS, 16, generator=torch.Generator().manual_seed(number)),
            model.state_dict()[A],
        )
        for part in value.local_shards() if isinstance(value, ShardedTensor) else ():
            part.tensor = through(part.tensor)
        write_into(value, source)
        write_into(twin.state_dict()[A], source)
        train(model, twin, group, [1 + number])
        assert_agree(model, twin, group)


def test_writing_into_a_state_dicts_shards_reaches_every_copy():
    over_all_layouts(warm_start)


def plain_dcp(group, chosen, folder):
    """With Adam, whose step count has to come along too. The first model goes on as the reference."""

    def state(model):
        return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}

    first, by_dcp, by_coshard = (shard(Net(torch.optim.Adam), chosen, group) for _ in range(3))
    for step in range(2):
        first(batch(group, step))[0].backward()
    dcp.save(state(first), checkpoint_id=folder / "plain")
    dcp.load(state(by_dcp), checkpoint_id=folder / "plain")
    coshard_torch.load_checkpoint(coshard_torch.save_checkpoint(folder / "ours", first), by_coshard)
    for model in (first, by_dcp, by_coshard):
        model(batch(group, 2))[0].backward()
    assert torch.equal(rows_seen(by_dcp), expected := rows_seen(first))
    assert torch.equal(rows_seen(by_coshard), expected)


def test_dcp_load_fills_weights_and_optimizer_state_in_place(tmp_path):
    over_all_layouts(plain_dcp, tmp_path)


def on_one_rank(group, chosen):
    loans._LONGEST_WAIT_SECONDS = 0.3 if group.rank == 0 else 60
    model, twin = shard(Net(), chosen, group), Net()
    if group.rank == 0:
        value = model.state_dict()[A]
        assert (tuple(value.size()), len(model.fused_optimizer.state_dict()["state"])) == ((ROWS, 16), 2)
        if chosen in (LAYOUTS["row by row"], LAYOUTS["copies row by row"]):
            with pytest.raises(InputError, match=r"table 'a' is dealt row by row.*on every rank"):
                value.local_shards()
        else:
            torch.save(value, io.BytesIO())
    loans._LONGEST_WAIT_SECONDS = 60
    group.barrier()
    train(model, twin, group, [0])
    assert_agree(model, twin, group)
    torch.save(model.state_dict()[A], saved := io.BytesIO())
    assert b"coshard" not in saved.getvalue()


def test_a_state_dict_on_one_rank_alone_never_hangs():
    over_all_layouts(on_one_rank)


def writes_that_cannot_be_kept(group):
    table = shard(Net(), LAYOUTS["uneven"], group).module.sparse.embedding_bags["a"]
    assert table.is_hidden == (group.rank == 0)
    torch.nn.init.zeros_(table.weight)
    if table.is_hidden:
        with pytest.raises(InputError, match="write into the shards of state_dict"):
            table.refuse_hidden_write()

    def through_numpy(bags):
        for part in bags.state_dict()["embedding_bags.a.weight"].local_shards():
            part.tensor.numpy()[0] *= -1

    for write in (lambda bags: torch.nn.init.zeros_(bags.embedding_bags["a"].weight), through_numpy):
        bags = shard(Net(), LAYOUTS["group copies"], group).module.sparse
        context = bags.create_context()
        prefetched = bags.input_dist(context, batch(group, 0).features).wait().wait()
        write(bags)
        # Only the first copy is listed in a state dict, and ranks 0 and 1 have it.
        if group.rank < 2 or write is not through_numpy:
            with pytest.raises(InputError, match="written while a prefetched batch was on its way"):
                bags.compute(context, prefetched)


def test_a_write_that_would_be_lost_is_refused_by_name():
    run_ranks(4, writes_that_cannot_be_kept, local=2)


def as_dtensors(group, chosen, folder):
    def build():
        return shard(
            Net(), chosen, group, ShardingEnv(group.size, group.rank, dist.group.WORLD, output_dtensor=True)
        )

    model, twin = build(), Net()
    train(model, twin, group, [0])
    coshard_torch.save_checkpoint(folder / "ours", model)
    if chosen in (LAYOUTS["row by row"], LAYOUTS["copies row by row"]):
        with pytest.raises(InputError, match="leave output_dtensor off"):
            model.state_dict()
        return
    assert isinstance(model.state_dict()[A], DTensor) == (chosen != LAYOUTS["replicated"])
    dcp.save(model.state_dict(), checkpoint_id=folder / "plain")
    by_dcp, by_state_dict, sharded = build(), build(), shard(Net(), chosen, group)
    dcp.load(by_dcp.state_dict(), checkpoint_id=folder / "plain")
    by_state_dict.load_state_dict(model.state_dict())
    sharded.load_state_dict(model.state_dict())
    for each in (by_dcp, by_state_dict, sharded):
        torch.testing.assert_close(rows_seen(each), rows_seen(twin))


def test_output_dtensor(tmp_path):
    over_all_layouts(as_dtensors, tmp_path)
