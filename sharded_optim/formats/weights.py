"""The codes of quantized weights, in plain torch. The kernels store the same bits."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor


class CodeKind(IntEnum):
    """The kinds of codes, numbered as in the kernels."""

    INT8 = 0
    INT4 = 1
    FP8 = 2


class WeightFormat(NamedTuple):
    kind: CodeKind
    rotation: int = 1  # The size of a Hadamard block.
    group_size: int = 0  # So many neighbours share a scale. With 0 a row does, or the tensor.


LARGEST_CODE = {CodeKind.INT8: 127, CodeKind.INT4: 7, CodeKind.FP8: 448}
# It stays a normal number when divided by a rotation's size.
SMALLEST_GROUP_SCALE = 2.0**-100


def rotate(values: Tensor, size: int) -> Tensor:
    """Each run of `size` times the Hadamard matrix of ones and minus ones.

    Sums are taken between neighbours first. That order, which no shape affects, fixes the bits.
    """
    shape, distance = values.shape, 1
    while distance < size:
        low, high = values.reshape(-1, 2, distance).unbind(dim=1)
        values, distance = torch.stack([low + high, low - high], dim=1), 2 * distance
    return values.view(shape)


def scale_for(maxima: Tensor, largest_code: float) -> Tensor:
    # Given a number, a GPU would multiply by its rounded reciprocal.
    return maxima / maxima.new_full((), largest_code) + 1e-8


def group_scales(groups: Tensor, kind: CodeKind) -> Tensor:
    """One for each row. In int4 the entry of largest magnitude gets the code -8, whatever its
    sign, so that all 16 codes are used. Of two such entries the negative one does."""
    if kind == CodeKind.INT4:
        lowest, highest = groups.amin(dim=1), groups.amax(dim=1)
        scales = torch.where(highest > -lowest, highest, lowest) * -0.125
    else:
        scales = groups.abs().amax(dim=1) / groups.new_full((), LARGEST_CODE[kind])
    return scales.masked_fill(scales.abs() < SMALLEST_GROUP_SCALE, SMALLEST_GROUP_SCALE)


def encode(levels: Tensor, kind: CodeKind) -> Tensor:
    """`levels` are in units of their scale. Of two int4 codes the first is the low half-byte."""
    largest = LARGEST_CODE[kind]
    if kind == CodeKind.FP8:
        return levels.clamp(-largest, largest).to(torch.float8_e4m3fn)
    codes = levels.round().clamp_(-largest - 1, largest).to(torch.int8)
    if kind == CodeKind.INT8:
        return codes
    return ((codes[..., 0::2] & 15) | (codes[..., 1::2] << 4)).view(torch.uint8)


def unpack(codes: Tensor, kind: CodeKind) -> Tensor:
    """One code an element."""
    if kind != CodeKind.INT4:
        return codes
    signed = codes.view(torch.int8)
    return torch.stack([(signed << 4) >> 4, signed >> 4], dim=-1).flatten(-2)
