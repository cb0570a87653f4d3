"""What train.py and serve.py share: the dense model, and the way from a log's cells to ids."""

import csv

import torch
from torch import nn

from coshard import id_rows


def dense_model(width):
    """It takes the pooled vectors of all tables side by side, in the order of their names."""
    return nn.Sequential(nn.Linear(width, 16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))


def read_log(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def bags_of(samples, column, separator):
    """The int64 ids of one column, and how many each sample has."""
    ids, lengths = id_rows([sample[column] for sample in samples], separator=separator)
    return torch.tensor(ids), torch.tensor(lengths)


def labels_of(samples):
    return torch.tensor([float(sample["click"]) for sample in samples])


def held_out(samples):
    return samples[4::5]


def auc(scores, labels):
    """The chance that a click scores above a sample without one."""
    margins = scores[labels == 1].unsqueeze(1) - scores[labels == 0]
    return float((margins.sign().mean() + 1) / 2)
