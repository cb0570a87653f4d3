"""A checkpoint's keys, which are the same whatever shards the model, if anything.

model.<path>.embedding_bags.<table>.weight
optimizer.state.<path>.embedding_bags.<table>.weight.<table>.momentum1
"""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from coshard.errors import InputError
from coshard.files.schema import suggest

MODEL, OPTIMIZER = "model.", "optimizer.state."
# Marks state that an optimizer keeps in a group of parameters, and not with one of them.
IN_GROUP = "group:"
_TABLE_WEIGHT = re.compile(r"(?:.*\.)?(?:embedding_bags|embeddings)\.([^.]+)\.weight")
# torch's optimizers call these states otherwise than TorchRec's fused ones do.
_FUSED_NAMES = {"sum": "momentum1", "exp_avg": "momentum1"}


def table_name(parameter: str) -> str | None:
    match = _TABLE_WEIGHT.fullmatch(parameter)
    return match[1] if match else None


def matching_tables(keys: Iterable[str], patterns: Sequence[str], owner: str) -> list[str]:
    """The keys of the weights that a pattern matches, by the table's name or by its key in the model."""
    names = {key: name for key in keys if key.startswith(MODEL) and (name := table_name(key))}
    if not names:
        raise InputError(f"{owner} has no embedding tables; is it the right one?")
    found: set[str] = set()
    for pattern in patterns:
        matches = {
            key
            for key, name in names.items()
            if pattern == name or fnmatchcase(name, pattern) or fnmatchcase(key.removeprefix(MODEL), pattern)
        }
        if not matches:
            raise InputError(f"{owner} has no table {pattern!r}; {suggest(pattern, names.values())}")
        found |= matches
    return [key for key in names if key in found]


def state_key(parameter: str, state: str) -> str:
    table = table_name(parameter)
    if table is not None and not state.startswith(f"{table}."):
        state = f"{table}.{_FUSED_NAMES.get(state, state)}"
    return f"{OPTIMIZER}{parameter}.{state}"
