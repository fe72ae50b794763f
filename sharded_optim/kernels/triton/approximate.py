"""Roots and quotients on NVIDIA's special function unit, for kernels with 8-bit moments.

A correctly rounded one costs a branch and a call. These are off by a few steps of fp32, which is
far below an 8-bit moment's own rounding. Each is a fixed instruction, so that an element gets the
same bits on every path through a kernel. For that, fused multiply-adds are written out too, and the
compiler's own fusion is off. Subnormal second moments, `eps=0`, infinities and NaN act as on a CPU.
"""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.formats.floats import LARGEST_SCALE

_SAFE_SCALE = tl.constexpr(LARGEST_SCALE * (1 - 2.0**-22))


@triton.jit
def _unary(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION + " $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def saturated_product(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Returns the product clamped to [0, 1], and 0 for NaN."""
    return tl.inline_asm_elementwise(
        "mul.rn.sat.f32 $0, $1, $2;", "=f,f,f", [x, y], tl.float32, True, 1
    )


@triton.jit
def root(x: tl.tensor) -> tl.tensor:
    return _unary("sqrt.approx.f32", x)


@triton.jit
def flushing_root(x: tl.tensor) -> tl.tensor:
    """This takes a subnormal for zero, which makes it one instruction and not four."""
    return _unary("sqrt.approx.ftz.f32", x)


@triton.jit
def inverse_scale(scale: tl.tensor) -> tl.tensor:
    """The largest scale is lowered a little, or an inverse one step too small would be flushed."""
    return _unary("rcp.approx.ftz.f32", tl.where(scale > _SAFE_SCALE, _SAFE_SCALE, scale))


@triton.jit
def add_quotient(
    addend: tl.tensor, numerator: tl.tensor, radicand: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    """Returns `addend + numerator / (sqrt(radicand) + eps)`, for any `eps` up to 2^100.

    The fast reciprocal takes a subnormal for zero. Times 2^24, not even the smallest `eps` is one.
    """
    denominator = tl.fma(root(radicand), 2.0**24, eps * 2.0**24)
    return tl.fma(numerator * _unary("rcp.approx.ftz.f32", denominator), 2.0**24, addend)
