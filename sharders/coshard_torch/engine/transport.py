"""Sends the outgoing slice of a buffer, and receives into its incoming slice."""

import torch
from torch import Tensor

from coshard.schedule.channel import Message
from coshard_torch.comm.group import Group


class InFlight:
    """An all-to-all under way.

    With a `wire` type other than the buffer's, values are converted for the trip.
    """

    def __init__(
        self, group: Group, buffer: Tensor, message: Message, wire: torch.dtype | None = None
    ) -> None:
        outgoing, self._landing = buffer[message.outgoing], buffer[message.incoming]
        self._converts = wire not in (None, buffer.dtype)
        self._pending = group.start_all_to_all(
            outgoing.to(wire) if self._converts else outgoing,
            message.send_sizes,
            message.receive_sizes,
            None if self._converts else self._landing,
        )

    def wait(self) -> None:
        """On an accelerator it is the stream that waits, and not the host."""
        arrived = self._pending.wait()
        if self._converts:
            self._landing.copy_(arrived)
