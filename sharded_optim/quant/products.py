"""Products of two matrices of codes: torch's own where it has one, and else an equivalent."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from sharded_optim import _torch_internals as internals

# So many products of two int8 values sum exactly in fp32.
_EXACT_TERMS = 1024


def scaled_product(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """`left @ right.T` times the scales, of which `right` has one, or one for each row."""
    if left.dtype == torch.int8:
        sums = _integer_product(left, right)
    elif _has_fp8_product(left, right):
        return _fp8_product(left, right, left_scale, right_scales, dtype)
    else:
        sums = left.float() @ right.float().T
    return torch.mul(sums, left_scale * right_scales, out=sums.new_empty(sums.shape, dtype=dtype))


def _integer_product(left: Tensor, right: Tensor) -> Tensor:
    (rows, depth), columns = left.shape, len(right)
    left, right = left.contiguous(), right.contiguous()  # cuBLAS has kernels for no other order.
    if left.numel() and right.numel():
        if left.is_cuda and depth % 8 == columns % 8 == 0:
            # cuBLAS has no kernel for some small or odd numbers of rows.
            padded = pad(left, (0, 0, 0, -rows % 32)) if rows % 32 else left
            return internals.int_mm(padded, right.T)[:rows]
        if left.is_cpu and internals.cpu_has_int8_dot_product():
            return internals.int_mm(left, right.T)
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


def _fp8_product(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    # Copies, since cuBLAS wants its scales on addresses that a slice may not have.
    first, second = (scale.reshape(()).clone() for scale in (left_scale, right_scale))
    return internals.scaled_mm(
        left.contiguous(), right.contiguous().T, first, second, out_dtype=dtype
    )
