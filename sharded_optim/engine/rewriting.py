"""Writes this rank's fragments of the weights outside a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from sharded_optim.engine.requantize import scales_of
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.formats.floats import Stored
from sharded_optim.formats.storage import MASTER_FIELD
from sharded_optim.quant.protocol import pieces_of
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.store import pieces


def swap_in(fragments: Mapping[Slot, Tensor], partition: Partition) -> Callable[[], None]:
    """Collective. Leaves the masters alone, and returns the function that undoes it."""
    scales = [slot.quantized.scales for slot in fragments if slot.is_quantized]
    targets = [slot.own_memory() for slot in fragments] + scales
    kept = [target.to("cpu", copy=True) for target in targets]
    _write_codes(fragments, partition)
    for slot, values in fragments.items():
        for start, stop in () if slot.is_quantized else pieces(len(values)):
            slot.own_memory()[start:stop] = values[start:stop]

    def restore() -> None:
        for target, values in zip(targets, kept, strict=True):
            target.copy_(values)

    return restore


def write_masters(fragments: Mapping[Slot, Tensor], state: ShardedState) -> None:
    """Collective. Each weight follows its master."""
    _write_codes(fragments, state.partition)
    for slot, values in fragments.items():
        storage, stored = state.store.storages[slot.index], Stored(values)
        if not slot.is_quantized:
            weight, master = storage.master_codec.encode(values, storage.weight, None)
            slot.own_memory().copy_(weight)
            stored = master or stored
        if kept := state.store.fields.get(slot.index, {}).get(MASTER_FIELD):
            kept.write(stored)


def _write_codes(fragments: Mapping[Slot, Tensor], partition: Partition) -> None:
    quantized = {slot: values for slot, values in fragments.items() if slot.is_quantized}
    for slot, scales in scales_of(quantized, partition).items():
        quantizer, values = slot.quantized.quantizer, fragments[slot]
        slot.quantized.scales.copy_(scales)
        for piece in pieces_of(slot.part.start, len(values), slot.shape[1]):
            lines = piece.lines(scales, quantizer.per_row)[:, None]
            codes = quantizer.quantize(piece.of(values).to(slot.device), lines).contiguous()
            piece.of(slot.own_memory(), quantizer.packing).view(torch.uint8).copy_(
                codes.view(torch.uint8)
            )
