"""Codecs for a weight together with the extra precision that is kept beside it.

A write to a weight from outside cannot be detected, so every decoder lets the weight win
wherever the two disagree.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor

from sharded_optim.formats.floats import (
    HALF_NOISE,
    Stored,
    bits_of,
    float_of,
    round_to_bf16,
    round_to_fp16,
    safe_bits,
)
from sharded_optim.formats.moments import decode_fp16, encode_fp16

Encoded = tuple[Tensor, Stored | None]


class MasterKind(IntEnum):
    """The codecs, as the kernels number them."""

    NONE = 0
    FP32 = 1
    FP16 = 2
    REMAINDER = 3
    REMAINDER8 = 4


@dataclass(frozen=True)
class MasterCodec:
    """`encode(values, weight_dtype, noise)` gives the pair that `decode(weight, stored)` takes."""

    kind: MasterKind
    dtype: torch.dtype | None
    scaled: bool
    encode: Callable[[Tensor, torch.dtype, Tensor | None], Encoded]
    decode: Callable[[Tensor, Stored | None], Tensor]


def _encode_none(values: Tensor, dtype: torch.dtype, noise: Tensor | None) -> Encoded:
    if dtype == torch.bfloat16:
        return round_to_bf16(values, noise), None
    if dtype == torch.float16:
        return round_to_fp16(values, noise), None
    return values, None


def _decode_none(weight: Tensor, _: Stored | None) -> Tensor:
    return weight.to(torch.promote_types(weight.dtype, torch.float32))


def _adopt(weight: Tensor, master: Tensor) -> Tensor:
    widened = weight.float()
    if weight.dtype == torch.bfloat16:
        # Half a step either way: a master loaded from a remainder had its ties rounded outwards.
        distance = bits_of(master) - bits_of(widened)
        agrees = (distance >= -0x8000) & (distance <= 0x8000)
    else:
        agrees = master.to(weight.dtype) == weight
    return torch.where(agrees, master, widened)


def _encode_fp32(values: Tensor, dtype: torch.dtype, _: Tensor | None) -> Encoded:
    return values.to(dtype), Stored(values)


def _decode_fp32(weight: Tensor, stored: Stored | None) -> Tensor:
    assert stored is not None
    return _adopt(weight, stored.codes)


def _encode_fp16(values: Tensor, dtype: torch.dtype, noise: Tensor | None) -> Encoded:
    # The weight comes from the stored master. Rounded apart, the two would sometimes disagree,
    # and that would be taken for an outside write.
    stored = encode_fp16(values, noise)
    return decode_fp16(stored).to(dtype), stored


def _decode_fp16(weight: Tensor, stored: Stored | None) -> Tensor:
    assert stored is not None
    return _adopt(weight, decode_fp16(stored))


def _high_half(bits: Tensor) -> Tensor:
    return ((bits + 0x8000) >> 16).short().view(torch.bfloat16)


def _encode_remainder(values: Tensor, _dtype: torch.dtype, _noise: Tensor | None) -> Encoded:
    bits = safe_bits(values)
    return _high_half(bits), Stored(bits.short())


def _encode_remainder8(values: Tensor, _: torch.dtype, noise: Tensor | None) -> Encoded:
    bits = safe_bits(values) + ((HALF_NOISE if noise is None else noise) >> 8)
    return _high_half(bits), Stored((bits >> 8).to(torch.int8))


def _decode_remainder(weight: Tensor, stored: Stored | None, shift: int) -> Tensor:
    assert stored is not None
    high, low = bits_of(weight.float()), stored.codes.int() << shift
    # A negative remainder left under a weight that was zeroed would borrow its way to NaN.
    return float_of(high + torch.where((high << 1) == 0, low.clamp(min=0), low))


def round_ties_like_a_cast(master: Tensor) -> Tensor:
    """Move ties by one fp32 step, so that a remainder's high half equals the cast to bf16."""
    bits = bits_of(master)
    return float_of(bits - ((bits & 0x1FFFF) == 0x8000).int())


def keep_high_half(master: Tensor) -> Tensor:
    """Round down the values whose rounding to 24 bits would carry into the weight."""
    bits = bits_of(master)
    return float_of(torch.where((bits & 0xFF80) == 0x7F80, bits & ~0xFF, bits))


MASTER_CODECS = {
    "none": MasterCodec(MasterKind.NONE, None, False, _encode_none, _decode_none),
    "fp32": MasterCodec(MasterKind.FP32, torch.float32, False, _encode_fp32, _decode_fp32),
    "fp16": MasterCodec(MasterKind.FP16, torch.float16, True, _encode_fp16, _decode_fp16),
    "remainder": MasterCodec(
        MasterKind.REMAINDER,
        torch.int16,
        False,
        _encode_remainder,
        partial(_decode_remainder, shift=0),
    ),
    "remainder8": MasterCodec(
        MasterKind.REMAINDER8,
        torch.int8,
        False,
        _encode_remainder8,
        partial(_decode_remainder, shift=8),
    ),
}
