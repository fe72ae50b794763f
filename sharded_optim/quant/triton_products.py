"""Triton kernels for layers whose scales belong to groups."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sharded_optim.formats import weights
from sharded_optim.formats.weights import CodeKind
from sharded_optim.quant.schemes import Scheme

SMALLEST_SCALE = tl.constexpr(weights.SMALLEST_GROUP_SCALE)
# An integer below 2^22, added to the bits of this float, is added to its value.
OFFSET, OFFSET_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
_SHORTEST_DOT = 32  # Of int8 values, on NVIDIA's matrix units.
_ELEMENTS = 2048  # Of a program that only converts.
_ROWS, _COLUMNS, _BAND = 64, 64, 8


def has_product(scheme: Scheme) -> bool:
    return scheme.input_kind == CodeKind.INT8 and scheme.group_size >= _SHORTEST_DOT


def has_decoder(scheme: Scheme) -> bool:
    return scheme.kind != CodeKind.FP8 and scheme.group_size > 0 and scheme.rotation == 1


def grouped_product(
    inputs: Tensor, codes: Tensor, scales: Tensor, scheme: Scheme, dtype: torch.dtype
) -> Tensor:
    """`inputs`, rounded to int8, times the transposed weight."""
    (rows, depth), columns, size = inputs.shape, len(codes), scheme.group_size
    rounded = inputs.new_empty(rows, depth, dtype=torch.int8)
    its_scales = scales.new_empty(rows, depth // size)
    out = inputs.new_empty(rows, columns, dtype=dtype)
    with _on(inputs.device):
        round_kernel[(triton.cdiv(rows * depth, _ELEMENTS),)](
            inputs.contiguous(), rounded, its_scales, its_scales.numel(), size, _ELEMENTS // size
        )
        product_kernel[(triton.cdiv(rows, _ROWS) * triton.cdiv(columns, _COLUMNS),)](
            *(rounded, its_scales, _as_int8(codes), scales.contiguous(), out, rows, columns),
            *(depth, size, scheme.packing, min(size, 128), _ROWS, _COLUMNS, _BAND),
        )
    return out


def decode(codes: Tensor, scales: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    size = scheme.group_size
    out = codes.new_empty(len(codes), codes.shape[1] * scheme.packing, dtype=dtype)
    with _on(codes.device):
        decode_kernel[(triton.cdiv(out.numel(), _ELEMENTS),)](
            *(_as_int8(codes), scales.contiguous(), out, scales.numel()),
            *(size, scheme.packing, _ELEMENTS // size),
        )
    return out


def _as_int8(codes: Tensor) -> Tensor:
    return codes.contiguous().view(torch.int8)


def _on(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@triton.jit
def _unpacked(codes: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    if PACKING == 2:
        halves = tl.join((codes << 4) >> 4, codes >> 4)
        codes = halves.reshape(codes.shape[0], 2 * codes.shape[1])
    return codes


@triton.jit
def round_kernel(
    inputs: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    places, inside = groups * SIZE + tl.arange(0, SIZE)[None, :], groups < count
    x = tl.load(inputs + places, inside, other=0).to(tl.float32)
    # Magnitudes are compared as integers, so that NaN reaches the scale and spoils the output.
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1, keep_dims=True)
    scale = tl.div_rn(largest.to(tl.float32, bitcast=True), 127.0)
    scale = tl.where(scale < SMALLEST_SCALE, SMALLEST_SCALE, scale)
    levels = tl.div_rn(x, scale.broadcast_to(GROUPS, SIZE))
    tl.store(codes + places, (levels + OFFSET).to(tl.int32, bitcast=True).to(tl.int8), inside)
    tl.store(scales + groups, scale, inside)


@triton.jit
def decode_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    PACKING: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    inside, BYTES = groups < count, SIZE // PACKING
    packed = tl.load(codes + groups * BYTES + tl.arange(0, SIZE // PACKING)[None, :], inside)
    values = _unpacked(packed, PACKING).to(tl.float32) * tl.load(scales + groups, inside)
    places = groups * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out + places, values.to(out.dtype.element_ty), inside)


@triton.jit
def product_kernel(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    DEPTH: tl.constexpr,
    SIZE: tl.constexpr,
    PACKING: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """Each step sums products within one group exactly, and adds the sums times both scales."""
    # Neighbouring programs work on a band of rows, so that they find each other's loads cached.
    in_band = BAND * tl.cdiv(columns, COLUMNS)
    first, place = tl.program_id(0) // in_band * BAND, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - first, BAND)
    row = (first + place % height) * ROWS + tl.arange(0, ROWS)[:, None]
    column = place // height * COLUMNS + tl.arange(0, COLUMNS)
    # Lines beyond the edge repeat the last one, so that no load needs a mask.
    left, right = (
        tl.minimum(row, rows - 1).to(tl.int64),
        tl.minimum(column, columns - 1).to(tl.int64),
    )
    inputs += left * DEPTH + tl.arange(0, STEP)[None, :]
    codes += right[:, None] * (DEPTH // PACKING) + tl.arange(0, STEP // PACKING)[None, :]
    input_scales += left * (DEPTH // SIZE)
    scales += right[None, :] * (DEPTH // SIZE)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(DEPTH // STEP):
        weight = _unpacked(tl.load(codes + step * (STEP // PACKING)), PACKING)
        # Converting integers to floats is much slower than subtracting the offset.
        offsets = tl.full((ROWS, COLUMNS), OFFSET_BITS, tl.int32)
        bits = tl.dot(tl.load(inputs + step * STEP), weight.T, offsets, out_dtype=tl.int32)
        sums, group = bits.to(tl.float32, bitcast=True) - OFFSET, step // (SIZE // STEP)
        total += sums * tl.load(input_scales + group) * tl.load(scales + group)
    inside = (row < rows) & (column[None, :] < columns)
    tl.store(
        out + row.to(tl.int64) * columns + column[None, :], total.to(out.dtype.element_ty), inside
    )
