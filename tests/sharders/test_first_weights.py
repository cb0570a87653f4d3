"""A table on `meta` gets what its `init_fn` would give the whole table, under every plan."""

from functools import partial

import pytest
import torch
from torch import nn
from torchrec.distributed import DistributedModelParallel

import coshard_torch
from coshard import InputError, Shard
from coshard_torch.adapter import first_weights
from tests.support.habits import LAYOUTS, ROWS, SHAPES, Net, rows_seen, shard
from tests.support.layouts import layout
from tests.support.models import Model, whole
from tests.support.ranks import run_ranks

INIT_FNS = {
    "padded": lambda weight: nn.init.normal_(weight, 3, 0.1).data[0].zero_(),
    "by shape": nn.init.xavier_normal_,
    "normal": partial(nn.init.normal_, mean=1, std=2),
    "truncated": partial(nn.init.trunc_normal_, a=0, b=1),
    "constant": partial(nn.init.constant_, val=0.5),
}


def on_meta(init_fn):
    return Net(device="meta", config={"init_fn": init_fn})


def drawn_under_each_layout(group):
    found = {}
    for name, init_fn in INIT_FNS.items():
        chosen = [LAYOUTS[each] for each in ("table-wise", "grid", "copies row by row", "uneven")]
        found[name], *others = (rows_seen(shard(on_meta(init_fn), each, group, seed=1)) for each in chosen)
        assert all(torch.equal(found[name], other) for other in others), name
    assert (found["padded"] == 0).all(dim=1).nonzero().tolist() == [[0]]
    assert float(found["by shape"].std()) == pytest.approx((2 / (ROWS + 16)) ** 0.5, rel=0.05)
    assert [float(each) for each in torch.std_mean(found["normal"])] == pytest.approx([2, 1], abs=0.1)
    assert 0 <= found["truncated"].min() < found["truncated"].max() <= 1
    assert found["constant"].unique().tolist() == [0.5]
    assert all(len(found[name].unique(dim=0)) == ROWS for name in INIT_FNS if name != "constant")


def test_an_init_fn_sees_the_whole_table():
    run_ranks(4, drawn_under_each_layout, local=2)


def alike_but_for_their_paths(group):
    shapes = dict.fromkeys(SHAPES, (20, 8))
    for init_fn in (None, nn.init.normal_, nn.init.xavier_normal_):
        sides = {side: Model(device="meta", shapes=shapes, config={"init_fn": init_fn}) for side in "lr"}
        model = nn.ModuleDict(sides)
        sharders = coshard_torch.sharders()
        plan = coshard_torch.Planner().collective_plan(model, sharders)
        tables = DistributedModelParallel(model, plan=plan, sharders=sharders).state_dict().values()
        assert len(torch.cat([whole(each, group) for each in tables]).unique(dim=0)) == 4 * 20


def test_no_two_tables_draw_the_same_values():
    run_ranks(2, alike_but_for_their_paths)


def beyond_rank_0(group):
    with pytest.raises(InputError, match="its init_fn failed with ZeroDivisionError"):
        shard(on_meta(lambda _: 1 / 0), layout([0, 1], Shard(0)), group)
    first_weights.available_host_memory = lambda: ROWS * 16 * 4
    with pytest.raises(InputError, match="table 'a': its init_fn must be given the whole table"):
        shard(on_meta(nn.init.xavier_normal_), layout([0, 1], Shard(0)), group)


def test_an_init_fn_that_fails_or_does_not_fit_is_refused_on_every_rank():
    run_ranks(2, beyond_rank_0)
