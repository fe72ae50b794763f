"""The folder that `train` writes to, which one job has at a time."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import filelock

from sharded_optim.cli.errors import UsageError, trying_to

_LOCK = ".lock"  # A file, since NFS does not tell other machines of a lock on a folder.


class Claim:
    """A lock on the folder, which ends with the job."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = filelock.FileLock((folder / _LOCK).absolute(), blocking=False)

    def take_if_it_exists(self) -> None:
        """Refuses a second job before it loads a model, and makes no folder for a mistaken one."""
        if os.path.exists(self._folder / _LOCK):
            self.take()

    def take(self) -> None:
        make_folder(self._folder)
        with trying_to(f"lock {self._folder}", ". Use an --output on another file system"):
            try:
                self._lock.acquire()
            except filelock.Timeout as error:
                raise UsageError(
                    f"another job is writing to {self._folder}: wait for it, or use another "
                    f"--output. If it has ended, remove {self._folder / _LOCK}"
                ) from error

    def close(self) -> None:
        self._lock.release(force=True)


def make_folder(path: Path) -> None:
    with trying_to(f"write to {path}"):
        os.makedirs(path, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
