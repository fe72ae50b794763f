"""Where a rank's local tensor sits in the full one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def window(values: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return values[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]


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
