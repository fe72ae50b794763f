"""Makes a save take turns with the other saves and the loads of a folder."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """A save removes the files of the last one, so it must have the folder to itself."""
    with ExitStack() as held:
        # Some network file systems have no such locks, and the caller reports a missing folder.
        with suppress(OSError):
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            held.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            held.callback(_unlock, handle)
        yield


def _unlock(handle: int) -> None:
    """Closing is not enough, since a worker that was forked meanwhile shares the lock."""
    with suppress(OSError):
        fcntl.flock(handle, fcntl.LOCK_UN)
