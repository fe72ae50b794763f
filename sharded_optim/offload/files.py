"""State in scratch files.

The files have no name, so no other run can open them, and they vanish however the process ends.
State dicts see them through a memory map. Steps use direct transfers, which leave nothing in the
page cache.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor

from sharded_optim.devices import bytes_of
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.state.store import Request

# Direct transfers begin and end on multiples of this, in the file and in memory.
PAGE = 4096


def padded(nbytes: int) -> int:
    return ceil_div(nbytes, PAGE) * PAGE


class _File(mmap.mmap):
    """It lives as long as any tensor in it."""

    handle: IO[bytes]
    address: int


class Extent(NamedTuple):
    """`nbytes` at `offset` in a file, and at `at` in a buffer."""

    file: _File
    offset: int
    nbytes: int
    at: int

    def follows(self, other: Extent) -> bool:
        gaps = self.offset - other.offset, self.at - other.at
        return self.file is other.file and gaps == (other.nbytes, other.nbytes)


class ScratchFiles:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._files: weakref.WeakValueDictionary[int, _File] = weakref.WeakValueDictionary()

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._files.values()))

    def allocate(self, requests: Sequence[Request]) -> list[Tensor]:
        sizes = (padded(count * dtype.itemsize) for count, dtype in requests)
        *offsets, total = accumulate(sizes, initial=0)
        with self._naming_directory(f"keep {total:,} bytes of"):
            file = self._create(max(total, PAGE))
        return [
            torch.frombuffer(file, dtype=dtype, count=count, offset=offset)
            if count
            else torch.zeros(0, dtype=dtype, device="cpu")
            for (count, dtype), offset in zip(requests, offsets, strict=True)
        ]

    def extents(self, placed: Sequence[tuple[Tensor, int]]) -> list[Extent]:
        """Finds pieces of our tensors in the files, each with its place in a buffer. Neighbours are
        joined."""
        found: list[Extent] = []
        for piece, at in placed:
            address = piece.data_ptr()
            file = next(f for f in self._files.values() if 0 <= address - f.address < len(f))
            extent = Extent(file, address - file.address, padded(piece.nbytes), at)
            if found and extent.follows(found[-1]):
                found[-1] = found[-1]._replace(nbytes=found[-1].nbytes + extent.nbytes)
            else:
                found.append(extent)
        return found

    def forget_cached_pages(self) -> None:
        """The map and direct transfers agree only if no page is cached when they take turns."""
        with self._naming_directory("write"):
            for file in self._files.values():
                file.madvise(mmap.MADV_DONTNEED)
                os.fdatasync(file.handle)
                os.posix_fadvise(file.handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def transfer(self, extents: Sequence[Extent], buffer: Tensor, writes: bool) -> None:
        memory = bytes_of(buffer)
        move = os.pwritev if writes else os.preadv
        with self._naming_directory("write" if writes else "read"):
            for file, offset, nbytes, at in extents:
                done = 0
                while done < nbytes:
                    rest = memory[at + done : at + nbytes]
                    if (moved := move(file.handle.fileno(), [rest], offset + done)) == 0:
                        raise OSError(errno.EIO, "a scratch file was cut short")
                    done += moved

    @contextlib.contextmanager
    def _naming_directory(self, action: str) -> Iterator[None]:
        """The files have no name, so the system's own errors do not say which disk failed."""
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot {action} optimizer state in {self.directory}: {error.strerror}",
            ) from error

    def _create(self, nbytes: int) -> _File:
        self.directory.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(self.directory).free) < nbytes:
            raise OSError(errno.ENOSPC, f"only {free:,} are free")
        with contextlib.ExitStack() as unless_it_works:
            handle = unless_it_works.enter_context(tempfile.TemporaryFile(dir=self.directory))
            # Taking the blocks now means that no step can run out of them.
            os.posix_fallocate(handle.fileno(), 0, nbytes)
            file = _File(handle.fileno(), nbytes)
            file.handle = handle
            weakref.finalize(file, handle.close)
            unless_it_works.pop_all()
        with contextlib.suppress(OSError):  # Some file systems only have buffered transfers.
            fcntl.fcntl(handle, fcntl.F_SETFL, fcntl.fcntl(handle, fcntl.F_GETFL) | os.O_DIRECT)
        file.address = torch.frombuffer(file, dtype=torch.uint8).data_ptr()
        self._files[file.address] = file
        return file
