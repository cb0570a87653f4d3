"""The plans that the planner makes today for a dozen unlike cases, and a plan on every preset."""

import pytest

from coshard import Plan, Workload
from coshard.placement.kinds import kind_of
from coshard.plan.check import problems
from coshard.planning.attempt import draft
from coshard.planning.planner import search
from coshard.topology.files import read_preset
from coshard.topology.presets import preset_names
from tests.support.recorded import ROOT, WORKLOADS

SHOP = ROOT / "examples" / "shop.yaml"
# Each case's workload, preset, devices a host, hosts and target.
CASES = {
    "shop-cpu": (SHOP, "cpu", 2, 1, "coshard"),
    "shop-h100": (SHOP, "h100", 4, 1, "coshard"),
    "one-host": ("mlperf_dcnv2", "h100", 8, 1, "coshard"),
    "two-hosts": ("mlperf_dcnv2", "a100-80gb", 4, 2, "coshard"),
    "cached": ("mlperf_dcnv2", "l40s", 2, 1, "coshard"),
    "full-mesh": ("criteo_terabyte", "ascend-910b", 8, 1, "coshard"),
    "co-sharded": ("hugectr_7", "h200", 8, 2, "coshard"),
    "pod": ("hugectr_7", "gb200", 4, 4, "coshard"),
    "sequences": ("mlperf_dlrmv4", "b200", 8, 1, "coshard"),
    "stock": ("meta_sample_40", "cuda", 8, 1, "torchrec"),
    "stock-two-hosts": ("mlperf_dcnv2", "h100", 4, 2, "torchrec"),
    "rec-sdk": ("mlperf_dcnv2", "ascend-910b", 8, 1, "recsdk"),
}


@pytest.mark.parametrize("name", CASES)
def test_golden_plan(golden_plan, name):
    workload, preset, devices, hosts, target = CASES[name]
    workload = Workload.load(workload if workload == SHOP else WORKLOADS / f"{workload}.json")
    golden_plan(
        search(draft(workload, read_preset(preset).machine(devices, hosts), target)),
        f"../plans/{name}.json",
    )


def test_the_golden_plans_have_many_kinds_of_layout():
    plans = [Plan.load(path) for path in (ROOT / "tests" / "plans").glob("*.json")]
    layouts = [(plan.layouts[name], table.shape) for plan in plans for name, table in plan.tables.items()]
    assert {kind_of(*each) for each in layouts} >= {
        "table_wise",
        "replicated",
        "row_wise",
        "column_wise",
        "co_sharded",
    }
    assert any(layout.regions[0].host_cache for layout, _ in layouts)


@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_plans_at_1_to_8_devices(preset):
    tables = [{"name": "t", "num_embeddings": 10**6, "embedding_dim": 8}]
    for devices in range(1, 9):
        plan = search(
            draft(Workload(batch_size=512, tables=tables), read_preset(preset).machine(devices), "coshard")
        )
        assert problems(plan) == []
        assert 0 < plan.known_bound_ms <= plan.step_ms * (1 + 1e-5)


def test_the_fixture_fails_with_the_diff_and_rewrites_with_the_flag(pytester):
    def run_with(rows, *flags):
        pytester.makepyfile(
            f"""
            import coshard

            def test_plan(golden_plan):
                tables = [{{"name": "items", "num_embeddings": {rows}, "embedding_dim": 8}}]
                workload = coshard.Workload(batch_size=8, tables=tables)
                golden_plan(coshard.make_plan(workload, "cpu"), "plan.json")
            """
        )
        return pytester.runpytest(*flags)

    run_with(100).stdout.fnmatch_lines(["*--update-plans*", "*1 failed*"])
    run_with(100, "--update-plans").assert_outcomes(passed=1)
    run_with(100).assert_outcomes(passed=1)
    run_with(2000).stdout.fnmatch_lines(["items*grown*100 × 8*2,000 × 8*", "*1 failed*"])
