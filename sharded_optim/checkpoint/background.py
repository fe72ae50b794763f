"""Writes a checkpoint on another thread, and sees to it that a failure does not pass unnoticed."""

from __future__ import annotations

import atexit
import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread

_log = logging.getLogger("sharded_optim")


class _Save(Future[None]):
    """A future that knows whether the script has asked how it ended."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self._was_asked = folder, False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._was_asked = True
        return error

    def unnoticed_failure(self) -> BaseException | None:
        """Waits for the end."""
        error = super().exception()
        return None if self._was_asked else error


_last: list[_Save] = []
os.register_at_fork(after_in_child=_last.clear)


def start(folder: Path, write: Callable[[], None]) -> Future[None]:
    save = _Save(folder)
    save.set_running_or_notify_cancel()

    def run() -> None:
        try:
            write()
        except BaseException as error:
            _log.error("the checkpoint %s was not saved: %s", folder, error)
            error.add_note(f"It ended the background save of {folder}, which was not written.")
            save.set_exception(error)
        else:
            save.set_result(None)

    Thread(target=run, name="sharded_optim", daemon=False).start()
    _last.append(save)
    return save


def finish() -> BaseException | None:
    """Waits for the last save. Returns its failure, unless the script has already been given it."""
    error = _last[0].unnoticed_failure() if _last else None
    _last.clear()
    return error


@atexit.register
def _fail_at_exit() -> None:
    """An exception here would not change the exit status.

    The handlers that were registered after this package's import have run by now.
    """
    if (error := finish()) is None:
        return
    try:
        _log.error("exiting with status 1, since a background save failed: %s", error)
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
    finally:
        os._exit(1)
