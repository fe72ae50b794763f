"""Derives fresh scales and codes from the masters of quantized weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from sharded_optim._torch.tensors import foreach_copy_
from sharded_optim.formats.storage import MASTER
from sharded_optim.kernels.lanes import Lane, Task
from sharded_optim.kernels.reference import ReferenceBackend
from sharded_optim.kernels.work import Backend, Batch, Scales, Scaling, Variant
from sharded_optim.quant.protocol import Quantizer, raise_maxima
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot


class ScaleVector:
    """A place for each scale of the full tensors. Each rank fills in the maxima that it has, so
    one all-reduce is right under any split, and all ranks can derive every scale."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self.slots = sorted(slots, key=lambda slot: slot.quantized.quantizer.name)
        self.own: dict[Slot, slice] = {}  # Those of the local tensor.
        self._spans: list[tuple[Quantizer, slice]] = []
        self.length = 0
        for quantizer, alike in groupby(self.slots, key=lambda slot: slot.quantized.quantizer):
            begin = self.length
            for slot in alike:
                box, sibling = slot.split.box, slot.split.sibling
                count, offset = (box.whole[0], box.offsets[0]) if quantizer.per_row else (1, 0)
                first = self.length + sibling.number * count + offset
                self.own[slot] = slice(first, first + len(slot.quantized.scales))
                self.length += sibling.of * count
            self._spans.append((quantizer, slice(begin, self.length)))

    def scales(self, maxima: Tensor) -> Tensor:
        return torch.cat([maxima[:0], *(q.scales(maxima[span]) for q, span in self._spans)])


def vector_for(partition: Partition) -> ScaleVector:
    """It is the same on all ranks, whichever of their experts have gradients or state."""
    return ScaleVector(slot for slot in partition.quantized if slot.placed and not slot.group_size)


def scales_of(fragments: Mapping[Slot, Tensor], partition: Partition) -> dict[Slot, Tensor]:
    """Collective. The scales of the local tensors whose fragments have these values."""
    vector = vector_for(partition)
    maxima = torch.zeros(vector.length, dtype=torch.float32, device=partition.device)
    for slot, values in fragments.items():
        own = maxima[vector.own[slot]]
        raise_maxima(slot.quantized.quantizer, values, slot.part.start, slot.shape[1], own)
    if vector.length:
        partition.everyone.maximum(maxima.view(torch.int32))
    scales = vector.scales(maxima)
    return {slot: scales[vector.own[slot]] for slot in fragments}


class Requantizer:
    """The update finds the maxima on its way, and a pass over the masters then writes the codes.

    A group lies within one fragment, so there the update itself writes the codes and the scales.
    """

    def __init__(self, partition: Partition, active: Iterable[Slot]) -> None:
        self._partition, self._vector = partition, vector_for(partition)
        self._active = [slot for slot in active if not slot.group_size]
        self.lanes: list[Lane] = []

    def marked(self, task: Task) -> Task:
        """A quantized weight's update, with what it takes to find maxima or to code groups."""
        slot = self._partition.slots[task.operands.parameter]
        if not slot.is_quantized:
            return task
        variant = replace(task.variant, quantizer=slot.quantized.quantizer)
        if slot.group_size:
            coded = slot.own_memory(), slot.own_scales()
            return Task(variant, task.operands._replace(coded=coded), task.grad)
        scales = Scales(slot.shape[1], self._vector.own[slot].start)
        return Task(variant, task.operands._replace(scales=scales), task.grad)

    def tasks(self, updates: Iterable[Task]) -> list[Task]:
        """They have the masters alone, so that offloaded moments stay where they are."""
        tasks, plain = [], Variant.for_measuring(torch.float32)
        for variant, operands, _ in updates:
            if variant.quantizer is not None and not operands.coded:
                codes = self._partition.slots[operands.parameter].own_memory()
                operands = operands._replace(weight=codes, state={MASTER: operands.state[MASTER]})
                tasks.append(Task(replace(plain, quantizer=variant.quantizer), operands, None))
        return tasks

    def zeros(self, device: torch.device) -> Tensor:
        return torch.zeros(self._vector.length, dtype=torch.float32, device=device)

    def run(self, found: Iterable[Tensor], skipped: Tensor) -> None:
        """`found` holds each lane's maxima."""
        if not self._vector.length:
            return
        maxima = self.zeros(skipped.device)
        for of_lane in found:
            maxima = maxima.maximum(of_lane.to(skipped.device))
        self._partition.everyone.maximum(maxima.view(torch.int32))
        scales = self._vector.scales(maxima)
        for lane in self.lanes:
            scaling, _ = lane.begin(Scaling(scales, skipped), [])
            lane.sweep([], partial(_requantize, lane.backend, scaling), False, writes_weights=True)
        if self._active:
            kept = [slot.quantized.scales for slot in self._active]
            fresh = torch.cat([scales[self._vector.own[slot]] for slot in self._active])
            chosen = torch.where(skipped > 0, torch.cat(kept), fresh)
            foreach_copy_(kept, chosen.split([len(scales) for scales in kept]))


def _has_kernels(batch: Batch) -> bool:
    """If not, the plain-torch backend calls the quantizer's hooks."""
    return batch.variant.quantizer is not None and batch.variant.quantizer._format is not None


def update_and_measure(update: Callable[..., None], maxima: Tensor, batch: Batch) -> None:
    finds_maxima = _has_kernels(batch) and not batch.operands[0].coded
    update(batch, maxima=maxima if finds_maxima else None)
    if batch.variant.quantizer is not None and not _has_kernels(batch):
        ReferenceBackend().weight_maxima(batch, maxima)


def _requantize(backend: Backend, scaling: Scaling, batch: Batch) -> None:
    (backend if _has_kernels(batch) else ReferenceBackend()).requantize(batch, scaling)
