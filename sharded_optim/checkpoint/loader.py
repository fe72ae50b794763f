"""Checks a checkpoint against a model and its optimizer, and only then loads it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.contents import Contents, named_states, quantized_boxes, survey
from sharded_optim.checkpoint.manifest import MismatchError
from sharded_optim.checkpoint.reader import Reader
from sharded_optim.checkpoint.saver import wait_for_background
from sharded_optim.formats.floats import BLOCK, Stored, spread
from sharded_optim.formats.storage import (
    BLOCK_SECOND,
    MASTER,
    MASTER_FIELD,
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


@torch.no_grad()
def load(folder: Path, model: nn.Module, optimizer: ShardedOptimizer) -> Any:
    access = Access(optimizer)
    reader, contents, loose, extra = _open(folder, model, access)
    saved, states = reader.manifest, named_states(access, contents)
    with access.ranks.failing_together(OSError, ValueError):
        groups = _groups(reader, contents, access)
        fields = _saved_fields(saved["state"], {n: s for _, its in states for n, s in its.items()})

    with access.loading(groups, saved["skipped_steps"]), access.ranks.failing_together(Exception):
        for state, slots in states:
            names = [name for name in fields if name in slots]
            access.replace_state(state, {slots[name].index: fields[name] for name in names}, groups)
            for name in names:
                _load_state(reader, name, slots[name], state.store)
        _load_model(reader, model, contents, loose)
    return extra


@torch.no_grad()
def load_weights(folder: Path, model: nn.Module, optimizer: ShardedOptimizer) -> Any:
    """As `load`, but the optimizer stays as it is, and may be of any rule."""
    reader, contents, loose, extra = _open(folder, model, Access(optimizer))
    with Access(optimizer).ranks.failing_together(Exception):
        _load_model(reader, model, contents, loose)
    return extra


def _open(folder: Path, model: nn.Module, access: Access) -> tuple[Reader, Contents, Any, Any]:
    """Verifies the files, and that the weights fit. Also returns loose entries and `extra`."""
    wait_for_background()
    comm, contents = access.ranks, survey(model, access.state)
    with comm.failing_together(OSError, ValueError, RuntimeError):
        access.take_in_weights()
        reader = Reader(folder)
        saved = reader.manifest
        manifest.verify(folder, saved, list(saved["files"])[comm.rank :: comm.world])
    comm.require_equal({"the checkpoint": saved["sha256"]}, "Load the same one on each")
    with comm.failing_together(OSError, ValueError):
        loose, extra = reader.unpacked("model"), _extra(reader, comm.rank, comm.world)
        _check_weights(reader, contents, loose)
    return reader, contents, loose, extra


def _load_model(
    reader: Reader, model: nn.Module, contents: Contents, loose: Mapping[str, Any]
) -> None:
    for name, slot in contents.slots.items():
        _load_weight(reader, name, slot)
    if loose:
        model.load_state_dict({contents.keys[n]: v for n, v in loose.items()}, strict=False)


def _extra(reader: Reader, rank: int, world: int) -> Any:
    own = reader.unpacked(f"extra/{rank}") if world == reader.manifest["world_size"] else None
    return reader.unpacked("extra/0") if own is None else own


def _check_weights(reader: Reader, contents: Contents, loose: Mapping[str, Any]) -> None:
    saved = reader.manifest
    theirs = {name: name for name in (*saved["weights"], *loose)} | saved["aliases"]
    ours = {name: name for name in (*contents.slots, *contents.loose)} | contents.aliases
    for name in {**ours, **theirs}:
        if name not in theirs or name not in ours:
            has, lacks = ("model", "checkpoint") if name in ours else ("checkpoint", "model")
            raise MismatchError(f"the {has} has {name!r}, and the {lacks} does not")
        if theirs[name] != ours[name]:
            raise MismatchError(f"{name!r} is not tied in the model as it is in the checkpoint")
    for name, slot in contents.slots.items():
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


def _groups(reader: Reader, contents: Contents, access: Access) -> list[dict[str, Any]]:
    saved, rule = reader.manifest, access.rule_name
    if saved["rule"] != rule:
        raise MismatchError(f"{reader.folder} holds the state of {saved['rule']}, not of {rule}")
    theirs = {name: n for n, group in enumerate(saved["groups"]) for name in group["params"]}
    for name, slot in contents.slots.items():
        if theirs.get(name, -1) != slot.group:
            was, now = (
                f"group {n}" if n >= 0 else "no group" for n in (theirs.get(name, -1), slot.group)
            )
            raise MismatchError(f"{name!r} was saved in {was} of the optimizer, and is in {now}")
    pairs = zip(reader.unpacked("groups"), saved["groups"], strict=True)
    groups = [{**options, "params": group["params"]} for options, group in pairs]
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
        known = {field.name: field for field in (MASTER_FIELD, *slots[name].treatment.fields)}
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
    if field.kind != MASTER:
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
