"""Builds state dicts: this rank's as stored, or the whole one as plain values."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharded_optim.formats.storage import BLOCK_SECOND, MASTER_FIELD, REMAINDER_FIELD, Field
from sharded_optim.layout.order import unflatten
from sharded_optim.sharding.holdings import Holding, gather_holdings, one_copy
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.keys import (
    BLOCKS,
    FORMAT_VERSION,
    TIES_AWAY,
    VERSION_WITHOUT_STAGE_3,
    scales_key,
)
from sharded_optim.state.store import StateStore

Entries = dict[int, dict[str, Any]]


def _header_of_entry(slot: Slot, step: int) -> dict[str, Any]:
    # torch keeps float32, which counts exactly only so far.
    dtype = torch.float32 if step <= 2**24 else torch.float64
    blocks = {} if slot.treatment.blocks is None else {BLOCKS: slot.treatment.blocks.signature}
    return {"step": torch.tensor(step, dtype=dtype, device="cpu"), **blocks}


def stored_entries(partition: Partition, store: StateStore) -> Entries:
    steps, slots = store.steps.tolist(), partition.slots
    return {
        index: _sendable(store.aliases(slots[index])) | _header_of_entry(slots[index], steps[index])
        for index in sorted(store.fields)
    }


def _sendable(entry: dict[str, Any]) -> dict[str, Any]:
    """Neither gloo nor NCCL can gather a DTensor of int16."""
    master = entry.get(MASTER_FIELD.name)
    is_narrow = hasattr(master, "device_mesh") and master.dtype == torch.int16  # type: ignore[union-attr]
    return entry | {MASTER_FIELD.name: master.int()} if is_narrow else entry  # type: ignore[union-attr]


def header(partition: Partition, entries: Entries, store: StateStore) -> dict[str, Any] | None:
    """What it takes to read `stored_entries`. None if they are torch's own layout."""
    slots = partition.slots
    comm = next((slot.split.replicas for slot in slots if partition.cuts(slot)), None)
    held_by, divided = holder(partition), [slot.index for slot in slots if slot.part.is_divided]
    if (
        comm is None
        and held_by is None
        and all(_is_torchs(slots[i], entry, store.fields[i]) for i, entry in entries.items())
    ):
        return None
    return {
        **whole_header(partition, {index: formats_of(index, store) for index in store.fields}),
        **({} if held_by is None else {"holder": held_by}),
        **(
            {"rank": comm.rank, "world_size": comm.world, "buckets": partition.plan} if comm else {}
        ),
        **({"version": FORMAT_VERSION, "divided": divided} if comm and divided else {}),
        "boxes": list(map(box_record, slots)),
    }


def whole_header(partition: Partition, formats: dict[int, dict[str, str]]) -> dict[str, Any]:
    return {
        "version": VERSION_WITHOUT_STAGE_3,
        "rank": 0,
        "world_size": 1,
        "buckets": None,
        "shapes": [list(slot.split.box.whole) for slot in partition.slots],
        "boxes": [None] * len(partition.slots),
        "orders": [list(slot.order) for slot in partition.slots],
        "formats": formats,
    }


def formats_of(index: int, store: StateStore) -> dict[str, str]:
    return {f.name: store.storages[index].format_name(f.kind) for f in store.fields[index]}


def require_no_siblings(slot: Slot) -> None:
    if slot.split.sibling.of > 1:
        raise ValueError(
            f"other ranks have other experts in the place of {slot.label}, so one state dict "
            "cannot hold them all: use sharded_optim.save, or save each rank's local_state_dict()"
        )


def holder(partition: Partition) -> list[int] | None:
    """Says which rank this is, if ranks with the same boxes and buckets still differ in state."""
    differs = any(s.split.is_expert or s.treatment.has_keeper for s in partition.slots)
    if not differs or partition.everyone.world == 1:
        return None
    return [partition.everyone.rank, partition.everyone.world, *partition.topology.expert_rank]


def box_record(slot: Slot) -> list[list[int]] | None:
    return [list(slot.split.box.offsets), list(slot.shape)] if slot.split.box.parts > 1 else None


def _is_torchs(slot: Slot, entry: dict[str, Any], fields: Collection[Field]) -> bool:
    """Whether each tensor in the entry says by itself what it is."""
    if any(scales_key(field) in entry for field in fields):
        return False
    kept = (entry[field.name] for field in fields)
    return slot.split.box.parts == 1 or all(hasattr(tensor, "device_mesh") for tensor in kept)


def consolidated_entries(partition: Partition, store: StateStore, to: int) -> Entries | None:
    """Collective. Rank `to` gets every field in host memory, one tensor at a time."""
    comm, slots, steps = partition.everyone, partition.slots, store.steps.tolist()
    holdings = gather_holdings(slots, comm)
    entries: Entries = {}

    def fill(slot: Slot, field: Field, target: Tensor, source: Holding) -> None:
        if source.rank == to:
            target.copy_(store.decode(slot, field))
        else:
            comm.move_on_host(target, source.rank, to)

    for index in sorted(store.fields):
        slot, fields = slots[index], store.fields[index]
        entry = entries[index] = _header_of_entry(slot, steps[index])
        sources, storage = one_copy(holdings[slot], to), store.storages[index]
        for field in sorted(fields.keys() - {REMAINDER_FIELD}, key=lambda field: field.kind.value):
            if comm.rank == to:
                receive = partial(fill, slot, field)
                entry[field.name] = assemble(slot, field, storage.compute_dtype, sources, receive)
            elif holdings[slot][comm.rank] in sources:
                comm.move_on_host(store.decode(slot, field), comm.rank, to)
        if MASTER_FIELD in fields and storage.master.startswith("remainder"):
            entry[TIES_AWAY] = True
    return entries if comm.rank == to else None


def assemble(
    slot: Slot,
    field: Field,
    dtype: torch.dtype,
    sources: list[Holding],
    fill: Callable[[Tensor, Holding], None],
) -> Tensor:
    """A field's whole tensor, on the host. `fill` puts one source's values into a flat tensor."""
    empty = partial(torch.empty, dtype=dtype, device="cpu")
    if field.kind == BLOCK_SECOND:
        assert slot.treatment.blocks is not None
        whole = empty(slot.treatment.blocks.count).zero_()
        for source in sources:
            reach = slot.treatment.blocks.reach(source.box, slot.order, *source.span)
            fill(whole[reach.blocks], source)
        return whole
    whole = unflatten(empty(slot.split.box.whole.numel()), slot.split.box.whole, slot.order)
    for box in dict.fromkeys(source.box for source in sources):
        local = slot.flatten(box.select(whole))  # A copy, if the box has gaps.
        for source in sources:
            if source.box == box:
                fill(local[slice(*source.span)], source)
        box.select(whole).copy_(unflatten(local, box.shape, slot.order))
    return whole
