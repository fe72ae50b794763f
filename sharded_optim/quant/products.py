"""Products of two matrices of codes: torch's own where it has one, and else an equivalent."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from sharded_optim._torch.layers import cpu_has_int8_dot_product, int_mm, scaled_mm

# So many products of two int8 values sum exactly in fp32.
_EXACT_TERMS = 1024


def scaled_product(
    left: Tensor, right: Tensor, left_scales: Tensor, right_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """`left @ right.T` times the scales: a column for `left`, and for `right` one or a vector."""
    if left.dtype == torch.int8:
        sums = _integer_product(left, right)
    elif _has_fp8_product(left, right):
        one = left.new_ones((), dtype=torch.float32)
        sums = scaled_mm(left.contiguous(), right.contiguous().T, one, one, out_dtype=torch.float32)
    else:
        sums = left.float() @ right.float().T
    # Activation checkpointing may have kept `sums`, so they must stay as they are.
    return (sums * left_scales).mul_(right_scales).to(dtype)


def _integer_product(left: Tensor, right: Tensor) -> Tensor:
    (rows, depth), columns = left.shape, len(right)
    left, right = left.contiguous(), right.contiguous()  # cuBLAS has kernels for no other order.
    if left.numel() and right.numel():
        if left.is_cuda and depth % 8 == columns % 8 == 0:
            # cuBLAS has no kernel for some small or odd numbers of rows.
            padded = pad(left, (0, 0, 0, -rows % 32)) if rows % 32 else left
            return int_mm(padded, right.T)[:rows]
        if left.is_cpu and cpu_has_int8_dot_product():
            return int_mm(left, right.T)
    sums = left.new_zeros(rows, columns, dtype=torch.int32)
    for ours, theirs in zip(*(m.split(_EXACT_TERMS, dim=1) for m in (left, right)), strict=True):
        sums += (ours.float() @ theirs.float().T).int()
    return sums


@cache
def _has_fp8_units(device: torch.device) -> bool:
    """AMD's fp8 units have other formats."""
    is_nvidias = device.type == "cuda" and torch.version.hip is None
    return is_nvidias and torch.cuda.get_device_capability(device) >= (8, 9)


def _has_fp8_product(left: Tensor, right: Tensor) -> bool:
    fits = left.numel() > 0 and right.numel() > 0 and all(n % 16 == 0 for n in right.shape)
    return fits and _has_fp8_units(left.device)
