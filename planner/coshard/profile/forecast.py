"""How many distinct ids a longer log would have, and the capacity that gives each of them a row."""

from math import ceil, log2
from typing import NamedTuple

from coshard.placement.buckets import in_whole_buckets
from coshard.profile.counting import ColumnCounter
from coshard.workload.dynamic import SAFE_FILL

DEFAULT_TIMES_THE_LOG = 10


class Forecast(NamedTuple):
    """Distinct ids grow as the number of samples to the power `exponent`, by Heaps's law."""

    distinct: int
    exponent: float

    @classmethod
    def of(cls, counter: ColumnCounter) -> "Forecast":
        """Each of two estimates misses one kind of growth, so the larger is taken.

        If samples are independent, the exponent is the share of ids that were seen once. But a new user
        often comes with many samples at once, and that shows only in the order of the log.
        """
        if not counter.distinct:
            return cls(0, 0.0)
        by_order = -log2(max(counter.share_seen_before(counter.ids / 2), 0.5))
        return cls(counter.distinct, max(counter.share_seen_once, by_order))

    def ids(self, times_the_log: float) -> int:
        return ceil(self.distinct * max(times_the_log, 1) ** self.exponent)

    def capacity(self, times_the_log: float) -> int:
        return in_whole_buckets(max(1, ceil(self.ids(times_the_log) / SAFE_FILL)))
