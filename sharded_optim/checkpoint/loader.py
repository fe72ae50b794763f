"""Loads a checkpoint into a model and its optimizers, once it is known to be sound and to fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.inventory import (
    Contents,
    Model,
    named_states,
    quantized_boxes,
    survey,
)
from sharded_optim.checkpoint.saved_optimizers import (
    Match,
    check_weights,
    match_optimizers,
    matched_names,
)
from sharded_optim.checkpoint.source import Reader
from sharded_optim.checkpoint.saver import begin_call
from sharded_optim.checkpoint.sources import opened
from sharded_optim.formats.floats import BLOCK, Stored, spread
from sharded_optim.formats.storage import (
    BLOCK_SECOND,
    MASTER,
    REMAINDER,
    Field,
    Storage,
)
from sharded_optim.layout.regions import Region, Run
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.store import StateStore, pieces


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
            contents = matched_names(reader, contents, loose)
            ungrouped = check_weights(reader, contents)
            matches = match_optimizers(reader, contents, accesses) if with_state else []

        for match in matches:
            loading.enter_context(
                match.access.loading(match.groups, match.skipped_steps, match.whole_entries)
            )
        with comm.failing_together(Exception):
            for access in accesses:
                access.take_in_weights()
            if ungrouped:
                _drop_groups(ungrouped, matches)
            for match in matches:
                _load_optimizer(reader, contents, match)
            _load_model(reader, contents, loose)
    return extra


def _drop_groups(slots: Sequence[Slot], matches: Sequence[Match]) -> None:
    for match in matches:  # Masters may change their width, and are about to be replaced.
        match.access.replace_state(match.access.state, {}, match.groups)
    for slot in slots:
        slot.quantized.drop_groups()


def _load_optimizer(reader: Reader, contents: Contents, match: Match) -> None:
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
