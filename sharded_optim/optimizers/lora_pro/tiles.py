"""Adam on the products' gradients, which exist only a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from sharded_optim._torch.tensors import foreach_add_, foreach_copy_, foreach_zero_
from sharded_optim.formats.floats import BLOCK
from sharded_optim.kernels.lanes import Lane
from sharded_optim.kernels.work import Backend, Batch, Operands, StepInputs
from sharded_optim.layout.buckets import ceil_div, pack

# Elements. On a CPU a tile stays in the cache between its uses. On a GPU launches count.
_HOST_TILE, _DEVICE_TILE = 1 << 20, 1 << 24


class Sides(NamedTuple):
    """A product's gradient is `left @ right`. The last two receive its direction's projections."""

    left: Tensor
    right: Tensor
    rows: Tensor  # The second half of `right`, transposed.
    on_columns: Tensor
    on_rows: Tensor


# The numbers of some products, and their sides stacked.
Stacks = Sequence[tuple[Sequence[int], Sides]]


class _TileRun:
    """A run of a product's elements, within the whole rows around it."""

    def __init__(self, part: Operands, sides: Sides, room: Tensor) -> None:
        rank, width = sides.on_columns.shape
        first, lead = divmod(part.start, width)
        rows = slice(first, ceil_div(part.start + part.length, width))
        flat = room[-lead % BLOCK :][: (rows.stop - first) * width]  # The run begins on a block.
        self.run, self._matrix = flat[lead : lead + part.length], flat.view(-1, width)
        self._margins = [m for m in (flat[:lead], flat[lead + part.length :]) if len(m)]
        self._left, self._right = sides.left[rows], sides.right
        self._columns, self._rows = self._left[:, :rank].T, sides.rows
        self._on_columns, self._on_rows = sides.on_columns, sides.on_rows[rows]

    def form_gradient(self, backend: Backend) -> None:
        backend.multiply(self._matrix, self._left, self._right, False)

    def project_direction(self, backend: Backend) -> None:
        for margin in self._margins:
            margin.zero_()
        backend.multiply(self._on_columns, self._columns, self._matrix, True)
        backend.multiply(self._on_rows, self._matrix, self._rows, True)


class Tiler:
    """Works through one lane's batches, with the sides on that lane's device."""

    def __init__(self, lane: Lane, stacks: Stacks) -> None:
        self._lane, self._stacks = lane, stacks
        self._own = [Sides(*(t.to(lane.device) for t in sides)) for _, sides in stacks]
        self._sides = {
            number: Sides(*matrices)
            for (numbers, _), own in zip(stacks, self._own, strict=True)
            for number, *matrices in zip(numbers, *own, strict=True)
        }
        self._size = _HOST_TILE if lane.device.type == "cpu" else _DEVICE_TILE
        sizes = [(len(s.left), s.right.shape[1]) for s in self._sides.values()]
        self._size = min(self._size, sum(rows * width for rows, width in sizes))
        margins = 2 * max(width for _, width in sizes) + 3 * BLOCK
        self._scratch = self._own[0].left.new_empty(self._size + margins)
        self._tiles: dict[Batch, list[tuple[Batch, list[_TileRun]]]] = {}

    def run(self, inputs: StepInputs) -> None:
        twins = [
            (sides, own)
            for (_, sides), own in zip(self._stacks, self._own, strict=True)
            if own.left is not sides.left
        ]
        for sides, own in twins:
            foreach_copy_(own[:3], sides[:3])
            foreach_zero_(own[3:])
        inputs, _ = self._lane.begin(inputs, [])
        self._lane.sweep([], partial(self._update, inputs), writes=True)
        for sides, own in twins:
            foreach_add_(sides[3:], [t.to(sides.left.device) for t in own[3:]])

    def _update(self, inputs: StepInputs, batch: Batch) -> None:
        if batch not in self._tiles:
            tiles = pack(self._parts(batch), self._room_for, len(self._scratch))
            self._tiles[batch] = [self._tile(batch, parts) for parts in tiles]
        for tile, pieces in self._tiles[batch]:
            for piece in pieces:
                piece.form_gradient(self._lane.backend)
            self._lane.backend.update(tile, inputs)
            for piece in pieces:
                piece.project_direction(self._lane.backend)

    def _parts(self, batch: Batch) -> Iterator[Operands]:
        for whole in batch.operands:
            width = self._sides[whole.parameter].right.shape[1]
            unit = math.lcm(width, BLOCK)  # Whole rows where they fit, so that none is done twice.
            step = self._size // unit * unit or ceil_div(self._size, BLOCK) * BLOCK
            yield from whole.parts(step, BLOCK)

    def _room_for(self, part: Operands) -> int:
        """The elements of the scratch buffer that it takes, with the rest of its rows."""
        width = self._sides[part.parameter].right.shape[1]
        return ceil_div(part.length + 2 * width + BLOCK, BLOCK) * BLOCK

    def _tile(self, batch: Batch, parts: Sequence[Operands]) -> tuple[Batch, list[_TileRun]]:
        places = zip(parts, accumulate(map(self._room_for, parts), initial=0), strict=False)
        pieces = [_TileRun(p, self._sides[p.parameter], self._scratch[at:]) for p, at in places]
        operands = [p._replace(weight=x.run) for p, x in zip(parts, pieces, strict=True)]
        tile = Batch(batch.variant, operands, batch.chunk, batch.device)
        tile.bind([piece.run for piece in pieces])
        return tile, pieces
