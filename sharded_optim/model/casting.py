"""Gives a model the type that a config asks for."""

from __future__ import annotations

import re
from itertools import chain

import torch
from torch import Tensor, nn

from sharded_optim._torch.layers import NormBase
from sharded_optim.config import Config
from sharded_optim.config.fields import DTYPES, as_pattern
from sharded_optim.options import FLOAT_DTYPES


def cast(model: nn.Module, config: Config, offloads: bool) -> set[Tensor]:
    """Returns the tensors that are kept in fp32 by name. `offloads` is about the weights."""
    if config.dtype is None:
        return set()
    dtypes: dict[Tensor, torch.dtype] = dict.fromkeys(model.parameters(), config.dtype)
    # Buffers such as rotary frequencies need their width, but running statistics must have the
    # type of their layer's weight.
    asked = DTYPES.get(config.values.data_types.buffer_dtype or "")
    for module in model.modules():
        if dtype := asked or (config.dtype if isinstance(module, NormBase) else None):
            dtypes |= dict.fromkeys(module.buffers(recurse=False), dtype)

    wide = _listed(model, config)
    names = [name for name, param in model.named_parameters() if param in wide]
    if names and offloads:
        raise ValueError(
            f"{names[0]!r} is listed to stay in fp32, which offload_param cannot do: leave that "
            "out, or set data_types.keep_in_fp32_modules to [] to cast every weight"
        )
    for tensor, dtype in (dtypes | dict.fromkeys(wide, torch.float32)).items():
        if tensor.dtype in FLOAT_DTYPES and tensor.dtype != dtype:
            tensor.grad, tensor.data = None, tensor.data.to(dtype)
    return wide


def _listed(model: nn.Module, config: Config) -> set[Tensor]:
    """By the config, or else by Transformers' models, whose second list is for fp16 alone."""
    given = config.values.data_types.keep_in_fp32_modules
    if isinstance(given, list):
        lists = [(model, given)]
    else:
        attributes = ["_keep_in_fp32_modules_strict"]
        attributes += ["_keep_in_fp32_modules"] if config.dtype == torch.float16 else []
        lists = [(m, getattr(m, name, None) or []) for m in model.modules() for name in attributes]
    return {
        tensor
        for module, entries in lists
        if entries
        for name, tensor in chain(module.named_parameters(), module.named_buffers())
        if tensor.dtype in FLOAT_DTYPES and any(re.search(as_pattern(e), name) for e in entries)
    }
