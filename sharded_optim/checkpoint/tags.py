"""DeepSpeed's convention: a folder for each tag, beside a file that names the latest."""

from __future__ import annotations

import os
from pathlib import Path

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.atomic import replacing
from sharded_optim.checkpoint.deepspeed.folder import is_deepspeeds
from sharded_optim.sharding.communicator import Communicator

LATEST = "latest"


def is_checkpoint(path: Path) -> bool:
    """Whether it is one of ours or DeepSpeed's, or a folder of tags that names its latest."""
    return (path / manifest.NAME).exists() or latest_in(path) is not None or is_deepspeeds(path)


def latest_in(root: Path) -> str | None:
    """ds_to_universal.py writes a file of its own, which later saves leave behind."""
    for name in (LATEST, f"{LATEST}_universal"):
        if (root / name).is_file():
            return (root / name).read_text(encoding="utf-8").strip()
    return None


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
