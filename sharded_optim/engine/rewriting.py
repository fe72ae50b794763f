"""Writes this rank's fragments of the weights outside a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from torch import Tensor

from sharded_optim.engine.requantize import scales_of
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.formats.storage import MASTER_FIELD
from sharded_optim.quant.coding import write_codes
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.store import pieces


def swap_in(fragments: Mapping[Slot, Tensor], partition: Partition) -> Callable[[], None]:
    """Collective. Leaves the masters alone, and returns the function that undoes it."""
    quantized = (slot for slot in fragments if slot.is_quantized)
    scales = [s.own_scales() if s.group_size else s.quantized.scales for s in quantized]
    targets = [slot.own_memory() for slot in fragments] + scales
    kept = [target.to("cpu", copy=True) for target in targets]
    _write_codes(fragments, partition)
    for slot, values in fragments.items():
        if not slot.is_quantized:
            for start, stop in pieces(len(values)):
                slot.own_memory()[start:stop] = values[start:stop]

    def restore() -> None:
        for target, values in zip(targets, kept, strict=True):
            target.copy_(values)

    return restore


def write_masters(fragments: Mapping[Slot, Tensor], state: ShardedState) -> None:
    """Collective. Each weight follows its master."""
    _write_codes(fragments, state.partition)
    for slot, values in fragments.items():
        kept = state.store.fields.get(slot.index, {}).get(MASTER_FIELD)
        if not slot.is_quantized:
            storage = state.store.storages[slot.index]
            weight, master = storage.master_codec.encode(values, storage.weight, None)
            slot.own_memory().copy_(weight)
            if kept and master:
                kept.write(master)
        elif kept:
            state.store.write(slot, MASTER_FIELD, 0, values)


def _write_codes(fragments: Mapping[Slot, Tensor], partition: Partition) -> None:
    quantized = {slot: values for slot, values in fragments.items() if slot.is_quantized}
    ungrouped = {slot: values for slot, values in quantized.items() if not slot.group_size}
    for slot, scales in scales_of(ungrouped, partition).items():
        slot.quantized.scales.copy_(scales)
    for slot, values in quantized.items():
        for piece, codes, scales in slot.own_pieces(0, len(values)):
            write_codes(slot.quantized.quantizer, piece.of(values).to(codes.device), codes, scales)
