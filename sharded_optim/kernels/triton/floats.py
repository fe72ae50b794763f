"""formats/floats.py and formats/noise.py for a tile of [blocks, 256] values.

bf16 is converted with integer operations. That needs no particular GPU, and makes the interpreter,
whose own casts round differently, run the same code.
"""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.formats import floats
from sharded_optim.kernels.triton import approximate, packing
from sharded_optim.kernels.work import DTYPE_NUMBERS

FP32, BF16, FP16, FP64 = (tl.constexpr(number) for number in DTYPE_NUMBERS.values())
SMALLEST_SCALE = tl.constexpr(floats.SMALLEST_SCALE)
LARGEST_SCALE = tl.constexpr(floats.LARGEST_SCALE)


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def safe_bits(x: tl.tensor) -> tl.tensor:
    return tl.where(x != x, 0x7FC00000, bits_of(x))


@triton.jit
def _fold(x: tl.tensor) -> tl.tensor:
    return x ^ (x >> 16)


@triton.jit
def _finish_mix(x: tl.tensor) -> tl.tensor:
    x *= tl.full((), 0x7FEB352D, tl.uint32)
    return _fold((x ^ (x >> 15)) * tl.full((), 0x846CA68B, tl.uint32))


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    return _finish_mix(_fold(x.to(tl.uint32)))


@triton.jit
def draw_noise(stream: tl.tensor, high: tl.tensor, low: tl.tensor) -> tl.tuple:
    """Hashes the two halves of each element's number."""
    golden = tl.full((), 0x9E3779B9, tl.uint32)
    # The first step of `mix` is linear, so the key's share of it is done once for a full tile.
    key = stream + high.to(tl.uint32) * golden
    bits = _finish_mix(_fold(low.to(tl.uint32)) ^ _fold(key))
    third = (bits * golden) >> 16
    return (bits & 0xFFFF).to(tl.int32), (bits >> 16).to(tl.int32), third.to(tl.int32)


@triton.jit
def locate(
    column: tl.tensor, tile: tl.tuple, dtype: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """`column` points into the work table. `tile`: (begin, offsets, mask, count)."""
    pointer = tl.load(column).to(tl.pointer_type(dtype)) + tile[0]
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer + tile[1]


@triton.jit
def read(
    column: tl.tensor, tile: tl.tuple, dtype: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    return tl.load(locate(column, tile, dtype, ALIGNED), mask=tile[2], other=0)


@triton.jit
def write(column: tl.tensor, tile: tl.tuple, values: tl.tensor, ALIGNED: tl.constexpr) -> None:
    tl.store(locate(column, tile, values.dtype, ALIGNED), values, mask=tile[2])


@triton.jit
def locate_scales(column: tl.tensor, tile: tl.tuple) -> tl.tuple:
    """The scales' address follows that of their codes."""
    blocks = tl.arange(0, tile[1].shape[0])[:, None]
    pointer = tl.load(column + 1).to(tl.pointer_type(tl.float32)) + tile[0] // 256
    return pointer + blocks, blocks * 256 < tile[3]


@triton.jit
def read_scales(column: tl.tensor, tile: tl.tuple) -> tl.tensor:
    pointers, mask = locate_scales(column, tile)
    return tl.load(pointers, mask=mask, other=0)


@triton.jit
def read_float(
    column: tl.tensor,
    tile: tl.tuple,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    SM: tl.constexpr = 0,
) -> tl.tensor:
    """Loads values as fp32, or as fp64 if they are that."""
    if DTYPE == BF16:
        values = float_of(packing.as_high_half(read(column, tile, tl.int16, ALIGNED), SM))
    elif DTYPE == FP16:
        values = read(column, tile, tl.float16, ALIGNED).to(tl.float32)
    elif DTYPE == FP32:
        values = read(column, tile, tl.float32, ALIGNED)
    else:
        values = read(column, tile, tl.float64, ALIGNED)
    return values


@triton.jit
def bf16_codes(x: tl.tensor, noise: tl.tensor, STOCHASTIC: tl.constexpr) -> tl.tensor:
    bits = safe_bits(x)
    if not STOCHASTIC:
        noise = 0x7FFF + ((bits >> 16) & 1)
    return ((bits + noise) >> 16).to(tl.int16)


@triton.jit
def round_to_integer(magnitude: tl.tensor, noise: tl.tensor) -> tl.tensor:
    return ((magnitude * 65536.0).to(tl.int32) + noise) >> 16


@triton.jit
def minifloat_codes(
    magnitude: tl.tensor,
    noise: tl.tensor,
    MANTISSA: tl.constexpr,
    MIN_EXPONENT: tl.constexpr,
    STOCHASTIC: tl.constexpr,
) -> tl.tensor:
    exponent = tl.maximum(bits_of(magnitude) >> 23, MIN_EXPONENT + 127)
    in_ulps = magnitude * float_of((254 + MANTISSA - exponent) << 23)
    # Adding 2^23 leaves the nearest even integer in the mantissa.
    rounded = (
        round_to_integer(in_ulps, noise) if STOCHASTIC else bits_of(in_ulps + 8388608.0) & 0x7FFFFF
    )
    return ((exponent - (MIN_EXPONENT + 127)) << MANTISSA) + rounded


@triton.jit
def unsigned_maxima(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """No `x` is negative. They are compared as integers, so that any NaN reaches the scale."""
    maxima = float_of(tl.max(x.to(tl.uint32, bitcast=True), axis=1, keep_dims=True))
    return tl.where(maxima > LIMIT, LIMIT, maxima)


@triton.jit
def block_maxima(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return unsigned_maxima(float_of(bits_of(x) & 0x7FFFFFFF), LIMIT)


@triton.jit
def write_scales(
    column: tl.tensor, tile: tl.tuple, scales: tl.tensor, maxima: tl.tensor
) -> tl.tensor:
    """Returns the scales to divide by, of which none is zero."""
    usable = tl.where(scales < SMALLEST_SCALE, SMALLEST_SCALE, scales)
    pointers, mask = locate_scales(column, tile)
    tl.store(pointers, tl.where(maxima > 0, usable, maxima), mask=mask)
    return usable


@triton.jit
def scale_down(
    x: tl.tensor, scales: tl.tensor, LIMIT: tl.constexpr, APPROXIMATE: tl.constexpr
) -> tl.tensor:
    """Returns the magnitudes of `x` in units of their scales. NaN becomes `LIMIT`."""
    if APPROXIMATE:
        inverse = approximate.inverse_scale(scales)
    else:
        inverse = tl.div_rn(tl.full(scales.shape, 1.0, tl.float32), scales)
    magnitude = tl.abs(x) * inverse
    return tl.where(magnitude < LIMIT, magnitude, LIMIT)
