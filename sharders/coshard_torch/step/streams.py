"""Orders a step's work where a pipeline spreads it over an accelerator's streams.

A pipeline may receive the ids on one stream, look them up on a second and run the dense model on a third.
It knows nothing of the buffers that our stages share, so they are kept in order here.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

_STAY = nullcontext()


def current_stream(device: torch.device) -> Any:
    """None for a device that has no streams."""
    if device.type == "cpu":
        return None
    ask = getattr(torch.get_device_module(device), "current_stream", None)
    return ask(device) if ask else None


def on_stream(stream: Any) -> AbstractContextManager[object]:
    if stream is None or stream == current_stream(stream.device):
        return _STAY
    return torch.get_device_module(stream.device).stream(stream)


def hand_over(source: Any, target: Any, *made: Any) -> None:
    """Lets `target` use what `source` has made: tensors, or anything else that has `record_stream`."""
    if source is None or source == target:
        return
    target.wait_stream(source)
    for each in made:
        if each is not None:
            each.record_stream(target)
