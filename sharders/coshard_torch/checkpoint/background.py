"""The one save that a process may have under way, and what becomes of its failure."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from coshard.errors import CoshardError
from coshard_torch.comm.agreement import together
from coshard_torch.comm.group import Group

_log = logging.getLogger("coshard")


class _Saving(Future[Path]):
    """It notes whether the script has asked for its outcome. It cannot be cancelled."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.process = os.getpid()
        self._was_asked = False

    def result(self, timeout: float | None = None) -> Path:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        self._was_asked = True
        return failure

    def unseen_failure(self) -> BaseException | None:
        """Waits for the save. A process that was forked from the one that saves has nothing to wait for."""
        return None if self._was_asked or self.process != os.getpid() else self.exception()


_latest: _Saving | None = None


def start(root: Path, write: Callable[[], Path]) -> Future[Path]:
    """The thread is no daemon, so the end of the process waits for it."""
    global _latest
    saving = _latest = _Saving()

    def run() -> None:
        try:
            path = write()
        except BaseException as error:
            _log.error("the save to %s failed: %s", root, error)
            saving.set_exception(error)
        else:
            saving.set_result(path)

    threading.Thread(target=run, name="coshard-save", daemon=False).start()
    atexit.unregister(_fail_at_exit)
    atexit.register(_fail_at_exit)
    return saving


def finish_earlier(group: Group) -> None:
    """All ranks call it. If the last save failed and any of them has not been told, all raise."""

    def wait() -> None:
        if _latest and (failure := _latest.unseen_failure()):
            raise CoshardError(f"the last save in the background failed, so this call did nothing: {failure}")

    together(group, wait)


def _fail_at_exit() -> None:
    """A job whose last checkpoint was lost must not seem to have ended well."""
    if _latest and _latest.unseen_failure():
        sys.stdout.flush()
        sys.stderr.flush()
        # Python ignores whatever an exit handler raises.
        os._exit(1)
