"""Adam-mini's blocks, and how a fragment meets them.

Kernels see a local tensor as a matrix in memory order, and know only its *lines*: its rows, or
its columns. A block is a run of whole lines of the full tensor.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim.layout.box import Box
from sharded_optim.layout.buckets import ceil_div

# A tensor that is one block is summed in rows of this width, to have work for many threads.
_ANY_WIDTH = 2048


class Axis(IntEnum):
    """Which lines a kernel works on."""

    NONE = 0
    ROWS = 1
    COLUMNS = 2


class Lines(NamedTuple):
    """The lines `first:first + total` of a local matrix that is `width` elements wide."""

    axis: Axis = Axis.NONE
    width: int = 1
    first: int = 0
    total: int = 0


class Reach(NamedTuple):
    """A fragment's lines, and the blocks from number `first` that they belong to."""

    lines: Lines
    first: int
    lines_in_block: Tensor
    sizes: Tensor  # Elements in each of these blocks, on all ranks together.
    is_cut: Tensor  # Whether some of them lie outside the fragment.

    @property
    def blocks(self) -> slice:
        return slice(self.first, self.first + len(self.sizes))


@dataclass(frozen=True)
class Blocks:
    """Along `dim` of a matrix, for each pair in `runs`, that many blocks of so many lines each.

    With no `dim`, the whole tensor is one block.
    """

    dim: int | None = None
    runs: tuple[tuple[int, int], ...] = ((1, 1),)

    @property
    def count(self) -> int:
        return sum(count for count, _ in self.runs)

    @property
    def signature(self) -> str:
        """Saved with the moments, which mean nothing under other blocks."""
        if self.dim is None:
            return "tensor"
        runs = ", ".join(f"{count} x {lines}" for count, lines in self.runs)
        return f"{runs} {('rows', 'columns')[self.dim]}"

    def reach(self, box: Box, order: tuple[int, ...], start: int, stop: int) -> Reach:
        """Returns the blocks that elements `start:stop` of the local tensor belong to."""
        if start == stop:
            nothing = _integers([])
            return Reach(Lines(), 0, nothing, nothing, nothing.bool())
        if self.dim is None:
            lines = _lines(Axis.ROWS, _ANY_WIDTH, start, stop)
            size = _integers([box.whole.numel()])
            return Reach(lines, 0, _integers([lines.total]), size, size != stop - start)

        axis = Axis.ROWS if order[0] == self.dim else Axis.COLUMNS
        lines = _lines(axis, box.shape[order[1]], start, stop)
        counts, heights = _integers(self.runs).unbind(dim=1)
        heights = heights.repeat_interleave(counts)
        local = torch.arange(lines.first, lines.first + lines.total, device="cpu")
        owners = torch.bucketize(local + box.offsets[self.dim], heights.cumsum(0), right=True)
        first = int(owners[0])
        lines_in_block = torch.bincount(owners - first)
        sizes = heights[first : first + len(lines_in_block)] * box.whole[1 - self.dim]
        held = _before(lines, local, stop) - _before(lines, local, start)
        held = torch.zeros_like(sizes).index_add_(0, owners - first, held)
        return Reach(lines, first, lines_in_block, sizes, held != sizes)


def _integers(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def _lines(axis: Axis, width: int, start: int, stop: int) -> Lines:
    if axis == Axis.COLUMNS:
        return Lines(axis, width, 0, width)
    return Lines(axis, width, start // width, ceil_div(stop, width) - start // width)


def _before(lines: Lines, numbers: Tensor, element: int) -> Tensor:
    """How many elements of each of these lines come before `element`."""
    if lines.axis == Axis.ROWS:
        return (element - numbers * lines.width).clamp(0, lines.width)
    return (element - numbers + lines.width - 1) // lines.width
