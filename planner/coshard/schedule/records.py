"""The flat tables that tell the primitives what to do. Every field is an int64, and flags are 0 or 1.

One call of a primitive works through a whole table of records, so no code runs for each embedding table.
"At" is a position in a flat buffer: in bytes for ids, and in values for vectors.
"""

import numpy as np
from numpy.typing import NDArray

RecordArray = NDArray[np.void]


def _record(*fields: str) -> np.dtype[np.void]:
    return np.dtype([(field, np.int64) for field in fields])


def words_of(kind: np.dtype[np.void]) -> int:
    return len(kind.names or ())


def records(kind: np.dtype[np.void], count: int, /, **fields: object) -> RecordArray:
    """`count` records, in which the fields that are not given are 0."""
    made = np.zeros(count, kind)
    for name, values in fields.items():
        made[name] = values
    return made


# One feature's ids, under one way of cutting its table's rows into parts.
LANE = _record(
    "feature",
    "rows",  # of the table; an id from here on is out of range
    "buckets",  # of a dynamic table, which takes any id and is sent it whole; otherwise 0
    "root",  # of its tree of NODEs
    "first_part",
    "parts",
    "sorts",  # its ids are sorted by part, where otherwise they are sent as the batch has them
    "sends_lengths",  # this flag and the next two are the exchange's
    "skips_empty_bags",
    "merges_repeats",
    "first_bag",  # this field and the rest depend on the shape of the batch
    "bags",
    "layer",  # the id at position p of a batch of n ids is this lane's entry number layer * n + p
    "first_length",  # the number of its ids in part k and bag b is at first_length + k * bags + b
)

# A step in the search for an id's part, which `locator` explains.
NODE = _record("block", "last_block", "fanout", "first_child", "part")

# The ids of a lane that fall in one tile's rows. Entries that are sorted by `first_key`, plus their row or
# their spot if the lane merges repeats, are in the order of parts. A part has that many `keys`.
PART = _record("lane", "rows", "first_key", "keys")

# One slot's request as the reader packs it.
SENT_REQUEST = _record(
    "at",
    "sorts",  # the sources are the sorted arrays, where otherwise they are the batch's own
    "first_id",
    "ids",
    "id_bytes",
    "first_length",
    "lengths",
    "length_bytes",
    "weighted",
)

# The same request as the holder unpacks it. Without lengths, each id is a bag of its own.
RECEIVED_REQUEST = _record(
    "at",
    "ids",
    "id_bytes",
    "lengths",
    "length_bytes",
    "weighted",
    "skips_empty_bags",
    "first_row",  # of the tile within its store, which is added to each id, unless they are raw
    "first_id",  # this field and the next say where the result goes
    "first_vector",
    "vectors",
)

# The holder's answer to a request. Its vector v is at `at + v * stride`, in the output or in the arena.
REPLY = _record("tile", "first_vector", "vectors", "in_output", "at", "stride")

# A tile within its store. Row r of the store starts at the value `origin + r * width`.
TILE = _record(
    "origin",
    "width",
    "first_row",
    "rows",
    "first_reply",
    "replies",
)

# A dynamic tile in one step. `id_map` explains the rule.
MAP_RULE = _record(
    "first_id",  # among the ids that its store is asked for
    "ids",
    "buckets",  # of the whole table
    "origin",  # bucket b of the table starts at the store's row `origin + b * BUCKET_ROWS`
    "spare",  # the store's row for ids that have none
    "expired",  # the highest stamp of a row that is not held
    "stamp",  # of this step, or 0 if the map is only read
    "counts_steps",  # under LFU
    "admitted",  # of the ADMISSION_DRAWS
    "salt",
)
# What has happened to a dynamic tile.
MAP_TALLY = _record("misses", "insertions", "evictions")
# How a dynamic tile's rows start. `primitives/first_values.py` has the arithmetic.
FIRST_VALUES = _record(
    "key",  # of the seed and the table
    "first_column",
    "first_quantile",
    "intervals",  # between its quantiles; a power of two
)

# A rectangle of the output, and the BLOCKs that are added up to make it. Its row r is at `at + r * stride`.
PIECE = _record(
    "at",
    "stride",
    "width",
    "height",
    "adds",  # it is added to what the output holds already
    "overlaps",  # other pieces add to some of the same values
    "first_block",
    "blocks",
    "first_scale",  # row r is multiplied by scales[first_scale + r], unless this is -1 or there are none
    "gathers",  # each id names its vector, and block k is part k's; the remaining fields serve only this
    "pools",  # row r is the sum over bag first_bag + r, where otherwise it is for the id first_id + r
    "merges_repeats",  # ids share vectors, and their weights are still to be applied
    "layer",
    "first_bag",
    "first_id",
    "ids",
)

# Vectors in the arena. Vector v is at `at + v * stride`. Those that are gathered lie end to end.
BLOCK = _record("at", "stride", "vectors")
