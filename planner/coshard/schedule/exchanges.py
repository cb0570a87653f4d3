"""The ways in which a table's values travel. The cost model, the routing and the engine all read these.

Take the bags [7, 7], [] and [2], and one holder of both rows:

    exchange      the reader sends            the holder returns        who pools
    EVERY_BAG     7 7 2, lengths 2 0 1        w7 + w7, zeros, w2        the holder
    FILLED_BAGS   7 7 2, lengths 2 0 1        w7 + w7, w2               the holder
    EVERY_ID      7 7 2                       w7, w7, w2                nobody: it is for sequences
    DISTINCT_IDS  2 7                         w2, w7                    the reader
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coshard.arrays import Floats
from coshard.placement.layout import ExchangeName, Strip
from coshard.workload.access import Spread
from coshard.workload.table import Table


@dataclass(frozen=True)
class Exchange:
    """What a reader sends to the holder of a tile, and what comes back.

    With `sends_lengths`, the bags' lengths and the ids' weights go along, and the holder pools.
    """

    sends_lengths: bool
    skips_empty_bags: bool = False
    merges_repeats: bool = False

    def sorts_ids(self, rows_are_split: bool) -> bool:
        """Whether the reader must rearrange its ids, or can send them as the batch has them."""
        return rows_are_split or self.skips_empty_bags or self.merges_repeats

    def returns_in_order(self, sorts_ids: bool) -> bool:
        """Whether vector `i` of a reply belongs to row `i` of the output. If not, the reader gathers."""
        return not self.skips_empty_bags if self.sends_lengths else not sorts_ids

    def expected_counts(
        self, where: Spread, features: Sequence[tuple[float, float]]
    ) -> tuple[Floats, Floats]:
        """The ids that a batch sends to each part of a strip, and the vectors that it gets back.

        `features` has each feature's number of bags, and its mean ids a bag.
        """
        if self.merges_repeats:
            distinct = np.sum([where.distinct(bags * each) for bags, each in features], axis=0)
            return distinct, distinct
        ids = sum(bags * each for bags, each in features) * where.share
        if not self.sends_lengths:
            return ids, ids
        if self.skips_empty_bags:
            return ids, np.sum([bags * _chance_of_any(where.share, each) for bags, each in features], axis=0)
        return ids, np.where(where.rows > 0, float(sum(bags for bags, _ in features)), 0.0)


EVERY_BAG = Exchange(sends_lengths=True)
FILLED_BAGS = Exchange(sends_lengths=True, skips_empty_bags=True)
EVERY_ID = Exchange(sends_lengths=False)
DISTINCT_IDS = Exchange(sends_lengths=False, merges_repeats=True)


def exchange_of(table: Table, name: ExchangeName) -> Exchange:
    """The meaning, for this table, of the word that its layout stores."""
    if name == "unique":
        return DISTINCT_IDS
    if not table.pooled:
        return EVERY_ID
    return FILLED_BAGS if name == "sparse" else EVERY_BAG


def splits_rows(table: Table, strip: Strip) -> bool:
    return bool(strip.cuts) or len(strip.rows) < table.num_embeddings


def _chance_of_any(share: Floats, mean_ids: float) -> Floats:
    """That a bag has an id in a part, if bags have the whole numbers of ids next to their mean."""
    fewer, extra = divmod(mean_ids, 1)
    return np.asarray(1 - np.clip(1 - share, 0, 1) ** fewer * (1 - extra * share))
