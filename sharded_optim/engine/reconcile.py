"""Lets a quantized weight win wherever it is not what its master gives, as after a load."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sharded_optim._torch.tensors import version_of
from sharded_optim.engine.requantize import scales_of
from sharded_optim.formats.floats import Stored
from sharded_optim.formats.storage import MASTER_FIELD, MASTER_FIELDS
from sharded_optim.quant import coding
from sharded_optim.quant.weight import GROUP_WATCHERS, QuantizedWeight
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.stand_in import StandIn
from sharded_optim.state.store import StateStore

# By a master's dtype: what narrowing it may have changed, when it was loaded from a wider one.
_SLACK = {torch.float32: 0.0, torch.bfloat16: 2.0**-14, torch.float16: 2.0**-9}


class Reconciler:
    def __init__(self, partition: Partition, store: StateStore) -> None:
        self._partition, self._store = partition, store
        self._seen: list[object] = []
        GROUP_WATCHERS.add(self)

    def before_dropping_groups(self, weight: QuantizedWeight) -> None:
        """Its cuts stay. Its scales leave the bucket, and its master becomes an fp32 one."""
        slot = next((s for s in self._partition.quantized if s.placed and s.weight is weight), None)
        if slot is None:
            return
        store = self._store
        if (storage := store.storages[slot.index]).weight != torch.float32:
            if slot.index in store.fields:
                if store.steps[slot.index] > 0:
                    raise ValueError(
                        f"{slot.label} was saved without groups, which needs an fp32 master, and "
                        "it has a narrow one already: load the model before the optimizer, or "
                        "pass group_size=None to quantize_linears"
                    )
                store.drop(slot.index)
            store.drop_reservations()
            store.storages[slot.index] = replace(storage, weight=torch.float32, master="none")
        slot.part = replace(slot.part, scales_home=None)
        for bucket in self._partition.buckets:
            if [each for each in bucket.slots if each.group_size] == [slot]:
                del bucket.buffers[1:]

    def sees_edits(self) -> bool:
        """Whether anyone else may have written codes or scales since `note_writes`."""
        return bool(self._partition.quantized) and self._marks() != self._seen

    def note_writes(self) -> None:
        self._seen = self._marks() if self._partition.quantized else []

    def run(self) -> None:
        """Collective. Replaces each master by its codes' values wherever it would not give them."""
        slots, fields = self._with_masters(), self._store.fields
        masters = {s: fields[s.index][MASTER_FIELD].codes for s in slots if not s.group_size}
        scales = scales_of(masters, self._partition)
        for slot in slots:
            self._adopt(slot, scales.get(slot))
        self.note_writes()

    @contextmanager
    def previewing(self, ranks: Communicator) -> Iterator[None]:
        """Collective. In the block, quantized weights' masters agree with the model's codes.

        Only copies follow edited codes, since the script may yet swap the earlier ones back in.
        """
        if not any(ranks.gather_objects(self.sees_edits())):
            yield
            return
        store = self._store
        live = {slot.index: store.fields[slot.index] for slot in self._with_masters()}
        try:
            with ranks.failing_together(RuntimeError, MemoryError):
                for index, fields in live.items():
                    store.fields[index] = fields | {
                        field: Stored(fields[field].codes.to("cpu", copy=True))
                        for field in fields.keys() & MASTER_FIELDS
                    }
            Reconciler(self._partition, store).run()
            yield
        finally:
            store.fields.update(live)

    def _adopt(self, slot: Slot, masters_scales: Tensor | None) -> None:
        quantizer: Any = slot.quantized.quantizer
        slack = _SLACK[self._store.storages[slot.index].weight]
        for piece, codes, scales in slot.own_pieces(0, slot.part.length):
            master = self._store.master(slot, piece.begin, piece.end).view(piece.rows, -1)
            master = master.to(codes.device)
            if masters_scales is None:
                same = quantizer.could_give(master, codes, scales, slack)
            else:
                derived = quantizer.quantize(master, scales).contiguous()
                same = derived.view(torch.uint8) == codes.view(torch.uint8)
                same &= piece.lines(masters_scales, quantizer.per_row)[:, None].to(scales) == scales
            values = coding.keep_fitting(quantizer, master, same, codes, scales)
            self._store.write(slot, MASTER_FIELD, piece.begin, values)

    def _with_masters(self) -> Sequence[Slot]:
        return [slot for slot in self._partition.quantized if slot.index in self._store.fields]

    def _marks(self) -> list[object]:
        inner = (t for slot in self._with_masters() for t in slot.quantized.contents)
        return [(id(t) if isinstance(t, StandIn) else t.data_ptr(), version_of(t)) for t in inner]
