"""Tile codecs for a weight and its master: formats/masters.py."""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.formats.masters import MasterKind
from sharded_optim.kernels.triton import packing
from sharded_optim.kernels.triton.floats import (
    BF16,
    FP16,
    bf16_codes,
    bits_of,
    float_of,
    minifloat_codes,
    read,
    read_float,
    safe_bits,
    write,
)
from sharded_optim.kernels.triton.moments import decode_fp16, encode_fp16

NO_MASTER, FP32_MASTER, FP16_MASTER, REMAINDER, REMAINDER8 = (
    tl.constexpr(int(kind)) for kind in MasterKind
)


@triton.jit
def decode_master(
    weight_column: tl.tensor,
    master_column: tl.tensor,
    tile: tl.tuple,
    WEIGHT: tl.constexpr,
    KIND: tl.constexpr,
    SM: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    p = read_float(weight_column, tile, WEIGHT, ALIGNED, SM)
    if KIND >= REMAINDER:
        if KIND == REMAINDER:
            low = read(master_column, tile, tl.int16, ALIGNED).to(tl.int32)
        else:
            low = read(master_column, tile, tl.int8, ALIGNED).to(tl.int32) << 8
        p = float_of(bits_of(p) + tl.where(p == 0, tl.maximum(low, 0), low))
    elif KIND != NO_MASTER:
        if KIND == FP32_MASTER:
            master = read(master_column, tile, tl.float32, ALIGNED)
        else:
            master = decode_fp16(master_column, tile, ALIGNED)
        if WEIGHT == BF16:
            agrees = float_of(bf16_codes(master, 0, False).to(tl.int32) << 16) == p
        else:
            agrees = master.to(tl.float16).to(tl.float32) == p
        p = tl.where(agrees, master, p)
    return p


@triton.jit
def _round_weight(
    p: tl.tensor, noise: tl.tensor, WEIGHT: tl.constexpr, STOCHASTIC: tl.constexpr
) -> tl.tensor:
    if WEIGHT == BF16:
        weight = bf16_codes(p, noise, STOCHASTIC)
    elif WEIGHT == FP16:
        weight = p.to(tl.float16)
        if STOCHASTIC:
            in_range = tl.abs(p) < 65504.0
            codes = minifloat_codes(tl.where(in_range, tl.abs(p), 0.0), noise, 10, -14, True)
            signed = (codes | ((bits_of(p) >> 31) << 15)).to(tl.int16)
            weight = tl.where(in_range, signed.to(tl.float16, bitcast=True), weight)
    else:
        weight = p
    return weight


@triton.jit
def encode_master(
    weight_column: tl.tensor,
    master_column: tl.tensor,
    tile: tl.tuple,
    p: tl.tensor,
    noise: tl.tensor,
    WEIGHT: tl.constexpr,
    KIND: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    SM: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    if KIND >= REMAINDER:
        bits = safe_bits(p)
        if KIND == REMAINDER:
            write(master_column, tile, bits.to(tl.int16), ALIGNED)
        else:
            bits += noise >> 8
            write(master_column, tile, packing.byte_of(bits, 1, SM), ALIGNED)
        weight = ((bits + 0x8000) >> 16).to(tl.int16)
    else:
        if KIND == FP32_MASTER:
            write(master_column, tile, p, ALIGNED)
        elif KIND == FP16_MASTER:
            p = encode_fp16(master_column, tile, p, noise, 0, STOCHASTIC, ALIGNED)
        weight = _round_weight(p, noise, WEIGHT, STOCHASTIC and KIND == NO_MASTER)
    write(weight_column, tile, weight, ALIGNED)
