"""The format of a step's messages, which the cost model and the sharders must agree on.

First each reader sends every rank a header of int64 words:

    ┌─ summary ──────────────────┬─ a slot's counts ───────┬─ the next slot's ─ ...
    │ longest bag │ flags        │ ids │ lengths │ vectors │

Then it sends each holder its requests, as bytes with no padding, in the order of slots:

    ┌─ a slot's request ─────────────────────────────────────┬─ the next slot's ─ ...
    │ ids × id_bytes │ lengths × length_bytes │ ids × float32 │

An id is a row of the slot's tile, in the narrowest integer that holds every such row. For a dynamic table
it is the raw int64. A length is in the narrowest integer that holds the reader's longest bag. The floats are
the weights of a weighted collection.

The vectors come back in the same order, each slot's as one block, and their gradients go out again so.
"""

from enum import IntFlag

import numpy as np

SUMMARY = np.dtype([("longest_bag", np.int64), ("flags", np.int64)])
COUNTS = np.dtype([("ids", np.int64), ("lengths", np.int64), ("vectors", np.int64)])
WEIGHT_BYTES = 4
RAW_ID_BYTES = 8


class Signal(IntFlag):
    """What a reader has to tell every rank, so that all of them stop together, or all do the same extra
    work.
    """

    BAD_ID = 1
    BAD_LENGTHS = 2
    REFUSED = 4  # The batch has some other fault, and was not routed.
    LEARNS_WEIGHTS = 8  # The ids' weights need their gradients.
    WROTE_COPIES = 16  # Someone may have written into replicated tiles, so the copies must be made equal.
    KEEPS_MAPS = 32  # This rank's lookup will give no id a row, so no other rank's may.
    NO_ROOM = 64  # The batch had more entries to sort than the host had guessed, so all ranks route again.


# The flags' word has, from this bit on, a checksum of the tables that the reader has frozen or thawed.
FREEZING_BIT = 16


def narrowest(largest: int) -> int:
    """The bytes of the narrowest of uint8, int16, int32 and int64 that holds `largest`."""
    return 1 if largest < 2**8 else 2 if largest < 2**15 else 4 if largest < 2**31 else 8
