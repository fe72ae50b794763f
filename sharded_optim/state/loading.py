"""Reads state dicts. Everything is checked before anything is changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharded_optim.formats.floats import Stored
from sharded_optim.formats.masters import MASTER_CODECS, encode_under
from sharded_optim.formats.moments import FIRST_MOMENT_CODECS, SECOND_MOMENT_CODECS
from sharded_optim.formats.storage import FIELDS, FIRST, MASTER, SECOND, SECOND_MAX
from sharded_optim.layout.buckets import BLOCK, ceil_div, lay_out
from sharded_optim.layout.order import unflatten
from sharded_optim.layout.slot import Slot
from sharded_optim.sharding.partition import Partition, Plan
from sharded_optim.state.saving import FORMAT_VERSION, HEADER, TIES_AWAY
from sharded_optim.state.store import StateStore, codes_key, pieces, scales_key

_CONSOLIDATE = (
    "Give each rank the state dict that it saved, or call consolidate_state_dict() on all ranks "
    "before saving and load the whole state dict on every rank"
)
_REMAINDERS = {torch.int16: "remainder", torch.int8: "remainder8"}


@dataclass
class SavedField:
    """Flat values in the parameter's order. The format "values" is any plain float tensor."""

    format: str
    stored: Stored


@dataclass
class SavedEntry:
    step: int
    fields: dict[str, SavedField]
    ties_away: bool


@dataclass
class SavedState:
    entries: dict[int, SavedEntry]
    # A shard fits only the buckets it was cut from. None if the state is whole.
    plan: Plan | None


def read(
    state_dict: Mapping[str, Any], partition: Partition, amsgrad: Sequence[bool]
) -> SavedState:
    """`amsgrad` tells for each group whether it needs the maximum."""
    header = state_dict.get(HEADER) or {}
    plan = _check_header(header, partition) if header else None
    lengths = {} if plan is None else _own_lengths(plan, partition)
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    entries = {}
    for key, slot in zip(keys, partition.slots, strict=True):
        entry = state_dict["state"].get(key)
        if not entry:
            continue
        length = None if plan is None else lengths.get(slot.index, 0)
        fields = {
            field: saved
            for field in FIELDS
            if (saved := _read_field(entry, field, slot, header, length)) is not None
        }
        needed = ["step", FIRST, SECOND, *([SECOND_MAX] if amsgrad[slot.group] else [])]
        for name in needed:
            if name not in fields and name not in entry:
                raise ValueError(f"the saved state of {slot.label} has no {name!r}")
        step = float(entry["step"])
        if not (step >= 0 and step.is_integer()):
            raise ValueError(f"the saved state of {slot.label} has step={step}")
        ties_away = bool(entry.get(TIES_AWAY)) and slot.dtype == torch.bfloat16
        entries[slot.index] = SavedEntry(int(step), fields, ties_away)
    return SavedState(entries, plan)


def _check_header(header: Mapping[str, Any], partition: Partition) -> Plan | None:
    if header["version"] > FORMAT_VERSION:
        raise ValueError(
            f"this state dict has format version {header['version']}, and this release reads up "
            f"to {FORMAT_VERSION}: upgrade sharded_optim"
        )
    for slot, shape in zip(partition.slots, header["shapes"], strict=True):
        if tuple(shape) != slot.shape:
            raise ValueError(f"{slot.label} was saved with shape {tuple(shape)}")
    if header["world_size"] == 1:
        return None
    comm = partition.comm
    saved_by = header["rank"], header["world_size"]
    if not partition.is_sharded or saved_by != (comm.rank, comm.world):
        ours = f"is rank {comm.rank} of {comm.world}" if partition.is_sharded else "is not sharded"
        raise ValueError(
            f"this state dict is the shard of rank {saved_by[0]} of {saved_by[1]}, and this "
            f"optimizer {ours}. {_CONSOLIDATE}"
        )
    for slot, order in zip(partition.slots, header["orders"], strict=True):
        if tuple(order) != slot.order:
            raise ValueError(f"{slot.label} was saved in another memory format. {_CONSOLIDATE}")
    for members in header["buckets"]:
        if len({(partition.slots[i].dtype, partition.slots[i].grad_dtype) for i in members}) > 1:
            raise ValueError(f"this shard was saved with weights of other dtypes. {_CONSOLIDATE}")
    return [list(members) for members in header["buckets"]]


def _own_lengths(plan: Plan, partition: Partition) -> dict[int, int]:
    lengths = {}
    for members in plan:
        layout = lay_out([partition.slots[index].numel for index in members], partition.comm.world)
        for member, start, stop, _ in layout.shards[partition.comm.rank]:
            lengths[members[member]] = stop - start
    return lengths


def _codec(field: str, name: str) -> Any:
    codecs: Mapping[str, Any] = SECOND_MOMENT_CODECS
    if field in (MASTER, FIRST):
        codecs = MASTER_CODECS if field == MASTER else FIRST_MOMENT_CODECS
    return codecs.get(name)


def _read_field(
    entry: Mapping[str, Any], field: str, slot: Slot, header: Mapping[str, Any], length: int | None
) -> SavedField | None:
    """`length` is that of this rank's fragment if the entry is a shard."""
    what = f"the saved {field!r} of {slot.label}"
    if codes_key(field) in entry:
        return _read_scaled(entry, field, slot, header, slot.numel if length is None else length)
    values = entry.get(field)
    if values is None:
        return None
    shape = slot.shape if length is None else (length,)
    if not isinstance(values, Tensor) or values.shape != shape:
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"{what} is {found}, where a tensor of shape {tuple(shape)} is needed")
    stored = Stored(slot.flatten(values.detach()) if length is None else values.detach())
    if field == MASTER and values.dtype in _REMAINDERS:
        return SavedField(_REMAINDERS[values.dtype], stored)
    if not values.is_floating_point() or values.element_size() == 1:
        raise _without_scales(what)
    return SavedField("values", stored)


def _without_scales(what: str) -> ValueError:
    return ValueError(
        f"{what} holds raw codes without their scales or format, which cannot be decoded: save it "
        "again as fp32 values (consolidate_state_dict() does), or keep the state dict complete"
    )


def _read_scaled(
    entry: Mapping[str, Any], field: str, slot: Slot, header: Mapping[str, Any], length: int
) -> SavedField:
    what = f"the saved {field!r} of {slot.label}"
    codes, scales = entry[codes_key(field)], entry.get(scales_key(field))
    name = header.get("formats", {}).get(slot.index, {}).get(field)
    if scales is None or name is None:
        raise _without_scales(what)
    codec = _codec(field, name)
    if codec is None or not codec.scaled:
        raise ValueError(f"{what} has the unknown format {name!r}: upgrade sharded_optim")
    expected = (codec.dtype, (length,), torch.float32, (ceil_div(length, BLOCK),))
    if (codes.dtype, codes.shape, scales.dtype, scales.shape) != expected:
        raise ValueError(f"{what} does not have the sizes and types of {length} {name} values")
    stored, order = Stored(codes, scales), tuple(header["orders"][slot.index])
    if order == slot.order:
        return SavedField(name, stored)
    values = _codec(SECOND if field == MASTER else field, name).decode(stored)
    return SavedField("values", Stored(slot.flatten(unflatten(values, slot.shape, order))))


def write(entry: SavedEntry, is_shard: bool, slot: Slot, store: StateStore) -> None:
    """Fill freshly allocated state. A master that was not saved adopts the weight."""
    store.steps[slot.index] = entry.step
    storage = store.storages[slot.index]
    for field, target in store.fields[slot.index].items():
        saved = entry.fields.get(field)
        if saved is None or slot.start == slot.stop:
            continue
        source = saved.stored if is_shard else saved.stored.part(slot.start, slot.stop)
        if saved.format == storage.format_name(field):
            target.write(source)
            continue
        if saved.format.startswith("remainder") and slot.dtype != torch.bfloat16:
            continue  # Half of a master, whose other half was a bf16 weight.
        for start, stop in pieces(slot.stop - slot.start):
            part = source.part(start, stop).to(store.device)
            if field == MASTER:
                encoded = _convert_master(saved.format, part, start, entry.ties_away, slot, store)
            else:
                decode = _codec(field, saved.format)
                values = part.codes if decode is None else decode.decode(part)
                encoded = storage.moment_codec(field).encode(values.to(storage.compute_dtype), None)
            target.part(start, stop).write(encoded)


def _convert_master(
    name: str, part: Stored, start: int, ties_away: bool, slot: Slot, store: StateStore
) -> Stored:
    # The weight is the model's to load, before or after us, so only the master is written.
    if name.startswith("remainder"):
        weight = slot.own_part(slot.param.detach())[start : start + len(part.codes)]
        values, ties_away = MASTER_CODECS[name].decode(weight, part), True
    else:
        values = part.codes.float() if name == "values" else _codec(SECOND, name).decode(part)
    return encode_under(store.storages[slot.index].master_codec, values, slot.dtype, ties_away)
