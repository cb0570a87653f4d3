"""The formats that vectors and their gradients take for their trip."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Codec(Protocol):
    """Turns fp32 values into what travels. `sizes` are the numbers of values for each rank."""

    def encode(self, values: Tensor, sizes: Sequence[int]) -> Tensor: ...

    def decode(self, encoded: Tensor, sizes: Sequence[int]) -> Tensor: ...

    def encoded_size(self, size: int) -> int: ...


@dataclass(frozen=True)
class Cast:
    dtype: torch.dtype

    def encode(self, values: Tensor, sizes: Sequence[int]) -> Tensor:
        return values.to(self.dtype)

    def decode(self, encoded: Tensor, sizes: Sequence[int]) -> Tensor:
        return encoded

    def encoded_size(self, size: int) -> int:
        return size


class Quantised:
    """One of TorchRec's `QuantizedCommCodec`s. It is given values times `scale`, as stock sharders give it.

    Some encode whole groups of values, so each rank's share is padded to a whole number of groups.
    """

    def __init__(self, codec: Any, scale: float = 1.0) -> None:
        self._codec = codec
        self._scale = scale
        group = max(1, getattr(codec.create_context(), "row_dim", 1))
        self._group = 1 if codec.calc_quantized_size(group, codec.create_context()) == group else group

    def __repr__(self) -> str:
        return f"{self._codec.quantized_dtype}: {self.encoded_size(self._group)} for {self._group} values"

    def encode(self, values: Tensor, sizes: Sequence[int]) -> Tensor:
        if not len(values):
            return values.new_empty(0, dtype=self._codec.quantized_dtype)
        if any(size % self._group for size in sizes):
            zeros = values.new_zeros(self._group)
            padded = ((part, zeros[: -len(part) % self._group]) for part in values.split(list(sizes)))
            values = torch.cat(list(chain.from_iterable(padded)))
        scaled = values if self._scale == 1 else values * self._scale
        # fbgemm's fp8 without scales takes only matrices.
        return self._codec.encode(scaled.view(1, -1), self._codec.create_context()).flatten()

    def decode(self, encoded: Tensor, sizes: Sequence[int]) -> Tensor:
        if not len(encoded):
            return encoded.float()
        context = self._codec.create_context()
        # A codec learns its encoded groups' size by encoding, and this rank may have had nothing to send.
        if hasattr(context, "row_dim_quant"):
            context.row_dim_quant = self.encoded_size(self._group)
        values = self._codec.decode(encoded.view(1, -1), context).flatten().float()
        if any(size % self._group for size in sizes):
            parts = values.split([size + -size % self._group for size in sizes])
            values = torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
        return values if self._scale == 1 else values / self._scale

    def encoded_size(self, size: int) -> int:
        return int(self._codec.calc_quantized_size(size + -size % self._group, self._codec.create_context()))


class Codecs(NamedTuple):
    """For vectors and for their gradients. None leaves them as they are."""

    forward: Codec | None
    backward: Codec | None

    @classmethod
    def of_type(cls, dtype: torch.dtype) -> Codecs:
        codec = None if dtype == torch.float32 else Cast(dtype)
        return cls(codec, codec)
