"""With a variable batch size, each distinct bag is looked up once, and then repeated for its samples here."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrec import JaggedTensor

from coshard.arrays import Ints, starts_of
from coshard_torch.adapter.inputs import Expansion
from coshard_torch.primitives.data import upload
from coshard_torch.primitives.indexing import offsets_of, owners


def expand_bags(output: Tensor, heights: Ints, dims: Ints, expansion: Expansion) -> Tensor:
    """`[sample, all dims]`, from an output in either of the engine's forms, in one gather of equal slices.

    With the dims 4 and 8, the output is read as slices of 4 values, which is the `grain`, and a sample takes
    three of them. If the features lie side by side, those of bag `b` are the slices `3b`, `3b + 1` and
    `3b + 2`. If they lie one after the other and the first has 5 bags, they are `b`, `5 + 2b` and `6 + 2b`.
    So each is `first + bag * stride`.
    """
    grain = int(np.gcd.reduce(dims))
    feature = np.repeat(np.arange(len(dims)), dims // grain)
    side_by_side = output.ndim == 2
    corner = starts_of(dims if side_by_side else heights * dims) // grain
    first = corner[feature] + np.arange(len(feature)) - starts_of(dims // grain)[feature]
    stride = np.full(len(feature), len(feature)) if side_by_side else dims[feature] // grain
    described = np.stack([np.array(expansion.row_of_feature)[feature], first, stride, heights[feature]])
    row, starts, strides, limits = upload(described, output.device)
    bag = expansion.bags.index_select(0, row).T
    # An index past its feature's bags must not read another's, so it is sent past the end of the output.
    index = torch.where((bag >= 0) & (bag < limits), starts + bag * strides, output.numel())
    return output.view(-1, grain).index_select(0, index.flatten()).view(len(bag), int(dims.sum()))


def expand_sequences(sequences: Any, bags: Tensor) -> Any:
    """One feature's `JaggedTensor`. The host waits here, for the new number of ids."""
    lengths = sequences.lengths().index_select(0, bags)
    offsets = offsets_of(lengths)
    sample = owners(offsets, int(offsets[-1]))
    shift = offsets_of(sequences.lengths()).index_select(0, bags) - offsets[:-1]
    source = torch.arange(len(sample), device=sample.device) + shift[sample]
    ids = sequences.weights_or_none()
    return JaggedTensor(
        values=sequences.values().index_select(0, source),
        lengths=lengths,
        weights=None if ids is None else ids[source],
    )
