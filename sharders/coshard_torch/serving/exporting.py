"""Streams a checkpoint's weights into safetensors files, with an index that says how to use them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard.files.document import format_json
from coshard.files.text import write_text
from coshard.workload.model import Workload
from coshard.workload.table import DataType
from coshard_torch.checkpoint import folder
from coshard_torch.checkpoint.contents import Contents
from coshard_torch.checkpoint.keys import MODEL, matching_tables, table_name
from coshard_torch.serving.files import Streamed, whole_folder, write_safetensors
from coshard_torch.serving.rows import STORED_AS, WIDTH_MULTIPLE, converted, stored_width

INDEX = "model.safetensors.index.json"
# The key of a checkpoint's `extra` under which the trainer keeps `id_records`.
IDS = "coshard_ids"
_VERSION = 1
_VALUES_AT_ONCE = 2**22


def id_records(workload: Workload) -> dict[str, dict[str, Any]]:
    """For each table that was profiled, what a server needs to map raw ids to the same rows."""
    if (schema := workload.data) is None:
        return {}
    return {
        table.name: {
            "column": table.name,
            "hash_version": schema.hash_version,
            "salt": schema.ids[table.name].salt,
            "separator": schema.ids[table.name].separator,
            "rows": table.num_embeddings,
        }
        for table in workload.tables
        if table.name in schema.ids
    }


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
        manifest = folder.verified(path)
        saved = Contents(path)
        tensors = [key for key in saved.own_key if key.startswith(MODEL) and saved.shape(key) is not None]
        tables = matching_tables(
            [key for key in tensors if len(saved.shape(key) or ()) == 2], patterns or ["*"], str(path)
        )
        ids = id_records(workload) if workload else (manifest.extra.get(IDS, {}) if manifest else {})
        described = {key: _described(saved, key, data_type, ids) for key in tables}
        files = {
            f"table-{number:05}.safetensors": [_table(saved, key, each["dtype"], progress)]
            for number, (key, each) in enumerate(described.items())
        }
        if not patterns and (rest := [key for key in tensors if key not in described]):
            files["dense.safetensors"] = [_as_saved(saved, key) for key in rest]
        index = {
            "format": "coshard-serving",
            "version": _VERSION,
            "metadata": {
                "total_size": sum(each.size for streams in files.values() for each in streams),
                "step": manifest and manifest.step,
                "output_order": manifest.output_order if manifest else {},
            },
            "tables": {key.removeprefix(MODEL): each for key, each in described.items()},
            "weight_map": {each.key: name for name, streams in files.items() for each in streams},
        }
        for name, streams in files.items():
            write_safetensors(draft / name, streams)
        write_text(draft / INDEX, format_json(index, depth=2) + "\n")
    return index


def _described(
    saved: Contents, key: str, data_type: DataType | None, ids: Mapping[str, Any]
) -> dict[str, Any]:
    (rows, width), name = saved.described[key].size, table_name(key) or key
    own = saved.described[key].properties.dtype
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
    if name in ids and ids[name]["salt"] is not None and ids[name]["rows"] != rows:
        raise saved.refusal(
            f"table {name!r} has {rows:,} rows, and its ids are hashed into {ids[name]['rows']:,}; "
            "give the workload that it was trained from"
        )
    return {
        "name": name,
        "num_embeddings": rows,
        "embedding_dim": width,
        "dtype": data_type,
        "ids": ids.get(name),
    }


def _table(saved: Contents, key: str, data_type: DataType, progress: Callable[[str], None]) -> Streamed:
    (rows, width), limit = (
        saved.described[key].size,
        torch.finfo(torch.float32 if data_type == "fp32" else torch.float16).max,
    )

    def blocks() -> Iterator[Tensor]:
        for first, block in _blocks(saved, key):
            progress(f"writing {table_name(key)}, at row {first:,} of {rows:,}")
            # A comparison with NaN is false, so this finds those too.
            if not (is_sound := block.abs().amax(dim=1) <= limit).all():
                raise saved.refusal(
                    f"row {first + int(is_sound.int().argmin())} of table {table_name(key)!r} has a value "
                    "that "
                    f"{data_type} cannot hold; check whether the training diverged"
                )
            yield converted(block, data_type)

    return Streamed(
        key.removeprefix(MODEL), STORED_AS[data_type], (rows, stored_width(width, data_type)), blocks()
    )


def _as_saved(saved: Contents, key: str) -> Streamed:
    described = saved.described[key]
    blocks = (block for _, block in _blocks(saved, key))
    return Streamed(key.removeprefix(MODEL), described.properties.dtype, tuple(described.size), blocks)


def _blocks(saved: Contents, key: str) -> Iterator[tuple[int, Tensor]]:
    rows, *sides = saved.shape(key) or (1,)
    at_once = max(1, _VALUES_AT_ONCE // max(prod(sides), 1))
    for first in range(0, rows if all(sides) else 0, at_once):
        yield first, saved.read_rows(key, range(first, min(first + at_once, rows)))
