"""A batch of clicks, and generated ones that can be learned."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from coshard.arrays import Floats, Hashes, Ints, mix, starts_of
from coshard.profile.samples import Samples
from coshard.workload.access import Access, by_frequency
from coshard.workload.dynamic import SAFE_FILL
from coshard.workload.table import Table

_DENSE_FEATURES = 13
_HELD_OUT_FROM = 2**40
# The spread of the true logits: enough for an AUC of about 0.9 when all is learned.
_SIGNAL = 3.0


class ClickSource(Protocol):
    """Samples have one global order, so that a job of any size trains on the same batches."""

    dense_features: int

    def training(self, first: int, batch: int, mine: range) -> Iterator[Samples]:
        """The samples `mine` of each global batch, starting from sample `first`."""
        ...

    def held_out(self, most: int, batch: int, mine: range) -> Iterator[Samples]: ...


class GeneratedClicks:
    """Each sample is a function of the seed and its number. Every id has a hidden effect on the label."""

    dense_features = _DENSE_FEATURES

    def __init__(self, tables: Sequence[Table], seed: int) -> None:
        self._tables = tables
        self._seed = seed

    def training(self, first: int, batch: int, mine: range) -> Iterator[Samples]:
        while True:
            yield self.samples(first + mine.start, len(mine))
            first += batch

    def held_out(self, most: int, batch: int, mine: range) -> Iterator[Samples]:
        for first in range(0, max(most // batch, 1) * batch, batch):
            yield self.samples(_HELD_OUT_FROM + first + mine.start, len(mine))

    def samples(self, first: int, count: int) -> Samples:
        numbers = np.arange(first, first + count)
        dense = (
            2 * self._uniform("dense", numbers[:, None] * _DENSE_FEATURES + np.arange(_DENSE_FEATURES)) - 1
        )
        from_dense = (
            dense @ (2 * self._uniform("slopes", np.arange(_DENSE_FEATURES)) - 1) / _DENSE_FEATURES**0.5
        )
        from_ids = np.zeros(count)
        ids = []
        lengths = []
        for table in self._tables:
            for feature, mean in enumerate(table.pooling_factors):
                stream = f"{table.name}/{feature}"
                lengths.append((mean + self._uniform(stream + "/lengths", numbers)).astype(np.int64))
                sample = np.repeat(np.arange(count), lengths[-1])
                place = np.arange(len(sample)) - starts_of(lengths[-1])[sample]
                ids.append(self._ids(table, stream, numbers[sample] * (int(mean) + 1) + place))
                effects = 2 * self._uniform(table.name + "/effects", ids[-1]) - 1
                from_ids += np.bincount(sample, effects, count) / np.sqrt(np.maximum(lengths[-1], 1))
        logits = _SIGNAL * (2 * from_dense + 3**0.5 * from_ids / len(ids) ** 0.5) / 2**0.5
        labels = self._uniform("labels", numbers) < 1 / (1 + np.exp(-logits))
        return Samples(dense.astype(np.float32), labels.astype(np.float32), ids, lengths)

    def _ids(self, table: Table, stream: str, counters: Ints) -> Ints:
        """A dynamic table gets any int64: from a vocabulary that fits it, or else one that never recurs."""
        draws = self._uniform(stream, counters)
        if not table.dynamic:
            return _rows(table.access, table.num_embeddings, draws)
        known = _rows(table.access, _vocabulary_size(table), draws)
        is_new = self._uniform(stream + "/new", counters) < table.dynamic.new_ids
        fresh = self._bits(stream + "/fresh", counters)
        return np.where(is_new, fresh, mix(known.astype(np.uint64))).view(np.int64)

    def _uniform(self, stream: str, counters: Ints) -> Floats:
        return (self._bits(stream, counters) >> np.uint64(11)) * 2.0**-53

    def _bits(self, stream: str, counters: Ints) -> Hashes:
        key = np.uint64(zlib.crc32(f"{self._seed}/{stream}".encode()))
        return mix(mix(counters.astype(np.uint64)) + key)


def vocabulary_of(table: Table) -> Ints:
    """The ids that recur in a dynamic table's generated clicks."""
    return mix(np.arange(_vocabulary_size(table), dtype=np.uint64)).view(np.int64)


def _vocabulary_size(table: Table) -> int:
    return int(table.num_embeddings * SAFE_FILL) if table.dynamic else 0


def _rows(access: Access | None, rows: int, draws: Floats) -> Ints:
    scattered = access is not None and not access.sorted_by_frequency
    steps = by_frequency(access, rows)
    mass = np.append(0, np.cumsum(steps.chance * np.diff(steps.edges)))
    drawn: Ints = np.minimum(np.interp(draws, mass, steps.edges).astype(np.int64), rows - 1)
    return (mix(drawn.astype(np.uint64)) % np.uint64(rows)).astype(np.int64) if scattered else drawn
