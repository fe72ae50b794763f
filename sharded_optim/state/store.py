"""The moments, masters and step counts of this rank's fragments."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping, Sequence
from operator import is_, methodcaller
from typing import Any, Protocol

import torch
from torch import Tensor

from sharded_optim._torch.tensors import as_dtensor_like, local_of, tree_map_only
from sharded_optim.devices import addresses_of, require_no_capture
from sharded_optim.formats.floats import BLOCK, Stored
from sharded_optim.formats.masters import joined
from sharded_optim.formats.storage import (
    BLOCK_SECOND,
    EMA_FIELD,
    MASTER,
    MASTER_FIELD,
    MASTER_FIELDS,
    REMAINDER_FIELD,
    Field,
    Storage,
)
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.first_master import first_values
from sharded_optim.state.keys import codes_key, foreign_part, scales_key
from sharded_optim.streams.files import Request, let_go

PublicState = MutableMapping[Tensor, dict[str, Any]]
GroupOptions = Sequence[Mapping[str, Any]] | Mapping[int, Mapping[str, Any]]  # Options, by number.
Fields = dict[Field, Stored]
Wanted = Mapping[Slot, Sequence[Field]]  # Besides the master, where there is one.
Shown = list[tuple[str, Tensor, Tensor, int]]  # Key, alias, its local tensor and that's address.

# Bounds the fp32 temporaries when state is converted outside a kernel.
_PIECE = 1 << 22


def pieces(numel: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + _PIECE, numel)) for start in range(0, numel, _PIECE))


def needed_fields(slot: Slot, groups: GroupOptions) -> list[Field]:
    """Returns the fields that its group's options call for."""
    fields = (*slot.treatment.fields, EMA_FIELD) if slot.has_weight else slot.treatment.fields
    return [f for f in fields if f.option is None or groups[slot.group].get(f.option)]


def requests_for(
    slot: Slot, storage: Storage, fields: Iterable[Field]
) -> dict[Field, list[Request]]:
    """For the master and each field of our fragment: its codes, and its scales if it has any."""
    requests = {}
    for field in (*MASTER_FIELDS, *fields):
        codec = storage.codec(field.kind)
        if codec.dtype is not None:
            count = len(slot.reach().sizes) if field.kind == BLOCK_SECOND else slot.part.length
            scales = [(ceil_div(count, BLOCK), torch.float32)] if codec.scaled else []
            requests[field] = [(count, codec.dtype), *scales]
    return requests


def size_of(requests: Mapping[Field, list[Request]]) -> int:
    return sum(count * dtype.itemsize for field in requests.values() for count, dtype in field)


class Allocator(Protocol):
    def allocate(self, requests: Sequence[Request]) -> list[Tensor]:
        """Flat host tensors."""


class StateWatch:
    """`optimizer.state` as it was at some time, in lists that are quick to compare."""

    def __init__(self, public: PublicState, shown: Mapping[Tensor, Shown]) -> None:
        self._params, self._entries = list(public), list(public.values())
        rows: list[Any] = [(public[param], *row) for param, its in shown.items() for row in its]
        columns = ([row[column] for row in rows] for column in range(5))
        self._holders, self._keys, self._aliases, self._locals, self._addresses = columns

    def is_intact(self, public: PublicState) -> bool:
        return (
            len(public) == len(self._params)
            and all(map(is_, public, self._params))
            and all(map(is_, public.values(), self._entries))
            and all(map(is_, map(dict.get, self._holders, self._keys), self._aliases))
            and addresses_of(self._locals) == self._addresses
        )


class StateStore:
    """Owns the tensors. `optimizer.state` shows aliases of them, under torch's names."""

    def __init__(
        self, slots: Sequence[Slot], public: PublicState, device: torch.device, elsewhere: Allocator
    ) -> None:
        """`slots` is the partition's own list. Call `grow` when that has grown."""
        self.device, self.public, self._slots = device, public, slots
        self.steps = self._room_for_steps = torch.zeros(0, dtype=torch.int64, device=device)
        self.storages: dict[int, Storage] = {}
        self.fields: dict[int, Fields] = {}
        self.away: set[int] = set()  # The parameters whose state belongs `elsewhere`.
        self._elsewhere = elsewhere
        self._reserved: dict[int, Fields] = {}
        self._shown: dict[int, Shown] = {}

    def grow(self) -> None:
        new, count = self._slots[len(self.steps) :], len(self._slots)
        self.away.update(slot.index for slot in new if slot.treatment.is_offloaded)
        has_moved = count > len(self._room_for_steps)
        if has_moved:  # With room to spare, since every parameter's alias must then be made anew.
            self._room_for_steps = torch.cat([self.steps, self.steps.new_zeros(count)])
        self.steps = self._room_for_steps[:count]
        if has_moved:
            for index in self.fields:
                self.show(self._slots[index])

    def watch(self) -> StateWatch:
        return StateWatch(self.public, {self._slots[i].param: s for i, s in self._shown.items()})

    def nbytes(self, indices: Iterable[int]) -> int:
        every = (kind.get(index, {}) for index in indices for kind in (self.fields, self._reserved))
        return sum(t.nbytes for fields in every for kept in fields.values() for t in kept.tensors())

    def missing(self, slot: Slot, fields: Iterable[Field]) -> dict[Field, list[Request]]:
        have = {*self.fields.get(slot.index, ()), *self._reserved.get(slot.index, ())}
        needs = requests_for(slot, self.storages[slot.index], fields)
        return {field: requests for field, requests in needs.items() if field not in have}

    def reserve(self, wanted: Wanted) -> None:
        """Take the memory now, though the state shows only later."""
        missing = {slot.index: self.missing(slot, fields) for slot, fields in wanted.items()}
        for index, fields in self._create(missing, self.away).items():
            self._reserved.setdefault(index, {}).update(fields)

    def allocate(self, wanted: Wanted) -> None:
        """Create whatever is missing. Zeros serve for a float weight's master: it adopts that."""
        lacking = {
            slot: fields
            for slot, fields in wanted.items()
            if slot.index not in self.fields or not self.fields[slot.index].keys() >= set(fields)
        }
        if lacking:
            require_no_capture(self.device)
        self.reserve(lacking)
        for slot, fields in lacking.items():
            gets_master = slot.is_quantized and MASTER_FIELD in self._reserved[slot.index]
            master = first_values(slot) if gets_master else ()  # If it raises, nothing is lost.
            # Other options may have been on when the memory was reserved.
            reserved = self._reserved.pop(slot.index)
            fresh = {f: reserved[f] for f in (*MASTER_FIELDS, *fields) if f in reserved}
            if slot.index in self.fields and any(field.restarts_count for field in fresh):
                self.steps[slot.index] = 0
            self.fields.setdefault(slot.index, {}).update(fresh)
            for start, values in master:
                self.write(slot, MASTER_FIELD, start, values)
            if EMA_FIELD in fresh:
                for start, stop in pieces(slot.part.length):
                    fresh[EMA_FIELD].codes[start:stop] = self.master(slot, start, stop)
            self.show(slot)

    def drop(self, index: int) -> None:
        del self.fields[index], self._shown[index]
        self.public.pop(self._slots[index].param, None)
        self.steps[index] = 0

    def drop_reservations(self) -> None:
        self._reserved.clear()

    def move(self, slots: Sequence[Slot], away: bool) -> None:
        """If there is no room, it raises and nothing has moved."""
        indices = {slot.index for slot in slots if (slot.index in self.away) != away}
        shapes = {
            index: {
                field: [(len(tensor), tensor.dtype) for tensor in stored.tensors()]
                for field, stored in self.fields[index].items()
            }
            for index in sorted(indices & self.fields.keys())
        }
        created = self._create(shapes, indices if away else ())
        for slot in slots:
            if (fields := created.pop(slot.index, None)) is not None:
                for field, stored in fields.items():
                    stored.write(self.fields[slot.index][field])
                self.fields[slot.index] = fields
                self.show(slot)
        self.away ^= indices

    def _create(
        self, shapes: Mapping[int, Mapping[Field, list[Request]]], away: Container[int]
    ) -> dict[int, Fields]:
        """Block moments are small, so they stay on the device."""
        leaving = [
            request
            for index, fields in shapes.items()
            for field, requests in fields.items()
            for request in requests
            if index in away and field.kind != BLOCK_SECOND
        ]
        made_elsewhere = iter(self._elsewhere.allocate(leaving) if leaving else ())

        def make(index: int, field: Field, count: int, dtype: torch.dtype) -> Tensor:
            if index in away and field.kind != BLOCK_SECOND:
                return next(made_elsewhere)
            return torch.zeros(count, dtype=dtype, device=self.device)

        return {
            index: {
                field: Stored(*(make(index, field, *request) for request in requests))
                for field, requests in fields.items()
            }
            for index, fields in shapes.items()
        }

    def aliases(self, slot: Slot) -> dict[str, Tensor]:
        """Shaped like the parameter where they are not cut and need no scale, or else flat."""
        entry = {"step": self.steps[slot.index]}
        for field, (codes, scales) in self.fields[slot.index].items():
            if scales is not None:
                entry[codes_key(field)], entry[scales_key(field)] = codes[:], scales[:]
            elif slot.part.is_cut or field.kind == BLOCK_SECOND:
                entry[field.name] = codes[:]
            else:
                entry[field.name] = _like_parameter(slot, codes)
        return entry

    def show(self, slot: Slot) -> None:
        entry = self.aliases(slot)
        self.public[slot.param].update(entry)
        self._shown[slot.index] = [
            (key, alias, local_of(alias), local_of(alias).data_ptr())
            for key, alias in entry.items()
        ]

    def take_in_edits(self) -> None:
        """Scripts reset state by deleting an entry or replacing its tensors, as torch allows."""
        for index, shown in list(self._shown.items()):
            slot = self._slots[index]
            if not (entry := self.public.get(slot.param)):
                self.drop(index)
            elif any(entry.get(k) is not alias or t.data_ptr() != at for k, alias, t, at in shown):
                self._copy_in(slot, entry)
                self.show(slot)

    def foreign_entries(self) -> dict[int, dict[Any, Any]]:
        """What other code keeps in each parameter's entry of `optimizer.state`."""
        entries = ((slot, self.public.get(slot.param, {})) for slot in self._slots)
        found = {slot.index: foreign_part(entry, slot) for slot, entry in entries}
        return {index: entry for index, entry in found.items() if entry}

    def loose_entries(self) -> dict[Any, Any]:
        """What other code keeps in `optimizer.state` under keys that are not parameters."""
        return {key: value for key, value in self.public.items() if not isinstance(key, Tensor)}

    def replace_foreign_entries(self, entries: Mapping[int, Mapping[Any, Any]]) -> None:
        """As in torch, their tensors go to the parameter's device."""
        for index, entry in self.foreign_entries().items():
            for key in entry:
                del self.public[self._slots[index].param][key]
        for index, loaded in entries.items():
            slot = self._slots[index]
            move = methodcaller("to", slot.device, copy=True)
            self.public[slot.param].update(tree_map_only(Tensor, move, dict(loaded)))

    def _copy_in(self, slot: Slot, entry: Mapping[str, Any]) -> None:
        for key, ours in self.aliases(slot).items():
            theirs = entry.get(key)
            if key == "step" and theirs is not None:
                ours.fill_(int(theirs))
            elif _same_kind(theirs, ours):
                local_of(ours).copy_(local_of(entry[key]))
            else:
                raise RuntimeError(
                    f"state[{key!r}] of {slot.label} was removed or replaced by something other "
                    f"than a {ours.dtype} tensor of shape {tuple(ours.shape)}: edit it in place, "
                    "or use load_state_dict"
                )

    def master(self, slot: Slot, start: int = 0, stop: int | None = None) -> Tensor:
        """Our fragment of the weight with all its precision, on the device. It may be a view."""
        stop = slot.part.length if stop is None else stop
        fields = self.fields.get(slot.index, {})
        stored, remainder = (
            fields[field].part(start, stop).to(self.device) if field in fields else None
            for field in MASTER_FIELDS
        )
        if slot.is_quantized and stored is not None:
            return joined(stored.codes, remainder.codes if remainder else None)
        if slot.is_quantized:
            values = torch.empty(stop - start, dtype=torch.float32, device=self.device)
            for piece, codes, scales in slot.own_pieces(start, stop):
                piece.of(values).copy_(slot.quantized.quantizer.dequantize(codes, scales))
            return values
        storage = self.storages[slot.index]
        own = slot.own_memory() if slot.shard else slot.own_part(slot.weight.detach())
        weight = own[start:stop].to(self.device, storage.weight)
        if stored is None:
            return weight.to(storage.compute_dtype)
        return storage.master_codec.decode(weight, stored)

    def write(self, slot: Slot, field: Field, start: int, values: Tensor) -> None:
        """Plain values into our part of a field. A master's remainder is written along with it."""
        storage, fields = self.storages[slot.index], self.fields[slot.index]
        has_remainder = field == MASTER_FIELD and REMAINDER_FIELD in fields
        for each in MASTER_FIELDS if has_remainder else [field]:
            stored = storage.encode(each.kind, values, ties_away=False)
            (part := fields[each].part(start, start + len(values))).write(stored)
            let_go(part.codes)

    def decode(self, slot: Slot, field: Field) -> Tensor:
        """This rank's part of a field as plain values, on the host."""
        storage, stored = self.storages[slot.index], self.fields[slot.index][field]
        values = torch.empty(len(stored.codes), dtype=storage.compute_dtype, device="cpu")
        for start, stop in pieces(len(values)):
            if field.kind == MASTER:
                values[start:stop] = self.master(slot, start, stop)
            else:
                codec = storage.moment_codec(field.kind)
                values[start:stop] = codec.decode(stored.part(start, stop))
        return values


def _like_parameter(slot: Slot, flat: Tensor) -> Tensor:
    """A DTensor's state is one too, as in torch, so that torch's checkpoints can reshard it."""
    local = slot.unflatten(flat)
    if slot.mesh is None or local.device.type != slot.mesh.device_type:
        return local
    with torch.no_grad():
        return as_dtensor_like(local, slot.param)


def _same_kind(value: object, model: Tensor) -> bool:
    if not isinstance(value, Tensor):
        return False
    return (local_of(value).shape, value.dtype) == (local_of(model).shape, model.dtype)
