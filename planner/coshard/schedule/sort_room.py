"""How many entries a device is to sort, which the host must say before the device has counted them."""

from collections import deque
from math import ceil

_STEPS_REMEMBERED = 256
# Sorting this many more takes no longer, and they spare a small batch any second try.
SPARE_ENTRIES = 1024


class SortRoom:
    """The first guess is the plan's. Later ones allow for the most of late, and for as much again as the
    steps have varied. A batch that does not fit is routed once more, and then does.

    >>> room = SortRoom()
    >>> room.guess(expected=5000) - SPARE_ENTRIES
    5000
    >>> room.note(10_000, expected=5000)
    >>> room.note(12_500, expected=5000)
    >>> room.guess(expected=5000) - SPARE_ENTRIES
    15000
    """

    def __init__(self) -> None:
        self._ratios: deque[float] = deque(maxlen=_STEPS_REMEMBERED)

    def guess(self, expected: float) -> int:
        """`expected` is what the plan's pooling factors give for the batch's shape."""
        ratio = 2 * max(self._ratios) - min(self._ratios) if self._ratios else 1
        return ceil(ratio * max(expected, 1)) + SPARE_ENTRIES

    def note(self, entries: int, expected: float) -> None:
        self._ratios.append(entries / max(expected, 1))
