"""The folder that `train` writes to, which one job has at a time."""

from __future__ import annotations

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from sharded_optim.cli.errors import UsageError, first_line, warn

_LOCK = ".lock"  # A file, since NFS does not tell other machines of a lock on a folder.


class Claim:
    """A lock that the system releases however the job ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None

    def take_if_it_exists(self) -> None:
        """Refuses a second job before it loads a model, and makes no folder for a mistaken one."""
        if os.path.exists(self._folder / _LOCK):
            self.take()

    def take(self) -> None:
        if self._file is not None:
            return
        make_folder(self._folder)
        with writing(f"to {self._folder}"):
            self._file = (self._folder / _LOCK).open("ab")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UsageError(
                f"another job is writing to {self._folder}: wait for it, or use another --output"
            ) from error
        except OSError as error:
            warn(f"cannot lock {self._folder} against a second job: {error.strerror}")

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def make_folder(path: Path) -> None:
    with writing(f"to {path}"):
        os.makedirs(path, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()


@contextmanager
def writing(what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors and tokenizers do not raise an OSError.
        reason = getattr(error, "strerror", None) or first_line(error)
        raise UsageError(f"cannot write {what}: {reason}{advice}") from error
