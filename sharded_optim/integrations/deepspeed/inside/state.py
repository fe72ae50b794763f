"""What goes into DeepSpeed's checkpoints for one flat partition, and how it is read back."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from torch import Tensor

from sharded_optim.engine.rule import Group
from sharded_optim.formats.floats import Stored
from sharded_optim.formats.storage import BLOCK_SECOND
from sharded_optim.integrations.deepspeed.inside.fragments import Fragments
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.keys import HEADER
from sharded_optim.state.restore import VALUES, SavedEntry, field_in_memory, require_same_blocks

_VERSION = 1
Entries = dict[Slot, SavedEntry]


def describe(fragments: Fragments) -> dict[str, Any]:
    """The state as it is stored, in tensors and plain values only."""
    store, steps = fragments.store, fragments.store.steps.tolist()
    state = {
        index: {
            "step": steps[index],
            "blocks": (blocks := fragments.slots[index].treatment.blocks) and blocks.signature,
            "fields": {
                field.name: {
                    "format": store.storages[index].format_name(field.kind),
                    **stored._asdict(),
                }
                for field, stored in fields.items()
            },
        }
        for index, fields in store.fields.items()
    }
    return {HEADER: _VERSION, "pieces": _places(fragments), "state": state}


def read(saved: Mapping[str, Any], group: Group, fragments: Fragments) -> Entries:
    """Checks everything and changes nothing. `group` is the saved one."""
    if not saved:
        return {}  # Stock optimizers have no state before their first step.
    return _read_ours(saved, fragments) if HEADER in saved else _read_stock(saved, group, fragments)


def _places(fragments: Fragments) -> list[list[Any]]:
    pairs = zip(fragments.slots, fragments.layout.pieces, strict=True)
    return [[slot.name, list(slot.shape), p.start, p.stop, p.offset] for slot, p in pairs]


def _read_ours(saved: Mapping[str, Any], fragments: Fragments) -> Entries:
    if saved[HEADER] != _VERSION:
        raise ValueError("the checkpoint was written by a newer sharded_optim: upgrade to load it")
    # DeepSpeed would go on to copy its fp32 weights to the wrong places.
    for theirs, ours in zip_longest(saved["pieces"], _places(fragments)):
        if theirs != ours:
            raise ValueError(
                f"the checkpoint is partitioned differently: it has {_say(theirs)}, where this "
                f"run has {_say(ours)}. Load it with the model, groups, round_robin_gradients, "
                "parameter_alignment and sub_group_size that it was saved with"
            )
    entries = {}
    for index, entry in saved["state"].items():
        slot = fragments.slots[index]
        require_same_blocks(entry["blocks"], slot)
        fields = {
            field: field_in_memory(
                kept["format"],
                Stored(kept["codes"], kept["scales"]),
                slot.reach().first if field.kind == BLOCK_SECOND else slot.part.start,
            )
            for field in slot.treatment.fields
            if (kept := entry["fields"].get(field.name))
        }
        if len(fields) < len(entry["fields"]):
            raise ValueError(f"the checkpoint has another rule's state: {sorted(entry['fields'])}")
        entries[slot] = SavedEntry(entry["step"], fields)
    return entries


def _say(place: list[Any] | None) -> str:
    if place is None:
        return "nothing"
    name, shape, start, stop, offset = place
    return f"elements {start}:{stop} of {name!r} {tuple(shape)} at offset {offset}"


def _read_stock(saved: Mapping[str, Any], group: Group, fragments: Fragments) -> Entries:
    """DeepSpeed's and torch's optimizers keep moments that are laid out like the partition."""
    step, flat = saved.get("step", group.get("step")), fragments.layout.flat
    for slot in fragments.slots:
        require_same_blocks(None, slot)
    known = fragments.slots[0].treatment.fields
    moments = {field: saved[field.name] for field in known if field.name in saved}
    is_whole = all(field.option or field in moments for field in known)
    if step is None or not is_whole or len(saved.keys() - {"step"}) > len(moments):
        raise ValueError(
            f"the checkpoint's optimizer kept {sorted(saved)}, not this rule's state: pass "
            "load_optimizer_states=False to take only the weights"
        )
    for field, values in moments.items():
        if not (isinstance(values, Tensor) and values.is_floating_point()) or (
            values.shape != flat.shape
        ):
            raise ValueError(
                f"the checkpoint's {field.name} is not {len(flat)} floats, as this run's partition "
                "is: load it with the model and groups that it was saved with"
            )
    entries = {}
    for slot, piece in zip(fragments.slots, fragments.layout.pieces, strict=True):
        fields = {
            field: field_in_memory(VALUES, Stored(piece.of(values)), slot.part.start)
            for field, values in moments.items()
        }
        entries[slot] = SavedEntry(int(step), fields)
    return entries
