"""Tile codecs for int8 moments. With an `SM` other than 0, encoding approximates."""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.kernels.triton import approximate, packing
from sharded_optim.kernels.triton.floats import (
    LARGEST_SCALE,
    bits_of,
    block_maxima,
    float_of,
    read,
    read_scales,
    scale_down,
    unsigned_maxima,
    write,
    write_scales,
)

SECOND_BIAS = tl.constexpr(1777)
# An approximate root can exceed 1, and the code 128 would have the wrong sign.
SAFE_TOP_LEVEL = tl.constexpr(127 - 2.0**-15)


@triton.jit
def decode_first(column: tl.tensor, tile: tl.tuple, ALIGNED: tl.constexpr) -> tl.tensor:
    levels = read(column, tile, tl.int8, ALIGNED).to(tl.float32)
    return levels * tl.abs(levels) * (read_scales(column, tile) * (1 / 127**2))


@triton.jit
def decode_second(column: tl.tensor, tile: tl.tuple, ALIGNED: tl.constexpr) -> tl.tensor:
    codes = read(column, tile, tl.uint8, ALIGNED).to(tl.int32)
    return float_of((codes + SECOND_BIAS) << 19) * read_scales(column, tile)


@triton.jit
def _shares(
    column: tl.tensor, tile: tl.tuple, x: tl.tensor, maxima: tl.tensor, SM: tl.constexpr
) -> tl.tensor:
    """Store the blocks' maxima as their scales, and return the magnitudes of `x` over them."""
    scales = write_scales(column, tile, maxima, maxima)
    if SM:
        shares = approximate.saturated_product(tl.abs(x), approximate.inverse_scale(scales))
    else:
        shares = scale_down(x, scales, 1.0, False)
    return shares


@triton.jit
def encode_first(
    column: tl.tensor,
    tile: tl.tuple,
    x: tl.tensor,
    noise: tl.tensor,
    SM: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    shares = _shares(column, tile, x, block_maxima(x, LARGEST_SCALE), SM)
    if SM:
        # A subnormal share has the code 0 anyway. Adding 128 leaves 16 bits behind the point.
        levels = bits_of(tl.fma(approximate.flushing_root(shares), SAFE_TOP_LEVEL, 128.0))
    else:
        levels = (tl.sqrt_rn(shares) * (127.0 * 65536.0)).to(tl.int32)
    # The code is the third byte. Negating it in place saves a shift.
    levels += noise
    write(column, tile, packing.byte_of(tl.where(x < 0, 0xFFFF - levels, levels), 2, SM), ALIGNED)


@triton.jit
def encode_second(
    column: tl.tensor,
    tile: tl.tuple,
    x: tl.tensor,
    noise: tl.tensor,
    SM: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    shares = _shares(column, tile, x, unsigned_maxima(x, LARGEST_SCALE), SM)
    # As above, the code is the third byte and has 16 bits behind it.
    levels = tl.maximum(bits_of(shares) + (4 - (SECOND_BIAS << 19)), 0) >> 3
    write(column, tile, packing.byte_of(levels + noise, 2, SM), ALIGNED)
