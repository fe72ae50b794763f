"""Checks a checkpoint against a model and its optimizers, and only then loads it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import pad

from sharded_optim.checkpoint import foreign, manifest
from sharded_optim.checkpoint.contents import (
    Contents,
    Model,
    named_slots,
    named_states,
    quantized_boxes,
    survey,
)
from sharded_optim.checkpoint.manifest import MismatchError
from sharded_optim.checkpoint.naming import advice_on
from sharded_optim.checkpoint.reader import Reader
from sharded_optim.checkpoint.saver import begin_call
from sharded_optim.checkpoint.sources import opened
from sharded_optim.formats.floats import BLOCK, Stored, spread
from sharded_optim.formats.storage import (
    BLOCK_SECOND,
    MASTER,
    REMAINDER,
    Field,
    Storage,
    codec_named,
)
from sharded_optim.layout.regions import Region, Run
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.loading import require_same_blocks
from sharded_optim.state.store import StateStore, pieces


class _Match(NamedTuple):
    """What the checkpoint has for one optimizer, once that is known to fit."""

    access: Access
    groups: list[dict[str, Any]]
    skipped_steps: int
    fields: dict[str, list[Field]]
    foreign_entries: dict[int, Any]
    loose_entries: dict[Any, Any]
    whole_entries: dict[Slot, Any]


@torch.no_grad()
def load(folder: Path, model: Model, optimizers: Sequence[ShardedOptimizer]) -> Any:
    return _load(folder, model, begin_call("so.load()", optimizers), with_state=True)


@torch.no_grad()
def load_weights(folder: Path, model: nn.Module, optimizer: ShardedOptimizer) -> Any:
    """As `load`, but the optimizer stays as it is, and may be of any rule."""
    return _load(folder, model, begin_call("so.load()", [optimizer]), with_state=False)


def _load(folder: Path, model: Model, accesses: Sequence[Access], with_state: bool) -> Any:
    comm, contents = accesses[0].ranks, survey(model, accesses)
    with opened(folder, comm) as reader, ExitStack() as loading:
        with comm.failing_together(OSError, ValueError, RuntimeError):
            for access in accesses:
                access.require_weights_unchanged()
            own_files = list(reader.manifest["files"])[comm.rank :: comm.world]
            reader.verify(own_files)
        with comm.failing_together(OSError, ValueError):
            reader.adapt(contents, accesses if with_state else [])
            loose, extra = reader.unpacked("model"), _extra(reader, comm.rank, comm.world)
            contents = _matched_names(reader, contents, loose)
            _check_weights(reader, contents)
            matches = _matches(reader, contents, accesses) if with_state else []

        for match in matches:
            loading.enter_context(
                match.access.loading(match.groups, match.skipped_steps, match.whole_entries)
            )
        with comm.failing_together(Exception):
            for access in accesses:
                access.take_in_weights()
            for match in matches:
                _load_optimizer(reader, contents, match)
            _load_model(reader, contents, loose)
    return extra


def _load_optimizer(reader: Reader, contents: Contents, match: _Match) -> None:
    access, fields = match.access, match.fields
    for state, slots in named_states(access, contents):
        names = [name for name in fields if name in slots]
        access.replace_state(state, {slots[n].index: fields[n] for n in names}, match.groups)
        for name in names:
            _load_state(reader, name, slots[name], state.store)
    access.state.store.replace_foreign_entries(match.foreign_entries)
    access.state.store.public.update(match.loose_entries)


def _load_model(reader: Reader, contents: Contents, loose: Mapping[str, Any]) -> None:
    for name, slot in (contents.slots | contents.copies).items():
        _load_weight(reader, name, slot)
    for module in dict.fromkeys(entry.module for entry in contents.loose.values()):
        # A load that is not strict lists weights that it passes over here, and none is read.
        own = {
            key: loose[name]
            for name, (its, key, _) in contents.loose.items()
            if its is module and name in loose
        }
        module.load_state_dict(own, strict=False)


def _extra(reader: Reader, rank: int, world: int) -> Any:
    own = reader.unpacked(f"extra/{rank}") if world == reader.manifest["world_size"] else None
    return reader.unpacked("extra/0") if own is None else own


def _matched_names(reader: Reader, contents: Contents, loose: Mapping[str, Any]) -> Contents:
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


def _check_weights(reader: Reader, contents: Contents) -> None:
    for name, slot in (contents.slots | contents.copies).items():
        scheme = slot.quantized.quantizer.name if slot.is_quantized else None
        if scheme != reader.scheme(name):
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


def _matches(reader: Reader, contents: Contents, accesses: Sequence[Access]) -> list[_Match]:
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
        matches.append(_Match(access, groups, saved["skipped_steps"], fields, *others, whole))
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


def _runs(slot: Slot, start: int, stop: int) -> Iterator[tuple[Run, int, int]]:
    for begin, end in pieces(stop - start):
        yield Run(slot.split.box, slot.order, start + begin, start + end), begin, end


def _load_weight(reader: Reader, name: str, slot: Slot) -> None:
    key, weight = manifest.weight_key(name), slot.weight.detach()
    if slot.is_quantized:
        keys, boxes = manifest.quantized_keys(name), quantized_boxes(slot)
        for key, box, tensor in zip(keys, boxes, slot.plain_tensors, strict=True):
            reader.fill(key, [Region(box.offsets, tensor)])
        torch.autograd.graph.increment_version(slot.plain_tensors)  # So that the master follows.
    elif (
        reader.dtype(key) == weight.dtype or reader.master_format(name) == "none" or not slot.placed
    ):
        reader.fill(key, [Region(slot.split.box.offsets, weight)])
    else:
        assert slot.part.home is not None
        for run, begin, end in _runs(slot, 0, slot.numel):
            slot.flatten(slot.part.home)[begin:end] = reader.master(name, run)
    torch.autograd.graph.increment_version(slot.param)


def _load_state(reader: Reader, name: str, slot: Slot, store: StateStore) -> None:
    entry, storage = reader.manifest["state"][name], store.storages[slot.index]
    store.steps[slot.index] = entry["step"]
    for field, target in store.fields[slot.index].items():
        key = manifest.state_key(name, field.name)
        if field.kind == BLOCK_SECOND:
            reader.fill(key, [Region((slot.reach().first,), target.codes)])
            continue
        keeps_codes = entry["formats"].get(field.name) == storage.format_name(field.kind)
        if field.kind == MASTER and not slot.is_quantized:
            keeps_codes &= reader.dtype(manifest.weight_key(name)) == slot.dtype
        for run, begin, end in _runs(slot, *slot.part.span):
            part, convert = (
                target.part(begin, end),
                partial(_converted, reader, name, field, run, storage),
            )
            if not keeps_codes:
                part.write(convert())
            elif part.scales is None:
                reader.raw(key, run, part.codes)
            else:
                stored = reader.stored(name, field, run)
                is_as_saved = len(stored.tensors()[1]) == len(part.scales)
                part.write(stored if is_as_saved else _keep_what_fits(stored, convert()))


def _converted(reader: Reader, name: str, field: Field, run: Run, storage: Storage) -> Stored:
    if field.kind not in (MASTER, REMAINDER):
        return storage.encode(field.kind, reader.moment(name, field, run), ties_away=False)
    keeps_weight = reader.dtype(manifest.weight_key(name)) == storage.weight
    ties_away = keeps_weight and reader.master_format(name).startswith("remainder")
    return storage.encode(field.kind, reader.master(name, run), ties_away)


def _keep_what_fits(by_element: Stored, encoded: Stored) -> Stored:
    """A block whose elements all had one scale keeps it, and their codes."""
    codes, scales = by_element.tensors()
    blocks = pad(scales[None], (0, -len(scales) % BLOCK), mode="replicate").view(-1, BLOCK)
    fits = (blocks == blocks[:, :1]).all(dim=1)
    return Stored(
        torch.where(spread(fits, len(codes)), codes, encoded.codes),
        torch.where(fits, blocks[:, 0], encoded.tensors()[1]),
    )
