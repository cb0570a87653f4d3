"""The plans that the planner makes today, for every preset and world size."""

import pytest

from coshard import Workload
from coshard.planning.attempt import draft
from coshard.planning.planner import search
from coshard.topology.files import preset_names, read_preset
from tests.support.recorded import ROOT

WORKLOAD = ROOT / "examples" / "shop.yaml"


@pytest.mark.parametrize("world_size", range(1, 9))
@pytest.mark.parametrize("preset", preset_names())
def test_golden_plan(golden_plan, preset, world_size):
    plan = search(draft(Workload.load(WORKLOAD), read_preset(preset).machine(world_size), "coshard"))
    golden_plan(plan, f"../plans/{preset}-{world_size}.json")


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
        return pytester.runpytest_subprocess(*flags, timeout=120)

    run_with(100).stdout.fnmatch_lines(["*--update-plans*", "*1 failed*"])
    run_with(100, "--update-plans").assert_outcomes(passed=1)
    run_with(100).assert_outcomes(passed=1)
    run_with(2000).stdout.fnmatch_lines(["items*grown*100 × 8*2,000 × 8*", "*1 failed*"])
