"""Tile codecs for the moments: formats/moments.py."""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.formats.moments import COARSENESS, MomentKind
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
    round_to_integer,
    scale_down,
    write,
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
INT8_SECOND_BIAS = tl.constexpr(1777)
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
    magnitude = scale_down(column, tile, x, scales, maxima, 32768.0)
    codes = tl.maximum(minifloat_codes(magnitude, noise, 10, -14, STOCHASTIC), LOWEST_CODE)
    halves = (codes | ((bits_of(x) >> 31) << 15)).to(tl.int16).to(tl.float16, bitcast=True)
    write(column, tile, halves, ALIGNED)
    return halves.to(tl.float32) * tl.where(maxima > 0, tl.maximum(scales, 2.0**-126), maxima)


@triton.jit
def _decode_fp8(column: tl.tensor, tile: tl.tuple, ALIGNED: tl.constexpr) -> tl.tensor:
    codes = read(column, tile, tl.uint8, ALIGNED).to(tl.int32)
    unsigned = codes & 0x7F
    subnormal = bits_of(unsigned.to(tl.float32) * 2.0**-9)
    bits = tl.where(unsigned < 8, subnormal, (unsigned << 20) + (120 << 23))
    return float_of(bits | ((codes >> 7) << 31)) * read_scales(column, tile)


@triton.jit
def decode_moment(
    column: tl.tensor,
    tile: tl.tuple,
    KIND: tl.constexpr,
    WIDE_AS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    if KIND == WIDE:
        values = read(column, tile, WIDE_AS, ALIGNED)
    elif KIND <= BF16_SECOND:
        values = read_float(column, tile, BF16, ALIGNED)
    elif KIND <= FP16_SECOND:
        values = decode_fp16(column, tile, ALIGNED)
    elif KIND == FP8_FIRST:
        values = _decode_fp8(column, tile, ALIGNED)
    elif KIND == FP8_SECOND:
        roots = _decode_fp8(column, tile, ALIGNED)
        values = roots * roots
    elif KIND == INT8_FIRST:
        levels = read(column, tile, tl.int8, ALIGNED).to(tl.float32)
        values = levels * tl.abs(levels) * (read_scales(column, tile) * (1 / 127**2))
    else:
        codes = read(column, tile, tl.uint8, ALIGNED).to(tl.int32)
        values = float_of((codes + INT8_SECOND_BIAS) << 19) * read_scales(column, tile)
    return values


@triton.jit
def encode_moment(
    column: tl.tensor,
    tile: tl.tuple,
    x: tl.tensor,
    noise: tl.tensor,
    KIND: tl.constexpr,
    STOCHASTIC: tl.constexpr,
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
    elif KIND <= FP8_SECOND:
        if KIND == FP8_SECOND:
            x = tl.sqrt_rn(x)
        maxima = block_maxima(x, 2.0**63 if KIND == FP8_SECOND else LARGEST_SCALE)
        magnitude = scale_down(column, tile, x, maxima * (1 / 448), maxima, 448.0)
        codes = minifloat_codes(magnitude, noise, 3, -6, STOCHASTIC)
        codes = tl.maximum(codes, 8 if KIND == FP8_SECOND else 0)
        write(column, tile, (codes | ((bits_of(x) >> 24) & 0x80)).to(tl.uint8), ALIGNED)
    else:
        maxima = block_maxima(x, LARGEST_SCALE)
        magnitude = scale_down(column, tile, x, maxima, maxima, 1.0)
        if KIND == INT8_FIRST:
            codes = round_to_integer(tl.sqrt_rn(magnitude) * 127.0, noise)
            write(column, tile, tl.where(x < 0, -codes, codes).to(tl.int8), ALIGNED)
        else:
            codes = ((bits_of(magnitude) + (noise << 3) + 4) >> 19) - INT8_SECOND_BIAS
            write(column, tile, tl.maximum(codes, 0).to(tl.uint8), ALIGNED)
