"""Rounding fp32 to narrower floats, and the block scales that keep values in their range."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# Elements that share a scale. Tensors start and shards end on multiples of it, so no cut
# falls inside a block and stored state is the same at every world size.
BLOCK = 256

# A scale and its reciprocal both stay normal numbers between these two.
SMALLEST_SCALE = 2.0**-126
LARGEST_SCALE = 2.0**126
HALF_NOISE = 0x8000
QUIET_NAN_BITS = 0x7FC00000


class Stored(NamedTuple):
    """A flat run of values as they are kept, with one fp32 scale a block if the format has any."""

    codes: Tensor
    scales: Tensor | None = None

    def part(self, start: int, stop: int) -> Stored:
        """A view of `start:stop`, where `start` is the beginning of a block."""
        blocks = slice(start // BLOCK, (stop + BLOCK - 1) // BLOCK)
        return Stored(self.codes[start:stop], None if self.scales is None else self.scales[blocks])

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.codes,) if self.scales is None else (self.codes, self.scales)

    def to(self, device: torch.device) -> Stored:
        return Stored(*(tensor.to(device) for tensor in self.tensors()))

    def write(self, source: Stored) -> None:
        for target, value in zip(self.tensors(), source.tensors(), strict=True):
            target.copy_(value)

    def element_scales(self) -> Tensor:
        assert self.scales is not None
        return spread(self.scales, self.codes.numel())


def spread(per_block: Tensor, numel: int) -> Tensor:
    """Values that were cut out of other blocks come with a scale each, and need no spreading."""
    if len(per_block) == numel:
        return per_block
    return per_block[:, None].expand(-1, BLOCK).reshape(-1)[:numel]


def bits_of(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def float_of(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def exact_sqrt(values: Tensor) -> Tensor:
    """Correctly rounded, as in the kernels. torch's fp32 root on a CPU can be a step off."""
    return values.double().sqrt().to(values.dtype)


def safe_bits(values: Tensor) -> Tensor:
    """Bit patterns to which a rounding increment can be added without turning NaN into zero."""
    return torch.where(values.isnan(), QUIET_NAN_BITS, bits_of(values))


def block_maxima(values: Tensor, limit: float = LARGEST_SCALE) -> Tensor:
    padded = pad(values.abs(), (0, -values.numel() % BLOCK))
    return padded.view(-1, BLOCK).amax(dim=1).clamp(max=limit)


def usable_scales(scales: Tensor, maxima: Tensor) -> Tensor:
    """Zero for an all-zero block and NaN for one that holds NaN; otherwise never subnormal."""
    return torch.where(maxima > 0, scales.clamp(min=SMALLEST_SCALE), maxima)


def scaled_magnitudes(values: Tensor, scales: Tensor, limit: float) -> Tensor:
    inverse = spread(scales.clamp(min=SMALLEST_SCALE).reciprocal(), values.numel())
    magnitudes = values.abs() * inverse
    return torch.where(magnitudes < limit, magnitudes, limit)


def round_to_integer(magnitudes: Tensor, noise: Tensor | int) -> Tensor:
    return ((magnitudes * 65536.0).int() + noise) >> 16


def round_to_bf16(values: Tensor, noise: Tensor | None) -> Tensor:
    if noise is None:
        return values.bfloat16()
    return ((safe_bits(values) + noise) >> 16).short().view(torch.bfloat16)


def minifloat_codes(
    magnitudes: Tensor, mantissa_bits: int, min_exponent: int, noise: Tensor | None
) -> Tensor:
    """Unsigned bit patterns of a float with subnormals, for magnitudes within its range."""
    lowest = min_exponent + 127
    exponent = (bits_of(magnitudes) >> 23).clamp(min=lowest)
    in_ulps = magnitudes * float_of((254 + mantissa_bits - exponent) << 23)
    rounded = in_ulps.round().int() if noise is None else round_to_integer(in_ulps, noise)
    return ((exponent - lowest) << mantissa_bits) + rounded


def round_to_fp16(values: Tensor, noise: Tensor | None) -> Tensor:
    if noise is None:
        return values.half()
    codes = minifloat_codes(values.abs(), 10, -14, noise)
    rounded = codes.short().view(torch.float16).copysign(values).half()
    return torch.where(values.abs() < 65504.0, rounded, values.half())
