"""Folds ranks that are alike into one row, so that a report on thousands of ranks stays short."""

import numpy as np

from coshard.arrays import Floats, Ints
from coshard.placement.kinds import rank_runs

MOST_ROWS = 32
_LONGEST_LABEL = 28


def alike(figures: Floats) -> list[Ints]:
    """Groups of ranks whose `figures[rank]` agree, as closely as `MOST_ROWS` groups allow."""
    if len(figures) <= MOST_ROWS:
        return list(np.arange(len(figures))[:, None])
    shares, steps = figures / np.maximum(figures.max(axis=0), 1e-300), 256.0
    while True:
        _, firsts, numbers = np.unique(
            np.ceil(shares * steps), axis=0, return_index=True, return_inverse=True
        )
        if len(firsts) <= MOST_ROWS or steps < 1:
            return [np.flatnonzero(numbers.ravel() == number) for number in np.argsort(firsts)]
        steps /= 1.5


def label(ranks: Ints) -> str:
    """Such as "3", "0-7 (8 ranks)" or "0-7,16-23,... (512 ranks)"."""
    runs = rank_runs(ranks.tolist())
    if len(runs) > _LONGEST_LABEL:
        runs = runs[:_LONGEST_LABEL].rpartition(",")[0] + ",..."
    return runs if len(ranks) == 1 else f"{runs} ({len(ranks):,} ranks)"
