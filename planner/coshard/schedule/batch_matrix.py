"""The vectors of some stacks as one matrix, which is how one call of fbgemm returns them.

The matrix has a band of columns for each *feature*, and a stack's vectors fill its features in turn. All
features are equally high, so a stack that has too few vectors is padded with empty bags:

    │ a0 a0 │ a3 a3 │ b0 │       The stack a, of width 2, has two features and five vectors.
    │ a1 a1 │ a4 a4 │ b1 │       The stack b, of width 1, has one feature and three.
    │ a2 a2 │  ·  · │ b2 │
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import numpy as np

from coshard.arrays import Ints, starts_of
from coshard.schedule.records import RecordArray
from coshard.schedule.stores import Stack
from coshard.schedule.vector_layout import Assembly


def features_by_stack(stacks: Sequence[Stack]) -> list[int]:
    """In proportion to their replies, so that none is padded if every reply has a vector for each bag."""
    replies = [len(stack.replies) for stack in stacks]
    return [count // gcd(*replies) for count in replies]


class BatchMatrix(NamedTuple):
    """Each stack has its `vectors` among the rank's, and then its `padding`.

    The `assemblies` have their blocks in the matrix, and their pieces in the arena and in the output. They
    take the first `height` scales, if they are given any.
    """

    height: int
    width: int
    vectors: list[range]
    padding: list[int]
    assemblies: tuple[Assembly, Assembly]

    @classmethod
    def of(
        cls, stacks: Sequence[Stack], features_of_stacks: Sequence[int], replies: RecordArray
    ) -> BatchMatrix:
        features = np.array(features_of_stacks)
        own = replies[stacks[0].replies.start : stacks[-1].replies.stop]
        replies_by_stack = np.array([len(stack.replies) for stack in stacks])
        counts = np.add.reduceat(own["vectors"], starts_of(replies_by_stack))
        height = int(np.max(-(-counts // features)))
        padding = features * height - counts
        first_bags = starts_of(own["vectors"]) + np.repeat(starts_of(padding), replies_by_stack)
        widths = np.repeat([stack.width for stack in stacks], features)
        to_arena = (own["vectors"] > 0) & (own["in_output"] == 0)
        to_output = (own["vectors"] > 0) & (own["in_output"] == 1)
        in_arena = _assembly(own[to_arena], first_bags[to_arena], height, widths)
        in_output = _assembly(own[to_output], first_bags[to_output], height, widths)
        firsts = own["first_vector"][0] + starts_of(counts)
        vectors = list(map(range, firsts.tolist(), (firsts + counts).tolist()))
        return cls(height, int(widths.sum()), vectors, padding.tolist(), (in_arena, in_output))


def _assembly(replies: RecordArray, first_bags: Ints, height: int, widths: Ints) -> Assembly:
    """A reply has a piece for each feature that it reaches into. Bags are numbered feature after feature."""
    stops = first_bags + replies["vectors"]
    first_features = first_bags // height
    reached = (stops - 1) // height - first_features + 1
    reply = np.repeat(np.arange(len(replies)), reached)
    feature = np.arange(len(reply)) + (first_features - starts_of(reached))[reply]
    first = np.maximum(first_bags[reply], feature * height)
    stop = np.minimum(stops[reply], (feature + 1) * height)
    stride = replies["stride"][reply]
    assembly = Assembly.of_sums(
        at=replies["at"][reply] + (first - first_bags[reply]) * stride,
        stride=stride,
        width=widths[feature],
        height=stop - first,
        terms=1,
        terms_at=(first - feature * height) * widths.sum() + starts_of(widths)[feature],
    )
    assembly.blocks["stride"] = widths.sum()
    assembly.pieces["first_scale"] = 0
    return assembly
