"""Codecs for a weight together with the extra precision that is kept beside it.

A write to a weight from outside cannot be detected, so every decoder lets the weight win
wherever the two disagree.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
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
    return torch.where(master.to(weight.dtype) == weight, master, weight.float())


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


# The spacing of each format's values, in steps of fp32.
_SPACING = {MasterKind.FP16: 1 << 13, MasterKind.REMAINDER8: 1 << 8}


def encode_under(codec: MasterCodec, values: Tensor, dtype: torch.dtype, ties_away: bool) -> Stored:
    """Encode a loaded master so that it still belongs to the weight that was saved with it.

    Formats round ties differently. A value that would land on the neighbouring weight is moved
    one of the format's steps towards its own.
    """
    weight = _high_half(safe_bits(values)) if ties_away else values.to(dtype)
    strays = codec.encode(values, dtype, None)[0] != weight
    towards = (bits_of(weight.float()) - bits_of(values)).sign() * _SPACING.get(codec.kind, 1)
    if dtype == torch.bfloat16:
        values = torch.where(
            strays & values.isfinite(), float_of(bits_of(values) + towards), values
        )
    stored = codec.encode(values, dtype, None)[1]
    assert stored is not None
    return stored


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
# A quantized weight's narrow master is itself a plain tensor, which the kernels take for a weight.
PLAIN_NAMES = {torch.float32: "fp32", torch.float16: "plain_fp16", torch.bfloat16: "plain_bf16"}
STORED_MASTERS = MASTER_CODECS | {
    name: replace(MASTER_CODECS["fp32"], dtype=dtype) for dtype, name in PLAIN_NAMES.items()
}


def joined(plain: Tensor, remainder: Tensor | None) -> Tensor:
    """The fp32 values of a quantized weight's master."""
    return plain.float() if remainder is None else _decode_remainder(plain, Stored(remainder), 8)
