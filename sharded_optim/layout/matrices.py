"""The matrices that a parameter consists of."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim.layout.box import Box


class Matrices(NamedTuple):
    """A matrix has a row for each output, and a column for each element of the other dimensions."""

    output_dim: int = 0
    is_stacked: bool = False  # Then each slice along the first dimension stands by itself.
    parts: tuple[int, ...] = ()  # The outputs of each, if there are several side by side.

    def boxes(self, whole: torch.Size) -> Iterator[Box]:
        sizes = self.parts or (whole[self.output_dim],)
        for layer in range(whole[0] if self.is_stacked else 1) if whole.numel() else ():
            for size, first in zip(sizes, accumulate(sizes, initial=0), strict=False):
                shape, offsets = list(whole), [0] * len(whole)
                if self.is_stacked:
                    shape[0], offsets[0] = 1, layer
                shape[self.output_dim], offsets[self.output_dim] = size, first
                yield Box(whole, torch.Size(shape), tuple(offsets))

    def shape_of(self, box: Box) -> tuple[int, int]:
        rows = box.shape[self.output_dim]
        return rows, box.shape.numel() // rows

    def as_box(self, matrix: Tensor, box: Box) -> Tensor:
        """A view of a contiguous matrix, in the shape of its box."""
        others = [size for dim, size in enumerate(box.shape) if dim != self.output_dim]
        return matrix.view(len(matrix), *others).movedim(0, self.output_dim)
