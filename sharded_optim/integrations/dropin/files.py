"""DeepSpeed's files: a folder for each tag, a file that names the latest, and whole weights."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from sharded_optim.checkpoint.atomic import replacing
from sharded_optim.checkpoint.tags import LATEST, latest_in
from sharded_optim.sharding.communicator import Communicator


def folder_for(root: str | os.PathLike[str], tag: str, comm: Communicator) -> Path:
    comm.require_equal({"the checkpoint's tag": tag}, "Give the same one on each")
    if not os.fspath(root) or tag.strip() in ("", LATEST):
        raise ValueError(f"a checkpoint needs a folder, and a tag other than {LATEST!r}")
    return Path(root, tag)


def write_latest(root: Path, tag: str, comm: Communicator) -> None:
    with comm.failing_together(OSError):
        if comm.rank == 0:
            with replacing(root / LATEST) as draft:
                draft.write_bytes(tag.encode())


def write_weights(path: Path, weights: dict[str, Any]) -> None:
    # torch would save the whole bucket that a weight lives in.
    copies = {
        id(value): value.clone()
        for value in weights.values()
        if isinstance(value, torch.Tensor) and value.untyped_storage().nbytes() > value.nbytes
    }
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save({name: copies.get(id(value), value) for name, value in weights.items()}, file)


def find(root: Path, tag: str | None, comm: Communicator) -> Path | None:
    """None if no tag is given and there is no checkpoint, as in a first run."""
    with comm.failing_together(OSError, ValueError):
        tag = latest_in(root) if tag is None else tag
        if tag is None:
            tag = _tag_without_latest(root)
    comm.require_equal({"the checkpoint's tag": tag}, "Use a folder that all ranks share")
    return None if tag is None else root / tag


def _tag_without_latest(root: Path) -> str | None:
    """Returns "." if `root` is a checkpoint. Raises if it holds some, as we cannot choose."""
    from sharded_optim.checkpoint.sources import is_checkpoint  # It is slow to import.

    if not root.is_dir():
        return None
    if is_checkpoint(root):
        return "."
    folders = (path for path in root.iterdir() if path.is_dir() and os.access(path, os.X_OK))
    if tags := sorted(folder.name for folder in folders if is_checkpoint(folder)):
        raise FileNotFoundError(
            f"{root} has no file {LATEST!r} to say which checkpoint to load: pass tag=, as one of "
            f"{', '.join(map(repr, tags))}"
        )
    return None
