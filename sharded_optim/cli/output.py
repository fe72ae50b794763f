"""The folder that `train` writes to, which one job has at a time."""

from __future__ import annotations

import fcntl
import os
import secrets
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import IO

from sharded_optim.cli.errors import UsageError, trying_to

_LOCK = ".lock"  # A file, since NFS does not tell other machines of a lock on a folder.
_BEAT_SECONDS = 1.0


class Claim:
    """A lock that the system releases however the job ends.

    Where the file system has no locks, the job writes its name into the file again and again. A
    second job sees its own name overwritten, and one that has crashed leaves nothing in the way.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._signing: Thread | None = None
        self._is_closed = Event()

    def take_if_it_exists(self) -> None:
        """Refuses a second job before it loads a model, and makes no folder for a mistaken one."""
        if os.path.exists(self._folder / _LOCK):
            self.take()

    def take(self) -> None:
        if self._file is not None:
            return
        make_folder(self._folder)
        with trying_to(f"write to {self._folder}"):
            self._file = (self._folder / _LOCK).open("ab")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise self._refusal() from error
        except OSError:
            self._take_by_signing()

    def close(self) -> None:
        self._is_closed.set()
        if self._signing is not None:
            self._signing.join()
        if self._file is not None:
            self._file.close()

    def _take_by_signing(self) -> None:
        path, name = (self._folder / _LOCK).absolute(), secrets.token_hex(16)
        with trying_to(f"write to {self._folder}"):
            path.write_text(name)
            time.sleep(5 * _BEAT_SECONDS)
            is_ours = path.read_text() == name
        if not is_ours:
            raise self._refusal()

        def keep_signing() -> None:
            while not self._is_closed.wait(_BEAT_SECONDS):
                with suppress(OSError):  # The job's own writes report a disk that has failed.
                    path.write_text(name)

        self._signing = Thread(target=keep_signing, daemon=True)
        self._signing.start()

    def _refusal(self) -> UsageError:
        return UsageError(
            f"another job is writing to {self._folder}: wait for it, or use another --output"
        )


def make_folder(path: Path) -> None:
    with trying_to(f"write to {path}"):
        os.makedirs(path, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
