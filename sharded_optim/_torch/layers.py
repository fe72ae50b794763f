"""Narrow matrix products, and the base of normalisation layers."""

from __future__ import annotations

from functools import cache

import torch
from torch.nn.modules import batchnorm

int_mm, scaled_mm = torch._int_mm, torch._scaled_mm
NormBase = batchnorm._NormBase


@cache
def cpu_has_int8_dot_product() -> bool:
    """Without VNNI, `int_mm` is a plain loop, and far slower than an fp32 product."""
    return bool(torch.cpu._is_vnni_supported())
