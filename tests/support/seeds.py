"""Shares the seeds of a long random test between every run and the runs with `-m slow`."""

import pytest


def quick_and_slow(quick, total, *arguments):
    """Two sets of a test's parameters, each of which ends in a range of seeds."""
    return [
        pytest.param(*arguments, seeds, marks=marks, id="-".join(map(str, [*arguments, seeds])))
        for seeds, marks in ((range(quick), ()), (range(quick, total), pytest.mark.slow))
    ]
