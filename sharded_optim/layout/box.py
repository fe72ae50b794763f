"""Where a rank's local tensor sits in the full one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import add, sub
from typing import NamedTuple

import torch
from torch import Tensor


def window(values: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return values[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]


class Overlap(NamedTuple):
    """What two boxes of one tensor have in common, and where that begins in each."""

    in_first: tuple[int, ...]
    in_second: tuple[int, ...]
    shape: tuple[int, ...]


def overlap(*boxes: tuple[Sequence[int], Sequence[int]]) -> Overlap | None:
    """Takes two boxes, each as its offsets and its shape. Returns None if they share nothing."""
    (first, _), (second, _) = boxes
    low = list(map(max, first, second))
    high = map(min, *(map(add, *box) for box in boxes))
    shape = tuple(map(sub, high, low))
    if any(size <= 0 for size in shape):
        return None
    return Overlap(tuple(map(sub, low, first)), tuple(map(sub, low, second)), shape)


class Numbering(NamedTuple):
    """Local element `i` is element `origin + i // run * pitch + i % run` of the full tensor.

    A `run` of 0 stands for no gaps, and so for `origin + i`.
    """

    origin: int = 0
    run: int = 0
    pitch: int = 0

    def of(self, local: Tensor) -> Tensor:
        if self.run == 0:
            return self.origin + local
        return self.origin + local // self.run * self.pitch + local % self.run


class Box(NamedTuple):
    """One of the `parts` boxes that make up a tensor of shape `whole`."""

    whole: torch.Size
    shape: torch.Size
    offsets: tuple[int, ...]
    parts: int = 1

    @classmethod
    def around(cls, shape: torch.Size) -> Box:
        return cls(shape, shape, (0,) * len(shape))

    def select(self, whole: Tensor) -> Tensor:
        """A view of this box in the full tensor."""
        return window(whole, self.offsets, self.shape)

    def numbering(self, order: Sequence[int]) -> Numbering:
        """At most one dimension may be split besides the outermost."""
        whole, shape, offsets = ([sizes[dim] for dim in order] for sizes in self[:3])
        origin = sum(offset * math.prod(whole[dim + 1 :]) for dim, offset in enumerate(offsets))
        for dim in range(1, len(order)):
            if shape[dim] != whole[dim]:
                return Numbering(origin, math.prod(shape[dim:]), math.prod(whole[dim:]))
        return Numbering(origin)
