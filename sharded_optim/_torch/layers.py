"""Narrow matrix products, the base of normalisation layers, and what a module holds."""

from __future__ import annotations

from functools import cache

import torch
from torch import nn
from torch.nn.modules import batchnorm

int_mm, scaled_mm = torch._int_mm, torch._scaled_mm
NormBase = batchnorm._NormBase


@cache
def cpu_has_int8_dot_product() -> bool:
    """Without VNNI, `int_mm` is a plain loop, and far slower than an fp32 product."""
    return bool(torch.cpu._is_vnni_supported())


def is_persistent(module: nn.Module, name: str) -> bool:
    """Whether the module's own tensor of that name is in its state dict."""
    return name not in module._non_persistent_buffers_set


def hold_as_parameter(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """An optimizer may train a plain tensor, which `register_parameter` would refuse."""
    module._parameters[name] = tensor  # type: ignore[assignment]
