"""Which of a model's keys a load leaves as they are."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from coshard.errors import InputError
from coshard.files.schema import suggest
from coshard_torch.checkpoint.collisions import map_keys
from coshard_torch.checkpoint.guessing import without_wrappers
from coshard_torch.checkpoint.keys import MODEL


def keys_to_skip(patterns: Sequence[str], keys: Iterable[str], tables: Collection[str]) -> set[str]:
    """A pattern matches a key within the model, or the path of a module that has it."""
    names = {key: without_wrappers(key.removeprefix(MODEL)) for key in keys if key.startswith(MODEL)}
    skipped: set[str] = set()
    for pattern in patterns:
        bare = without_wrappers(pattern)
        matches = {
            key for key, name in names.items() if fnmatchcase(name, bare) or fnmatchcase(name, f"{bare}.*")
        }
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
