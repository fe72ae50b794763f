"""Our planner and storage for torch.distributed.checkpoint: raw bytes and JSON, and no pickle."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import secrets
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from sharded_optim.checkpoint import manifest
from sharded_optim.devices import bytes_of
from sharded_optim.layout.regions import Region
from sharded_optim.sharding.communicator import Communicator

# So much is written before the disk is told to start on it, while more is still being written.
_FLUSH_EVERY = 32 << 20


@dataclass
class Share:
    """What one rank writes. `shapes` and `description` are the same on all ranks."""

    description: manifest.Manifest
    shapes: dict[str, tuple[torch.Size, torch.dtype]] = field(default_factory=dict)
    regions: list[tuple[str, Region]] = field(default_factory=list)
    objects: dict[str, bytes] = field(default_factory=dict)


def write(folder: Path, share: Share, comm: Communicator) -> None:
    """Collective. Whatever fails on one rank is raised on all."""
    storage = _Storage(folder, share)
    group = comm.host if comm.world > 1 else None
    try:
        with storage.held:
            dcp.save(
                {},
                storage_writer=storage,
                planner=_Planner(share),
                process_group=group,
                no_dist=group is None,
            )
    except dcp.CheckpointException as failure:
        storage.withdraw()
        raise next(iter(failure.failures.values()))[0] from None


class _Planner(dcp.SavePlanner):
    def __init__(self, share: Share) -> None:
        self._share = share
        self._data: dict[MetadataIndex, Tensor | io.BytesIO] = {}

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        """The share is known already."""

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, (offsets, values) in self._share.regions:
            chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), values.shape)
            data = TensorWriteData(
                chunk, TensorProperties(values.dtype), self._share.shapes[key][0]
            )
            items.append(
                dcp.WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data)
            )
            self._data[items[-1].index] = values
        for key, packed in self._share.objects.items():
            items.append(dcp.WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO))
            self._data[items[-1].index] = io.BytesIO(packed)
        return dcp.SavePlan(items)

    def create_global_plan(
        self, all_plans: list[dcp.SavePlan]
    ) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        tensors = {
            key: dcp.TensorStorageMetadata(TensorProperties(dtype), shape, [])
            for key, (shape, dtype) in self._share.shapes.items()
        }
        for item in (item for plan in all_plans for item in plan.items):
            if item.tensor_data is not None:
                tensors[item.index.fqn].chunks.append(item.tensor_data.chunk)
        return all_plans, dcp.Metadata(dict(tensors))

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor | io.BytesIO:
        return self._data[write_item.index]


class _Storage(dcp.StorageWriter):
    """Each save has file names of its own, so it never touches those of the last."""

    def __init__(self, folder: Path, share: Share) -> None:
        self.held = contextlib.ExitStack()
        self._folder, self._share = folder, share
        self._own_file: Path | None = None

    def reset(self, checkpoint_id: Any = None) -> None:
        """The folder is known already."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not is_coordinator:
            return
        created = [path for path in (self._folder, *self._folder.parents) if not path.exists()]
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in created:
            manifest.sync_folder(path.parent)
        self.held.enter_context(_locked(self._folder))
        manifest.require_replaceable(self._folder, self._share.description)
        self._remove_unlisted_files()  # Those of a crash may take the room that we need.

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        token = secrets.token_hex(6)
        return [replace(plan, storage_data=f"{token}-{n}.data") for n, plan in enumerate(plans)]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        path = self._own_file = self._folder / plan.storage_data
        results, checksum, flushed = [], 0, 0
        try:
            with path.open("xb") as file, ThreadPoolExecutor(1) as flusher:
                flushes: list[Future[None]] = []
                for item in plan.items:
                    data, at = planner.resolve_data(item), file.tell()
                    if isinstance(data, Tensor):
                        data = data.resolve_conj().contiguous().cpu()
                    raw = bytes_of(data) if isinstance(data, Tensor) else data.getbuffer()
                    checksum = zlib.crc32(raw, checksum)
                    file.write(raw)
                    results.append(WriteResult(item.index, len(raw), (path.name, at, checksum)))
                    if at - flushed > _FLUSH_EVERY and (not flushes or flushes[-1].done()):
                        with contextlib.suppress(RuntimeError):  # No new threads at exit.
                            flushes.append(flusher.submit(os.fsync, file.fileno()))
                        flushed = at
                file.flush()
                os.fsync(file.fileno())
                for flush in flushes:
                    flush.result()  # The system reports a failed write only once.
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result(results)
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        files, places, objects = {}, {}, {}
        for result in (result for of_rank in results for result in of_rank):
            name, at, checksum = result.storage_data
            files[name] = {"bytes": at + result.size_in_bytes, "crc32": checksum}
            places[result.index] = name, at
            if result.index.offset is None:
                objects[result.index.fqn] = name, at, result.size_in_bytes
        tensors = {
            key: {
                "dtype": manifest.dtype_name(tensor.properties.dtype),
                "shape": tensor.size,
                "chunks": [
                    (c.offsets, c.sizes, *places[MetadataIndex(key, c.offsets)])
                    for c in tensor.chunks
                ],
            }
            for key, tensor in metadata.state_dict_metadata.items()
            if isinstance(tensor, dcp.TensorStorageMetadata)
        }
        content = self._share.description | {"files": files, "objects": objects, "tensors": tensors}
        manifest.check_layout(content)
        for name in files:
            if not (self._folder / name).exists():
                raise FileNotFoundError(
                    f"rank 0 cannot see {self._folder / name}: use a folder that all ranks share"
                )
        manifest.commit(self._folder, content)
        self._remove_unlisted_files()

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False  # Or torch would pick this storage for a bare path.

    def withdraw(self) -> None:
        """After a failure. It may have come after the commit, so the manifest has the last word."""
        listed = self._listed_files()
        if self._own_file is not None and listed is not None and self._own_file.name not in listed:
            self._own_file.unlink(missing_ok=True)

    def _remove_unlisted_files(self) -> None:
        if (listed := self._listed_files()) is None:
            return
        for path in list(self._folder.iterdir()):
            if manifest.DATA_FILE.fullmatch(path.name) and path.name not in listed:
                path.unlink(missing_ok=True)

    def _listed_files(self) -> set[str] | None:
        """None if the manifest cannot tell: its files may then still be of use to someone."""
        try:
            return set(manifest.read(self._folder)["files"])
        except FileNotFoundError:
            return set()
        except (OSError, ValueError):
            return None


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two jobs that save at once would remove each other's files."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no such locks.
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # A worker forked meanwhile shares the lock.
            fcntl.flock(handle, fcntl.LOCK_UN)
        os.close(handle)
