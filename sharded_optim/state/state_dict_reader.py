"""Checks a state dict and describes it for the restore. It changes nothing, and sends nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim._torch.tensors import local_of
from sharded_optim.formats.floats import BLOCK, Stored
from sharded_optim.formats.storage import (
    BLOCK_SECOND,
    EMA_FIELD,
    MASTER_FIELD,
    MASTER_FIELDS,
    Field,
    codec_named,
)
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.layout.order import unflatten
from sharded_optim.layout.regions import Run
from sharded_optim.sharding.partition import BucketPlan, Partition, bucket_kind, layout_of
from sharded_optim.sharding.slot import Slot
from sharded_optim.state import whole_dict
from sharded_optim.state.keys import (
    BLOCKS,
    FORMAT_VERSION,
    HEADER,
    OWN_STEPS,
    TIES_AWAY,
    codes_key,
    foreign_part,
    scales_key,
)
from sharded_optim.state.restore import (
    VALUES,
    SavedEntry,
    SavedField,
    SavedState,
    field_in_memory,
    require_same_blocks,
)
from sharded_optim.state.saving import box_record, holder
from sharded_optim.state.store import GroupOptions, needed_fields

_CONSOLIDATE = (
    "Give each rank the local_state_dict() that it saved, or save state_dict(), which is whole, "
    "and load that on every rank"
)
_REMAINDERS = {torch.int16: "remainder", torch.int8: "remainder8"}


class _Coverage(NamedTuple):
    """What an entry covers: the full tensor, this rank's box, or a `span` of that box."""

    is_local: bool = False
    span: tuple[int, int] | None = None


def read(
    state_dict: Mapping[str, Any], partition: Partition, groups: GroupOptions
) -> tuple[SavedState, dict[int, Any]]:
    """Returns its state, and what other code keeps in each entry. `groups` are the options that
    will hold once it is loaded.

    A `state_dict()` that was never written has this rank's part at hand. Only if that was cut for
    another layout are the other ranks' parts fetched.
    """
    if (local := whole_dict.as_local(state_dict)) is not None:
        with suppress(ValueError):
            return _read(local, partition, groups)
    entries = whole_dict.with_values(dict(state_dict["state"]))
    return _read({**state_dict, "state": entries}, partition, groups)


def _read(
    state_dict: Mapping[str, Any], partition: Partition, groups: GroupOptions
) -> tuple[SavedState, dict[int, Any]]:
    header = state_dict.get(HEADER) or {}
    plan = _check_header(header, partition) if header else None
    spans = {} if plan is None else _own_spans(plan, partition)
    members = [member for group in state_dict["param_groups"] for member in _members(group)]
    if len(members) != len(partition.slots):
        raise ValueError(f"the state dict has {len(members)} tensors, not {len(partition.slots)}")
    entries, foreign = {}, {}
    for (key, group_step), slot in zip(members, partition.slots, strict=True):
        entry = state_dict["state"].get(key) or {}
        if others := foreign_part(entry, slot):
            foreign[slot.index] = others
        if len(others) < len(entry):
            is_local = bool(header) and header["boxes"][slot.index] is not None
            extent = _Coverage(is_local, spans.get(slot.index))
            entry = entry if group_step is None else {"step": group_step, **entry}
            needed = needed_fields(slot, groups)
            entries[slot.index] = _read_entry(entry, slot, header, extent, needed)
    return SavedState(entries, plan), foreign


def _members(group: Mapping[str, Any]) -> Iterable[tuple[Any, Any]]:
    """Each key with its step, where a library counts for the whole group."""
    steps = group.get(OWN_STEPS)
    if not steps or max(steps) != group.get("step"):  # Someone else has trained on since.
        steps = [group.get("step")] * len(group["params"])
    return zip(group["params"], steps, strict=True)


def _read_entry(
    entry: Mapping[str, Any],
    slot: Slot,
    header: Mapping[str, Any],
    extent: _Coverage,
    needed: Sequence[Field],
) -> SavedEntry:
    require_same_blocks(entry.get(BLOCKS), slot)
    fields = {
        field: saved
        for field in slot.treatment.known_fields
        if (saved := _read_field(entry, field, slot, header, extent)) is not None
    }
    required = (f for f in needed if not f.restarts_count and f != EMA_FIELD)
    missing = [field.name for field in required if field not in fields]
    if entry.get("step") is None:
        missing.insert(0, "step")
    if missing:
        raise ValueError(f"the saved state of {slot.label} has no {missing[0]!r}")
    step = float(entry["step"])
    if not (step >= 0 and step.is_integer()):
        raise ValueError(f"the saved state of {slot.label} has step={step}")
    return _entry_of(slot, int(step), fields, bool(entry.get(TIES_AWAY)))


def _entry_of(
    slot: Slot, step: int, fields: dict[Field, SavedField], ties_away: bool
) -> SavedEntry:
    """A remainder is half of a master. A state dict lacks the other half, so the model's bf16
    weight stands in, and any other weight starts a master of its own."""
    if MASTER_FIELD not in fields or fields[MASTER_FIELD].format not in _REMAINDERS.values():
        return SavedEntry(step, fields, ties_away)
    if slot.weight.dtype != torch.bfloat16 or slot.is_quantized:
        return SavedEntry(step, {f: saved for f, saved in fields.items() if f != MASTER_FIELD})
    return SavedEntry(step, fields, True, partial(_weight_in, slot))


def _weight_in(slot: Slot, run: Run) -> Tensor:
    """At stage 3, an edit that is still this rank's own is not yet in its piece."""
    if slot.shard and slot.shard.whole is not None:
        return slot.shard.whole[run.start : run.stop]
    return slot.run_of(slot.weight, run.start, run.stop)


def _check_header(header: Mapping[str, Any], partition: Partition) -> BucketPlan | None:
    if header["version"] > FORMAT_VERSION:
        raise ValueError(
            f"this state dict has format version {header['version']}, and this release reads up "
            f"to {FORMAT_VERSION}: upgrade sharded_optim"
        )
    if header.get("holder") not in (None, holder(partition)):
        raise ValueError(
            "this state dict is the shard of another rank, or of another layout: give each rank "
            "the one that it saved, or use sharded_optim.save"
        )
    for slot, shape, box in zip(partition.slots, header["shapes"], header["boxes"], strict=True):
        if tuple(shape) != slot.split.box.whole:
            raise ValueError(f"{slot.label} was saved with shape {tuple(shape)}")
        if box not in (None, box_record(slot)):
            raise _another_part(slot)
        if box is None and slot.split.box.parts > 1 and header["world_size"] > 1:
            raise _another_part(slot)
    if header["world_size"] == 1:
        return None
    saved_by = header["rank"], header["world_size"]
    for slot in (partition.slots[index] for bucket in header["buckets"] for index in bucket):
        comm = slot.split.replicas if partition.cuts(slot) else None
        if bool(slot.shard) != (slot.index in header.get("divided", ())):
            raise ValueError(
                f"{slot.label} is divided by stage 3 in only one of this optimizer and the one "
                f"that this shard is from. {_CONSOLIDATE}"
            )
        if "holder" in header and partition.sharding.stage > 0:
            continue  # Its buckets are cut among different sets of replicas.
        if comm is None or saved_by != (comm.rank, comm.world):
            ours = f"is rank {comm.rank} of {comm.world}" if comm else "is not sharded"
            raise ValueError(
                f"this state dict is the shard of rank {saved_by[0]} of {saved_by[1]}, and this "
                f"optimizer {ours}. {_CONSOLIDATE}"
            )
    for slot, order in zip(partition.slots, header["orders"], strict=True):
        if tuple(order) != slot.order:
            raise ValueError(f"{slot.label} was saved in another memory format. {_CONSOLIDATE}")
    for members in header["buckets"]:
        if len({bucket_kind(partition.slots[index]) for index in members}) > 1:
            raise ValueError(
                "this shard was saved with other kinds of weights. If they are quantized, load the "
                f"model's state dict first. {_CONSOLIDATE}"
            )
    return [list(members) for members in header["buckets"]]


def _another_part(slot: Slot) -> ValueError:
    return ValueError(
        f"this state dict is the shard of a rank with another part of {slot.label}. {_CONSOLIDATE}"
    )


def _own_spans(plan: BucketPlan, partition: Partition) -> dict[int, tuple[int, int]]:
    spans: dict[int, tuple[int, int]] = {}
    for members in plan:
        slots = [partition.slots[index] for index in members]
        if (comm := slots[0].split.replicas) is not None and partition.cuts(slots[0]):
            shard = layout_of(slots, comm.world).shards[comm.rank]
            spans |= dict.fromkeys(members, (0, 0))
            spans |= {members[member]: (start, stop) for member, start, stop, _ in shard}
    return spans


def _require_shape(values: object, shape: Sequence[int], what: str) -> None:
    if not isinstance(values, Tensor) or values.shape != tuple(shape):
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"{what} is {found}, where a tensor of shape {tuple(shape)} is needed")


def _read_blocks(values: Tensor, slot: Slot, extent: _Coverage) -> SavedField:
    assert slot.treatment.blocks is not None
    blocks = slice(0, slot.treatment.blocks.count)
    if extent.is_local or extent.span:
        blocks = slot.reach(extent.span or (0, slot.numel)).blocks
    _require_shape(values, [blocks.stop - blocks.start], f"the saved blocks of {slot.label}")
    return field_in_memory(VALUES, Stored(values), blocks.start)


def _read_field(
    entry: Mapping[str, Any], field: Field, slot: Slot, header: Mapping[str, Any], extent: _Coverage
) -> SavedField | None:
    what = f"the saved {field.name!r} of {slot.label}"
    if codes_key(field) in entry:
        return _read_scaled(entry, field, slot, header, extent)
    values = entry.get(field.name)
    if values is None:
        return None
    if field.kind == BLOCK_SECOND:
        return _read_blocks(values, slot, extent)
    if hasattr(values, "device_mesh"):
        if slot.mesh is None or _position(values) != _position(slot.param):
            raise _another_part(slot)
        values, extent = local_of(values), _Coverage(is_local=True)
    first, stop = extent.span or (0, 0)
    if extent.span:
        _require_shape(values, [stop - first], what)
        stored = Stored(values.detach())
    else:
        _require_shape(values, slot.shape if extent.is_local else slot.split.box.whole, what)
        local = values if extent.is_local else slot.split.box.select(values)
        stored = Stored(slot.flatten(local.detach()))
    if field == MASTER_FIELD and values.dtype == torch.int32:  # See `saving._sendable`.
        return field_in_memory("remainder", Stored(stored.codes.short()), first)
    if field in MASTER_FIELDS and values.dtype in _REMAINDERS:
        return field_in_memory(_REMAINDERS[values.dtype], stored, first)
    if not values.is_floating_point() or values.element_size() == 1:
        raise _without_scales(what)
    return field_in_memory(VALUES, stored, first)


def _position(dtensor: Any) -> tuple[Any, ...]:
    mesh = dtensor.device_mesh
    return dtensor.shape, dtensor.placements, mesh.shape, tuple(mesh.get_coordinate())


def _without_scales(what: str) -> ValueError:
    return ValueError(
        f"{what} holds raw codes without their scales or format, which cannot be decoded: save it "
        "again as fp32 values (consolidate_state_dict() does), or keep the state dict complete"
    )


def _read_scaled(
    entry: Mapping[str, Any], field: Field, slot: Slot, header: Mapping[str, Any], extent: _Coverage
) -> SavedField:
    what = f"the saved {field.name!r} of {slot.label}"
    codes, scales = entry[codes_key(field)], entry.get(scales_key(field))
    name = header.get("formats", {}).get(slot.index, {}).get(field.name)
    if scales is None or name is None:
        raise _without_scales(what)
    codec = codec_named(field.kind, name)
    if codec is None or not codec.scaled:
        raise ValueError(f"{what} has the unknown format {name!r}: upgrade sharded_optim")
    shape = slot.shape if extent.is_local else slot.split.box.whole
    first, stop = extent.span or (0, shape.numel())
    length = stop - first
    expected = (codec.dtype, (length,), torch.float32, (ceil_div(length, BLOCK),))
    if (codes.dtype, codes.shape, scales.dtype, scales.shape) != expected:
        raise ValueError(f"{what} does not have the sizes and types of {length} {name} values")
    stored, order = Stored(codes, scales), tuple(header["orders"][slot.index])
    if order == slot.order and shape == slot.shape:
        return field_in_memory(name, stored, first)
    # It was laid out in another way, so each code takes its scale along.
    codes, scales = (unflatten(each, shape, order) for each in (codes, stored.element_scales()))
    if not extent.is_local:  # A view would keep the scales of all ranks' parts alive.
        codes, scales = slot.split.box.select(codes), slot.split.box.select(scales).clone()
    return field_in_memory(name, Stored(slot.flatten(codes), slot.flatten(scales)))


def read_own_part(
    values: Tensor, field: Field, slot: Slot, step: int, ties_away: bool
) -> SavedEntry:
    """Returns an entry with just one field, of which `values` are this rank's part."""
    extent = _Coverage(True, slot.part.span if slot.part.is_cut else None)
    saved = _read_field({field.name: torch.as_tensor(values)}, field, slot, {}, extent)
    assert saved is not None
    return _entry_of(slot, step, {field: saved}, ties_away)
