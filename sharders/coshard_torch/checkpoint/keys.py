"""A checkpoint's keys, which are the same whatever shards or wraps the model, if anything.

model.<path>.embedding_bags.<table>.weight
optimizer.state.<path>.embedding_bags.<table>.weight.<table>.momentum1
"""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from coshard.errors import InputError
from coshard.files.schema import suggest

MODEL = "model."
OPTIMIZER = "optimizer.state."
# What is neither the model's nor an optimizer's.
OWN = "coshard."
# A parameter that an optimizer trains, and that is not in the model.
OUTSIDE = f"{OWN}parameter."
_CHANGES = re.compile(rf"{re.escape(OWN)}changes\.(?P<key>.+)\[(?P<box>[\d:,]*)\]\.ids")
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


def split_state_key(key: str) -> tuple[str, str]:
    """A parameter, and a state of it. That of a table begins with the table's name once more."""
    words = key.removeprefix(OPTIMIZER).split(".")
    is_of_table = len(words) >= 4 and words[-3] == "weight" and words[-4] == words[-2]
    return ".".join(words[: -1 - is_of_table]), ".".join(words[-1 - is_of_table :])


def table_of_state(key: str) -> str | None:
    """The key of the weights that this state would belong to."""
    return MODEL + split_state_key(key)[0] if key.startswith(OPTIMIZER) else None


def rank_key(key: str, rank: int, world_size: int) -> str:
    """Where a rank keeps a buffer in which it differs from rank 0."""
    return f"{OWN}rank-{rank}-of-{world_size}.{key}"


def change_keys(key: str, box: Sequence[range]) -> tuple[str, str]:
    """Where an incremental checkpoint has the ids and the values of the rows that changed within a box.

    >>> change_keys("model.t.weight", [range(5, 90), range(16)])[0]
    'coshard.changes.model.t.weight[5:90,0:16].ids'
    """
    spans = ",".join(f"{each.start}:{each.stop}" for each in box)
    return f"{OWN}changes.{key}[{spans}].ids", f"{OWN}changes.{key}[{spans}].values"


def parse_change_key(ids_key: str) -> tuple[str, tuple[range, ...]] | None:
    """What `change_keys` was given, if this is the first of the two."""
    if (match := _CHANGES.fullmatch(ids_key)) is None:
        return None
    return match["key"], tuple(range(*map(int, span.split(":"))) for span in match["box"].split(","))
