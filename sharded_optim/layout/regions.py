"""Turns runs of a local tensor's elements into boxes of the full one, which are what is saved."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Size, Tensor

from sharded_optim.layout.box import Box
from sharded_optim.layout.order import unflatten

Index = tuple[int, ...]


class Region(NamedTuple):
    offsets: Index  # In the full tensor.
    values: Tensor


class Run(NamedTuple):
    """Elements `start:stop` of a box whose memory is in `order`."""

    box: Box
    order: Index
    start: int
    stop: int

    @classmethod
    def row_major(cls, shape: Size, start: int, stop: int) -> Run:
        """Returns a run of a whole, contiguous tensor."""
        return cls(Box.around(shape), tuple(range(len(shape))), start, stop)

    def regions(self, flat: Tensor) -> list[Region]:
        """Views of `flat`, which holds the run."""
        found, at = [], 0
        for offsets, shape in self.boxes():
            values = flat[at : (at := at + math.prod(shape))]
            found.append(Region(offsets, unflatten(values, shape, self.order)))
        return found

    def boxes(self) -> Iterator[tuple[Index, Index]]:
        """The offsets and shapes of its regions."""
        shape = [self.box.shape[dim] for dim in self.order]
        place = [self.order.index(dim) for dim in range(len(shape))]
        for corner, sizes in _boxes(shape, self.start, self.stop):
            offsets = tuple(o + corner[p] for o, p in zip(self.box.offsets, place, strict=True))
            yield offsets, tuple(sizes[p] for p in place)


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[Index, Index]]:
    """The end of a first row, whole rows, and the start of a last row, each in the same way."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        if column == 0 and (rows := (stop - start) // width):
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * width
            continue
        end = min(stop - row * width, width)
        yield from (((row, *at), (1, *sizes)) for at, sizes in _boxes(shape[1:], column, end))
        start = row * width + end
