"""Finds each optimizer's state in a source, and checks that it fits. It changes nothing."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sharded_optim.checkpoint import custom_state, manifest
from sharded_optim.checkpoint.call import Call
from sharded_optim.checkpoint.inventory import Inventory, named_slots, named_states
from sharded_optim.checkpoint.manifest import MismatchError, OptimizerRecord
from sharded_optim.checkpoint.source import Source
from sharded_optim.formats.storage import codec_named
from sharded_optim.optimizers.access import Access
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.restore import SavedEntry, SavedOptimizer, SavedState, require_same_blocks


def match_optimizers(
    source: Source, inventory: Inventory, call: Call, strict: bool
) -> dict[Access, SavedOptimizer]:
    """Pairs each optimizer with the saved one that had its parameters."""
    matches, unmatched = {}, dict(enumerate(source.manifest["optimizers"]))
    is_only_choice = len(call.stateful) == len(unmatched) == 1
    for access in call.stateful:
        slots = named_slots(access, inventory)
        source.complete_groups(slots, len(access.optimizer.param_groups))
        number = 0 if is_only_choice else _counterpart(slots, unmatched, source.folder)
        record, kept = unmatched.pop(number), access.whole_entries
        keys = {s: manifest.whole_state_key(name) for name, s in slots.items() if s in kept}
        matches[access] = SavedOptimizer(
            _groups(source, number, inventory, access, strict),
            _states(source, record, inventory, access),
            custom_state.read(source, slots, call.comm),
            custom_state.read_loose(source, number, call.comm),
            record["skipped_steps"],
            {slot: entry for slot, key in keys.items() if (entry := source.unpacked(key))},
        )
    return matches


def _counterpart(
    slots: Mapping[str, Slot], candidates: Mapping[int, OptimizerRecord], folder: Path
) -> int:
    for number, saved in candidates.items():
        names = set(manifest.parameter_names(saved))
        if names & slots.keys() or not (names or slots):
            return number
    lacked = f"of {next(iter(slots))!r}" if slots else "without parameters"
    raise MismatchError(
        f"{folder} holds no state for the optimizer {lacked}: pass only optimizers that were saved"
    )


def _groups(
    source: Source, number: int, inventory: Inventory, access: Access, strict: bool
) -> list[dict[str, Any]]:
    saved, rule = source.manifest["optimizers"][number], access.rule_name
    if saved["rule"] != rule:
        raise MismatchError(f"{source.folder} holds the state of {saved['rule']}, not of {rule}")
    theirs = {name: n for n, group in enumerate(saved["groups"]) for name in group["params"]}
    ours = {name: slot.group for name, slot in named_slots(access, inventory).items()}
    # How a pipeline was cut may decide how many groups a stage has, so their numbers mean nothing.
    by_name = max(source.manifest.get("stages", 1), access.state.partition.topology.stages) > 1
    left_out = [name for name in theirs if strict and name not in inventory.firsts]
    for name in (*inventory.slots, *left_out):
        if theirs.get(name) != ours.get(name) and not (by_name and name in theirs and name in ours):
            was, now = (f"group {of[name]}" if name in of else "no group" for of in (theirs, ours))
            raise MismatchError(f"{name!r} was saved in {was} of the optimizer, and is in {now}")
    options, own = source.group_options(number), access.optimizer.param_groups
    if len(options) != len(own) and not by_name:
        raise MismatchError(
            f"{source.folder} has {len(options)} groups, and the optimizer {len(own)}"
        )
    groups = []
    for place, group in enumerate(own):
        sources = {theirs[name]: name for name in ours if ours[name] == place}
        first, *others = list(sources) or [place]
        for other in others:
            if saved["groups"][other]["options"] != saved["groups"][first]["options"]:
                raise MismatchError(
                    f"{sources[first]!r} and {sources[other]!r} were saved with different options, "
                    "and are in one group of the optimizer"
                )
        is_known = sources or len(options) == len(own)
        groups.append({**(options[first] if is_known else {}), "params": group["params"]})
    return access.loadable_groups(groups)


def _states(
    source: Source, record: OptimizerRecord, inventory: Inventory, access: Access
) -> list[SavedState]:
    """Passes over the state of tensors that this rank does not hold."""
    holders, saved = [slots for _, slots in named_states(access, inventory)], set(record["state"])
    for name in record["state"]:
        # An annex's name is that of its parameter, and a suffix.
        is_here = name in inventory.slots or name.rpartition(":")[0] in inventory.slots
        if is_here and not any(name in slots for slots in holders):
            raise MismatchError(f"the checkpoint has state for {name!r}, and the optimizer none")
    return [
        SavedState({s.index: _entry(source, name, s) for name, s in slots.items() if name in saved})
        for slots in holders
    ]


def _entry(source: Source, name: str, slot: Slot) -> SavedEntry:
    """Raises if the optimizer cannot hold it."""
    record = source.manifest["state"][name]
    try:
        require_same_blocks(record["blocks"], slot)
    except ValueError as error:
        raise MismatchError(str(error)) from None
    known = {field.name: field for field in slot.treatment.known_fields}
    for key, kind in record["formats"].items():
        if key not in known or codec_named(known[key].kind, kind) is None:
            raise ValueError(
                f"{name!r} has {key} in the unknown format {kind!r}: upgrade sharded_optim"
            )
    return source.entry(name, [known[key] for key in record["formats"]])
