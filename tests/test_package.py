"""The promises of the package as a whole: its names, its stored files and its wheel."""

import importlib
import json
import sys
import zipfile

import pytest

from coshard import Plan, Workload
from coshard.plan.check import problems
from coshard.topology.files import read_topology
from tests.support.commands import run
from tests.support.recorded import ROOT

RELEASED = ROOT / "tests" / "released"


@pytest.mark.parametrize(("module", "names"), json.loads((RELEASED / "names.json").read_text()).items())
def test_the_public_names_are_those_promised(module, names):
    package = importlib.import_module(module)
    assert sorted(package.__all__) == names
    assert all(getattr(package, name) for name in names)


def test_released_files_open_whole():
    assert Workload.load(RELEASED / "workload-1.json").to_json() == (RELEASED / "workload-1.json").read_text()
    stored, plan = json.loads((RELEASED / "plan-1.json").read_text()), Plan.load(RELEASED / "plan-1.json")
    assert (plan.inputs(), plan.decisions(), problems(plan)) == (stored["inputs"], stored["decisions"], [])
    assert plan.digest == "82a65d4ce56d974f"
    stored = json.loads((RELEASED / "topology-1.json").read_text())
    assert read_topology(RELEASED / "topology-1.json").hardware.to_data() == stored["hardware"]


def loaded_by(*arguments):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    script += "import coshard.cli; coshard.cli.main()"
    done = run([sys.executable, "-c", script, *arguments])
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


def test_planning_loads_no_torch_and_help_loads_next_to_nothing():
    assert "torch" not in loaded_by("plan", ROOT / "examples/shop.yaml", "--topology", "h100")
    assert not loaded_by("--help") & {"numpy", "pydantic", "pyarrow", "highspy", "yaml"}


def test_a_wheel_holds_all_that_planning_needs_outside_the_checkout(tmp_path):
    built = run(
        [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path], cwd=ROOT
    )
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = (
        "import sys; sys.path.insert(0, 'site'); import coshard.report.page as page;"
        "import coshard, coshard_torch as ct, coshard_topologies as presets;"
        "assert all('site' in each.__file__.split('/') for each in (coshard, ct, presets));"
        "print(page.render_page(coshard.make_plan(sys.argv[1], 'ascend-910b')))"
    )
    done = run([sys.executable, "-c", script, ROOT / "examples/shop.yaml"], cwd=tmp_path)
    assert "8 × ascend-910b" in done.stdout, done.stderr
