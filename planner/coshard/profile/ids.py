"""Raw ids as the rows that profiling and training give them."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from coshard.arrays import Ints
from coshard.errors import InputError
from coshard.profile.cells import id_bags, raw_ids, row_numbers
from coshard.profile.hashing import HASH_VERSION, hash_strings, hashed_rows


def id_rows(
    cells: Sequence[object],
    rows: int | None = None,
    salt: int | None = None,
    separator: str | None = None,
    hash_version: int = HASH_VERSION,
) -> tuple[Ints, Ints]:
    """A column of a log as the `values` and the `lengths` of a `KeyedJaggedTensor`.

    A cell is an id, a list of ids, or a text with `separator` between its ids. None and "" have no id. The
    other arguments are those that a profiled workload and an export record. Without a `salt`, the ids are
    row numbers already. Without `rows` either, they are for a dynamic table, and become any int64.

    >>> [each.tolist() for each in id_rows(["ann|bob", "", "ann"], 1000, salt=0, separator="|")]
    [[175, 291, 175], [2, 0, 1]]
    >>> id_rows(["ann", "-7"])[0].tolist()
    [-7094486808974757207, -7]
    """
    if hash_version != HASH_VERSION:
        raise InputError(f"the ids use hash version {hash_version}; upgrade Coshard")
    if (rows is not None and rows < 1) or isinstance(cells, str | bytes):
        raise InputError("give a list of cells, and at least 1 row")
    if rows is None and salt is not None:
        raise InputError("a salt is for hashing into a fixed table; give its rows too")
    try:
        column = cells if isinstance(cells, pa.Array) else pa.array(cells)
    except OverflowError:
        raise InputError("a cell's number is no int64; give such cells as text") from None
    except pa.ArrowException as error:
        raise InputError(f"the cells must be all texts, all numbers or all lists ({error})") from None
    ids, lengths = id_bags(column, separator)
    if rows is None:
        return raw_ids(ids), lengths
    if salt is not None:
        return hashed_rows(hash_strings(ids), salt, rows), lengths
    if (numbers := row_numbers(ids)) is None or numbers.max(initial=0) >= rows:
        raise InputError(f"the ids are not all row numbers below {rows:,}")
    return numbers, lengths
