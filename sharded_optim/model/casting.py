"""Gives a model the type that it is to train in."""

from __future__ import annotations

import re
from itertools import chain

import torch
from torch import Tensor, nn

from sharded_optim._torch.layers import NormBase
from sharded_optim.model.placement import Placement
from sharded_optim.options import FLOAT_DTYPES


def cast(model: nn.Module, placement: Placement) -> set[Tensor]:
    """Casts the model in place, and returns the tensors that are kept in fp32 by name."""
    if placement.dtype is None:
        return set()
    dtypes: dict[Tensor, torch.dtype] = dict.fromkeys(model.parameters(), placement.dtype)
    # Buffers such as rotary frequencies need their width, but running statistics must have the
    # type of their layer's weight.
    for module in model.modules():
        if dtype := placement.buffer_dtype or (isinstance(module, NormBase) and placement.dtype):
            dtypes |= dict.fromkeys(module.buffers(recurse=False), dtype)

    wide = _listed(model, placement)
    names = [name for name, param in model.named_parameters() if param in wide]
    if names and placement.offloads_weights:
        raise ValueError(
            f"{names[0]!r} is listed to stay in fp32, which offload_param cannot do: leave that "
            "out, or set data_types.keep_in_fp32_modules to [] to cast every weight"
        )
    for tensor, dtype in (dtypes | dict.fromkeys(wide, torch.float32)).items():
        if tensor.dtype in FLOAT_DTYPES and tensor.dtype != dtype:
            tensor.grad, tensor.data = None, tensor.data.to(dtype)
    return wide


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
