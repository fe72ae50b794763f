"""Derives fresh scales and codes from the masters of quantized weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from sharded_optim._torch_internals import version_of
from sharded_optim.formats.storage import MASTER
from sharded_optim.kernels.reference import ReferenceBackend
from sharded_optim.kernels.work import Backend, Batch, Operands, Scaling, Variant
from sharded_optim.layout.blocks import Axis, Lines
from sharded_optim.layout.slot import Slot
from sharded_optim.quant.protocol import Quantizer, pieces_of, raise_maxima
from sharded_optim.sharding.partition import Partition
from sharded_optim.state.store import StateStore
from sharded_optim.updates.lanes import Lane, Task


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
                first = self.length + (slot.box.offsets[0] if quantizer.per_row else 0)
                self.own[slot] = slice(first, first + len(slot.quantized.scales))
                self.length += slot.box.whole[0] if quantizer.per_row else 1
            self._spans.append((quantizer, slice(begin, self.length)))

    def scales(self, maxima: Tensor) -> Tensor:
        return torch.cat([maxima[:0], *(q.scales(maxima[span]) for q, span in self._spans)])


class Requantizer:
    def __init__(self, partition: Partition, active: Iterable[Slot]) -> None:
        self._partition, self._vector = partition, ScaleVector(active)
        self.lanes: list[Lane] = []

    def tasks(self, store: StateStore) -> list[Task]:
        """They have the masters alone, so that offloaded moments stay where they are."""
        tasks = []
        for slot in sorted(self._vector.slots, key=lambda slot: slot.index):
            if slot.stop > slot.start:
                quantizer, master = slot.quantized.quantizer, store.fields[slot.index][MASTER]
                axis = Axis.ROWS if quantizer.per_row else Axis.NONE
                operands = Operands(
                    *(slot.index, slot.start, slot.stop - slot.start),
                    weight=slot.own_codes(),
                    state={MASTER: master},
                    lines=Lines(axis, slot.shape[1]),
                    lines_at=self._vector.own[slot].start,
                )
                tasks.append(Task(Variant.for_quantizing(quantizer, axis), operands, None))
        return tasks

    def run(self, skipped: Tensor) -> None:
        maxima = skipped.new_zeros(self._vector.length, dtype=torch.float32)
        for lane in self.lanes:
            own, _ = lane.begin(maxima, [])
            lane.sweep([], partial(_find_maxima, lane.backend, own), writes=False)
            if own is not maxima:
                maxima.copy_(own)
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
        kept = [slot.quantized.contents[2] for slot in self._partition.quantized()]
        message = torch.cat([maxima.view(torch.int32), *(t.to(maxima.device) for t in kept)])
        everyone.maximum(message)
        torch._foreach_copy_(kept, message[len(maxima) :].split(2))
        return message[: len(maxima)].view(torch.float32)


def _runner(backend: Backend, batch: Batch) -> Backend:
    """The plain-torch backend is the one that calls a quantizer's hooks."""
    assert batch.variant.quantizer is not None
    return ReferenceBackend() if batch.variant.quantizer._format is None else backend


def _find_maxima(backend: Backend, maxima: Tensor, batch: Batch) -> None:
    _runner(backend, batch).weight_maxima(batch, maxima)


def _requantize(backend: Backend, scaling: Scaling, batch: Batch) -> None:
    _runner(backend, batch).requantize(batch, scaling)


class Reconciler:
    """Lets a weight win wherever it is not what its master gives, as after loading the model."""

    def __init__(self, partition: Partition, store: StateStore) -> None:
        self._partition, self._store = partition, store
        self._seen: list[object] = []

    def sees_edits(self) -> bool:
        """Whether anyone else may have written codes or scales since `note_writes`."""
        return self._marks() != self._seen

    def note_writes(self) -> None:
        self._seen = self._marks()

    def run(self) -> None:
        """Collective."""
        slots = self._with_masters()
        if slots:
            vector = ScaleVector(slots)
            maxima = torch.zeros(vector.length, dtype=torch.float32, device=self._partition.device)
            for slot, own in vector.own.items():
                quantizer, master = slot.quantized.quantizer, self._master(slot)
                raise_maxima(quantizer, master, slot.start, slot.shape[1], maxima[own])
            self._partition.everyone.maximum(maxima.view(torch.int32))
            scales = vector.scales(maxima)
            for slot, own in vector.own.items():
                self._adopt(slot, scales[own] == slot.quantized.scales)
        self.note_writes()

    def _adopt(self, slot: Slot, keeps_scale: Tensor) -> None:
        weight, run = slot.quantized, self._master(slot)
        quantizer = weight.quantizer
        for piece in pieces_of(slot.start, len(run), slot.shape[1]):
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
        return [slot for slot in self._partition.quantized() if slot.index in self._store.fields]

    def _master(self, slot: Slot) -> Tensor:
        return self._store.fields[slot.index][MASTER].codes

    def _marks(self) -> list[object]:
        inner = (t for slot in self._with_masters() for t in slot.quantized.contents[:2])
        return [(tensor.data_ptr(), version_of(tensor)) for tensor in inner]
