"""`torch.profiler` shows a step's phases under the names that the plan gives them."""

import json
from itertools import pairwise
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from coshard import Replicate, Shard
from coshard.cost.timeline import PHASES
from coshard_torch.step import phases
from tests.support.commands import coshard
from tests.support.layouts import layout, plan_of
from tests.support.models import TABLES, Model, sharded, train
from tests.support.ranks import run_ranks

LAYOUTS = [layout([0, 1], Shard(0)), layout([0, 1], Replicate())]
# As the profiler names them. The header and the ids are an all-to-all each.
COLLECTIVES = {
    "ids_exchange": ["c10d::alltoall_base_"] * 2,
    "forward_exchange": ["c10d::alltoall_base_"],
    "backward_exchange": ["c10d::alltoall_base_"],
    "all_reduce": ["c10d::allreduce_"],
}


def within(event):
    for child in event.cpu_children:
        yield child.name
        yield from within(child)


def profiled_step(group):
    model = sharded(Model(optimizer=torch.optim.Adagrad), LAYOUTS, group, shared_memory=False)
    with mock.patch.object(phases, "record_function", side_effect=AssertionError("the profiler is off")):
        train(model, group, [0])
    with profile(activities=[ProfilerActivity.CPU]) as seen:
        train(model, group, [1])
    spans = sorted((each for each in seen.events() if each.name in PHASES), key=lambda e: e.time_range.start)
    return [(span.name, list(within(span))) for span in spans]


def test_a_step_shows_the_plans_phases_and_marks_nothing_while_the_profiler_is_off(tmp_path):
    plan_of(TABLES, LAYOUTS, 2).save(tmp_path / "plan.json")
    shown = json.loads(coshard("show", tmp_path / "plan.json", "--json").stdout)["phases"]
    planned = {name for name, ms in shown.items() if ms} - {"overhead", "host"}
    for spans in run_ranks(2, profiled_step):
        names = [name for name, _ in spans]
        assert set(names) == planned
        firsts = [
            names.index(name) for name in ("routing", "lookup", "assembly", "backward_exchange", "update")
        ]
        assert all(earlier < later for earlier, later in pairwise(firsts))
        collectives = {}
        for name, inner in spans:
            assert not set(inner) & set(PHASES), f"a span lies within {name}"
            for operation in (each for each in inner if each.startswith("c10d::")):
                collectives.setdefault(name, []).append(operation)
        assert collectives == COLLECTIVES
