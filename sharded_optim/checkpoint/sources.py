"""Opens a checkpoint of any format that can be read: ours, or one of DeepSpeed's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sharded_optim.checkpoint import manifest, source as reader
from sharded_optim.checkpoint.deepspeed.folder import is_deepspeeds
from sharded_optim.checkpoint.deepspeed.source import DeepSpeedReader
from sharded_optim.checkpoint.tags import latest_in
from sharded_optim.sharding.communicator import Communicator


def is_checkpoint(path: Path) -> bool:
    return (path / manifest.NAME).exists() or latest_in(path) is not None or is_deepspeeds(path)


@contextmanager
def opened(path: Path, comm: Communicator) -> Iterator[reader.Reader]:
    """Collective. A folder of tags stands for its latest."""
    with comm.failing_together(OSError, ValueError):
        tag = None if (path / manifest.NAME).exists() else latest_in(path)
        folder = path if tag is None else path / tag
        is_ours = (folder / manifest.NAME).exists() or not is_deepspeeds(folder)
        theirs = None if is_ours else _read_deepspeeds(folder)
    fingerprint = theirs and theirs.manifest["sha256"]
    comm.require_equal({"the checkpoint": fingerprint}, "Load the same one on each")
    if theirs is not None:
        yield theirs
    else:
        with reader.opened(folder, comm) as ours:
            yield ours


def _read_deepspeeds(folder: Path) -> DeepSpeedReader:
    try:
        return DeepSpeedReader(folder)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{folder} is not laid out as the checkpoints of DeepSpeed 0.20 are: {error!r}"
        ) from error
