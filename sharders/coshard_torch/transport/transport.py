"""The transport that every group can use: its process group's own collectives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from coshard.schedule.channel import Message
from coshard_torch.comm.group import Group, Pending
from coshard_torch.primitives.data import allocate
from coshard_torch.transport.codecs import Codec


class InFlight(Protocol):
    """A message under way."""

    def wait(self) -> None:
        """On an accelerator it is the stream that waits, and not the host."""


@dataclass(frozen=True)
class _Exchange:
    pending: Pending[Tensor]
    landing: Tensor
    sizes: Sequence[int]
    codec: Codec | None

    def wait(self) -> None:
        arrived = self.pending.wait()
        if self.codec:
            self.landing.copy_(self.codec.decode(arrived, self.sizes))


class Transport:
    """It owns the buffers of a group's messages, which lie on `device`, and starts the messages."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group = group
        self.device = device

    def for_state(self) -> Transport:
        """One that lets a buffer be written again as soon as its message has been waited for."""
        return self

    def buffer(self, count: int, dtype: torch.dtype) -> Tensor:
        """Flat, with any values."""
        return allocate(count, dtype, self.device)

    def start(self, buffer: Tensor, message: Message, codec: Codec | None = None) -> InFlight:
        """Sends the buffer's outgoing slice and receives into its incoming one, in the codec's format.

        Peers may read the outgoing slice even after the wait, so only the reversed message may write it.
        """
        outgoing = buffer[message.outgoing]
        landing = buffer[message.incoming]
        if codec is None:
            pending = self.start_exchange(outgoing, message.send_sizes, message.receive_sizes, landing)
        else:
            pending = self.start_exchange(
                codec.encode(outgoing, message.send_sizes),
                send=[codec.encoded_size(size) for size in message.send_sizes],
                receive=[codec.encoded_size(size) for size in message.receive_sizes],
            )
        return _Exchange(pending, landing, message.receive_sizes, codec)

    def start_exchange(
        self, outgoing: Tensor, send: Sequence[int], receive: Sequence[int], landing: Tensor | None = None
    ) -> Pending[Tensor]:
        """An all-to-all of flat tensors, with the sizes for each rank."""
        return self.group.start_all_to_all(outgoing, send, receive, landing)

    def start_sum(self, values: Tensor) -> Pending[Tensor]:
        """An all-reduce of a flat fp32 tensor, in place. The sums must not be written afterwards."""
        return self.group.start_all_reduce(values)
