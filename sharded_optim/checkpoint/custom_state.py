"""Saves and loads what other code keeps in `optimizer.state`.

Each rank packs its own entries. A tensor that is shaped like the rank's part of its parameter is
taken to be split as that is, and is put together anew when the split has changed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sharded_optim._torch.tensors import as_dtensor_like, tree_flatten, tree_leaves, tree_unflatten
from sharded_optim.checkpoint.manifest import MismatchError
from sharded_optim.checkpoint.packing import pack, packed_or_none
from sharded_optim.checkpoint.source import Reader
from sharded_optim.layout.box import overlap, window
from sharded_optim.optimizers.access import Access
from sharded_optim.sharding.slot import Slot

# It holds one parameter's "entry" and the "box" that the rank had. "shaped" maps the number of each
# leaf with that box's shape to whether it is a DTensor wherever the parameter is one.
Record = dict[str, Any]


def packed(accesses: Sequence[Access], names: Mapping[Slot, str]) -> dict[str, bytes]:
    """Returns this rank's objects by their keys in the manifest: none if it has no entries."""
    rank, records = accesses[0].ranks.rank, {}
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


def read_loose(reader: Reader, optimizer: int, rank: int, world: int) -> dict[Any, Any]:
    """The entries of the optimizer with this number whose keys are not parameters."""
    key = f"{_key(rank if world == reader.manifest['world_size'] else 0)}/{optimizer}"
    return reader.unpacked(key) if key in reader.manifest["objects"] else {}


def read(reader: Reader, slots: Mapping[str, Slot], rank: int, world: int) -> dict[int, Any]:
    """Returns the entries of these parameters by their index. It does not communicate."""
    source = rank if world == reader.manifest["world_size"] else 0
    records = {name: its for name, its in _records(reader, source).items() if name in slots}
    moved = {
        name: _Assembly(name, record, slots[name])
        for name, record in records.items()
        if record["shaped"] and record["box"] != _box(slots[name])
    }
    # Of several copies, the lowest rank's is written last.
    for other in reversed(range(reader.manifest["world_size"] if moved else 0)):
        for name, record in _records(reader, other).items():
            if name in moved:
                moved[name].take_from(record)
    entries = {}
    for name, record in records.items():
        leaves, structure = tree_flatten(record["entry"])
        for number, like_parameter in record["shaped"].items():
            local = moved[name].result(number) if name in moved else leaves[number]
            leaves[number] = _like_parameter(local, slots[name]) if like_parameter else local
        entries[slots[name].index] = tree_unflatten(leaves, structure)
    return entries


class _Assembly:
    """Fills this rank's part of an entry's split tensors from the parts that were saved."""

    def __init__(self, name: str, record: Record, slot: Slot) -> None:
        leaves, self._structure = tree_flatten(record["entry"])
        self._name, self._box = name, slot.split.box
        self._values = {n: leaves[n].new_empty(self._box.shape) for n in record["shaped"]}
        self._filled = {n: torch.zeros_like(t, dtype=torch.bool) for n, t in self._values.items()}

    def take_from(self, record: Record) -> None:
        (leaves, structure), (offsets, shape) = tree_flatten(record["entry"]), record["box"]
        corner, sizes = self._box.offsets, self._box.shape
        if 0 in (*shape, *sizes):  # An empty shard may lack its tensor's other dimensions.
            return
        common = overlap((offsets, shape), (corner, sizes))
        if structure != self._structure or common is None:
            return
        theirs, ours, lengths = common
        for number in self._values.keys() & record["shaped"].keys():
            window(self._values[number], ours, lengths).copy_(
                window(leaves[number], theirs, lengths)
            )
            window(self._filled[number], ours, lengths).fill_(True)

    def result(self, number: int) -> Tensor:
        if not self._filled[number].all():
            raise MismatchError(
                f"only some ranks saved the tensors that other code keeps in the state of "
                f"{self._name!r}, so they cannot be split anew: load with the split that saved them"
            )
        return self._values[number]


def _key(rank: int) -> str:
    return f"foreign/{rank}"


def _box(slot: Slot) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(slot.split.box.offsets), tuple(slot.split.box.shape)


def _records(reader: Reader, rank: int) -> dict[str, Record]:
    return reader.unpacked(_key(rank)) if _key(rank) in reader.manifest["objects"] else {}


def _record(entry: Mapping[Any, Any], slot: Slot, name: str) -> Record:
    for key, value in entry.items():
        tensors = (leaf for leaf in tree_leaves(value) if isinstance(leaf, DTensor))
        if any(_layout(tensor) != _layout(slot.param) for tensor in tensors):
            raise TypeError(
                f"optimizer.state[{name!r}][{key!r}] holds a DTensor that is not split as its "
                "parameter is: keep its full_tensor() there, or split it alike"
            )
    leaves, structure = tree_flatten(entry)
    local = [leaf.to_local() if isinstance(leaf, DTensor) else leaf for leaf in leaves]
    shaped = {
        number: slot.mesh is None or isinstance(leaves[number], DTensor)
        for number, leaf in enumerate(local)
        if isinstance(leaf, Tensor) and leaf.shape == slot.shape
    }
    return {"entry": tree_unflatten(local, structure), "box": _box(slot), "shaped": shaped}


def _layout(tensor: Tensor) -> object:
    return isinstance(tensor, DTensor) and (tensor.device_mesh, tensor.placements, tensor.shape)


def _like_parameter(local: Tensor, slot: Slot) -> Tensor:
    if not isinstance(param := slot.param, DTensor):
        return local
    return as_dtensor_like(local, param)
