"""Builds state dicts: this rank's as stored, or the whole one as plain values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sharded_optim.formats.storage import FIELDS, MASTER
from sharded_optim.layout.slot import Slot
from sharded_optim.sharding.partition import Partition
from sharded_optim.state.store import StateStore

FORMAT_VERSION = 1
HEADER = "sharded_optim"
# In an entry: the weight is this fp32 master with ties rounded away from zero, not to even.
TIES_AWAY = "master_ties_away"

Entries = dict[int, dict[str, Any]]


def _step_tensor(step: int) -> Tensor:
    # torch keeps float32, which counts exactly only so far.
    return torch.tensor(step, dtype=torch.float32 if step <= 2**24 else torch.float64, device="cpu")


def stored_entries(partition: Partition, store: StateStore) -> Entries:
    steps = store.steps.tolist()
    return {
        index: {**store.aliases(partition.slots[index]), "step": _step_tensor(steps[index])}
        for index in sorted(store.fields)
    }


def header(partition: Partition, store: StateStore) -> dict[str, Any] | None:
    """What it takes to read `stored_entries`. None if they are torch's own layout."""
    kept = (stored for fields in store.fields.values() for stored in fields.values())
    if not partition.is_sharded and all(stored.scales is None for stored in kept):
        return None
    comm, slots = partition.comm, partition.slots
    return {
        "version": FORMAT_VERSION,
        "rank": comm.rank if partition.is_sharded else 0,
        "world_size": comm.world if partition.is_sharded else 1,
        "buckets": partition.plan if partition.is_sharded else None,
        "shapes": [list(slot.shape) for slot in slots],
        "orders": [list(slot.order) for slot in slots],
        "formats": {
            index: {field: store.storages[index].format_name(field) for field in fields}
            for index, fields in store.fields.items()
        },
    }


def consolidated_entries(partition: Partition, store: StateStore, to: int) -> Entries | None:
    """Collective. Rank `to` gets every field in host memory, one tensor at a time."""
    comm = partition.comm
    if comm.rank != to and not partition.is_sharded:
        return None
    cuts: dict[int, list[tuple[int, slice]]] = {index: [] for index in store.fields}
    for bucket in partition.buckets:
        for rank, shard in enumerate(bucket.layout.shards):
            for fragment in shard:
                cuts.get(bucket.slots[fragment.member].index, []).append((rank, fragment.in_tensor))

    steps = store.steps.tolist()
    entries: Entries = {}
    for index in sorted(store.fields):
        slot = partition.slots[index]
        entry = entries[index] = {"step": _step_tensor(steps[index])}
        for field in filter(store.fields[index].__contains__, FIELDS):
            values = store.decode(slot, field)
            if partition.is_sharded:
                values = _gather(partition, slot, values, cuts[index], to)
            if comm.rank == to:
                entry[field] = slot.unflatten(values)
    for index, whole in entries.items():
        if MASTER in whole and store.storages[index].master.startswith("remainder"):
            whole[TIES_AWAY] = True
    return entries if comm.rank == to else None


def _gather(
    partition: Partition, slot: Slot, own: Tensor, cuts: list[tuple[int, slice]], to: int
) -> Tensor:
    comm = partition.comm
    if comm.rank != to:
        if len(own):
            comm.move_on_host(own, comm.rank, to)
        return own
    whole = own.new_empty(slot.numel)
    for rank, part in cuts:
        if rank == to:
            whole[part] = own
        else:
            comm.move_on_host(whole[part], rank, to)
    return whole
