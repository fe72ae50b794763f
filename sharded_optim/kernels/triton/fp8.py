"""Tile codecs for fp8 moments. With an `SM` other than 0, encoding approximates.

From sm_89 on, the hardware decodes fp8 and rounds it to nearest. It cannot round stochastically, so
that is done with integers everywhere.
"""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.kernels.triton import approximate
from sharded_optim.kernels.triton.floats import (
    LARGEST_SCALE,
    bits_of,
    block_maxima,
    float_of,
    minifloat_codes,
    read,
    read_scales,
    scale_down,
    unsigned_maxima,
    write,
    write_scales,
)

FIRST_SM_WITH_FP8 = tl.constexpr(89)
# An fp32 with a code's bits at the bottom of its exponent and the top of its mantissa is smaller
# than the code's value by this factor. That holds for subnormal codes too.
BIAS_FACTOR = tl.constexpr(2.0**120)
LOWEST_NORMAL_CODE = tl.constexpr(8)


@triton.jit
def decode(column: tl.tensor, tile: tl.tuple, SM: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    codes = read(column, tile, tl.int8, ALIGNED)
    if SM >= FIRST_SM_WITH_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        values = float_of((codes.to(tl.int32) << 20) & ~0x78000000) * BIAS_FACTOR
    return values * read_scales(column, tile)


@triton.jit
def _unsigned_codes(
    column: tl.tensor,
    tile: tl.tuple,
    x: tl.tensor,
    maxima: tl.tensor,
    noise: tl.tensor,
    STOCHASTIC: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """Store the blocks' scales, and return the codes of the magnitudes of `x`."""
    scales = write_scales(column, tile, maxima * (1 / 448), maxima)
    magnitude = scale_down(x, scales, 448.0, SM != 0)
    if STOCHASTIC and SM != 0:
        # The hardware only rounds to nearest. The product is off by at most 2^-21 of a code.
        codes = (bits_of(magnitude * (1 / BIAS_FACTOR)) + (noise << 4)) >> 20
    elif SM >= FIRST_SM_WITH_FP8:
        codes = magnitude.to(tl.float8e4nv).to(tl.uint8, bitcast=True).to(tl.int32)
    else:
        codes = minifloat_codes(magnitude, noise, 3, -6, STOCHASTIC)
    return codes


@triton.jit
def encode_first(
    column: tl.tensor,
    tile: tl.tuple,
    x: tl.tensor,
    noise: tl.tensor,
    STOCHASTIC: tl.constexpr,
    SM: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    codes = _unsigned_codes(column, tile, x, block_maxima(x, LARGEST_SCALE), noise, STOCHASTIC, SM)
    write(column, tile, (codes | ((bits_of(x) >> 24) & 0x80)).to(tl.uint8), ALIGNED)


@triton.jit
def encode_second(
    column: tl.tensor,
    tile: tl.tuple,
    x: tl.tensor,
    noise: tl.tensor,
    STOCHASTIC: tl.constexpr,
    SM: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    roots = approximate.root(x) if SM else tl.sqrt_rn(x)
    codes = _unsigned_codes(
        column, tile, roots, unsigned_maxima(roots, 2.0**63), noise, STOCHASTIC, SM
    )
    write(column, tile, tl.maximum(codes, LOWEST_NORMAL_CODE).to(tl.uint8), ALIGNED)
