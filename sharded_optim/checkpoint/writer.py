"""Writes a checkpoint's files: raw bytes from each rank, and then the manifest from rank 0."""

from __future__ import annotations

import contextlib
import os
import secrets
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.locks import locked
from sharded_optim.devices import bytes_of
from sharded_optim.layout.regions import Region
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.streams.files import let_go

# So much is written before the disk is told to start on it, while more is still being written.
_FLUSH_EVERY = 32 << 20


@dataclass
class Share:
    """What one rank writes. The manifest is made from rank 0's `shapes` and `description`."""

    description: manifest.Manifest
    trained_elsewhere: set[str]  # These weights belong to optimizers that are not being saved.
    shapes: dict[str, tuple[torch.Size, torch.dtype]] = field(default_factory=dict)
    regions: list[tuple[str, Region]] = field(default_factory=list)
    objects: dict[str, bytes] = field(default_factory=dict)


class _Written(NamedTuple):
    """One rank's entries in the manifest."""

    files: dict[str, Any]
    objects: dict[str, Any]
    chunks: list[tuple[str, Any]]


def write(folder: Path, share: Share, comm: Communicator) -> None:
    """Collective. Whatever fails on one rank is raised on all."""
    with contextlib.ExitStack() as held:
        with comm.failing_together(Exception):
            if comm.rank == 0:
                held.enter_context(_prepared(folder, share))
        # Each save has file names of its own, so it never touches those of the last.
        path = folder / f"{comm.from_first(secrets.token_hex(6))}-{comm.rank}.data"
        try:
            with comm.failing_together(Exception):
                written = _write_file(path, share)
            by_rank = comm.at_first(written)
            with comm.failing_together(Exception):
                if comm.rank == 0:
                    _commit(folder, share, by_rank)
        except Exception:
            # The failure may have come after the commit, so the manifest has the last word.
            if (listed := _listed_files(folder)) is not None and path.name not in listed:
                path.unlink(missing_ok=True)
            raise


@contextlib.contextmanager
def _prepared(folder: Path, share: Share) -> Iterator[None]:
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in created:
        manifest.sync_folder(path.parent)
    with locked(folder, exclusive=True):
        manifest.require_replaceable(folder, share.description, share.trained_elsewhere)
        _remove_unlisted_files(folder)  # Those of a crash may take the room that we need.
        yield


class _DataFile:
    def __init__(self, file: BinaryIO, flusher: ThreadPoolExecutor) -> None:
        self._file, self._flusher = file, flusher
        self._flushes: list[Future[None]] = []
        self._checksum = self._flushed = 0

    def append(self, raw: bytes | memoryview) -> int:
        """Returns the offset at which it begins."""
        at = self._file.tell()
        self._checksum = zlib.crc32(raw, self._checksum)
        self._file.write(raw)
        if at - self._flushed > _FLUSH_EVERY and (not self._flushes or self._flushes[-1].done()):
            with contextlib.suppress(RuntimeError):  # No new threads at exit.
                self._flushes.append(self._flusher.submit(os.fsync, self._file.fileno()))
            self._flushed = at
        return at

    def finish(self) -> dict[str, int]:
        self._file.flush()
        os.fsync(self._file.fileno())
        for flush in self._flushes:
            flush.result()  # The system reports a failed write only once.
        return {"bytes": self._file.tell(), "crc32": self._checksum}


def _write_file(path: Path, share: Share) -> _Written:
    try:
        with path.open("xb") as opened, ThreadPoolExecutor(1) as flusher:
            file, chunks = _DataFile(opened, flusher), []
            for key, (offsets, values) in share.regions:
                values = values.resolve_conj().contiguous().cpu()
                chunks.append(
                    (key, (offsets, values.shape, path.name, file.append(bytes_of(values))))
                )
                let_go(values)
            objects = {
                k: (path.name, file.append(raw), len(raw)) for k, raw in share.objects.items()
            }
            return _Written({path.name: file.finish()}, objects, chunks)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def _commit(folder: Path, share: Share, by_rank: Sequence[_Written]) -> None:
    tensors: dict[str, manifest.TensorRecord] = {
        key: {"dtype": manifest.dtype_name(dtype), "shape": shape, "chunks": []}
        for key, (shape, dtype) in share.shapes.items()
    }
    content = share.description | {"files": {}, "objects": {}, "tensors": tensors}
    for files, objects, chunks in by_rank:
        content["files"] |= files
        content["objects"] |= objects
        for key, chunk in chunks:
            tensors[key]["chunks"].append(chunk)
    manifest.check_layout(content)
    for name in content["files"]:
        if not (folder / name).exists():
            raise FileNotFoundError(
                f"rank 0 cannot see {folder / name}: use a folder that all ranks share"
            )
    manifest.commit(folder, content)
    _remove_unlisted_files(folder)


def _remove_unlisted_files(folder: Path) -> None:
    if (listed := _listed_files(folder)) is None:
        return
    for path in list(folder.iterdir()):
        if manifest.DATA_FILE.fullmatch(path.name) and path.name not in listed:
            path.unlink(missing_ok=True)


def _listed_files(folder: Path) -> set[str] | None:
    """Returns None if the manifest cannot tell: its files may then still be of use to someone."""
    try:
        return set(manifest.read(folder)["files"])
    except FileNotFoundError:
        return set()
    except (OSError, ValueError):
        return None
