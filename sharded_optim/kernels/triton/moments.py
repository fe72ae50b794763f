"""Tile codecs for the moments: formats/moments.py."""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.formats.moments import COARSENESS, MomentKind
from sharded_optim.kernels.triton import fp8, int8
from sharded_optim.kernels.triton.floats import (
    BF16,
    FP16,
    LARGEST_SCALE,
    bf16_codes,
    bits_of,
    block_maxima,
    float_of,
    minifloat_codes,
    read,
    read_float,
    read_scales,
    scale_down,
    write,
    write_scales,
)

(
    WIDE,
    BF16_FIRST,
    BF16_SECOND,
    FP16_FIRST,
    FP16_SECOND,
    FP8_FIRST,
    FP8_SECOND,
    INT8_FIRST,
    INT8_SECOND,
) = (tl.constexpr(int(kind)) for kind in MomentKind)
LAST_UNSCALED = BF16_SECOND
FP8_COARSENESS = tl.constexpr(COARSENESS[MomentKind.FP8_FIRST])
INT8_COARSENESS = tl.constexpr(COARSENESS[MomentKind.INT8_FIRST])


@triton.jit
def coarseness(first: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    share: tl.constexpr = FP8_COARSENESS if KIND == FP8_FIRST else INT8_COARSENESS
    return block_maxima(first, LARGEST_SCALE) * share


@triton.jit
def decode_fp16(column: tl.tensor, tile: tl.tuple, ALIGNED: tl.constexpr) -> tl.tensor:
    return read_float(column, tile, FP16, ALIGNED) * read_scales(column, tile)


@triton.jit
def encode_fp16(
    column: tl.tensor,
    tile: tl.tuple,
    x: tl.tensor,
    noise: tl.tensor,
    LOWEST_CODE: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Returns the values as they will decode."""
    maxima = block_maxima(x, LARGEST_SCALE)
    scales = float_of(bits_of(maxima) & 0x7F800000) * 2.0**-14
    magnitude = scale_down(x, write_scales(column, tile, scales, maxima), 32768.0, False)
    codes = tl.maximum(minifloat_codes(magnitude, noise, 10, -14, STOCHASTIC), LOWEST_CODE)
    halves = (codes | ((bits_of(x) >> 31) << 15)).to(tl.int16).to(tl.float16, bitcast=True)
    write(column, tile, halves, ALIGNED)
    return halves.to(tl.float32) * tl.where(maxima > 0, tl.maximum(scales, 2.0**-126), maxima)


@triton.jit
def decode_moment(
    column: tl.tensor,
    tile: tl.tuple,
    KIND: tl.constexpr,
    WIDE_AS: tl.constexpr,
    SM: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    if KIND == WIDE:
        values = read(column, tile, WIDE_AS, ALIGNED)
    elif KIND <= BF16_SECOND:
        values = read_float(column, tile, BF16, ALIGNED)
    elif KIND <= FP16_SECOND:
        values = decode_fp16(column, tile, ALIGNED)
    elif KIND == FP8_FIRST:
        values = fp8.decode(column, tile, SM, ALIGNED)
    elif KIND == FP8_SECOND:
        roots = fp8.decode(column, tile, SM, ALIGNED)
        values = roots * roots
    elif KIND == INT8_FIRST:
        values = int8.decode_first(column, tile, ALIGNED)
    else:
        values = int8.decode_second(column, tile, ALIGNED)
    return values


@triton.jit
def encode_moment(
    column: tl.tensor,
    tile: tl.tuple,
    x: tl.tensor,
    noise: tl.tensor,
    KIND: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    SM: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    if KIND == WIDE:
        write(column, tile, x, ALIGNED)
    elif KIND <= BF16_SECOND:
        write(column, tile, bf16_codes(x, noise, STOCHASTIC and KIND == BF16_SECOND), ALIGNED)
    elif KIND == FP16_FIRST:
        encode_fp16(column, tile, x, noise, 0, False, ALIGNED)
    elif KIND == FP16_SECOND:
        encode_fp16(column, tile, x, noise, 1, STOCHASTIC, ALIGNED)
    elif KIND == FP8_FIRST:
        fp8.encode_first(column, tile, x, noise, STOCHASTIC, SM, ALIGNED)
    elif KIND == FP8_SECOND:
        fp8.encode_second(column, tile, x, noise, STOCHASTIC, SM, ALIGNED)
    elif KIND == INT8_FIRST:
        int8.encode_first(column, tile, x, noise, SM, ALIGNED)
    else:
        int8.encode_second(column, tile, x, noise, SM, ALIGNED)
