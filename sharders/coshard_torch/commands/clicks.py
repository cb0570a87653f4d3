"""A batch of clicks, and generated ones that can be learned."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from coshard.arrays import Floats, Ints, starts_of
from coshard.profile.hashing import mix
from coshard.profile.samples import Samples
from coshard.workload.access import by_frequency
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
                ids.append(_rows(table, self._uniform(stream, numbers[sample] * (int(mean) + 1) + place)))
                effects = 2 * self._uniform(table.name + "/effects", ids[-1]) - 1
                from_ids += np.bincount(sample, effects, count) / np.sqrt(np.maximum(lengths[-1], 1))
        logits = _SIGNAL * (2 * from_dense + 3**0.5 * from_ids / len(ids) ** 0.5) / 2**0.5
        labels = self._uniform("labels", numbers) < 1 / (1 + np.exp(-logits))
        return Samples(dense.astype(np.float32), labels.astype(np.float32), ids, lengths)

    def _uniform(self, stream: str, counters: Ints) -> Floats:
        key = np.uint64(zlib.crc32(f"{self._seed}/{stream}".encode()))
        return (mix(mix(counters.astype(np.uint64)) + key) >> np.uint64(11)) * 2.0**-53


def _rows(table: Table, draws: Floats) -> Ints:
    access = table.access
    rows = table.num_embeddings
    scattered = access is not None and not access.sorted_by_frequency
    steps = by_frequency(access, rows)
    mass = np.append(0, np.cumsum(steps.chance * np.diff(steps.edges)))
    drawn: Ints = np.minimum(np.interp(draws, mass, steps.edges).astype(np.int64), rows - 1)
    return (mix(drawn.astype(np.uint64)) % np.uint64(rows)).astype(np.int64) if scattered else drawn
