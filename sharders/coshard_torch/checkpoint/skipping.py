"""Which of a model's keys a load leaves as they are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from coshard.errors import InputError
from coshard.files.schema import suggest
from coshard_torch.checkpoint.guessing import without_wrappers
from coshard_torch.checkpoint.id_maps import map_keys
from coshard_torch.checkpoint.keys import MODEL


def keys_to_skip(patterns: Sequence[str], keys: Iterable[str], tables: Mapping[str, str]) -> set[str]:
    """A pattern matches a key within the model, the path of a module that has it, or a table's name.

    `tables` has each table's name, by its key.
    """
    names = {key: without_wrappers(key.removeprefix(MODEL)) for key in keys if key.startswith(MODEL)}
    skipped: set[str] = set()
    for pattern in patterns:
        bare = without_wrappers(pattern)
        matches = {
            key for key, name in names.items() if fnmatchcase(name, bare) or fnmatchcase(name, f"{bare}.*")
        }
        for table in (key for key, name in tables.items() if fnmatchcase(name, pattern)):
            matches |= {table, *map_keys(table, names).values()}
        if not matches:
            raise InputError(
                f"skip has {pattern!r}, which is in neither the model nor the checkpoint; "
                f"{suggest(pattern, names.values())}"
            )
        skipped |= matches
    for table in tables:
        if {key in skipped for key in (table, *map_keys(table, names).values())} == {True, False}:
            raise InputError(f"{table} means nothing without its map from ids to rows; skip both, or neither")
    return skipped
