"""Adam-mini (Zhang et al., 2025): AdamW with one second moment for each block of a tensor.

The pass that measures the gradients also gives the sums of their lines, which make up the blocks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sharded_optim.devices import upload
from sharded_optim.engine.rule import Extension, Group, Phase, Step
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.formats.storage import BLOCK_SECOND, Field
from sharded_optim.kernels.lanes import Meter, Task
from sharded_optim.kernels.work import MOST_BLOCKS, BlockRun, BlockRuns
from sharded_optim.optimizers.adam.rule import EXP_AVG, EXP_AVG_SQ, AdamRule
from sharded_optim.optimizers.adam_mini.cut_blocks import CutBlocks
from sharded_optim.sharding.slot import Slot

BLOCK_EXP_AVG_SQ = Field("block_exp_avg_sq", BLOCK_SECOND)


class AdamMiniRule(AdamRule):
    name = "adam-mini"
    fields = EXP_AVG, EXP_AVG_SQ  # A tensor that has blocks keeps BLOCK_EXP_AVG_SQ for the second.

    def __init__(self, group: Group) -> None:
        if group["l2"] or group["amsgrad"]:
            raise ValueError("AdamMini has neither l2 nor amsgrad: use weight_decay, or AdamW")
        super().__init__({**group, "decoupled_weight_decay": True})

    def new_extension(self, state: ShardedState) -> Extension:
        return _BlockMoments(state)


class _BlockMoments(Extension):
    def __init__(self, state: ShardedState) -> None:
        self._state = state

    def follow_cuts(self) -> None:
        slots = (slot for slot in self._state.slots if slot.placed and slot.treatment.blocks)
        self._cut_blocks = CutBlocks({s: s.reach() for s in slots}, self._state.everyone)

    def plan(self, active: Sequence[Slot], tasks: Sequence[Task], meter: Meter) -> Phase:
        slots = [slot for slot in active if slot.treatment.blocks and slot.part.length]
        rows = [row for slot in slots for row in self._runs_of(slot, meter.lines_at[slot.index])]
        return _BlockPhase(self._state, rows, meter.sums.partials[0], self._cut_blocks.count)

    def _runs_of(self, slot: Slot, lines_at: int) -> Iterator[tuple[BlockRun, Tensor]]:
        reach, moments = slot.reach(), self._state.store.fields[slot.index][BLOCK_EXP_AVG_SQ].codes
        places = self._cut_blocks.places(slot, reach)
        traits = torch.stack([reach.lines_in_block, reach.sizes, places >= 0], dim=1)
        kinds, counts = traits.unique_consecutive(dim=0, return_counts=True)
        at = 0
        for (lines, size, _), count in zip(kinds.tolist(), counts.tolist(), strict=True):
            for own in moments[at : at + count].split(MOST_BLOCKS):
                where = lines_at, own.data_ptr(), own.dtype == torch.float64, int(places[at])
                yield BlockRun(slot.index, len(own), lines, size, *where), own
                at, lines_at = at + len(own), lines_at + len(own) * lines


class _BlockPhase(Phase):
    def __init__(
        self, state: ShardedState, rows: list[tuple[BlockRun, Tensor]], lines: Tensor, cut: int
    ) -> None:
        """`cut` is the number of blocks, in the whole model, that no single rank holds whole."""

        def integers(values: Sequence[object]) -> Tensor:
            return upload(torch.tensor(values, dtype=torch.int64, device="cpu"), state.device)

        self._backend, self._everyone = state.offloader.backend, state.everyone
        self._runs = BlockRuns(integers([run for run, _ in rows]), rows)
        self._lines, self._inverses = lines, torch.zeros_like(lines)
        self._completed = lines.new_zeros(cut)
        # The lines that we hold of each cut block, in the order of the blocks.
        runs = [run for run, _ in rows if run.completed_at >= 0]
        heights, shares = [0] * cut, [0.0] * cut
        for run in runs:
            span = slice(run.completed_at, run.completed_at + run.blocks)
            heights[span] = [run.lines] * run.blocks
            shares[span] = [1 / state.partition.copies(state.slots[run.parameter])] * run.blocks
        self._cut_lines = integers(
            [r.lines_at + n for r in runs for n in range(r.blocks * r.lines)]
        )
        self._offsets, self._shares = integers([0, *heights]).cumsum(0), state.floats(shares)

    def run(self, step: Step) -> Step:
        if self._completed.numel():
            self._complete_cut_blocks()
        inputs = step.inputs._replace(inverses=self._inverses)
        if self._runs.rows:
            self._backend.update_blocks(self._runs, self._lines, self._completed, inputs)
        return step._replace(inputs=inputs)

    def _complete_cut_blocks(self) -> None:
        if len(self._cut_lines):
            # Checking the offsets would wait for the device.
            lines = self._lines[self._cut_lines]
            own = torch.segment_reduce(lines, "sum", offsets=self._offsets, unsafe=True, initial=0)
            torch.mul(own, self._shares, out=self._completed)
        else:
            self._completed.zero_()
        self._everyone.sum(self._completed)
