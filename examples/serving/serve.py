"""Scores raw ids from an export, with neither TorchRec nor a process group.

python serve.py LOG EXPORT
"""

import sys
from pathlib import Path

import torch
from model import auc, bags_of, dense_model, held_out, labels_of, read_log
from safetensors.torch import load_file

import coshard_torch


def pooled(export, table, samples):
    """The sum of each sample's vectors. An id that training never met adds zeros."""
    ids, lengths = bags_of(samples, table["name"], table["ids"]["separator"])
    return torch.segment_reduce(export.look_up(table["name"], ids), "sum", lengths=lengths)


def main(log, folder):
    export = coshard_torch.load_export(folder)
    tables = sorted(export.index["tables"].values(), key=lambda table: table["name"])
    model = torch.nn.ModuleDict({"top": dense_model(sum(table["embedding_dim"] for table in tables))})
    model.load_state_dict(load_file(folder / "dense.safetensors"))

    samples = held_out(read_log(log))
    with torch.no_grad():
        scores = model["top"](torch.cat([pooled(export, table, samples) for table in tables], dim=1))
    print(f"served: held-out AUC {auc(scores, labels_of(samples)):.4f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
