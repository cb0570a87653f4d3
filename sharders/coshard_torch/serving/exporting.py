"""Streams a checkpoint's weights into safetensors files, with an index that says how to use them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard.files.document import format_json
from coshard.workload.log_schema import RowRule
from coshard.workload.model import Workload
from coshard.workload.table import DataType
from coshard_torch.checkpoint import folder
from coshard_torch.checkpoint.contents import Contents
from coshard_torch.checkpoint.id_maps import is_managed_map, map_keys, tables_of_maps
from coshard_torch.checkpoint.integrity import check_files
from coshard_torch.checkpoint.keys import MODEL, matching_tables
from coshard_torch.checkpoint.unpickling import to_bytes
from coshard_torch.serving.files import (
    FORMAT,
    INDEX,
    VERSION,
    Streamed,
    whole_folder,
    write_durably,
    write_safetensors,
)
from coshard_torch.serving.held_rows import SLAB_BYTES, HeldRows
from coshard_torch.serving.rows import STORED_AS, WIDTH_MULTIPLE, converted, stored_width
from coshard_torch.upstream.torch import tree_leaves

_EXTRA_STATE = "extra_state.pt"
_DIVERGED = "check whether the training diverged"


def export_checkpoint(
    checkpoint: Path,
    output: Path,
    data_type: DataType | None,
    patterns: Sequence[str],
    workload: Workload | None,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """Returns the index. With `patterns`, only those tables are written, and nothing of the dense model."""
    if (path := folder.newest_checkpoint(checkpoint)) is None:
        raise InputError(f"{checkpoint}: no checkpoint has been saved there; check the path")
    with whole_folder(output) as draft:
        progress("checking the checkpoint's files")
        check_files(path)
        saved = Contents(path)
        names = {key: table.name for key, table in saved.tables.items()}
        rules = _row_rules(saved, workload)
        tables = matching_tables(names, patterns or ["*"], str(path))
        held = {key: HeldRows(saved, key) for key in tables}
        described = {key: _described(saved, key, held[key], data_type, rules.get(key)) for key in tables}
        files = {}
        for number, key in enumerate(tables):
            table = _table(saved, key, held[key], described[key]["dtype"], progress)
            files[f"table-{number:05}.safetensors"] = [table, *_map(saved, key, held[key], bool(patterns))]
        of_tables = {*names, *tables_of_maps(names, saved.own_key)}
        rest = (
            []
            if patterns
            else [key for key in saved.own_key if key.startswith(MODEL) and key not in of_tables]
        )
        if dense := [_as_saved(saved, key) for key in rest if saved.shape(key) is not None]:
            files["dense.safetensors"] = dense
        extra_state = {
            key.removeprefix(MODEL): _object(saved, key) for key in rest if saved.shape(key) is None
        }
        index = _index(saved, described, files)
        if extra_state:
            index["extra_state"] = dict.fromkeys(extra_state, _EXTRA_STATE)
            write_durably(draft / _EXTRA_STATE, [to_bytes(extra_state, "the modules' extra state")])
        for name, streams in files.items():
            write_safetensors(draft / name, streams)
        write_durably(draft / INDEX, [format_json(index, depth=2).encode(), b"\n"])
    return index


def _index(
    saved: Contents, tables: Mapping[str, Any], files: Mapping[str, Sequence[Streamed]]
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "metadata": {
            "total_size": sum(each.size for streams in files.values() for each in streams),
            "step": saved.manifest.step if saved.manifest else None,
            "output_order": saved.manifest.output_order if saved.manifest else {},
        },
        "tables": {key.removeprefix(MODEL): each for key, each in tables.items()},
        "weight_map": {each.key: name for name, streams in files.items() for each in streams},
    }


def _row_rules(saved: Contents, workload: Workload | None) -> dict[str, RowRule]:
    """By each table's key. A workload may add to what the checkpoint says, but never contradict it."""
    given = workload.row_rules if workload else {}
    rules = {}
    for key, table in saved.tables.items():
        stated = given.get(table.ids.column if table.ids else table.name)
        if table.ids and stated and (change := table.ids.change_to(stated)):
            raise saved.refusal(
                f"table {table.name!r} was not trained from this workload, for {change}; leave --workload out"
            )
        if rule := table.ids or stated:
            rules[key] = rule
    if workload and not rules:
        raise saved.refusal(
            "the workload says of none of its tables how ids become rows; give the profiled one"
        )
    return rules


def _described(
    saved: Contents, key: str, held: HeldRows, data_type: DataType | None, rule: RowRule | None
) -> dict[str, Any]:
    name = saved.tables[key].name
    rows, width = saved.tensor(key).shape
    own = saved.tensor(key).dtype
    if not own.is_floating_point:
        raise saved.refusal(
            f"table {name!r} is quantised already; export the checkpoint that it was trained into"
        )
    data_type = data_type or ("fp16" if own == torch.float16 else "fp32")
    if width % (multiple := WIDTH_MULTIPLE[data_type]):
        raise saved.refusal(
            f"table {name!r} has {width} columns, and {data_type} needs a multiple of {multiple}; "
            "export it apart, with --tables and another --dtype"
        )
    if rule and (rule.rows is None) != bool(held.ids_key):
        raise saved.refusal(
            f"table {name!r} is {'dynamic' if held.ids_key else 'fixed'}, and the workload's is not; "
            "give the workload that it was trained from"
        )
    if rule and rule.salt is not None and rule.rows != rows:
        raise saved.refusal(
            f"table {name!r} has {rows:,} rows, and its ids are hashed into {rule.rows:,}; "
            "give the workload that it was trained from"
        )
    return {
        "name": name,
        "num_embeddings": held.count,
        "embedding_dim": width,
        "dtype": data_type,
        "ids": rule.model_dump() | {"rows": None if held.ids_key else rows} if rule else None,
    } | ({"held_ids": held.ids_key.removeprefix(MODEL)} if held.ids_key else {})


def _map(saved: Contents, key: str, held: HeldRows, is_alone: bool) -> list[Streamed]:
    """What a table's file has beside its rows. A whole export has a managed map with the dense model."""
    if held.ids_key:
        return [Streamed(held.ids_key.removeprefix(MODEL), torch.int64, (held.count - 1,), held.ids())]
    return [_as_saved(saved, each) for each in map_keys(key, saved.own_key).values()] if is_alone else []


def _table(
    saved: Contents, key: str, held: HeldRows, data_type: DataType, progress: Callable[[str], None]
) -> Streamed:
    name = saved.tables[key].name
    rows = held.count
    width = saved.tensor(key).shape[1]
    limit = torch.finfo(torch.float32 if data_type == "fp32" else torch.float16).max

    def blocks() -> Iterator[Tensor]:
        first = 0
        for block in held.weights():
            progress(f"writing {name}, at row {first:,} of {rows:,}")
            # A comparison with NaN is false, so this finds those too.
            if not (is_sound := block.abs().amax(dim=1).float() <= limit).all():
                row = first + int(is_sound.int().argmin())
                raise saved.refusal(
                    f"row {row} of table {name!r} has a value that {data_type} cannot hold; {_DIVERGED}"
                )
            yield converted(block, data_type)
            first += len(block)

    shape = rows, stored_width(width, data_type)
    return Streamed(key.removeprefix(MODEL), STORED_AS[data_type], shape, blocks())


def _as_saved(saved: Contents, key: str) -> Streamed:
    tensor = saved.tensor(key)
    if is_managed_map(key) and (parts := len(tensor.first_rows_by_file())) > 1:
        raise saved.refusal(
            f"{key} is a part of a managed-collision map that is right only on the {parts} "
            "ranks that trained it; serve it from the checkpoint, and name the other tables with --tables"
        )
    if saved.manifest and key in saved.manifest.diverged_parameters:
        raise saved.refusal(f"{key} is not finite; {_DIVERGED}")
    blocks = (_without_nan(saved, key, block) for _, block in saved.tensor(key).in_slabs(SLAB_BYTES))
    return Streamed(key.removeprefix(MODEL), tensor.dtype, tensor.shape, blocks)


def _object(saved: Contents, key: str) -> Any:
    """What a module keeps by `get_extra_state`."""
    value = saved.read(key)
    for leaf in tree_leaves(value):
        if isinstance(leaf, float | Tensor):
            _without_nan(saved, key, torch.as_tensor(leaf))
    return value


def _without_nan(saved: Contents, key: str, values: Tensor) -> Tensor:
    """A buffer, such as a mask, may well be infinite."""
    if values.isnan().any():
        raise saved.refusal(f"{key} has NaN; {_DIVERGED}")
    return values
