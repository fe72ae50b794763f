"""Saves and loads what other code keeps in `optimizer.state`.

Each rank packs its own entries. A tensor that is shaped like the rank's part of its parameter is
taken to be split as that is, and is put together anew when the split has changed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sharded_optim._torch.tensors import (
    as_dtensor_like,
    local_of,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)
from sharded_optim.checkpoint.manifest import MismatchError
from sharded_optim.checkpoint.packing import pack, packed_or_none
from sharded_optim.checkpoint.source import Source
from sharded_optim.layout.box import overlap, window
from sharded_optim.optimizers.access import Access
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Slot

# It holds one parameter's "entry" and the "box" that the rank had. "shaped" maps the number of each
# leaf with that box's shape to whether it is a DTensor wherever the parameter is one.
Record = dict[str, Any]


def packed(accesses: Sequence[Access], names: Mapping[Slot, str], rank: int) -> dict[str, bytes]:
    """Returns this rank's objects by their keys in the manifest: none if it has no entries."""
    records = {}
    objects = {
        f"{_key(rank)}/{number}": pack(loose, "optimizer.state")
        for number, access in enumerate(accesses)
        if (loose := access.state.store.loose_entries())
    }
    for access in accesses:
        for index, entry in access.state.store.foreign_entries().items():
            slot = access.state.slots[index]
            records[names[slot]] = _record(entry, slot, names[slot])
    if not records:
        return objects
    if (data := packed_or_none(records)) is None:  # Packing the entries alone names the culprit.
        data = pack({name: record["entry"] for name, record in records.items()}, "optimizer.state")
    return objects | {_key(rank): data}


def read_loose(source: Source, optimizer: int, comm: Communicator) -> dict[Any, Any]:
    """The entries of the optimizer with this number whose keys are not parameters."""
    return source.unpacked(f"{_key(source.counterpart(comm))}/{optimizer}") or {}


def read(source: Source, slots: Mapping[str, Slot], comm: Communicator) -> dict[int, Any]:
    """Returns the entries of these parameters by their index. It does not communicate."""
    records: dict[str, Record] = {}
    for rank in (*source.manifest.get("holders", ()), source.counterpart(comm)):
        records |= {name: its for name, its in _records(source, rank).items() if name in slots}
    moved = [n for n, its in records.items() if its["shaped"] and its["box"] != _box(slots[n])]
    parts = _split_anew(source, {name: records[name] for name in moved}, slots) if moved else {}
    entries = {}
    for name, record in records.items():
        slot, (leaves, structure) = slots[name], tree_flatten(record["entry"])
        for number, like_parameter in record["shaped"].items():
            leaves[number] = parts.get((name, number), leaves[number])
            if like_parameter and slot.mesh is not None:
                leaves[number] = as_dtensor_like(leaves[number], slot.param)
        entries[slot.index] = tree_unflatten(leaves, structure)
    return entries


def _split_anew(
    source: Source, records: Mapping[str, Record], slots: Mapping[str, Slot]
) -> dict[tuple[str, int], Tensor]:
    """Fills this rank's part of each split tensor, by name and leaf, from all ranks' parts."""
    parts = {
        (name, number): tree_leaves(record["entry"])[number].new_empty(slots[name].shape)
        for name, record in records.items()
        for number in record["shaped"]
    }
    filled = {key: torch.zeros_like(part, dtype=torch.bool) for key, part in parts.items()}
    for rank in reversed(range(source.manifest["world_size"])):  # The lowest rank's copy wins.
        for name, theirs in _records(source, rank).items():
            # An empty shard may lack its tensor's other dimensions.
            if name not in records or 0 in (*theirs["box"][1], *slots[name].shape):
                continue
            leaves, structure = tree_flatten(theirs["entry"])
            common = overlap(theirs["box"], _box(slots[name]))
            if common is None or structure != tree_flatten(records[name]["entry"])[1]:
                continue
            for number in records[name]["shaped"].keys() & theirs["shaped"].keys():
                values = window(leaves[number], common.in_first, common.shape)
                window(parts[name, number], common.in_second, common.shape).copy_(values)
                window(filled[name, number], common.in_second, common.shape).fill_(True)
    if lacking := [name for (name, _), mask in filled.items() if not mask.all()]:
        raise MismatchError(
            f"only some ranks saved the tensors that other code keeps in the state of "
            f"{lacking[0]!r}, so they cannot be split anew: load with the split that saved them"
        )
    return parts


def _key(rank: int) -> str:
    return f"foreign/{rank}"


def _box(slot: Slot) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(slot.split.box.offsets), tuple(slot.split.box.shape)


def _records(source: Source, rank: int) -> dict[str, Record]:
    return source.unpacked(_key(rank)) or {}


def _record(entry: Mapping[Any, Any], slot: Slot, name: str) -> Record:
    for key, value in entry.items():
        if any(_layout(leaf) not in (None, _layout(slot.param)) for leaf in tree_leaves(value)):
            raise TypeError(
                f"optimizer.state[{name!r}][{key!r}] holds a DTensor that is not split as its "
                "parameter is: keep its full_tensor() there, or split it alike"
            )
    leaves, structure = tree_flatten(entry)
    local = [local_of(leaf) if _layout(leaf) else leaf for leaf in leaves]
    shaped = {
        number: slot.mesh is None or _layout(leaves[number]) is not None
        for number, leaf in enumerate(local)
        if isinstance(leaf, Tensor) and leaf.shape == slot.shape
    }
    return {"entry": tree_unflatten(local, structure), "box": _box(slot), "shaped": shaped}


def _layout(value: Any) -> object:
    """None unless it is a DTensor."""
    is_split = isinstance(value, Tensor) and hasattr(value, "device_mesh")
    return (value.device_mesh, value.placements, value.shape) if is_split else None
