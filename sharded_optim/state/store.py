"""The moments, masters and step counts of this rank's fragments."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping, Sequence
from operator import is_
from typing import Any, Protocol

import torch
from torch import Tensor

from sharded_optim._torch_internals import local_of
from sharded_optim.devices import require_no_capture
from sharded_optim.formats.floats import BLOCK, Stored
from sharded_optim.formats.storage import BLOCK_SECOND, FIRST, MASTER, SECOND, SECOND_MAX, Storage
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.layout.slot import Slot
from sharded_optim.memo import addresses_of

PublicState = MutableMapping[Tensor, dict[str, Any]]
Fields = dict[str, Stored]
Request = tuple[int, torch.dtype]  # For so many zeros.
Shown = list[tuple[str, Tensor, Tensor, int]]  # Key, alias, its local tensor and that's address.

# Bounds the fp32 temporaries when state is converted outside a kernel.
_PIECE = 1 << 22


def pieces(numel: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + _PIECE, numel)) for start in range(0, numel, _PIECE))


def codes_key(field: str) -> str:
    """Codes get a name of their own, so that no other optimizer takes them for values."""
    return f"{field}_codes"


def scales_key(field: str) -> str:
    return f"{field}_scales"


def moment_fields(slot: Slot, amsgrad: bool) -> list[str]:
    second = SECOND if slot.blocks is None else BLOCK_SECOND
    return [FIRST, second, *[SECOND_MAX] * amsgrad] if slot.has_moments else []


def requests_for(slot: Slot, storage: Storage, amsgrad: bool) -> dict[str, list[Request]]:
    """For each field of our fragment: its codes, and its scales if it has any."""
    requests = {}
    for field in (MASTER, *moment_fields(slot, amsgrad)):
        codec = storage.codec(field)
        if codec.dtype is not None:
            count = len(slot.reach().sizes) if field == BLOCK_SECOND else slot.stop - slot.start
            scales = [(ceil_div(count, BLOCK), torch.float32)] if codec.scaled else []
            requests[field] = [(count, codec.dtype), *scales]
    return requests


def size_of(requests: Mapping[str, list[Request]]) -> int:
    return sum(count * dtype.itemsize for field in requests.values() for count, dtype in field)


class Place(Protocol):
    def allocate(self, requests: Sequence[Request]) -> list[Tensor]:
        """Flat host tensors."""


class _View:
    """`optimizer.state` as it was last seen, in lists that are quick to compare."""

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

    def __init__(self, device: torch.device, elsewhere: Place) -> None:
        self.device = device
        self.steps = torch.zeros(0, dtype=torch.int64, device=device)
        self.storages: dict[int, Storage] = {}
        self.fields: dict[int, Fields] = {}
        self.away: set[int] = set()  # The parameters whose state belongs `elsewhere`.
        self.generation = 0  # Grows whenever a tensor is allocated, moved or dropped.
        self._elsewhere = elsewhere
        self._reserved: dict[int, Fields] = {}
        self._shown: dict[int, Shown] = {}
        self._view: _View | None = None

    def grow(self, slots: Sequence[Slot], public: PublicState) -> None:
        self.away.update(slot.index for slot in slots[len(self.steps) :] if slot.is_offloaded)
        self.steps = torch.cat([self.steps, self.steps.new_zeros(len(slots) - len(self.steps))])
        for index in self.fields:
            self.show(slots[index], public)

    def nbytes(self, indices: Iterable[int]) -> int:
        every = (kind.get(index, {}) for index in indices for kind in (self.fields, self._reserved))
        return sum(t.nbytes for fields in every for kept in fields.values() for t in kept.tensors())

    def missing(self, slot: Slot, amsgrad: bool) -> dict[str, list[Request]]:
        have = {*self.fields.get(slot.index, ()), *self._reserved.get(slot.index, ())}
        needs = requests_for(slot, self.storages[slot.index], amsgrad)
        return {field: requests for field, requests in needs.items() if field not in have}

    def reserve(self, wanted: Mapping[Slot, bool]) -> None:
        """Take the memory now, though the state shows only later. Slots map to their amsgrad."""
        missing = {slot.index: self.missing(slot, amsgrad) for slot, amsgrad in wanted.items()}
        for index, fields in self._create(missing, self.away).items():
            self._reserved.setdefault(index, {}).update(fields)

    def allocate(self, wanted: Mapping[Slot, bool], public: PublicState) -> None:
        """Whatever is missing. Zeros serve for a float weight's master: it adopts the weight."""
        lacking = {
            slot: amsgrad
            for slot, amsgrad in wanted.items()
            if slot.index not in self.fields
            or (amsgrad and SECOND_MAX not in self.fields[slot.index])
        }
        if lacking:
            require_no_capture(self.device)
        self.reserve(lacking)
        for slot, amsgrad in lacking.items():
            fresh = self._reserved.pop(slot.index)
            if not amsgrad:  # It may have been on when the memory was reserved.
                fresh.pop(SECOND_MAX, None)
            if slot.is_quantized and MASTER in fresh:
                slot.quantized.dequantize_into(fresh[MASTER].codes, slot.start)
            self.fields.setdefault(slot.index, {}).update(fresh)
            self.generation += 1
            self.show(slot, public)

    def drop(self, index: int) -> None:
        del self.fields[index], self._shown[index]
        self._view = None
        self.steps[index] = 0
        self.generation += 1

    def drop_reservations(self) -> None:
        self._reserved.clear()

    def move(self, slots: Sequence[Slot], away: bool, public: PublicState) -> None:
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
                self.show(slot, public)
        self.away ^= indices
        self.generation += 1

    def _create(
        self, shapes: Mapping[int, Mapping[str, list[Request]]], away: Container[int]
    ) -> dict[int, Fields]:
        """Block moments are small and are updated by torch, so they stay on the device."""
        leaving = [
            request
            for index, fields in shapes.items()
            for field, requests in fields.items()
            for request in requests
            if index in away and field != BLOCK_SECOND
        ]
        made_elsewhere = iter(self._elsewhere.allocate(leaving) if leaving else ())

        def make(index: int, field: str, count: int, dtype: torch.dtype) -> Tensor:
            if index in away and field != BLOCK_SECOND:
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
            elif slot.is_cut or field == BLOCK_SECOND:
                entry[field] = codes[:]
            else:
                entry[field] = _like_parameter(slot, codes)
        return entry

    def show(self, slot: Slot, public: PublicState) -> None:
        entry, self._view = self.aliases(slot), None
        public[slot.param].update(entry)
        self._shown[slot.index] = [
            (key, alias, local_of(alias), local_of(alias).data_ptr())
            for key, alias in entry.items()
        ]

    def take_in_edits(self, slots: Sequence[Slot], public: PublicState) -> None:
        """Scripts reset state by deleting an entry or replacing its tensors, as torch allows."""
        if self._view is not None and self._view.is_intact(public):
            return
        for index, shown in list(self._shown.items()):
            entry = public.get(slots[index].param)
            if not entry:
                self.drop(index)
                continue
            for key, alias, local, address in shown:
                if entry.get(key) is not alias or local.data_ptr() != address:
                    self._copy_in(slots[index], entry)
                    self.show(slots[index], public)
                    self.generation += 1  # The storage itself may have moved.
                    break
        self._view = _View(public, {slots[i].param: shown for i, shown in self._shown.items()})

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

    def decode(self, slot: Slot, field: str) -> Tensor:
        """This rank's part of a field as plain values, on the host."""
        storage, stored = self.storages[slot.index], self.fields[slot.index][field]
        if field == MASTER and slot.is_quantized:
            return stored.codes.to("cpu", copy=True)
        weight = slot.own_part(slot.weight.detach()) if field == MASTER else stored.codes
        values = torch.empty(len(stored.codes), dtype=storage.compute_dtype, device="cpu")
        for start, stop in pieces(len(values)):
            part = stored.part(start, stop)
            if field == MASTER:
                master_weight = weight[start:stop].to(part.codes.device, storage.weight)
                values[start:stop] = storage.master_codec.decode(master_weight, part)
            else:
                values[start:stop] = storage.moment_codec(field).decode(part)
        return values


def _like_parameter(slot: Slot, flat: Tensor) -> Tensor:
    """A DTensor's state is one too, as in torch, so that torch's checkpoints can reshard it."""
    local = slot.unflatten(flat)
    if slot.mesh is None or local.device.type != slot.mesh.device_type:
        return local
    from torch.distributed.tensor import DTensor

    param: Any = slot.param
    with torch.no_grad():
        return DTensor.from_local(
            local, slot.mesh, param.placements, shape=param.shape, stride=param.stride()
        )


def _same_kind(value: object, model: Tensor) -> bool:
    if not isinstance(value, Tensor):
        return False
    return (local_of(value).shape, value.dtype) == (local_of(model).shape, model.dtype)
