"""Values that a script has been given, and may write by any means for as long as it holds them.

torch counts no write that goes through `.data` or NumPy, so writes are found by comparing every bit.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from coshard_torch.adapter.aliases import Aliases
from coshard_torch.state.memory import bits_of
from coshard_torch.state.spread import Spread


class Lent:
    """What `spread` held when it was last remembered is kept on the host, where no plan needs the room."""

    def __init__(self, spread: Spread) -> None:
        self.spread = spread
        self._aliases = Aliases()
        self.remember()

    def hand_out(self) -> Spread:
        return self._aliases.of(self.spread)

    def is_held(self) -> bool:
        return self._aliases.are_held()

    def remember(self) -> None:
        copies = {index: tensor.to("cpu", copy=True) for index, tensor in self.spread.local.items()}
        self._before = replace(self.spread, local=copies)

    def was_written(self) -> bool:
        return not all(
            torch.equal(bits_of(tensor.cpu()), bits_of(self._before.local[index]))
            for index, tensor in self.spread.local.items()
        )

    def refresh_unwritten(self, read_into: Callable[[Spread], None]) -> None:
        """Keeps each value that was written, and takes every other from what `read_into` gives."""
        before = self._before.local
        is_unwritten = {
            index: bits_of(each.cpu()) == bits_of(before[index]) for index, each in self.spread.local.items()
        }
        read_into(self._before)
        for index, tensor in self.spread.local.items():
            tensor.copy_(torch.where(is_unwritten[index], before[index], tensor.cpu()))
        self.remember()
