"""Finds the files of different saves in one tag's folder.

DeepSpeed overwrites a tag file by file, the model's first, and marks none with the save that wrote
it. So an interrupted save leaves a mixture, which only the files' contents can give away.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from sharded_optim.checkpoint.deepspeed.folder import MASTER, Folder
from sharded_optim.checkpoint.deepspeed.unpickling import TensorOnDisk

_SAMPLE = 1024  # So many elements of each piece of a master are compared with its weight.
# Files that are copied one by one get their times in any order.
_SECONDS_OF_A_COPY = 60


def disagreeing_master(folder: Folder) -> tuple[str, Path] | None:
    """Returns a parameter whose saved weight is not its master, and the file with that master."""
    weights = folder.model.get("module") or {}
    for name, trained in folder.optimizer.trained.items():
        master, weight = trained.tensors[MASTER], weights.get(name)
        if not isinstance(weight, TensorOnDisk):
            continue
        if (weight.shape, weight.strides) != (master.shape, master.strides):
            continue
        for on_disk, start, stop, shift in master.stretches():
            if (count := min(stop - start, _SAMPLE)) <= 0:
                continue
            shown, kept = _read(weight, start, count), _read(on_disk, shift + start, count)
            limits = torch.finfo(shown.dtype)
            pair = kept.to(shown.dtype).double(), shown.double()
            if not torch.allclose(*pair, limits.eps, limits.eps * limits.tiny, equal_nan=True):
                return name, on_disk.storage.path
    return None


def require_one_stage_3_save(folder: Folder) -> None:
    """These model files hold no weights to compare, so counts and the files' times must tell."""
    taken = folder.model["global_steps"] - folder.model.get("skipped_steps", 0)
    # The counts differ in a sound save too, if the run once resumed without its optimizer.
    counts = {
        trained.step or folder.optimizer.groups[trained.group].get("step")
        for trained in folder.optimizer.trained.values()
    } - {None}
    models = [name for name in folder.archives if name.endswith("_model_states.pt")]
    for name in models:
        if (steps := folder.archives[name].content["global_steps"]) != folder.model["global_steps"]:
            raise ValueError(
                f"{folder.path / name} is of step {steps}, and {models[0]} of step "
                f"{folder.model['global_steps']}: a later save to the same tag was interrupted"
            )
    if taken in counts:
        return
    began = min((folder.path / name).stat().st_mtime for name in models)
    for name in sorted(folder.archives.keys() - models):
        if (folder.path / name).stat().st_mtime < began - (0 if counts else _SECONDS_OF_A_COPY):
            raise ValueError(
                f"{folder.path / name} is older than the model's files, and does not count their "
                f"{taken} steps: a later save to the same tag was interrupted. If only a copy has "
                "changed their times, touch the *_optim_states.pt files"
            )


def _read(on_disk: TensorOnDisk, start: int, count: int) -> Tensor:
    shape = torch.Size([count])
    return replace(on_disk, offset=on_disk.offset + start, shape=shape, strides=(1,)).read()
