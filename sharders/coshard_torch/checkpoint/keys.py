"""A checkpoint's keys, which are the same whatever shards the model, if anything.

model.<path>.embedding_bags.<table>.weight
optimizer.state.<path>.embedding_bags.<table>.weight.<table>.momentum1
"""

import re

MODEL, OPTIMIZER = "model.", "optimizer.state."
# Marks state that an optimizer keeps in a group of parameters, and not with one of them.
IN_GROUP = "group:"
_TABLE_WEIGHT = re.compile(r"(?:.*\.)?(?:embedding_bags|embeddings)\.([^.]+)\.weight")
# torch's optimizers call these states otherwise than TorchRec's fused ones do.
_FUSED_NAMES = {"sum": "momentum1", "exp_avg": "momentum1"}


def table_name(parameter: str) -> str | None:
    match = _TABLE_WEIGHT.fullmatch(parameter)
    return match[1] if match else None


def state_key(parameter: str, state: str) -> str:
    table = table_name(parameter)
    if table is not None and not state.startswith(f"{table}."):
        state = f"{table}.{_FUSED_NAMES.get(state, state)}"
    return f"{OPTIMIZER}{parameter}.{state}"
