"""Muon's part of a step: momentum, the way to the workers and back, and the update, wave by wave.

All waves use the same few buffers. While one is orthogonalised, the next is on its way to the
workers and the last on its way back.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim.engine.rule import Phase, Step, with_coefficients
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.formats.floats import BLOCK
from sharded_optim.formats.storage import AVERAGE, FIRST, MASTER, Storage
from sharded_optim.kernels.formulas import Formula
from sharded_optim.kernels.lanes import Lane, Task
from sharded_optim.kernels.work import Variant
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.optimizers.muon.schedule import Wave
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.whole import Assignment, Ends, Transfer


class _Planned(NamedTuple):
    blending: list[Lane]  # They update the momentum, and leave the blend in `fragments`.
    inward: Transfer
    stacks: list[tuple[int, Tensor]]  # Matrices of one group and shape.
    outward: Transfer
    updating: list[Lane]
    fragments: list[Tensor]


class Waves(Phase):
    def __init__(
        self,
        state: ShardedState,
        active: Sequence[Slot],
        tasks: Sequence[Task],
        waves: Sequence[tuple[torch.dtype, Wave]],
    ) -> None:
        """No wave may be left out, even if it is empty: that would reorder our messages."""
        self._state, self._taken = state, {slot.index for slot in active}
        self._tasks = {task.operands.parameter: task for task in tasks}
        self._blend_inputs = with_coefficients(state.device, shrink=0, rate=-1)
        self._update_inputs = with_coefficients(state.device, grad_factor=1)

        def buffer(size_of: Callable[[int], int], allocate: Any = torch.empty) -> Tensor:
            sizes = (size_of(number) * dtype.itemsize for number, (dtype, _) in enumerate(waves))
            nbytes = ceil_div(max(sizes, default=0), 8) * 8
            return allocate(nbytes, dtype=torch.uint8, device=state.device)

        # A kernel multiplies what it finds here by 0, so each type needs zeros of its own.
        rooms = Counter[torch.dtype]()
        for dtype, wave in waves:
            rooms[dtype] = max(rooms[dtype], sum(map(_room_for, wave)))
        fragments = {
            d: torch.zeros(size, dtype=d, device=state.device) for d, size in rooms.items()
        }
        wholes = buffer(lambda at: sum(job.box.shape.numel() for job in self._own(waves[at][1])))
        self._waves = [self._plan(wave, fragments[d], wholes.view(d)) for d, wave in waves]
        inward = buffer(lambda at: self._waves[at].inward.size)
        outward = buffer(lambda at: self._waves[at].outward.size)
        for (dtype, _), planned in zip(waves, self._waves, strict=True):
            planned.inward.use(inward.view(dtype))
            planned.outward.use(outward.view(dtype))
        self._scratch = [
            (each.untyped_storage(), each.nbytes) for each in (wholes, inward, outward)
        ]
        for storage, _ in self._scratch:
            storage.resize_(0)

    def adapt(self, task: Task) -> Task | None:
        return None if task.operands.parameter in self._taken else task

    def run(self, step: Step) -> Step:
        if not self._waves or (step.inputs.skip.is_cpu and step.inputs.skip):
            return step
        blending, updating = self._blend_inputs(step.inputs), self._update_inputs(step.inputs)

        def send(wave: _Planned) -> None:
            for lane in wave.blending:
                inputs, grads = lane.begin(blending, step.grads)
                lane.sweep(grads, partial(lane.backend.update, inputs=inputs), writes=True)
            wave.inward.start()

        def update(wave: _Planned) -> None:
            wave.outward.finish()
            step.update(wave.updating, wave.fragments, updating)

        waves, rules = self._waves, list[Any](step.rules)
        with self._holding_scratch(), torch.autocast(self._state.device.type, enabled=False):
            send(waves[0])
            for number, wave in enumerate(waves):
                wave.inward.finish()
                if number + 1 < len(waves):
                    send(waves[number + 1])
                for group, stack in wave.stacks:
                    rules[group].orthogonalize(stack)
                if number > 0:
                    update(waves[number - 1])
                wave.outward.start()
            update(waves[-1])
        return step

    @contextmanager
    def _holding_scratch(self) -> Iterator[None]:
        """Between steps it is free for activations. Its views outlast that, as FSDP2's do."""
        for storage, nbytes in self._scratch:
            storage.resize_(nbytes)
        yield
        for storage, _ in self._scratch:
            storage.resize_(0)

    def _own(self, wave: Wave) -> list[Assignment]:
        rank = self._state.everyone.rank
        return [job for jobs in wave.values() for job in jobs if job.worker == rank]

    def _plan(self, wave: Wave, fragments: Tensor, wholes: Tensor) -> _Planned:
        places = zip(wave, accumulate(map(_room_for, wave), initial=0), strict=False)
        own = {
            slot: fragments[at : at + slot.part.length] for slot, at in places if slot.part.length
        }
        alike: dict[tuple[int, int, int], list[Assignment]] = {}
        for job in self._own(wave):
            assert job.slot.treatment.matrices is not None
            shape = job.slot.treatment.matrices.shape_of(job.box)
            alike.setdefault((job.slot.group, *shape), []).append(job)
        stacks, boxes, at = [], {}, 0
        for (group, rows, columns), jobs in alike.items():
            stack = wholes[at : (at := at + len(jobs) * rows * columns)].view(-1, rows, columns)
            stacks.append((group, stack))
            for (slot, _, _, box), matrix in zip(jobs, stack, strict=True):
                assert slot.treatment.matrices is not None
                boxes[slot, box] = slot.treatment.matrices.as_box(matrix, box)
        routes = [
            (job, Ends(own.get(slot), boxes.get((slot, job.box))))
            for slot, jobs in wave.items()
            for job in jobs
        ]
        pairs = [(self._tasks[slot.index], fragment) for slot, fragment in own.items()]
        return _Planned(
            self._state.lanes([_blending(task, fragment) for task, fragment in pairs]),
            Transfer(routes, self._state.everyone, is_inward=True),
            stacks,
            Transfer(routes, self._state.everyone, is_inward=False),
            self._state.lanes([_updating(t, x.dtype, place) for place, (t, x) in enumerate(pairs)]),
            list(own.values()),
        )


def _room_for(slot: Slot) -> int:
    """Fragments begin on blocks, which lets the kernels use wide accesses."""
    return ceil_div(slot.part.length, BLOCK) * BLOCK


def _blending(task: Task, fragment: Tensor) -> Task:
    """SGD's update of a weight that is first multiplied by 0 leaves its direction there."""
    variant, operands, grad = task.keeping(FIRST)
    storage = Storage(fragment.dtype, variant.storage.first, variant.storage.second, "none")
    stochastic = variant.stochastic and storage.first in ("fp8", "int8")
    blends = Variant(
        storage, variant.grad_dtype, variant.formula, stochastic, stochastic and variant.has_gaps
    )
    return Task(blends, operands._replace(weight=fragment, coded=()), grad)


def _updating(task: Task, dtype: torch.dtype, place: int) -> Task:
    variant, operands, _ = task.keeping(MASTER, AVERAGE)
    return Task(replace(variant, grad_dtype=dtype, formula=Formula.SGD), operands, place)
