"""Makes `save_pretrained` of Transformers and PEFT write whole weights at stage 3."""

from __future__ import annotations

import logging
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sharded_optim._torch import fsdp_patches as fsdp
from sharded_optim.model import whole_weights

_PATIENCE = timedelta(seconds=30)
_log = logging.getLogger("sharded_optim")
_saves = count()


def save_whole_weights(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Makes `save_pretrained` gather first, also on inner models: merging an adapter returns
    one."""
    module: Any
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = partial(_save, module, module.save_pretrained, dtype)


def _save(
    model: nn.Module, save: Callable[..., Any], dtype: torch.dtype | None, *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("state_dict") is not None or not whole_weights.is_split(model):
        return save(*args, **kwargs)
    fsdp.store_barrier(f"sharded_optim/save_pretrained/{next(_saves)}", _PATIENCE, _report_delay)
    is_writer = dist.get_rank() == 0
    base = whole_weights.frozen_base(model)
    weights = whole_weights.gather(model, is_writer, dtype=dtype, without=base)
    try:
        return save(*args, **kwargs | {"state_dict": weights}) if is_writer else None
    finally:
        dist.barrier()  # Any rank may go on to read the files.


def _report_delay() -> None:
    _log.warning(
        "save_pretrained is waiting for the other ranks: at stage 3 it gathers the weights, so "
        "call it on every rank"
    )
