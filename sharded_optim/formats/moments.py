"""Codecs for the moments. Each takes flat values that begin at the start of a block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from sharded_optim.formats.floats import (
    HALF_NOISE,
    Stored,
    bits_of,
    block_maxima,
    exact_sqrt,
    float_of,
    minifloat_codes,
    round_to_bf16,
    round_to_integer,
    scaled_magnitudes,
    spread,
    usable_scales,
)


class MomentKind(IntEnum):
    """The codecs, as the kernels number them."""

    WIDE = 0
    BF16_FIRST = 1
    BF16_SECOND = 2
    FP16_FIRST = 3
    FP16_SECOND = 4
    FP8_FIRST = 5
    FP8_SECOND = 6
    INT8_FIRST = 7
    INT8_SECOND = 8


@dataclass(frozen=True)
class MomentCodec:
    kind: MomentKind
    dtype: torch.dtype
    scaled: bool
    encode: Callable[[Tensor, Tensor | None], Stored]
    decode: Callable[[Stored], Tensor]


# Four times the smallest code of an 8-bit first moment, over its block's largest magnitude.
COARSENESS = {MomentKind.FP8_FIRST: 4 / (448 * 512), MomentKind.INT8_FIRST: 4 / 127**2}


def coarseness(kind: MomentKind, first: Tensor) -> Tensor:
    """Where the denominator is smaller than this, a first moment must not be rounded up.

    The code that it would land on stands for a step far longer than any of Adam's.
    """
    return spread(block_maxima(first) * COARSENESS[kind], len(first))


def _decode_cast(stored: Stored) -> Tensor:
    return stored.codes.float()


def encode_fp16(values: Tensor, noise: Tensor | None, lowest_code: int = 0) -> Stored:
    # A power-of-two scale is exact, so a value that did not change is not rounded again.
    maxima = block_maxima(values)
    scales = usable_scales(float_of(bits_of(maxima) & 0x7F800000) * 2.0**-14, maxima)
    codes = minifloat_codes(scaled_magnitudes(values, scales, 32768.0), 10, -14, noise)
    signs = (bits_of(values) >> 31) << 15
    return Stored((codes.clamp(min=lowest_code) | signs).short().view(torch.float16), scales)


def decode_fp16(stored: Stored) -> Tensor:
    return stored.codes.float() * stored.element_scales()


def _encode_fp8(values: Tensor, noise: Tensor | None, maxima: Tensor, lowest_code: int) -> Stored:
    scales = usable_scales(maxima * (1 / 448), maxima)
    codes = minifloat_codes(scaled_magnitudes(values, scales, 448.0), 3, -6, noise)
    signs = (bits_of(values) >> 24) & 0x80
    return Stored((codes.clamp(min=lowest_code) | signs).to(torch.uint8), scales)


def _encode_fp8_first(values: Tensor, noise: Tensor | None) -> Stored:
    return _encode_fp8(values, noise, block_maxima(values), lowest_code=0)


def _decode_fp8_first(stored: Stored) -> Tensor:
    return stored.codes.view(torch.float8_e4m3fn).float() * stored.element_scales()


def _encode_fp8_second(values: Tensor, noise: Tensor | None) -> Stored:
    # The root halves the range in decades. Among the subnormal codes, one step down would make
    # the next update far too long.
    roots = exact_sqrt(values)
    return _encode_fp8(roots, noise, block_maxima(roots, limit=2.0**63), lowest_code=8)


def _decode_fp8_second(stored: Stored) -> Tensor:
    roots = _decode_fp8_first(stored)
    return roots * roots


def _encode_int8_first(values: Tensor, noise: Tensor | None) -> Stored:
    maxima = block_maxima(values)
    scales = usable_scales(maxima, maxima)
    levels = exact_sqrt(scaled_magnitudes(values, scales, 1.0)) * 127.0
    codes = round_to_integer(levels, HALF_NOISE if noise is None else noise)
    return Stored(torch.where(values < 0, -codes, codes).to(torch.int8), scales)


def _decode_int8_first(stored: Stored) -> Tensor:
    assert stored.scales is not None
    codes = stored.codes.float()
    return codes * codes.abs() * spread(stored.scales * (1 / 127**2), codes.numel())


# The second moment's code is a float with 4 exponent and 4 mantissa bits, in which 255 is 1.0.
_INT8_SECOND_BIAS = 1777


def _encode_int8_second(values: Tensor, noise: Tensor | None) -> Stored:
    maxima = block_maxima(values)
    scales = usable_scales(maxima, maxima)
    increment = ((HALF_NOISE if noise is None else noise) << 3) + 4
    codes = (bits_of(scaled_magnitudes(values, scales, 1.0)) + increment) >> 19
    return Stored((codes - _INT8_SECOND_BIAS).clamp(min=0).to(torch.uint8), scales)


def _decode_int8_second(stored: Stored) -> Tensor:
    return float_of((stored.codes.int() + _INT8_SECOND_BIAS) << 19) * stored.element_scales()


def _wide(dtype: torch.dtype) -> MomentCodec:
    return MomentCodec(
        MomentKind.WIDE, dtype, False, lambda x, _: Stored(x.to(dtype)), lambda kept: kept.codes
    )


_WIDE = {"fp32": _wide(torch.float32), "fp64": _wide(torch.float64)}

# A 16-bit first moment moves by many codes a step, so it needs no noise.
FIRST_MOMENT_CODECS = {
    **_WIDE,
    "bf16": MomentCodec(
        MomentKind.BF16_FIRST,
        torch.bfloat16,
        False,
        lambda x, _: Stored(round_to_bf16(x, None)),
        _decode_cast,
    ),
    "fp16": MomentCodec(
        MomentKind.FP16_FIRST, torch.float16, True, lambda x, _: encode_fp16(x, None), decode_fp16
    ),
    "fp8": MomentCodec(
        MomentKind.FP8_FIRST, torch.uint8, True, _encode_fp8_first, _decode_fp8_first
    ),
    "int8": MomentCodec(
        MomentKind.INT8_FIRST, torch.int8, True, _encode_int8_first, _decode_int8_first
    ),
}

SECOND_MOMENT_CODECS = {
    **_WIDE,
    "bf16": MomentCodec(
        MomentKind.BF16_SECOND,
        torch.bfloat16,
        False,
        lambda x, noise: Stored(round_to_bf16(x, noise)),
        _decode_cast,
    ),
    "fp16": MomentCodec(
        MomentKind.FP16_SECOND,
        torch.float16,
        True,
        lambda x, noise: encode_fp16(x, noise, lowest_code=1),
        decode_fp16,
    ),
    "fp8": MomentCodec(
        MomentKind.FP8_SECOND, torch.uint8, True, _encode_fp8_second, _decode_fp8_second
    ),
    "int8": MomentCodec(
        MomentKind.INT8_SECOND, torch.uint8, True, _encode_int8_second, _decode_int8_second
    ),
}
