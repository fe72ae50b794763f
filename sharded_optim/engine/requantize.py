"""Derives fresh scales and codes from the masters of quantized weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from sharded_optim._torch_internals import version_of
from sharded_optim.formats.storage import MASTER, MASTER_FIELD
from sharded_optim.kernels.lanes import Lane, Task
from sharded_optim.kernels.reference import ReferenceBackend
from sharded_optim.kernels.work import Backend, Batch, Scales, Scaling, Variant
from sharded_optim.quant.protocol import Quantizer, pieces_of, raise_maxima
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.store import StateStore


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
                first = self.length + (slot.split.box.offsets[0] if quantizer.per_row else 0)
                self.own[slot] = slice(first, first + len(slot.quantized.scales))
                self.length += slot.split.box.whole[0] if quantizer.per_row else 1
            self._spans.append((quantizer, slice(begin, self.length)))

    def scales(self, maxima: Tensor) -> Tensor:
        return torch.cat([maxima[:0], *(q.scales(maxima[span]) for q, span in self._spans)])


class Requantizer:
    """The update finds the maxima on its way, and a pass over the masters then writes the codes."""

    def __init__(self, partition: Partition, active: Iterable[Slot]) -> None:
        self._partition, self._vector = partition, ScaleVector(active)
        self.lanes: list[Lane] = []

    def marked(self, task: Task) -> Task:
        """A quantized weight's update, with what it takes to find the maxima."""
        slot = self._partition.slots[task.operands.parameter]
        if not slot.is_quantized:
            return task
        variant = replace(task.variant, quantizer=slot.quantized.quantizer)
        scales = Scales(slot.shape[1], self._vector.own[slot].start)
        return Task(variant, task.operands._replace(scales=scales), task.grad)

    def tasks(self, updates: Iterable[Task]) -> list[Task]:
        """They have the masters alone, so that offloaded moments stay where they are."""
        tasks, plain = [], Variant.for_measuring(torch.float32)
        for variant, operands, _ in updates:
            if variant.quantizer is not None:
                codes = self._partition.slots[operands.parameter].own_codes()
                operands = operands._replace(weight=codes, state={MASTER: operands.state[MASTER]})
                tasks.append(Task(replace(plain, quantizer=variant.quantizer), operands, None))
        return tasks

    def zeros(self, device: torch.device) -> Tensor:
        return torch.zeros(self._vector.length, dtype=torch.float32, device=device)

    def run(self, found: Iterable[Tensor], skipped: Tensor) -> None:
        """`found` holds each lane's maxima."""
        maxima = self.zeros(skipped.device)
        for of_lane in found:
            maxima = maxima.maximum(of_lane.to(skipped.device))
        scales = self._vector.scales(self._agree(maxima))
        for lane in self.lanes:
            scaling, _ = lane.begin(Scaling(scales, skipped), [])
            lane.sweep([], partial(_requantize, lane.backend, scaling), False, writes_weights=True)
        if self._vector.slots:
            kept = [slot.quantized.scales for slot in self._vector.slots]
            fresh = torch.cat([scales[own] for own in self._vector.own.values()])
            chosen = torch.where(skipped > 0, torch.cat(kept), fresh)
            torch._foreach_copy_(kept, chosen.split([len(scales) for scales in kept]))

    def _agree(self, maxima: Tensor) -> Tensor:
        """The statistics of all layers' inputs travel along, those of frozen layers too."""
        everyone = self._partition.everyone
        if everyone.world == 1:
            return maxima
        kept = [slot.quantized.contents[2] for slot in self._partition.quantized]
        message = torch.cat([maxima.view(torch.int32), *(t.to(maxima.device) for t in kept)])
        everyone.maximum(message)
        torch._foreach_copy_(kept, message[len(maxima) :].split(2))
        return message[: len(maxima)].view(torch.float32)


def _has_kernels(batch: Batch) -> bool:
    """If not, the plain-torch backend calls the quantizer's hooks."""
    return batch.variant.quantizer is not None and batch.variant.quantizer._format is not None


def update_and_measure(update: Callable[..., None], maxima: Tensor, batch: Batch) -> None:
    update(batch, maxima=maxima if _has_kernels(batch) else None)
    if batch.variant.quantizer is not None and not _has_kernels(batch):
        ReferenceBackend().weight_maxima(batch, maxima)


def _requantize(backend: Backend, scaling: Scaling, batch: Batch) -> None:
    (backend if _has_kernels(batch) else ReferenceBackend()).requantize(batch, scaling)


class Reconciler:
    """Lets a weight win wherever it is not what its master gives, as after loading the model."""

    def __init__(self, partition: Partition, store: StateStore) -> None:
        self._partition, self._store = partition, store
        self._seen: list[object] = []

    def sees_edits(self) -> bool:
        """Whether anyone else may have written codes or scales since `note_writes`."""
        return bool(self._partition.quantized) and self._marks() != self._seen

    def note_writes(self) -> None:
        self._seen = self._marks() if self._partition.quantized else []

    def run(self) -> None:
        """Collective."""
        slots = self._with_masters()
        if slots:
            vector = ScaleVector(slots)
            maxima = torch.zeros(vector.length, dtype=torch.float32, device=self._partition.device)
            for slot, own in vector.own.items():
                quantizer, master = slot.quantized.quantizer, self._master(slot)
                raise_maxima(quantizer, master, slot.part.start, slot.shape[1], maxima[own])
            self._partition.everyone.maximum(maxima.view(torch.int32))
            scales = vector.scales(maxima)
            for slot, own in vector.own.items():
                self._adopt(slot, scales[own] == slot.quantized.scales)
        self.note_writes()

    def _adopt(self, slot: Slot, keeps_scale: Tensor) -> None:
        weight, run = slot.quantized, self._master(slot)
        quantizer = weight.quantizer
        for piece in pieces_of(slot.part.start, len(run), slot.shape[1]):
            master = piece.of(run).to(weight.device)
            codes = piece.of(slot.own_codes(), quantizer.packing)
            scales = piece.lines(weight.scales, quantizer.per_row)[:, None]
            derived = quantizer.quantize(master, scales).contiguous()
            same = derived.view(torch.uint8) == codes.view(torch.uint8)
            groups = piece.rows, master.shape[1] // quantizer.group, -1
            stays = same.view(groups).all(dim=2, keepdim=True)
            stays &= piece.lines(keeps_scale, quantizer.per_row)[:, None, None]
            adopted = quantizer.dequantize(codes, scales).reshape(groups)
            piece.of(run).copy_(torch.where(stays, master.view(groups), adopted).flatten(1))

    def _with_masters(self) -> Sequence[Slot]:
        return [slot for slot in self._partition.quantized if slot.index in self._store.fields]

    def _master(self, slot: Slot) -> Tensor:
        return self._store.fields[slot.index][MASTER_FIELD].codes

    def _marks(self) -> list[object]:
        inner = (t for slot in self._with_masters() for t in slot.quantized.contents[:2])
        return [(tensor.data_ptr(), version_of(tensor)) for tensor in inner]
