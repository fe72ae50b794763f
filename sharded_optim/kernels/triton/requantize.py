"""Maxima and codes of quantized weights' masters: formats/weights.py."""

from __future__ import annotations

import triton
import triton.language as tl

from sharded_optim.formats.weights import SMALLEST_GROUP_SCALE, CodeKind
from sharded_optim.kernels.triton.floats import bits_of, float_of, minifloat_codes, read, write
from sharded_optim.kernels.triton.launcher import unspecialized_kernel
from sharded_optim.kernels.triton.masters import decode_master
from sharded_optim.kernels.triton.table import (
    AT_CODES,
    AT_GROUP_SCALES,
    AT_MASTER,
    AT_SCALES_AT,
    AT_SCALES_WIDTH,
    AT_WEIGHT,
    divide_blocks,
    divide_positions,
    find_chunk,
    full_tile,
    ragged_tile,
)

INT8, INT4, FP8 = (tl.constexpr(int(kind)) for kind in CodeKind)
SMALLEST_SCALE = tl.constexpr(SMALLEST_GROUP_SCALE)


@triton.jit
def _rotated(
    column: tl.tensor, tile: tl.tuple, ROTATION: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    return _rotate(read(column, tile, tl.float32, ALIGNED), ROTATION)


@triton.jit
def _rotate(x: tl.tensor, ROTATION: tl.constexpr) -> tl.tensor:
    for stage in tl.static_range(8):
        if (1 << stage) < ROTATION:
            pairs = x.reshape(x.shape[0], 128 >> stage, 2, 1 << stage)
            low, high = tl.split(pairs.permute(0, 1, 3, 2))
            x = tl.join(low + high, low - high).permute(0, 1, 3, 2).reshape(x.shape)
    return x


@triton.jit
def _bulk(
    row: tl.tensor, count: tl.tensor, PER_ROW: tl.constexpr, BLOCKS: tl.constexpr
) -> tl.tensor:
    """How many elements go in full tiles, whose blocks must not reach into more than two rows."""
    bulk = count - count % (BLOCKS * 256)
    return tl.where(tl.load(row + AT_SCALES_WIDTH) < 256, 0, bulk) if PER_ROW else bulk


@triton.jit
def _raise_maxima(
    row: tl.tensor,
    tile: tl.tuple,
    own: tl.tensor,
    x: tl.tensor,
    PER_ROW: tl.constexpr,
    FULL: tl.constexpr,
) -> None:
    """Magnitudes are compared as integers, so that NaN is the largest."""
    bits = bits_of(x) & 0x7FFFFFFF
    if not PER_ROW:
        tl.atomic_max(own, tl.max(bits), sem="relaxed")
    elif FULL:
        rows, _, left = divide_blocks(row, tile, tl.load(row + AT_SCALES_WIDTH))
        is_first = tl.arange(0, 256)[None, :] < left
        first = tl.max(tl.where(is_first, bits, 0), axis=1, keep_dims=True)
        second = tl.max(tl.where(is_first, 0, bits), axis=1, keep_dims=True)
        tl.atomic_max(own + rows, first, sem="relaxed")
        tl.atomic_max(own + rows + 1, second, left < 256, sem="relaxed")
    else:
        lines = divide_positions(row, tile, tl.load(row + AT_SCALES_WIDTH))[0]
        tl.atomic_max(own + lines, bits, tile[2], sem="relaxed")


@unspecialized_kernel
def weight_maxima_kernel(
    table: tl.tensor,
    chunk_rows: tl.tensor,
    maxima: tl.tensor,
    ROTATION: tl.constexpr,
    PER_ROW: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row, begin, count, _ = find_chunk(table, chunk_rows, CHUNK)
    own, done, bulk = maxima + tl.load(row + AT_SCALES_AT), 0, _bulk(row, count, PER_ROW, BLOCKS)
    while done < bulk:
        tile = full_tile(begin + done, BLOCKS)
        _raise_maxima(
            row, tile, own, _rotated(row + AT_WEIGHT, tile, ROTATION, ALIGNED), PER_ROW, True
        )
        done += BLOCKS * 256
    while done < count:
        ragged = ragged_tile(begin + done, count - done)
        _raise_maxima(
            row, ragged, own, _rotated(row + AT_WEIGHT, ragged, ROTATION, ALIGNED), PER_ROW, False
        )
        done += 256


@triton.jit
def _scales(
    row: tl.tensor, tile: tl.tuple, own: tl.tensor, PER_ROW: tl.constexpr, FULL: tl.constexpr
) -> tl.tensor:
    if not PER_ROW:
        scales = tl.load(own)
    elif FULL:
        rows, _, left = divide_blocks(row, tile, tl.load(row + AT_SCALES_WIDTH))
        following = tl.load(own + rows + 1, left < 256, other=1)
        scales = tl.where(tl.arange(0, 256)[None, :] < left, tl.load(own + rows), following)
    else:
        lines = divide_positions(row, tile, tl.load(row + AT_SCALES_WIDTH))[0]
        scales = tl.load(own + lines, tile[2], other=1)
    return scales


@triton.jit
def _requantize_tile(
    row: tl.tensor,
    tile: tl.tuple,
    scales: tl.tensor,
    KIND: tl.constexpr,
    ROTATION: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    x, divisors = tl.broadcast(
        _rotated(row + AT_MASTER, tile, ROTATION, ALIGNED), scales * ROTATION
    )
    _write_codes(row + AT_WEIGHT, tile, tl.div_rn(x, divisors), KIND, ALIGNED)


@triton.jit
def _write_codes(
    column: tl.tensor, tile: tl.tuple, levels: tl.tensor, KIND: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    if KIND == FP8:
        magnitude = tl.where(tl.abs(levels) < 448.0, tl.abs(levels), 448.0)
        codes = minifloat_codes(magnitude, 0, 3, -6, False) | ((bits_of(levels) >> 24) & 0x80)
    else:
        LARGEST: tl.constexpr = 127.0 if KIND == INT8 else 7.0
        above = tl.where(levels > -LARGEST - 1, levels, -LARGEST - 1)
        # Adding 1.5 * 2^23 leaves the nearest even integer in the low bits.
        codes = bits_of(tl.where(above < LARGEST, above, LARGEST) + 12582912.0)
    if KIND == INT4:
        low, high = tl.split(codes.reshape(levels.shape[0], 128, 2))
        offsets = tl.arange(0, levels.shape[0])[:, None] * 128 + tl.arange(0, 128)[None, :]
        halves = tile[0] // 2, offsets, offsets < tile[3] // 2
        write(column, halves, ((low & 15) | (high << 4)).to(tl.uint8), ALIGNED)
    else:
        write(column, tile, codes.to(tl.uint8), ALIGNED)


@unspecialized_kernel
def requantize_kernel(
    table: tl.tensor,
    chunk_rows: tl.tensor,
    scales: tl.tensor,
    skip: tl.tensor,
    KIND: tl.constexpr,
    ROTATION: tl.constexpr,
    PER_ROW: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """The table has the codes in the weight's column."""
    if tl.load(skip) == 0:
        row, begin, count, _ = find_chunk(table, chunk_rows, CHUNK)
        own, done, bulk = (
            scales + tl.load(row + AT_SCALES_AT),
            0,
            _bulk(row, count, PER_ROW, BLOCKS),
        )
        while done < bulk:
            tile = full_tile(begin + done, BLOCKS)
            of_tile = _scales(row, tile, own, PER_ROW, True)
            _requantize_tile(row, tile, of_tile, KIND, ROTATION, ALIGNED)
            done += BLOCKS * 256
        while done < count:
            ragged = ragged_tile(begin + done, count - done)
            of_block = _scales(row, ragged, own, PER_ROW, False)
            _requantize_tile(row, ragged, of_block, KIND, ROTATION, ALIGNED)
            done += 256


@triton.jit
def _code_groups(
    row: tl.tensor,
    tile: tl.tuple,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    KIND: tl.constexpr,
    ROTATION: tl.constexpr,
    SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    p = decode_master(row + AT_WEIGHT, row + AT_MASTER, tile, WEIGHT, MASTER, 0, ALIGNED)
    x = _rotate(p, ROTATION).reshape(p.shape[0] * 256 // SIZE, SIZE)
    if KIND == INT4:
        # With the sign as the lowest bit, one maximum finds the largest magnitude and its sign.
        bits = bits_of(x).to(tl.uint32)
        key = tl.max((bits << 1) | (bits >> 31), axis=1, keep_dims=True)
        scales = float_of((key >> 1) | (key << 31)) * -0.125
    else:
        largest = float_of(tl.max(bits_of(x) & 0x7FFFFFFF, axis=1, keep_dims=True))
        scales = tl.div_rn(largest, 127.0 if KIND == INT8 else 448.0)
    scales = tl.where(tl.abs(scales) < SMALLEST_SCALE, SMALLEST_SCALE, scales)
    levels = tl.div_rn(x, scales.broadcast_to(x.shape)).reshape(p.shape)
    _write_codes(row + AT_CODES, tile, levels, KIND, ALIGNED)
    groups = tl.arange(0, x.shape[0])[:, None]
    places = tile[0] // SIZE, groups, groups < tile[3] // SIZE
    write(row + AT_GROUP_SCALES, places, scales * (1 / ROTATION), False)


@unspecialized_kernel
def groups_kernel(
    table: tl.tensor,
    chunk_rows: tl.tensor,
    skip: tl.tensor,
    WEIGHT: tl.constexpr,
    MASTER: tl.constexpr,
    KIND: tl.constexpr,
    ROTATION: tl.constexpr,
    SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A group lies within a block, so its scale and its codes come from one read."""
    if tl.load(skip) == 0:
        row, begin, count, _ = find_chunk(table, chunk_rows, CHUNK)
        done, bulk = 0, _bulk(row, count, False, BLOCKS)
        while done < bulk:
            tile = full_tile(begin + done, BLOCKS)
            _code_groups(row, tile, WEIGHT, MASTER, KIND, ROTATION, SIZE, ALIGNED)
            done += BLOCKS * 256
        while done < count:
            ragged = ragged_tile(begin + done, count - done)
            _code_groups(row, ragged, WEIGHT, MASTER, KIND, ROTATION, SIZE, ALIGNED)
            done += 256
