"""Keeps a script's threads from getting in each other's way."""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakKeyDictionary

from coshard.errors import InputError
from coshard_torch.comm.group import Group
from coshard_torch.upstream.torch import is_in_backward_pass


class Threads:
    """The threads that use the collections of one process group. Each holds `lock` for a stage of a step."""

    def __init__(self, group: Group) -> None:
        self.lock = threading.RLock()
        self._is_alone = group.size == 1
        self._caller: threading.Thread | None = None

    def admit_caller(self) -> None:
        """Collectives are matched by their order, and two threads come in another order on each rank."""
        current = threading.current_thread()
        # Autograd's own threads repeat a forward pass under activation checkpointing, while the caller waits.
        if current is self._caller or self._is_alone or is_in_backward_pass():
            return
        with self.lock:
            if self._caller and self._caller.is_alive():
                raise InputError(
                    f"the thread {current.name!r} looked ids up, and so does {self._caller.name!r}; on "
                    "several ranks their messages would be mixed, so call the model from one thread"
                )
            self._caller = current


_by_process_group: WeakKeyDictionary[Any, Threads] = WeakKeyDictionary()


def threads_of(group: Group) -> Threads:
    return _by_process_group.setdefault(group.process_group or group, Threads(group))
