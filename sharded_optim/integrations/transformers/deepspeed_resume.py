"""Resumes a checkpoint that Transformers' `Trainer` wrote while it ran on DeepSpeed."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from sharded_optim.checkpoint.deepspeed.engine_state import ENGINE_STATE, load_schedule
from sharded_optim.checkpoint.deepspeed.folder import is_deepspeeds
from sharded_optim.checkpoint.tags import latest_in
from sharded_optim.run.loop import Loop


def wrote(folder: str | Path) -> bool:
    """Whether this is such a checkpoint. At stage 3 it may have no file of whole weights."""
    tags = Path(folder).glob("global_step*")
    return latest_in(Path(folder)) is not None and any(map(is_deepspeeds, tags))


def resume(folder: str | Path, loop: Loop, scheduler: Any) -> None:
    """Collective. It loads the weights too."""
    (model,), (optimizer,), scaler = loop.models, loop.optimizers, loop.scaler
    is_whole = not hasattr(model, "peft_config")  # Trainer leaves out the frozen base of adapters.
    extra = loop.load(Path(folder), strict=is_whole)
    state, own_file = extra[ENGINE_STATE], Path(folder, "scheduler.pt")
    if own_file.exists():  # Trainer saves the scheduler unless DeepSpeed's engine stepped it.
        state["scheduler"] = torch.load(own_file, "cpu", weights_only=True)
    if state["scheduler"] is None:
        raise FileNotFoundError(f"{own_file} is missing, so the schedule would start again")
    load_schedule(state, scheduler, optimizer)
    if scaler is not None and state["scaler"]:
        scaler.load_state_dict(scaler.state_dict() | state["scaler"])
