"""DeepSpeed's layout of checkpoints: a folder for each tag, and a file that names the latest."""

from __future__ import annotations

import os
from pathlib import Path

from sharded_optim.sharding.communicator import Communicator

_LATEST = "latest"


def folder_for(root: str | os.PathLike[str], tag: str, comm: Communicator) -> Path:
    comm.require_equal({"the checkpoint's tag": tag}, "Give the same one on each")
    if not os.fspath(root) or tag.strip() in ("", _LATEST):
        raise ValueError(f"a checkpoint needs a folder, and a tag other than {_LATEST!r}")
    return Path(root, tag)


def write_latest(root: Path, tag: str, comm: Communicator) -> None:
    """By a rename, so that a crash leaves the old name or the new."""
    with comm.failing_together(OSError):
        if comm.rank == 0:
            draft = root / f".{_LATEST}.new"
            with draft.open("w", encoding="utf-8") as file:
                file.write(tag)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(root / _LATEST)


def find(root: Path, tag: str | None, comm: Communicator) -> Path | None:
    """None if no tag is given and none is recorded."""
    with comm.failing_together(OSError, ValueError):
        if tag is None and (root / _LATEST).is_file():
            tag = (root / _LATEST).read_text(encoding="utf-8").strip()
        folder = None if tag is None else root / tag
        if folder and not any(folder.glob("*.data")) and any(folder.glob("*_states.pt")):
            raise ValueError(
                f"{folder} was written by DeepSpeed: resume it under "
                "sharded_optim.integrations.deepspeed, or convert its weights with zero_to_fp32.py"
            )
    comm.require_equal({"the checkpoint's tag": tag}, "Use a folder that all ranks share")
    return folder
