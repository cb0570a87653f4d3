"""The example that trains under FSDP2 and Inductor resumes as if it had never stopped."""

import re

import pytest

from tests.support.commands import torchrun
from tests.support.recorded import ROOT


def losses_by_step(ranks, *arguments):
    done = torchrun(ranks, ROOT / "examples" / "fsdp_resume.py", *arguments)
    assert done.returncode == 0, done.stderr
    return {int(step): float(loss) for step, loss in re.findall(r"^step (\d+): loss (.*)", done.stdout, re.M)}


@pytest.mark.slow
def test_a_run_that_resumes_on_another_number_of_ranks_has_the_same_losses(tmp_path):
    uninterrupted = losses_by_step(2, tmp_path / "whole")
    # It goes on for two steps while its last save is written, and those are trained again.
    before = losses_by_step(2, tmp_path / "stopped", "--until", 10)
    after = losses_by_step(3, tmp_path / "stopped")
    assert list(before) == list(range(10))
    assert list(after) == list(range(8, 16))
    assert before | after == pytest.approx(uninterrupted, abs=1e-5)
    assert uninterrupted[15] < 0.75 * uninterrupted[0]
