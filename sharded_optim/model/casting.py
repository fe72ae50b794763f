"""Gives a model the type that it is to train in."""

from __future__ import annotations

import re
from itertools import chain

import torch
from torch import Tensor, nn

from sharded_optim._torch.layers import NormBase
from sharded_optim.model.placement import Placement
from sharded_optim.options import FLOAT_DTYPES
from sharded_optim.weights import DividedWeight
from sharded_optim.weights.dividing import cast_divided


def cast(model: nn.Module, placement: Placement) -> None:
    """Casts the model in place. Collective if it is divided."""
    if placement.dtype is None:
        return
    dtypes: dict[Tensor, torch.dtype] = dict.fromkeys(model.parameters(), placement.dtype)
    # Buffers such as rotary frequencies need their width, but running statistics must have the
    # type of their layer's weight.
    for module in model.modules():
        if dtype := placement.buffer_dtype or (isinstance(module, NormBase) and placement.dtype):
            dtypes |= dict.fromkeys(module.buffers(recurse=False), dtype)

    dtypes |= dict.fromkeys(_listed(model, placement), torch.float32)
    due = {t: dtype for t, dtype in dtypes.items() if t.dtype in FLOAT_DTYPES and t.dtype != dtype}
    divided = {t: dtype for t, dtype in due.items() if isinstance(t, DividedWeight) and t.shard}
    for tensor, dtype in due.items():
        tensor.grad = None
        if tensor not in divided:
            tensor.data = tensor.data.to(dtype)
    cast_divided(divided)


def as_pattern(entry: str) -> str:
    """Transformers' lists of names are regular expressions, in which "*" is any text."""
    return entry.replace("*", ".*")


def _listed(model: nn.Module, placement: Placement) -> set[Tensor]:
    """Returns what is listed for fp32. Of Transformers' two lists, the second is for fp16 alone."""
    if placement.keep_in_fp32 is not None:
        lists = [(model, placement.keep_in_fp32)]
    else:
        attributes = ["_keep_in_fp32_modules_strict"]
        if placement.dtype == torch.float16:
            attributes.append("_keep_in_fp32_modules")
        lists = [(m, getattr(m, name, None) or []) for m in model.modules() for name in attributes]
    return {
        tensor
        for module, entries in lists
        if entries
        for name, tensor in chain(module.named_parameters(), module.named_buffers())
        if tensor.dtype in FLOAT_DTYPES and any(re.search(as_pattern(e), name) for e in entries)
    }
