"""Tensors in scratch files.

The files have no name, so no other run can open them, and they vanish however the process ends.
State dicts see them through a memory map. Steps use direct transfers, which leave nothing in the
page cache.
"""

from __future__ import annotations

import contextlib
import ctypes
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

from sharded_optim.layout.buckets import ceil_div

Request = tuple[int, torch.dtype]  # For so many zeros.
# Direct transfers begin and end on multiples of this, in the file and in memory.
PAGE = 4096


def padded(nbytes: int) -> int:
    return ceil_div(nbytes, PAGE) * PAGE


class _File(mmap.mmap):
    """It lives as long as any tensor in it."""

    handle: IO[bytes]
    address: int
    directory: Path


_files: weakref.WeakValueDictionary[int, _File] = weakref.WeakValueDictionary()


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

    @property
    def nbytes(self) -> int:
        """Of all this process's files in the directory."""
        return sum(map(len, self._open_files()))

    def allocate(self, requests: Sequence[Request]) -> list[Tensor]:
        sizes = (padded(count * dtype.itemsize) for count, dtype in requests)
        *offsets, total = accumulate(sizes, initial=0)
        with _naming(self.directory, f"keep {total:,} bytes of"):
            file = self._create(max(total, PAGE))
        return [
            torch.frombuffer(file, dtype=dtype, count=count, offset=offset)
            if count
            else torch.zeros(0, dtype=dtype, device="cpu")
            for (count, dtype), offset in zip(requests, offsets, strict=True)
        ]

    def forget_cached_pages(self) -> None:
        """The map and direct transfers agree only if no page is cached when they take turns."""
        with _naming(self.directory, "write"):
            for file in self._open_files():
                file.madvise(mmap.MADV_DONTNEED)
                os.fdatasync(file.handle)
                os.posix_fadvise(file.handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _open_files(self) -> list[_File]:
        return [file for file in list(_files.values()) if file.directory == self.directory]

    def _create(self, nbytes: int) -> _File:
        self.directory.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(self.directory).free) < nbytes:
            raise OSError(errno.ENOSPC, f"only {free:,} are free")
        with contextlib.ExitStack() as unless_it_works:
            handle = unless_it_works.enter_context(tempfile.TemporaryFile(dir=self.directory))
            # Taking the blocks now means that no step can run out of them.
            os.posix_fallocate(handle.fileno(), 0, nbytes)
            file = _File(handle.fileno(), nbytes)
            file.handle, file.directory = handle, self.directory
            weakref.finalize(file, handle.close).atexit = False  # An update may outlast the script.
            unless_it_works.pop_all()
        with contextlib.suppress(OSError):  # Some file systems only have buffered transfers.
            fcntl.fcntl(handle, fcntl.F_SETFL, fcntl.fcntl(handle, fcntl.F_GETFL) | os.O_DIRECT)
        file.address = torch.frombuffer(file, dtype=torch.uint8).data_ptr()
        _files[file.address] = file
        return file


def file_of(tensor: Tensor) -> _File | None:
    if not (_files and tensor.is_cpu and tensor.numel()):
        return None
    address = tensor.data_ptr()
    return next((f for f in list(_files.values()) if 0 <= address - f.address < len(f)), None)


def extents(placed: Sequence[tuple[Tensor, int]]) -> list[Extent]:
    """Finds tensors in the files, each with its place in a buffer. Neighbours are joined."""
    found: list[Extent] = []
    for piece, at in placed:
        file = file_of(piece)
        assert file is not None
        extent = Extent(file, piece.data_ptr() - file.address, padded(piece.nbytes), at)
        if found and extent.follows(found[-1]):
            found[-1] = found[-1]._replace(nbytes=found[-1].nbytes + extent.nbytes)
        else:
            found.append(extent)
    return found


def transfer(extents: Sequence[Extent], buffer: Tensor, writes: bool) -> None:
    """The buffer's memory goes on to the end of its last page."""
    move = os.pwritev if writes else os.preadv
    for file, offset, nbytes, at in extents:
        memory = memoryview((ctypes.c_char * nbytes).from_address(buffer.data_ptr() + at)).cast("B")
        with _naming(file.directory, "write" if writes else "read"):
            while memory:
                if (moved := move(file.handle.fileno(), [memory], offset)) == 0:
                    raise OSError(errno.EIO, "a scratch file was cut short")
                memory, offset = memory[moved:], offset + moved


def read(source: Tensor, buffer: Tensor) -> None:
    """`source` lies in a file, from the beginning of a page."""
    transfer(extents([(source, 0)]), buffer, writes=False)


def write(target: Tensor, buffer: Tensor) -> None:
    transfer(extents([(target, 0)]), buffer, writes=True)


def let_go(dense: Tensor) -> None:
    """If it lies in a file, the pages that were used through the map no longer count as ours."""
    if (file := file_of(dense)) is not None:
        begin = dense.data_ptr() - file.address
        file.madvise(mmap.MADV_DONTNEED, begin - begin % PAGE, dense.nbytes + begin % PAGE)


@contextlib.contextmanager
def _naming(directory: Path, action: str) -> Iterator[None]:
    """The files have no name, so the system's own errors do not say which disk failed."""
    try:
        yield
    except OSError as error:
        message = f"cannot {action} offloaded tensors in {directory}: {error.strerror}"
        raise OSError(error.errno, message) from error
