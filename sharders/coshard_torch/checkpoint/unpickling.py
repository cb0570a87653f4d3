"""torch's checkpoints are pickles, which may name any function. These readers call only known ones."""

from __future__ import annotations

import io
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coshard.errors import InputError
from coshard_torch.upstream.checkpoint_files import PICKLED_IN_METADATA
from coshard_torch.upstream.torch import tree_map_only

TORCH_METADATA = ".metadata"
_PLAIN_CLASSES = re.compile(r"pathlib(\._local)?\.(Pure)?PosixPath|collections\.OrderedDict|torch\.Size")
# NumPy's arrays and numbers of every type but `object`, which could hold anything.
_NUMPY: list[Any] = [
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *dict.fromkeys(type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"),
]


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or full_name in PICKLED_IN_METADATA or _PLAIN_CLASSES.fullmatch(full_name):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it would call {full_name}")


def read_metadata(checkpoint: Path) -> Any:
    with (checkpoint / TORCH_METADATA).open("rb") as file:
        return _MetadataUnpickler(file).load()


def from_bytes(data: bytes, what: str) -> Any:
    """What `torch.save` wrote. Its tensors come back on the CPU."""
    # The context takes its classes off the list again, whoever had put them there.
    allowed = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([each for each in _NUMPY if each not in allowed]):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling can fail in any way.
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        held = f"an object of {named[1]}, which" if named else "something that"
        raise InputError(
            f"{what} holds {held} cannot be read without running code; use numbers, text, tensors, "
            "arrays, lists, tuples, sets and dicts, or allow its class with "
            "torch.serialization.add_safe_globals"
        ) from None


def to_bytes(value: Any, what: str) -> bytes:
    """It refuses now whatever `from_bytes` would refuse later."""
    buffer = io.BytesIO()
    try:
        torch.save(tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), value), buffer)
    except Exception as error:  # So can pickling.
        raise InputError(f"{what} cannot be saved ({error}); leave it out") from None
    from_bytes(buffer.getvalue(), what)
    return buffer.getvalue()
