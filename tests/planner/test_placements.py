import random
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coshard import Mesh, Partial, Replicate, Shard, local_ranges, reshape_placements
from coshard.placement import ranges
from coshard.placement.kinds import kind_of
from coshard.placement.layout import Layout, Region
from coshard.placement.rule import Cut, counts_below, part_ranges
from tests.support.layouts import layout, random_layout, random_table
from tests.support.recorded import RESHAPE_CASES, SHARD_CASES, placements_of

GRID = [[0, 1], [2, 3]]
cuts = st.lists(
    st.builds(Cut, st.integers(1, 4), st.sampled_from([1, 1, 2, 3, 7, 100]), st.sampled_from([1, 1, 4])),
    max_size=3,
)
progressions = st.builds(range, st.integers(0, 30), st.integers(0, 90), st.integers(1, 12))


@pytest.mark.parametrize("case", SHARD_CASES)
def test_the_rule_gives_what_real_ranks_held(case):
    for rank, held in case["locals"].items():
        found = local_ranges(case["shape"], Mesh(case["mesh"]), placements_of(case["placements"]), int(rank))
        assert [list(chain(*dim)) for dim in found] == [held["rows"], held["cols"]]


@pytest.mark.parametrize("case", RESHAPE_CASES)
def test_reshape_gives_the_recorded_placements(case):
    found = reshape_placements(
        case["shape"], Mesh(case["mesh"]), placements_of(case["placements"]), case["target_shape"]
    )
    assert found == placements_of(case["output_placements"])


def test_reshape_keeps_partial_and_untouched_uneven_dims():
    placements = [Partial(), Shard(0, split_factor=2)]
    assert reshape_placements((7, 6), Mesh(GRID), placements, (7, 2, 3)) == placements


@given(st.integers(0, 80), cuts)
def test_ranges_and_counts_agree_with_dealing_lists(size, cuts):
    parts = [list(range(size))]
    for count, factor, multiple in cuts:
        blocks = [multiple * max(1, -(-len(part) // (count * factor * multiple))) for part in parts]
        parts = [
            [row for position, row in enumerate(part) if position // block % count == turn]
            for part, block in zip(parts, blocks, strict=True)
            for turn in range(count)
        ]
    assert [list(chain(*part_ranges(range(size), cuts, number))) for number in range(len(parts))] == parts
    edges = np.arange(size + 2)
    assert counts_below(size, cuts, edges).tolist() == [
        np.searchsorted(part, edges).tolist() for part in parts
    ]


@given(progressions, progressions)
def test_progressions_intersect_as_sets_do(first, second):
    assert list(ranges.intersect(first, second)) == sorted(set(first) & set(second))


def test_billions_of_interleaved_rows_are_one_range():
    rows = 8 * 10**9
    held, _ = local_ranges((rows, 4), Mesh(range(8)), [Shard(0, split_factor=10**9)], 3)
    assert held == [range(3, rows, 8)]


def test_a_rank_outside_the_mesh_holds_nothing():
    assert local_ranges((4, 4), Mesh([1, 2]), [Replicate()], 0) == [[], []]


def test_paddles_spelling_is_the_same_placement():
    assert Shard(0, shard_order=1) == Shard(0, co_shard_order=1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Mesh([0, 0]), "rank 0 stands twice"),
        (lambda: Mesh([[0, 1], [2]]), "equally long"),
        (lambda: Mesh([]), "non-empty"),
        (lambda: Mesh([True]), "must be an int"),
        (lambda: Shard(0, split_factor=0), "split_factor"),
        (lambda: Shard(0, 1, shard_order=2), "one argument"),
        (lambda: local_ranges((4,), Mesh(GRID), [Shard(0)], 0), "needs 2 placements"),
        (lambda: local_ranges((4,), Mesh([0, 1]), [Shard(1)], 0), "names dim 1"),
        (lambda: local_ranges((10**12,), Mesh([0, 1]), [Shard(0, split_factor=10**9)], 0), "blocks"),
        (lambda: reshape_placements((4, 2), Mesh([0]), [], (3, -1)), "cannot reshape"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("seed", range(40))
def test_tiles_cover_a_table_exactly_once(seed):
    rng = random.Random(seed)
    table = random_table(rng, "t", num_embeddings=rng.randint(1, 60))
    shape, chosen = (table["num_embeddings"], table["embedding_dim"]), random_layout(rng, table, 8)
    chosen.check(shape, 8, table["pooling"] != "sequence")
    covered = np.zeros(shape)
    for tile in chosen.tiles(shape):
        covered[np.ix_(list(chain(*tile.rows)), tile.columns)] += 1
    assert (covered == 1).all()


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(0, 4), (5, 10)], "row 4, column 0 is in no region"),
        ([(0, 6), (5, 10)], "row 5, column 0 is in two regions"),
    ],
)
def test_gaps_and_overlaps_are_located(spans, message):
    regions = tuple(Region(Mesh([rank]), rows=range(*span)) for rank, span in enumerate(spans))
    with pytest.raises(ValueError, match=message):
        Layout(regions).check((10, 8), 2, pooled=True)


@pytest.mark.parametrize(
    ("chosen", "kind"),
    [
        (layout([2]), "table_wise"),
        (layout([0, 1], Replicate()), "replicated"),
        (layout([0, 1], Shard(0)), "row_wise"),
        (layout([0, 1], Shard(1)), "column_wise"),
        (layout(GRID, Shard(1), Shard(0)), "grid"),
        (layout(GRID, Shard(0, 0), Shard(0, 1)), "co_sharded"),
        (layout([0, 1], Shard(0, split_factor=4)), "interleaved"),
        (layout(GRID, Replicate(), Shard(0)), "group_copies"),
    ],
)
def test_kinds_are_recognised(chosen, kind):
    assert kind_of(chosen, (64, 16)) == kind


@pytest.mark.parametrize(
    ("shape", "new_shape", "dim", "new_dim"),
    [((1, 8), (1, 2, 4), 0, 0), ((6, 1), (2, 3, 1), 1, 2), ((5, 8), (5, 2, 4), 0, 0), ((0, 8), (0, 8), 1, 1)],
)
def test_a_dim_that_a_reshape_leaves_alone_keeps_its_placements(shape, new_shape, dim, new_dim):
    def shards(of):
        return [Shard(of, co_shard_order=7), Shard(of, co_shard_order=3, split_factor=2)]

    assert reshape_placements(shape, Mesh([[0, 1], [2, 3]]), shards(dim), new_shape) == shards(new_dim)
