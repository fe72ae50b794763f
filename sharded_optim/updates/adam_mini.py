"""A step of Adam-mini. Its one pass over the gradients gives both the norm and the blocks' sums."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sharded_optim.devices import upload
from sharded_optim.formats.storage import BLOCK_SECOND
from sharded_optim.kernels.work import StepInputs
from sharded_optim.layout.blocks import Reach
from sharded_optim.layout.slot import Slot
from sharded_optim.rules import adam, adam_mini
from sharded_optim.sharding.cut_blocks import CutBlocks
from sharded_optim.updates.adam import AdamUpdater, Step, for_measuring
from sharded_optim.updates.lanes import Launches, Segments, Task


class AdamMiniUpdater(AdamUpdater):
    rule = "adam-mini"
    _can_measure_while_updating = False
    _cut_blocks: CutBlocks | None = None

    def release(self) -> None:
        super().release()
        self._moments: list[Tensor] = []

    def forget_cuts(self) -> None:
        self._cut_blocks = None

    def prepare(
        self,
        active: Sequence[int],
        owned: Sequence[Slot],
        grads: Sequence[Tensor],
        amsgrad: Sequence[bool],
    ) -> None:
        # Ranks rebuild their tables at different times, but they place parameters together.
        placed = [slot for slot in self._partition.slots if slot.placed and slot.blocks]
        if self._cut_blocks is None or self._cut_blocks.parameters != len(placed):
            reaches = {slot.index: slot.reach() for slot in placed}
            self._cut_blocks, self._key = CutBlocks(reaches, self._partition.everyone), None
        super().prepare(active, owned, grads, amsgrad)

    def _build(self, tasks: Sequence[Task]) -> None:
        reaches: dict[int, Reach] = {}
        tasks, lines_at = list(tasks), 0
        for number, (variant, operands, grad) in enumerate(tasks):
            slot = self._partition.slots[operands.parameter]
            if slot.blocks is not None:
                lines = reaches.setdefault(slot.index, slot.reach()).lines
                operands = operands._replace(lines=lines, lines_at=lines_at)
                tasks[number] = Task(replace(variant, axis=lines.axis), operands, grad)
                lines_at += lines.total
        super()._build(tasks)
        by_lines = [for_measuring(task) for task in tasks if task.variant.axis]
        self._line_meter = Launches(self.backend, by_lines, self._device, by_lines=True)
        self._index_blocks(reaches)

    def _index_blocks(self, reaches: dict[int, Reach]) -> None:
        """Vectors over lines, and over blocks, run through the parameters in order."""
        assert self._cut_blocks is not None
        lines = {index: reach.lines.total for index, reach in reaches.items()}
        self._lines_of_parameter = Segments.by_parameter(lines, len(self._terms), self._device)
        heights = _join(reach.lines_in_block for reach in reaches.values())
        self._lines_of_block = Segments(heights, self._device)
        places = _join(self._cut_blocks.places(index, reach) for index, reach in reaches.items())
        self._block_of_line, self._parameter_of_block, self._sizes, self._cut, self._places = (
            upload(vector, self._device)
            for vector in (
                torch.repeat_interleave(heights),
                _join(torch.full_like(reach.sizes, index) for index, reach in reaches.items()),
                _join(reach.sizes for reach in reaches.values()),
                (places >= 0).nonzero().flatten(),
                places[places >= 0],
            )
        )
        self._moments = [self._store.fields[index][BLOCK_SECOND].codes for index in reaches]

    def _measure(self, grads: Sequence[Tensor]) -> Tensor:
        self._line_squares = self._lines_of_block.vector()
        self._line_meter.run(grads, partial(self.backend.line_squares, squares=self._line_squares))
        return super()._measure(grads) + self._lines_of_parameter.sum(self._line_squares)

    def _take_statistics(self, step: Step) -> StepInputs:
        settings = self._settings.read(step.groups)
        coefficients = adam.coefficients(settings, self._store.steps, step.grad_factor)
        inputs, squares = self._inputs(coefficients, step), self._block_squares()
        if not self._moments:
            return inputs
        by_parameter = adam_mini.block_coefficients(coefficients)
        c = adam_mini.BlockCoefficients(
            *(values.index_select(0, self._parameter_of_block) for values in by_parameter)
        )
        stored = torch.cat(self._moments)
        before = stored.double()
        after = adam_mini.second_moments(c, before, squares / self._sizes)
        kept = torch.where(step.skipped > 0, before, after)
        parts = kept.to(stored.dtype).split([len(moments) for moments in self._moments])
        torch._foreach_copy_(self._moments, parts)
        inverses = adam_mini.inverse_denominators(c, after)
        return inputs._replace(inverses=inverses.index_select(0, self._block_of_line))

    def _block_squares(self) -> Tensor:
        """Of whole blocks. Only those that a cut crosses are communicated."""
        assert self._cut_blocks is not None
        squares = self._lines_of_block.sum(self._line_squares)
        if self._cut_blocks.count:
            shared = squares.new_zeros(self._cut_blocks.count)
            shares = self._shares[self._parameter_of_block[self._cut]]
            shared[self._places] = squares[self._cut] * shares
            self._partition.everyone.sum(shared)
            squares[self._cut] = shared[self._places]
        return squares


def _join(vectors: Iterable[Tensor]) -> Tensor:
    return torch.cat([torch.zeros(0, dtype=torch.int64, device="cpu"), *vectors])
