"""Sets of indices as rising lists of `range`s. Tables have billions of rows, so none is ever listed."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from math import gcd

import numpy as np

from coshard.arrays import Ints, starts_of


def count(ranges: Iterable[range]) -> int:
    return sum(map(len, ranges))


def tidy(ranges: Iterable[range]) -> list[range]:
    """The same indices with no empty range, and with touching runs joined."""
    result: list[range] = []
    for part in filter(None, ranges):
        part = range(part[0], part[-1] + 1, part.step if len(part) > 1 else 1)
        if result and result[-1].step == part.step == 1 and result[-1].stop == part.start:
            part = range(result.pop().start, part.stop)
        result.append(part)
    return result


def intersect(a: range, b: range) -> range:
    """The indices in both, by the Chinese remainder theorem."""
    divisor = gcd(a.step, b.step)
    if (b.start - a.start) % divisor:
        return range(0)
    period = b.step // divisor
    hops = (b.start - a.start) // divisor * pow(a.step // divisor, -1, period) % period
    step = a.step * period
    low = max(a.start, b.start)
    return range(low + (a.start + hops * a.step - low) % step, min(a.stop, b.stop), step)


def overlaps(first: Sequence[range], second: Sequence[range]) -> Iterator[tuple[range, range]]:
    """For the indices in both sets, their positions within the first and within the second."""
    i = j = first_base = second_base = 0
    while i < len(first) and j < len(second):
        a = first[i]
        b = second[j]
        if a.start < b.stop and b.start < a.stop and (common := intersect(a, b)):
            yield _positions(common, a, first_base), _positions(common, b, second_base)
        if a.stop <= b.stop:
            i += 1
            first_base += len(a)
        else:
            j += 1
            second_base += len(b)


def select(ranges: Sequence[range], positions: Sequence[range]) -> list[range]:
    """The indices that stand at `positions` within `ranges`."""
    ends = accumulate(map(len, ranges))
    spans = [range(end - len(part), end) for part, end in zip(ranges, ends, strict=True)]
    chosen = []
    at = 0
    for inside, _ in overlaps(spans, positions):
        while inside.start >= spans[at].stop:
            at += 1
        base = spans[at].start
        chosen.append(ranges[at][inside.start - base : inside.stop - base : inside.step])
    return tidy(chosen)


def indices_at(ranges: Sequence[range], positions: Ints) -> Ints:
    """As `select`, for positions that are listed.

    >>> indices_at([range(0, 6, 2), range(10, 12)], np.array([1, 3])).tolist()
    [2, 10]
    """
    starts, steps, counts = np.array([(run.start, run.step, len(run)) for run in ranges]).T
    firsts = starts_of(counts)
    run = np.searchsorted(firsts, positions, side="right") - 1
    return starts[run] + (positions - firsts[run]) * steps[run]


def _positions(subset: range, whole: range, base: int) -> range:
    first = base + whole.index(subset[0])
    last = base + whole.index(subset[-1])
    return range(first, last + 1, subset.step // whole.step)
