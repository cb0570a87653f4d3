"""Names for the NumPy array types that the planner passes around."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


def starts_of(counts: Ints) -> Ints:
    """Where each run starts when runs of these lengths are laid end to end, in C order."""
    return (counts.cumsum() - counts.ravel()).reshape(counts.shape)


def edges_of(counts: Ints) -> Ints:
    """Where each run starts, and then where the last one ends."""
    edges = np.zeros(len(counts) + 1, dtype=np.int64)
    counts.cumsum(out=edges[1:])
    return edges


def significant(value: float) -> float:
    """Six digits: enough for any comparison, and the same on every processor."""
    return float(f"{value:.6g}")
