"""Scores raw ids from an int8 export, with TorchRec's quantised collection and no process group.

python serve.py LOG EXPORT
"""

import json
import sys
from pathlib import Path

import torch
from model import ClickModel, auc, features_of, held_out, labels_of, read_log
from safetensors.torch import load_file
from torchrec import DataType, EmbeddingBagConfig
from torchrec.quant import EmbeddingBagCollection

SCALE_AND_BIAS_BYTES = 4


def load(export):
    """The model, and how each column's raw ids become rows."""
    index = json.loads((export / "model.safetensors.index.json").read_text(encoding="utf-8"))
    tables = {table["name"]: table | {"key": key} for key, table in index["tables"].items()}
    shapes = {name: (table["num_embeddings"], table["embedding_dim"]) for name, table in tables.items()}
    model = ClickModel(shapes)
    model.load_state_dict(load_file(export / "dense.safetensors"), strict=False)

    configs, weights, hashes = [], {}, {}
    for name, table in tables.items():
        rows = load_file(export / index["weight_map"][table["key"]])[table["key"]]
        weights[name] = rows[:, :-SCALE_AND_BIAS_BYTES], rows[:, -SCALE_AND_BIAS_BYTES:]
        configs.append(EmbeddingBagConfig(*shapes[name], name, DataType.INT8, feature_names=[name]))
        hashes[name] = {key: table["ids"][key] for key in ("rows", "salt", "separator", "hash_version")}
    model.sparse = EmbeddingBagCollection(
        configs, is_weighted=False, device=torch.device("cpu"), table_name_to_quantized_weights=weights
    )
    return model, hashes


def main(log, export):
    (model, hashes), samples = load(export), held_out(read_log(log))
    with torch.no_grad():
        scores = model(features_of(samples, hashes))
    print(f"served: held-out AUC {auc(scores, labels_of(samples)):.4f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
