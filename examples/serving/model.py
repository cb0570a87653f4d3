"""The click model that train.py trains and serve.py serves. It is plain TorchRec, apart from the id hash."""

import csv

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from coshard import id_rows


class ClickModel(nn.Module):
    def __init__(self, shapes):
        """`shapes` has each table's rows and columns.

        A table is read by the log's column of the same name.
        """
        super().__init__()
        self.names = sorted(shapes)
        configs = [EmbeddingBagConfig(*shape, name, feature_names=[name]) for name, shape in shapes.items()]
        self.sparse = EmbeddingBagCollection(configs, device=torch.device("meta"))
        width = sum(columns for _, columns in shapes.values())
        self.top = nn.Sequential(nn.Linear(width, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, features):
        pooled = self.sparse(features)
        # By key, since each kind of sharder has its own order of keys.
        return self.top(torch.cat([pooled[name] for name in self.names], dim=1)).squeeze(1)


def read_log(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def features_of(samples, hashes):
    """`hashes` has, for each column, the arguments with which `id_rows` maps its raw ids to rows."""
    bags = [id_rows([sample[name] for sample in samples], **how) for name, how in hashes.items()]
    values, lengths = (
        torch.cat([torch.tensor(each) for each in arrays]) for arrays in zip(*bags, strict=True)
    )
    return KeyedJaggedTensor(list(hashes), values, lengths=lengths)


def labels_of(samples):
    return torch.tensor([float(sample["click"]) for sample in samples])


def held_out(samples):
    return samples[4::5]


def auc(scores, labels):
    """The chance that a click scores above a sample without one."""
    margins = scores[labels == 1].unsqueeze(1) - scores[labels == 0]
    return float((margins.sign().mean() + 1) / 2)
