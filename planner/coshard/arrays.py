"""The NumPy array types that the planner passes around, and arithmetic that several stages share."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Hashes = NDArray[np.uint64]

# SplitMix64's finaliser shifts by each of these, and multiplies after the first two.
MIX_SHIFTS = (30, 27, 31)
MIX_FACTORS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def starts_of(counts: Ints) -> Ints:
    """Where each run starts when runs of these lengths are laid end to end, in C order."""
    return (counts.cumsum() - counts.ravel()).reshape(counts.shape)


def edges_of(counts: Ints) -> Ints:
    """Where each run starts, and then where the last one ends."""
    edges = np.zeros(len(counts) + 1, dtype=np.int64)
    counts.cumsum(out=edges[1:])
    return edges


def mix(values: Hashes) -> Hashes:
    """SplitMix64's finaliser. No two values give the same."""
    mixed = values ^ (values >> np.uint64(MIX_SHIFTS[0]))
    for factor, shift in zip(MIX_FACTORS, MIX_SHIFTS[1:], strict=True):
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(shift)
    return mixed


def significant(value: float) -> float:
    """Six digits: enough for any comparison, and the same on every processor."""
    return float(f"{value:.6g}")
