"""A checkpoint's keys, which are the same whatever shards or wraps the model, if anything.

model.<path>.embedding_bags.<table>.weight
optimizer.state.<path>.embedding_bags.<table>.weight.<table>.momentum1
"""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from coshard.errors import InputError
from coshard.files.schema import suggest

MODEL = "model."
OPTIMIZER = "optimizer.state."
# What is neither the model's nor an optimizer's.
OWN = "coshard."
# Marks state that an optimizer keeps in a group of parameters, and not with one of them.
IN_GROUP = "group:"
# torch's name for what a module's `get_extra_state` gives.
EXTRA_STATE = "_extra_state"
# torch's optimizers call these states otherwise than TorchRec's fused ones do.
_FUSED_NAMES = {"sum": "momentum1", "exp_avg": "momentum1"}


def matching_tables(names: Mapping[str, str], patterns: Sequence[str], owner: str) -> list[str]:
    """`names` has each table's, by its key. A pattern matches the name, or the key within the model."""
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


def state_key(parameter: str, table: str | None, state: str) -> str:
    """`table` is the parameter's name as a table, if it is one."""
    if table is not None and not state.startswith(f"{table}."):
        state = f"{table}.{_FUSED_NAMES.get(state, state)}"
    return f"{OPTIMIZER}{parameter}.{state}"
