"""Checks that a checkpoint fits a model and its optimizers, and changes neither."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sharded_optim.checkpoint import custom_state as foreign, manifest
from sharded_optim.checkpoint.inventory import (
    Contents,
    named_slots,
    named_states,
)
from sharded_optim.checkpoint.manifest import MismatchError
from sharded_optim.checkpoint.names import advice_on
from sharded_optim.checkpoint.source import Reader
from sharded_optim.formats.storage import (
    Field,
    codec_named,
)
from sharded_optim.optimizers.access import Access
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.state_dict_reader import require_same_blocks


class Match(NamedTuple):
    """What the checkpoint has for one optimizer, once that is known to fit."""

    access: Access
    groups: list[dict[str, Any]]
    skipped_steps: int
    fields: dict[str, list[Field]]
    foreign_entries: dict[int, Any]
    loose_entries: dict[Any, Any]
    whole_entries: dict[Slot, Any]


def matched_names(reader: Reader, contents: Contents, loose: Mapping[str, Any]) -> Contents:
    """Raises unless both have the same names and ties. Returns it under the checkpoint's."""
    saved, ours = reader.manifest, contents.firsts
    theirs = {name: name for name in (*saved["weights"], *loose)} | saved["aliases"]
    for name in (name for name in {**ours, **theirs} if name not in theirs or name not in ours):
        has, lacks = ("model", "checkpoint") if name in ours else ("checkpoint", "model")
        advice = advice_on([*ours, *theirs])
        raise MismatchError(f"the {has} has {name!r}, and the {lacks} does not{advice}")
    for name in ours:
        if theirs[name] != theirs[ours[name]] or ours[name] != ours[theirs[name]]:
            raise MismatchError(f"{name!r} is not tied in the model as it is in the checkpoint")
    return contents.preferring(theirs)


def check_weights(reader: Reader, contents: Contents) -> list[Slot]:
    """Raises if they do not fit. Returns those that have to drop their groups first."""
    ungrouped = []
    for name, slot in (contents.slots | contents.copies).items():
        scheme = slot.quantized.quantizer.name if slot.is_quantized else None
        if slot.is_quantized and slot.quantized.drops_groups_for(reader.scheme(name)):
            ungrouped.append(slot)
        elif scheme != reader.scheme(name):
            raise MismatchError(
                f"{name!r} is {scheme or 'not quantized'} in the model, and "
                f"{reader.scheme(name) or 'not quantized'} in the checkpoint: load it into a "
                "model that is quantized as the saved one was"
            )
        shape, dtype = reader.weight_shape(name), reader.dtype(manifest.weight_key(name))
        converts = dtype.is_floating_point and slot.weight.is_floating_point()
        if shape != slot.split.box.whole or not (converts or dtype == slot.memory.dtype):
            raise MismatchError(
                f"{name!r} is {slot.weight.dtype} {tuple(slot.split.box.whole)} in the model, and "
                f"{dtype} {tuple(shape)} in the checkpoint"
            )
    return ungrouped


def match_optimizers(reader: Reader, contents: Contents, accesses: Sequence[Access]) -> list[Match]:
    """Pairs each optimizer with the saved one that had its parameters."""
    matches, unmatched = [], dict(enumerate(manifest.optimizers(reader.manifest)))
    is_only_choice = len(accesses) == len(unmatched) == 1
    for access in accesses:
        slots, comm = named_slots(access, contents), access.ranks
        number = 0 if is_only_choice else _counterpart(slots, unmatched, reader.folder)
        saved = unmatched.pop(number)
        groups = _groups(reader, number, contents, access)
        elsewhere = contents.firsts.keys() - contents.slots.keys()
        entries = {
            name: reader.manifest["state"][name]
            for name in saved["state"]
            if elsewhere.isdisjoint((name, name.rpartition(":")[0]))  # See `Annex.suffix`.
        }
        holders = {n: s for _, its in named_states(access, contents) for n, s in its.items()}
        fields = _saved_fields(entries, holders)
        foreign_entries: dict[int, Any] = {}
        for holder in reader.manifest.get("holders", ()):
            foreign_entries |= foreign.read(reader, slots, holder, reader.manifest["world_size"])
        foreign_entries |= foreign.read(reader, slots, comm.rank, comm.world)
        others = foreign_entries, foreign.read_loose(reader, number, comm.rank, comm.world)
        kept = access.whole_entries
        keys = {s: manifest.whole_state_key(name) for name, s in slots.items() if s in kept}
        whole = {
            s: reader.unpacked(key) for s, key in keys.items() if key in reader.manifest["objects"]
        }
        matches.append(Match(access, groups, saved["skipped_steps"], fields, *others, whole))
    return matches


def _counterpart(
    slots: Mapping[str, Slot], candidates: Mapping[int, manifest.Manifest], folder: Path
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
    reader: Reader, number: int, contents: Contents, access: Access
) -> list[dict[str, Any]]:
    saved, rule = manifest.optimizers(reader.manifest)[number], access.rule_name
    if saved["rule"] != rule:
        raise MismatchError(f"{reader.folder} holds the state of {saved['rule']}, not of {rule}")
    theirs = {name: n for n, group in enumerate(saved["groups"]) for name in group["params"]}
    ours = {name: slot.group for name, slot in named_slots(access, contents).items()}
    # How a pipeline was cut may decide how many groups a stage has, so their numbers mean nothing.
    by_name = max(reader.manifest.get("stages", 1), access.state.partition.topology.stages) > 1
    for name in contents.slots:
        if theirs.get(name) != ours.get(name) and not (by_name and name in theirs and name in ours):
            was, now = (f"group {of[name]}" if name in of else "no group" for of in (theirs, ours))
            raise MismatchError(f"{name!r} was saved in {was} of the optimizer, and is in {now}")
    options = reader.group_options(number)
    if not by_name:
        if len(options) != len(access.grouped_parameters):
            raise MismatchError(
                f"{reader.folder} has {len(options)} groups, and the optimizer "
                f"{len(access.grouped_parameters)}"
            )
        pairs = zip(options, access.grouped_parameters, strict=True)
        return access.loadable_groups([{**its, "params": params} for its, params in pairs])
    groups = []
    for place, params in enumerate(access.grouped_parameters):
        sources = {theirs[name]: name for name, group in ours.items() if group == place}
        first, *others = list(sources) or [place]
        for other in others:
            if saved["groups"][other]["options"] != saved["groups"][first]["options"]:
                raise MismatchError(
                    f"{sources[first]!r} and {sources[other]!r} were saved with different options, "
                    "and are in one group of the optimizer"
                )
        is_known = sources or len(options) == len(access.grouped_parameters)
        groups.append({**(options[first] if is_known else {}), "params": params})
    return access.loadable_groups(groups)


def _saved_fields(state: Mapping[str, Any], slots: Mapping[str, Slot]) -> dict[str, list[Field]]:
    """Raises if the optimizer cannot hold them."""
    fields: dict[str, list[Field]] = {}
    for name, entry in state.items():
        if name not in slots:
            raise MismatchError(f"the checkpoint has state for {name!r}, and the optimizer none")
        try:
            require_same_blocks(entry["blocks"], slots[name])
        except ValueError as error:
            raise MismatchError(str(error)) from None
        known = {field.name: field for field in slots[name].treatment.known_fields}
        for key, kind in entry["formats"].items():
            if key not in known or codec_named(known[key].kind, kind) is None:
                raise ValueError(
                    f"{name!r} has {key} in the unknown format {kind!r}: upgrade sharded_optim"
                )
        fields[name] = [known[key] for key in entry["formats"]]
    return fields
