"""From the relaxation's mixes of options to first plans.

The relaxation spreads pieces as if they were liquid, so it takes the largest that it can, for any gain
however small. Real pieces leave gaps, and one that fills a rank's memory keeps all other work off that rank.
So it is also asked for its best mix among smaller pieces.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from coshard.arrays import Ints, Mask, starts_of
from coshard.cost.timeline import HOST
from coshard.search.annealer import Annealer, Outcome
from coshard.search.bound import Leaf
from coshard.search.problem import Problem
from coshard.search.relaxation import Node, Relaxation, Relaxed

# The most that a piece may take: a share of each phase, and a share of a device's memory.
_GRAINS = ((1.0, 1.0), (1.0, 0.5), (0.85, 1.0), (0.6, 0.3))
# A piece that is too long by only this share of the step does no harm.
_HARMLESS = 0.005
# A snug packing aims this far above the relaxation's loads, which only a liquid could keep to.
_SNUG_AIMS = (1.04, 1.08, 1.12, 1.16)


def rounded(problem: Problem, relaxed: Relaxed) -> Ints:
    """The items of a kind take its options in the proportions of the relaxation."""
    order = np.argsort(problem.kind_of_item, kind="stable")
    kinds = problem.kind_of_item[order]
    within = (np.arange(len(order)) - starts_of(problem.counts)[kinds] + 0.5) / problem.counts[kinds]
    shares = np.round(relaxed.shares, 6)
    running = np.cumsum(shares / problem.by_kind(np.add, shares)[problem.kind_of_option])
    options = np.empty(len(order), np.int64)
    options[order] = np.searchsorted(running, kinds + within)
    return options


def packed(annealer: Annealer, mix: Relaxed) -> Outcome:
    """The best of a packing that spreads its pieces, and of some that fill one rank after another."""
    options = rounded(annealer.problem, mix)
    packings = [annealer.pack(options, mix.tops)]
    packings += [annealer.pack(options, mix.tops * aim, snug=True) for aim in _SNUG_AIMS]
    return min(packings, key=promise_ms)


def promise_ms(packing: Outcome) -> float:
    """What a first plan may come to. Annealing can often cure a little overflow."""
    return round(packing.timeline.step_ms * (1 + packing.overflow), 9)


def packable_mixes(problem: Problem, relaxation: Relaxation, leaves: Sequence[Leaf]) -> list[Relaxed]:
    """For each leaf and each grain, unless it cannot fit or repeats another."""
    mixes: dict[bytes, Relaxed] = {}
    for leaf, grain in product(leaves, _GRAINS):
        # Finer pieces can add to a load, so only the lower end of each span is kept.
        spans = {resource: (low, np.inf) for resource, (low, _) in leaf.node.spans.items()}
        node = Node(_fine_enough(problem, leaf, *grain), leaf.node.paid, spans)
        mix = relaxation.solve(node, with_host=False)
        if np.isfinite(mix.ms):
            mixes.setdefault(rounded(problem, mix).tobytes(), mix)
    return list(mixes.values())


def _fine_enough(problem: Problem, leaf: Leaf, of_phase: float, of_memory: float) -> Mask:
    """Of the leaf's options. A kind that has none so fine keeps its finest."""
    room = problem.room.device.max()
    limits = np.append(of_phase * leaf.relaxed.headroom[:-1], of_memory * room)
    units = np.append(np.full(len(limits) - 1, leaf.ms), max(room, 1))
    excess = (np.maximum(problem.rise[:, :HOST] - limits, 0) / units).sum(axis=1).astype(np.float32)
    excess[~leaf.node.allowed] = np.inf
    return excess <= problem.by_kind(np.minimum, excess)[problem.kind_of_option] + _HARMLESS
