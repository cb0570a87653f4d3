"""What a plain `torch.distributed.checkpoint` folder, or a checkpoint of version 1, does not say."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from coshard.files.document import Document
from coshard.files.schema import validate
from coshard.workload.log_schema import RowRule
from coshard_torch.checkpoint.keys import MODEL, OPTIMIZER
from coshard_torch.checkpoint.manifest import Manifest, TableRecord

# How scripts that call torch.distributed.checkpoint themselves commonly nest the optimizers' state.
_OPTIMIZER_PREFIXES = ("optim.state.", "state.")
_TABLE_WEIGHT = re.compile(r"(?P<collection>(?:.*\.)?(?:embedding_bags|embeddings)\.)(?P<name>[^.]+)\.weight")
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_dmp_wrapped_module"}
# Where version 1 of `train` kept its tables' row rules, in `extra`.
_RULES_IN_EXTRA = "coshard_ids"


def our_key(key: str, is_nested: bool) -> str:
    """Without a "model" entry at the top, the checkpoint is taken to be a bare state dict."""
    if not is_nested:
        return MODEL + key
    prefix = next((prefix for prefix in _OPTIMIZER_PREFIXES if key.startswith(prefix)), None)
    return key if prefix is None else OPTIMIZER + key.removeprefix(prefix)


def without_wrappers(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)


def guess_tables(
    shapes: Mapping[str, tuple[int, ...] | None], manifest: Manifest | None
) -> dict[str, TableRecord]:
    """The matrices that are named as TorchRec names tables.

    BERT's layers are under `embeddings` too, but a norm's vectors stand beside its matrices.
    """
    matches = {key: match for key in shapes if (match := _TABLE_WEIGHT.fullmatch(key))}
    of_dense_layers = {
        match["collection"]
        for key, match in matches.items()
        if match["collection"].endswith("embeddings.")
        and (len(shapes[key] or ()) != 2 or key.removesuffix("weight") + "bias" in shapes)
    }
    rules = manifest.extra.get(_RULES_IN_EXTRA, {}) if manifest else {}
    tables = {}
    for key, match in matches.items():
        if len(shapes[key] or ()) == 2 and match["collection"] not in of_dense_layers:
            name = match["name"]
            rule = validate(RowRule, Document(_RULES_IN_EXTRA, rules[name])) if name in rules else None
            tables[key] = TableRecord(name=name, ids=rule)
    return tables


def dense_state_name(parameter: str, state: str, all_states: Collection[str]) -> str:
    """Version 1 named a dense layer's state as a table's, if the layer's own name looked like one."""
    match = _TABLE_WEIGHT.fullmatch(parameter)
    if match is None:
        return state
    state = state.removeprefix(f"{match['name']}.")
    if state != "momentum1":
        return state
    # Adagrad has nothing but this and a step.
    return "sum" if len(all_states) <= 2 else "exp_avg"
