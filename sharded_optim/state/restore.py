"""Writes state that has been read and checked into the store, converting formats on the way."""

from __future__ import annotations

import torch
from torch import Tensor

from sharded_optim.formats.floats import Stored
from sharded_optim.formats.masters import MASTER_CODECS, joined
from sharded_optim.formats.storage import (
    BLOCK_SECOND,
    MASTER_FIELD,
    REMAINDER_FIELD,
    Field,
    decode_alone,
)
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.state_dict_reader import SavedEntry, SavedField, read_own_part
from sharded_optim.state.store import StateStore, pieces


def write(entry: SavedEntry, slot: Slot, store: StateStore) -> None:
    """Fill freshly allocated state. A master that was not saved adopts the weight."""
    store.steps[slot.index] = entry.step
    remainder = entry.fields.get(REMAINDER_FIELD)
    for field in store.fields[slot.index].keys() & entry.fields.keys() - {REMAINDER_FIELD}:
        low = remainder.stored.codes if remainder and field == MASTER_FIELD else None
        _write_field(entry.fields[field], field, entry.ties_away, slot, store, low)


def overwrite(values: Tensor, field: Field, slot: Slot, store: StateStore) -> None:
    """Replace one field by plain values for this rank's part of it."""
    ties_away = store.storages[slot.index].master == "remainder"
    _write_field(read_own_part(values, field, slot), field, ties_away, slot, store)


def _write_field(
    saved: SavedField,
    field: Field,
    ties_away: bool,
    slot: Slot,
    store: StateStore,
    low: Tensor | None = None,
) -> None:
    """`low` is the remainder that was saved with a quantized weight's master."""
    if slot.part.length == 0:
        return
    storage, target = store.storages[slot.index], store.fields[slot.index][field]
    begin = (slot.reach().first if field.kind == BLOCK_SECOND else slot.part.start) - saved.first
    source = saved.stored.part(begin, begin + len(target.codes))
    if saved.format == storage.format_name(field.kind):
        return target.write(source)
    is_remainder = saved.format.startswith("remainder")
    if is_remainder and (storage.weight != torch.bfloat16 or slot.is_quantized):
        return  # Half of a master, whose other half was a bf16 weight.
    for start, stop in pieces(len(target.codes)):
        part = source.part(start, stop).to(target.codes.device)
        if is_remainder:
            # The weight is the model's to load, before or after us, so only the master is written.
            weight = slot.own_part(slot.weight.detach())[start:stop]
            values = MASTER_CODECS[saved.format].decode(weight.to(part.codes.device), part)
        elif low is not None:
            values = joined(part.codes, low[begin + start : begin + stop].to(part.codes.device))
        elif saved.format == "values":
            values = part.codes
        else:
            values = decode_alone(field.kind, saved.format, part)
        store.write(slot, field, start, values, ties_away or is_remainder)


def is_in_place(entry: SavedEntry, index: int, store: StateStore) -> bool:
    """Whether the entry is our own live state, as when a wrapper saves and loads at once."""

    def addresses(stored: Stored) -> list[tuple[int, int]]:
        return [(tensor.data_ptr(), tensor.nbytes) for tensor in stored.tensors()]

    ours = {field: addresses(stored) for field, stored in store.fields.get(index, {}).items()}
    return ours == {field: addresses(saved.stored) for field, saved in entry.fields.items()}
