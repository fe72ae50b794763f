"""Noise for stochastic rounding: a hash of (seed, parameter, step, element) and nothing else."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from torch import Tensor

_LOW_32 = 0xFFFFFFFF
_GOLDEN = 0x9E3779B9
_Integers = TypeVar("_Integers", int, Tensor)


class Noise(NamedTuple):
    """A uniform 16-bit integer an element for each stored value. None rounds to nearest."""

    first: Tensor | None = None
    second: Tensor | None = None
    master: Tensor | None = None


def _mix(x: _Integers) -> _Integers:
    """A bijection on 32-bit integers, with the constants of Wellons's lowbias32."""
    x = x & _LOW_32
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & _LOW_32
    x = ((x ^ (x >> 15)) * 0x846CA68B) & _LOW_32
    return x ^ (x >> 16)


def key_from_seed(seed: int) -> int:
    """Fold a seed into 31 bits, so that every backend can take it as an int32."""
    return _mix(_mix((seed >> 32) + _GOLDEN) + (seed & _LOW_32)) >> 1


def draw(key: int, parameter: int, step: Tensor, elements: Tensor) -> Noise:
    """`elements` holds 64-bit positions in the full tensor."""
    stream = _mix(step + _mix(key + _mix(parameter)))
    bits = _mix(elements ^ (stream + (elements >> 32) * _GOLDEN))
    third = ((bits * _GOLDEN) & _LOW_32) >> 16
    return Noise((bits & 0xFFFF).int(), (bits >> 16).int(), third.int())
