"""What a script keeps in a checkpoint beside its model: `extra`, and the state of its `stateful` objects.

Each rank gets back exactly what it put in. A value that is the same on all ranks is stored once, and loads on
any number of them.
"""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coshard.errors import InputError
from coshard.files.document import parse_document
from coshard_torch.checkpoint.contents import Contents
from coshard_torch.checkpoint.keys import OWN
from coshard_torch.checkpoint.unpickling import from_bytes, to_bytes
from coshard_torch.comm.agreement import together
from coshard_torch.comm.group import Group

_EXTRA = "extra."
_STATEFUL = "stateful."
# torch's and most libraries' methods, and then those of the random generators of torch, NumPy and Python.
_STATE_METHODS = (
    ("state_dict", "load_state_dict"),
    ("get_state", "set_state"),
    ("get_rng_state", "set_rng_state"),
    ("getstate", "setstate"),
)
_MOST_BYTES_AS_JSON = 2**16


@dataclass(frozen=True)
class PackedState:
    """`extra` and `values` are the manifest's, and `entries` are this rank's to save."""

    extra: dict[str, Any]
    values: dict[str, int]
    entries: dict[str, Tensor]


def pack(extra: Mapping[str, Any], stateful: Mapping[str, Any], group: Group) -> PackedState:
    """All ranks call it. Rank 0 alone may have something, and the others then get nothing back."""
    own = together(group, lambda: _encoded(extra, stateful))
    digests = group.all_gather_data(
        {name: hashlib.sha256(data).hexdigest()[:16] for name, data in own.items()}
    )
    packed = PackedState(extra={}, values={}, entries={})
    for name in dict.fromkeys(name for each in digests for name in each):
        is_shared = len({each.get(name) for each in digests}) == 1
        key = name.removeprefix(_EXTRA)
        if is_shared and name.startswith(_EXTRA) and _is_plain_json(extra[key]):
            packed.extra[key] = copy.deepcopy(extra[key])
            continue
        packed.values[name] = 1 if is_shared else group.size
        if name in own:
            packed.entries[_entry_key(name, 0 if is_shared else group.rank)] = as_tensor(own[name])
    return packed


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class SavedState:
    """Making it reads and checks all that this rank needs, and changes nothing."""

    def __init__(self, saved: Contents, stateful: Mapping[str, Any], group: Group) -> None:
        self._saved = saved
        self._group = group
        self._counts = saved.manifest.values if saved.manifest else {}
        self._setters = {name: _accessors(name, each)[1] for name, each in stateful.items()}
        self._states = {name: self._state_of(name) for name in stateful}
        self.extra = self._extra()

    def restore(self) -> None:
        for name, state in self._states.items():
            try:
                self._setters[name](state)
            except Exception as error:  # Whatever it was, the other ranks must not be left waiting.
                raise InputError(
                    f"{self._saved.path}: stateful {name!r} did not take its saved state ({error!r}); "
                    "make it as the run that saved it did, or leave it out"
                ) from error

    def _state_of(self, name: str) -> Any:
        if self._is_of_other_ranks(_STATEFUL + name):
            raise self._saved.refusal(f"{self._difference(_STATEFUL + name)}, or leave it out of stateful")
        if self._own_key(_STATEFUL + name) is None:
            raise self._saved.refusal(f"it has no stateful {name!r}; leave that out to start it afresh")
        return self._read(_STATEFUL + name)

    def _extra(self) -> Mapping[str, Any]:
        found = dict(self._saved.manifest.extra) if self._saved.manifest else {}
        refusals = {}
        for name in (each for each in self._counts if each.startswith(_EXTRA)):
            if self._is_of_other_ranks(name):
                refusals[name.removeprefix(_EXTRA)] = f"{self._saved.path}: {self._difference(name)}"
            elif self._own_key(name):
                found[name.removeprefix(_EXTRA)] = self._read(name)
        return _PartlyKnown(found, refusals) if refusals else found

    def _is_of_other_ranks(self, name: str) -> bool:
        return self._counts.get(name, 1) not in (1, self._group.size)

    def _difference(self, name: str) -> str:
        kind, _, key = name.partition(".")
        count = self._counts[name]
        return (
            f"{kind} {key!r} differed between the {count} ranks that saved it, and this job has "
            f"{self._group.size}; resume on {count} ranks"
        )

    def _own_key(self, name: str) -> str | None:
        key = _entry_key(name, self._group.rank if self._counts.get(name, 1) > 1 else 0)
        return key if key in self._saved.own_key else None

    def _read(self, name: str) -> Any:
        return from_bytes(self._saved.read_bytes(self._own_key(name) or ""), f"{self._saved.path}: {name}")


class _PartlyKnown(Mapping[str, Any]):
    """`extra` on another number of ranks. Only asking for a value that was each rank's own is an error."""

    def __init__(self, known: Mapping[str, Any], refusals: Mapping[str, str]) -> None:
        self._known = known
        self._refusals = refusals

    def __getitem__(self, key: str) -> Any:
        if key in self._refusals:
            raise InputError(f"{self._refusals[key]}, or do without it")
        return self._known[key]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._known, *self._refusals])

    def __len__(self) -> int:
        return len(self._known) + len(self._refusals)


def _encoded(extra: Mapping[str, Any], stateful: Mapping[str, Any]) -> dict[str, bytes]:
    for name in (*extra, *stateful):
        if not isinstance(name, str):
            raise InputError(
                f"the keys of extra and stateful must be text, not {name!r}; nest it under a name"
            )
    found = {_EXTRA + name: to_bytes(value, f"extra {name!r}") for name, value in extra.items()}
    for name, each in stateful.items():
        found[_STATEFUL + name] = to_bytes(_accessors(name, each)[0](), f"stateful {name!r}")
    return found


def _accessors(name: str, owner: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """The functions that get and set an object's state."""
    if isinstance(owner, np.random.Generator):
        return lambda: owner.bit_generator.state, lambda state: setattr(owner.bit_generator, "state", state)
    for getter, setter in _STATE_METHODS:
        if hasattr(owner, getter) and hasattr(owner, setter):
            return getattr(owner, getter), getattr(owner, setter)
    raise InputError(
        f"stateful {name!r} is a {type(owner).__name__}, which has no state_dict and load_state_dict; "
        "add them, or put its state into extra"
    )


def _is_plain_json(value: Any) -> bool:
    """Whether a manifest gives it back as it is. Tuples, whole-number keys and much else would change."""
    try:
        text = json.dumps({"extra": {"value": value}}, allow_nan=False, ensure_ascii=False)
        is_small = len(text.encode()) <= _MOST_BYTES_AS_JSON
        return is_small and repr(parse_document(text, "extra.json").data["extra"]["value"]) == repr(value)
    except (TypeError, ValueError, RecursionError):
        return False


def _entry_key(name: str, rank: int) -> str:
    return f"{OWN}{name}.{rank}"
