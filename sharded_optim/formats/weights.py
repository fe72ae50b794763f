"""The codes of quantized weights, in plain torch. The kernels store the same bits."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor


class CodeKind(IntEnum):
    """As the kernels number them."""

    INT8 = 0
    INT4 = 1
    FP8 = 2


class WeightFormat(NamedTuple):
    kind: CodeKind
    rotation: int = 1  # The size of a Hadamard block.


LARGEST_CODE = {CodeKind.INT8: 127, CodeKind.INT4: 7, CodeKind.FP8: 448}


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
