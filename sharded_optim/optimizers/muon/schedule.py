"""Decides which rank orthogonalises each matrix, and in which wave.

It depends only on who holds what, so all ranks that hold a parameter decide alike for it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from sharded_optim.layout.regions import Run
from sharded_optim.sharding.holdings import Holding
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.whole import Assignment, legs_of

# A rank works on so many elements in one wave, unless a single tensor gives it more.
WAVE_ELEMENTS = 1 << 24

Wave = dict[Slot, list[Assignment]]


def cost_of(job: Assignment) -> int:
    """The multiplications of one iteration."""
    assert job.slot.treatment.matrices is not None
    short, long = sorted(job.slot.treatment.matrices.shape_of(job.box))
    return short * short * (2 * long + short)


def schedule(
    holdings: Mapping[Slot, Sequence[Holding]], kind_of: Callable[[Slot], Hashable]
) -> list[Wave]:
    """Only tensors of one kind share a wave."""
    jobs, waves = _assign(holdings), list[tuple[Hashable, Counter[int], Wave]]()
    for slot in sorted(jobs, key=lambda s: (s.split.sibling.of, -max(map(cost_of, jobs[s])))):
        needs = Counter[int]()
        for job in jobs[slot]:
            needs[job.worker] += job.box.shape.numel()
        for kind, loads, wave in waves:
            if kind == kind_of(slot) and all(
                not loads[rank] or loads[rank] + more <= WAVE_ELEMENTS
                for rank, more in needs.items()
            ):
                loads.update(needs)
                wave[slot] = jobs[slot]
                break
        else:
            waves.append((kind_of(slot), needs, {slot: jobs[slot]}))
    return [wave for *_, wave in waves]


def _assign(holdings: Mapping[Slot, Sequence[Holding]]) -> Wave:
    """A matrix that a rank holds whole stays there. The others then even out the load.

    Plain experts come last, since ranks do not see each other's.
    """
    choices = [choice for slot, its in holdings.items() for choice in _choices(slot, its)]

    def turn(choice: tuple[Assignment, Sequence[int]]) -> tuple[int, ...]:
        job, candidates = choice
        return job.slot.split.sibling.of, len(candidates), -cost_of(job)

    loads, jobs = Counter[int](), Wave()
    for job, candidates in sorted(choices, key=turn):
        worker = min(candidates, key=loads.__getitem__)
        loads[worker] += cost_of(job)
        jobs.setdefault(job.slot, []).append(job._replace(worker=worker))
    return jobs


def _choices(slot: Slot, holdings: Sequence[Holding]) -> Iterator[tuple[Assignment, Sequence[int]]]:
    """Each of its matrices, with the ranks that could work on it."""
    assert slot.treatment.matrices is not None
    ranks = [holding.rank for holding in holdings]
    reaches = [(holding, *_reach(holding, slot)) for holding in holdings]
    for box in slot.treatment.matrices.boxes(slot.split.box.whole):
        first, end = box.offsets[0], box.offsets[0] + box.shape[0]
        job = Assignment(
            slot, [its for its, low, high in reaches if low < end and first < high], 0, box
        )
        held = Counter[int]()
        for leg in legs_of(job, is_inward=False):
            held[leg.holder] += math.prod(leg.shape)
        yield job, [rank for rank, count in held.items() if count == box.shape.numel()] or ranks


def _reach(holding: Holding, slot: Slot) -> tuple[int, int]:
    """Along the first dimension. It spares looking at every rank for every expert."""
    boxes = list(Run(holding.box, slot.order, *holding.span).boxes())
    ends = [end for offsets, shape in boxes for end in (offsets[0], offsets[0] + shape[0])]
    return min(ends, default=0), max(ends, default=0)
