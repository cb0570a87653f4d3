"""`renew`: first values, and fresh optimizer state, for the rows that have changed hands.

A value is a function of the table's key, the id and the column. In 32 bits, with `low` and `high` as the
halves of `mix(id ^ key)`:

    x = low + column * COLUMN_STRIDE
    x = (x ^ x >> 16) * DRAW_FACTORS[0]
    x = ((x ^ x >> 13) + high) * DRAW_FACTORS[1]

The top 24 bits of `x` are a fraction, and the value is that quantile of the table's distribution.
"""

import numpy as np
import torch
from torch import Tensor

from coshard_torch.primitives.data import FirstValues, Records, Resolved, Storage
from coshard_torch.primitives.hashing import high_bits, mix, shifted, signed
from coshard_torch.primitives.indexing import Runs, chunk_rows, worth_visiting
from coshard_torch.primitives.tables import matrix_of

COLUMN_STRIDE = signed(0x9E3779B9, 32)
# Those of MurmurHash3's finaliser.
DRAW_SHIFTS = (16, 13)
DRAW_FACTORS = (signed(0x85EBCA6B, 32), signed(0xC2B2AE35, 32))
FRACTION_BITS = 24


def renew(storage: Storage, first: FirstValues, rules: Records, ids: Tensor, resolved: Resolved) -> None:
    """For the ids that `resolve` found new. It may write anything into the spare rows."""
    tiles = Runs(rules.host["ids"], ids.device).repeat(np.arange(len(rules)))
    rows = torch.where(resolved.is_new, resolved.rows, rules.column("spare").index_select(0, tiles))
    for stack in storage.shape.stacks:
        own = rules.host[stack.tiles.start : stack.tiles.stop]
        start = int(own["first_id"][0])
        positions = start + worth_visiting(resolved.is_new[start : start + int(own["ids"].sum())])
        weights = matrix_of(storage.weights, stack)
        for chunk in positions.split(chunk_rows(stack.width, ids.device)):
            values = first_values(first, tiles[chunk], ids[chunk], stack.width)
            weights.index_copy_(0, rows[chunk] - stack.rows.start, values.to(weights.dtype))
        for state in (each for each in (storage.momenta, storage.squares) if len(each)):
            matrix = matrix_of(state, stack, per_row=len(state) < len(storage.weights))
            matrix.index_fill_(0, rows[positions] - stack.rows.start, first.accumulator)


def first_values(first: FirstValues, tiles: Tensor, ids: Tensor, width: int) -> Tensor:
    """`[id, column]` in fp32. `tiles` has the number of each id's record."""

    def of_tile(field: str) -> Tensor:
        return first.tiles.column(field).index_select(0, tiles).unsqueeze(1)

    bits = mix(ids.unsqueeze(1) ^ of_tile("key"))
    columns = of_tile("first_column").int() + torch.arange(width, dtype=torch.int32, device=ids.device)
    draws = bits.int() + columns * COLUMN_STRIDE
    draws = (draws ^ high_bits(draws, DRAW_SHIFTS[0])) * DRAW_FACTORS[0]
    draws = ((draws ^ high_bits(draws, DRAW_SHIFTS[1])) + shifted(bits, 32).int()) * DRAW_FACTORS[1]
    fractions = high_bits(draws, 32 - FRACTION_BITS).float() / 2**FRACTION_BITS
    places = fractions * of_tile("intervals").float()
    below = places.floor()
    at = of_tile("first_quantile") + below.long()
    lower = first.quantiles[at]
    return lower + (first.quantiles[at + 1] - lower) * (places - below)
