"""`look_up` and `update`, tile by tile. Both wait mostly for memory, so they ask for each row well ahead."""

import numpy as np
from torch import Tensor

from coshard_torch.kernels.numba.kernels import (
    Array,
    Record,
    floats,
    helper,
    kernel,
    run,
    share_of,
    shares_for,
)
from coshard_torch.kernels.numba.optimizer import step_row
from coshard_torch.kernels.numba.rows import (
    can_stream,
    prefetch_row,
    put_row,
    rows_ahead,
    stream_row,
)
from coshard_torch.kernels.numba.simd import address, finish_streaming, prefetch
from coshard_torch.kernels.numba.sorting import COUNTERS, bits_of, sort_words
from coshard_torch.kernels.numba.sums import factor_of, sum_rows
from coshard_torch.primitives.data import Bags, Records, Storage, UpdateRule, Vectors, array_of

# Shares take turns at the rows of a tile in runs of 2 ** this, so that two seldom write one cache line.
_RUN_BITS = 4
# A tile with under this fraction of one share's ids goes to a single share whole.
_SMALL_TILE = 1 / 8
_MARKS_AHEAD = 32


def look_up(storage: Storage, bags: Bags, replies: Records, vectors: Vectors) -> None:
    shares = _shares(storage, bags)
    run(_look_up, shares, floats(storage.weights), *_arrays(storage, bags, replies, vectors))


def update(storage: Storage, bags: Bags, replies: Records, gradients: Vectors, rule: UpdateRule) -> None:
    shares = _shares(storage, bags)
    own = storage.shape.replies
    # Memory that a kernel never touches costs nothing, so each share has room for all of the store's ids.
    ids = bags.id_edges[own.stop] - bags.id_edges[own.start]
    scratch = np.empty((shares, 4, max(COUNTERS, ids)), np.int64)
    factors = np.empty((shares, 0 if bags.weights is None else ids), np.float32)
    sums = np.empty((shares, storage.shape.stacks[0].width + 2**_RUN_BITS), np.float32)
    run(
        _update,
        shares,
        *_state(storage),
        *_arrays(storage, bags, replies, gradients),
        rule,
        scratch,
        factors,
        sums,
    )


def sum_gradients(storage: Storage, bags: Bags, replies: Records, gradients: Vectors, sums: Tensor) -> None:
    run(_sum_gradients, _shares(storage, bags), array_of(sums), *_arrays(storage, bags, replies, gradients))


def apply(storage: Storage, sums: Tensor, reads: Tensor, rule: UpdateRule) -> None:
    run(
        _apply,
        shares_for(sums.numel()),
        *_state(storage),
        storage.tiles.host,
        array_of(sums),
        array_of(reads),
        rule,
    )


def mark(marks: Tensor, rows: Tensor) -> None:
    _mark(array_of(marks), array_of(rows))


def _shares(storage: Storage, bags: Bags) -> int:
    own = storage.shape.replies
    return shares_for(int(bags.id_edges[own.stop] - bags.id_edges[own.start]) * storage.shape.stacks[0].width)


def _state(storage: Storage) -> tuple[Array, Array, Array]:
    return floats(storage.weights), array_of(storage.momenta), array_of(storage.squares)


def _arrays(storage: Storage, bags: Bags, replies: Records, vectors: Vectors) -> tuple[Array, ...]:
    given = array_of(bags.rows), array_of(bags.offsets), floats(bags.weights)
    return storage.tiles.host, replies.host, *given, array_of(vectors.arena), array_of(vectors.output)


@kernel
def _look_up(
    weights: Array,
    tiles: Array,
    replies: Array,
    rows: Array,
    offsets: Array,
    id_weights: Array,
    arena: Array,
    output: Array,
    share: int,
    shares: int,
) -> None:
    for tile in tiles:
        own_share, own_shares = _turn(tiles, tile, replies, offsets, share, shares)
        origin = tile.origin
        width = tile.width
        ahead = rows_ahead(tile.width)
        for reply in replies[tile.first_reply : tile.first_reply + tile.replies * (own_share >= 0)]:
            target = output if reply.in_output else arena
            edges = offsets[reply.first_vector :]
            stride = reply.stride
            streams = can_stream(target, reply.at, reply.stride, width)
            for vector in share_of(reply.vectors, own_share, own_shares):
                at = reply.at + vector * stride
                if stride != width and not streams:
                    prefetch_row(target, at + ahead * stride, width)
                first = edges[vector]
                stop = edges[vector + 1]
                if streams and stop == first + 1:
                    source = origin + rows[first] * width
                    soon_at = origin + rows[min(first + ahead, len(rows) - 1)] * width
                    stream_row(target, at, weights, source, width, factor_of(id_weights, first), soon_at)
                    continue
                sum_rows(
                    target, at, width, streams, weights, origin, width, rows, id_weights, first, stop, ahead
                )
    finish_streaming()


@kernel
def _update(
    weights: Array,
    momenta: Array,
    squares: Array,
    tiles: Array,
    replies: Array,
    rows: Array,
    offsets: Array,
    id_weights: Array,
    arena: Array,
    output: Array,
    rule: UpdateRule,
    scratch: Array,
    all_factors: Array,
    all_sums: Array,
    share: int,
    shares: int,
) -> None:
    """Sorts a tile's ids by row, so that each row is read and written once, and in the order of memory."""
    words = scratch[share, 0]
    spare = scratch[share, 1]
    counters = scratch[share, 2]
    places = scratch[share, 3]
    factors = all_factors[share]
    sums = all_sums[share]
    # A gradient's place counts from the arena's start, even if it lies in the output.
    output_at = (address(output, 0) - address(arena, 0)) // arena.itemsize
    # Plain SGD on fp32 can add each gradient as it comes. Crowded tiles are still summed first, to round
    # less.
    is_linear = weights.itemsize == 4 and not (rule.has_squares or rule.l2_decay or rule.weights_kept != 1)
    for tile in tiles:
        first, stop = _ids_of(tile, replies, offsets)
        own_share, own_shares = _turn(tiles, tile, replies, offsets, share, shares)
        if own_share < 0:
            continue
        if is_linear and stop - first <= tile.rows:
            factor = np.float32(-rule.rate * rule.scale)
            _add_gradients(
                weights,
                tile,
                replies,
                rows,
                offsets,
                id_weights,
                arena,
                output,
                factor,
                own_share,
                own_shares,
            )
            continue
        # An id becomes the word `row << shift | its position`.
        shift = bits_of(stop - first)
        count = 0
        first_row = tile.first_row
        for reply in replies[tile.first_reply : tile.first_reply + tile.replies]:
            edges = offsets[reply.first_vector :]
            for vector in range(reply.vectors):
                place = reply.at + vector * reply.stride + reply.in_output * output_at
                for index in range(edges[vector], edges[vector + 1]):
                    words[count] = (rows[index] - first_row) << shift | (index - first)
                    places[index - first] = place
                    count += _is_mine(rows[index], own_share, own_shares)
        in_spare = sort_words(words, spare, counters, count, shift, bits_of(tile.rows))
        runs = spare if in_spare else words
        sources = (words if in_spare else spare)[:count]
        distinct = _find_runs(runs, shift, places, id_weights[first:], sources, factors)

        origin = tile.origin
        width = tile.width
        ahead = rows_ahead(2 * tile.width)
        low_bits = (1 << shift) - 1
        begin = 0
        for number in range(distinct):
            row = first_row + (runs[number] >> shift)
            end = (runs[number] & low_bits) + 1
            soon_row = first_row + (runs[min(number + ahead, distinct - 1)] >> shift)
            if rule.squares_per_row:
                prefetch(squares, soon_row)
            sum_rows(sums, 0, width, False, arena, 0, 1, sources, factors, begin, end, ahead)
            at = origin + row * width
            step_row(weights, momenta, squares, row, at, width, sums, 0, rule, at, origin + soon_row * width)
            begin = end


@helper
def _find_runs(
    words: Array, shift: int, places: Array, weights: Array, sources: Array, factors: Array
) -> int:
    """Puts the gradients' places and the ids' weights in the order of the sorted words, and counts the rows.

    The first words are overwritten, one for each row: `row << shift | the index of its last source`.
    """
    low_bits = (1 << shift) - 1
    number = 0
    row = words[0] >> shift
    for index in range(len(sources)):
        word = words[index]
        sources[index] = places[word & low_bits]
        if len(factors):
            factors[index] = weights[word & low_bits]
        number += word >> shift != row
        row = word >> shift
        words[number] = row << shift | index
    return number + 1 if len(sources) else 0


@kernel
def _sum_gradients(
    sums: Array,
    tiles: Array,
    replies: Array,
    rows: Array,
    offsets: Array,
    id_weights: Array,
    arena: Array,
    output: Array,
    share: int,
    shares: int,
) -> None:
    for tile in tiles:
        own_share, own_shares = _turn(tiles, tile, replies, offsets, share, shares)
        if own_share >= 0:
            one = np.float32(1)
            _add_gradients(
                sums, tile, replies, rows, offsets, id_weights, arena, output, one, own_share, own_shares
            )


@helper
def _add_gradients(
    target: Array,
    tile: Record,
    replies: Array,
    rows: Array,
    offsets: Array,
    id_weights: Array,
    arena: Array,
    output: Array,
    factor: np.float32,
    share: int,
    shares: int,
) -> None:
    origin = tile.origin
    width = tile.width
    ahead = rows_ahead(tile.width)
    last = len(rows) - 1
    for reply in replies[tile.first_reply : tile.first_reply + tile.replies]:
        gradient = output if reply.in_output else arena
        edges = offsets[reply.first_vector :]
        for vector in range(reply.vectors):
            at = reply.at + vector * reply.stride
            prefetch_row(gradient, at + ahead * reply.stride, width)
            for index in range(edges[vector], edges[vector + 1]):
                row = rows[index]
                soon = rows[min(index + ahead, last)]
                # Another share's row must not be fetched: that would take it out of its own core's cache.
                soon_at = origin + (soon if _is_mine(soon, share, shares) else row) * width
                if _is_mine(row, share, shares):
                    own_factor = factor * factor_of(id_weights, index)
                    put_row(
                        target, origin + row * width, gradient, at, width, own_factor, True, target, soon_at
                    )
                elif _is_mine(soon, share, shares):
                    prefetch_row(target, soon_at, width)


@kernel
def _apply(
    weights: Array,
    momenta: Array,
    squares: Array,
    tiles: Array,
    sums: Array,
    reads: Array,
    rule: UpdateRule,
    share: int,
    shares: int,
) -> None:
    for tile in tiles:
        for in_tile in share_of(tile.rows, share, shares):
            row = tile.first_row + in_tile
            width = tile.width
            if not len(reads) or reads[row]:
                at = tile.origin + row * width
                step_row(
                    weights,
                    momenta,
                    squares,
                    row,
                    at,
                    width,
                    sums,
                    at,
                    rule,
                    in_tile * width,
                    at,
                )


@kernel
def _mark(marks: Array, rows: Array) -> None:
    last = len(rows) - 1
    for index, row in enumerate(rows):
        prefetch(marks, rows[min(index + _MARKS_AHEAD, last)])
        marks[row] = True


@helper
def _ids_of(tile: Record, replies: Array, offsets: Array) -> tuple[int, int]:
    last = replies[tile.first_reply + tile.replies - 1]
    return offsets[replies[tile.first_reply].first_vector], offsets[last.first_vector + last.vectors]


@helper
def _turn(
    tiles: Array, tile: Record, replies: Array, offsets: Array, share: int, shares: int
) -> tuple[int, int]:
    """Which of how many shares of a tile's work falls to this share of the store. -1 is none of them."""
    before, size = _work_before(tile, replies, offsets)
    begin = _work_before(tiles[0], replies, offsets)[0]
    end, last_size = _work_before(tiles[-1], replies, offsets)
    total = end + last_size - begin
    if size * shares >= _SMALL_TILE * total:
        return share, shares
    # Neighbours are alike in width and cost, so runs of them are dealt out in turn.
    return 0 if int((before - begin) * shares / (_SMALL_TILE * total)) % shares == share else -1, 1


@helper
def _work_before(tile: Record, replies: Array, offsets: Array) -> tuple[int, int]:
    """The ids and vectors of all earlier tiles, and then the tile's own."""
    first, stop = _ids_of(tile, replies, offsets)
    first_vector = replies[tile.first_reply].first_vector
    last = replies[tile.first_reply + tile.replies - 1]
    return first + first_vector, stop - first + last.first_vector + last.vectors - first_vector


@helper
def _is_mine(row: int, share: int, shares: int) -> bool:
    return shares == 1 or np.uint32(row >> _RUN_BITS) % np.uint32(shares) == share
