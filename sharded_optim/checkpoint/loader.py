"""Opens a source, checks that it fits a model and its optimizers, and only then restores them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sharded_optim.checkpoint import manifest, names
from sharded_optim.checkpoint.call import Call, Model, Only, Optimizers, begin_call
from sharded_optim.checkpoint.deepspeed.folder import is_deepspeeds
from sharded_optim.checkpoint.deepspeed.source import DeepSpeedSource
from sharded_optim.checkpoint.inventory import (
    Inventory,
    ModelEntry,
    lacked_parameter,
    list_entries,
    quantized_boxes,
    select_entries,
    take_inventory,
)
from sharded_optim.checkpoint.locks import locked
from sharded_optim.checkpoint.manifest import MismatchError
from sharded_optim.checkpoint.safetensors_source import SafetensorsSource, safetensors_files
from sharded_optim.checkpoint.saved_optimizers import match_optimizers
from sharded_optim.checkpoint.source import Source
from sharded_optim.checkpoint.tags import is_checkpoint, latest_in
from sharded_optim.formats.storage import MASTER_FIELD
from sharded_optim.layout.regions import Region, Run
from sharded_optim.options import Sharding
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.store import pieces
from sharded_optim.streams.files import let_go
from sharded_optim.weights import DividedWeight
from sharded_optim.weights.changes import replacing


@torch.no_grad()
def load(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: Optimizers = None,
    *,
    only: Only = None,
    strict: bool = True,
    sharding: Sharding | None = None,
) -> Any:
    """Restore what `save` wrote, and return its `extra`. Call it on every rank.

    World size, split, formats and offload may all differ. With as many ranks as saved it, each
    gets its own `extra`; otherwise, or if it gave none, rank 0's. `path` may also be a checkpoint
    of DeepSpeed's, whose `client_state` is then returned, or for the model alone safetensors.

    Args:
        optimizer: None, one, or a list or tuple. They may be any of the saved ones, in any order.
        only, sharding: as for `save`. Whatever `only` leaves out stays as it is.
        strict: if False, names that only the model or only the checkpoint has are passed over.

    Raises:
        FileNotFoundError: `path` holds no complete checkpoint.
        ValueError: it is damaged, too new, or of another model. Nothing has changed.
    """
    call = begin_call("so.load()", model, optimizer, only, sharding, strict=strict)
    return _load(Path(path), call, strict, keeps_weights=False)


@torch.no_grad()
def load_state_alone(path: Path, model: Model, optimizer: Optimizers) -> None:
    """`load(only="optimizer")` for weights that have come from elsewhere, and stay as they are."""
    call = begin_call("so.load()", model, optimizer, "optimizer", None, strict=True)
    _load(path, call, strict=True, keeps_weights=True)


def _load(path: Path, call: Call, strict: bool, keeps_weights: bool) -> Any:
    comm, entries = call.comm, select_entries(list(list_entries(call)), call)
    with open_source(path, comm, not call.stateful) as source, ExitStack() as loading:
        with comm.failing_together(OSError, ValueError, RuntimeError):
            for access in call.accesses:
                access.require_weights_unchanged()
            source.verify(comm.rank, comm.world)
        with comm.failing_together(OSError, ValueError):
            loose = source.unpacked("model") or {}
            if (extra := source.unpacked(f"extra/{source.counterpart(comm)}")) is None:
                extra = source.unpacked("extra/0")
            if not strict:
                entries = _shared_entries(entries, source, loose, call)
        inventory = take_inventory(entries, call)
        with comm.failing_together(OSError, ValueError):
            theirs = {name: name for name in loose if name not in inventory.slots}
            theirs |= source.firsts(inventory.firsts)
            names.match_names(inventory.firsts, theirs, strict and call.only in (None, "model"))
            inventory = inventory.under(theirs)
            ungrouped = _check_weights(source, inventory)
            matches = match_optimizers(source, inventory, call, strict)

        # Nothing has changed up to here.
        for access in matches:
            loading.enter_context(access.loading())
        slots = inventory.slots | inventory.copies
        with replacing(list(slots.values()), "so.load()"), comm.failing_together(Exception):
            for access in call.accesses:
                access.take_in_weights()
            if ungrouped:
                for access, saved in matches.items():  # Masters may change their width.
                    access.drop_state(saved.groups)
                for slot in ungrouped:
                    slot.quantized.drop_groups()
            for access, saved in matches.items():
                access.restore(saved)
            if not keeps_weights:
                for name, slot in slots.items():
                    _load_weight(source, name, slot)
        with comm.failing_together(Exception):
            _load_loose(source, inventory.loose, loose)
    return extra


@contextmanager
def open_source(path: Path, comm: Communicator, weights_suffice: bool = False) -> Iterator[Source]:
    """Collective. Opens a checkpoint of ours or DeepSpeed's, or safetensors if `weights_suffice`.

    A folder of tags stands for its latest. No save takes it away while rank 0 is in the block.
    """
    with ExitStack() as held:
        # No rank reads before rank 0 has the lock.
        with comm.failing_together(OSError, ValueError):
            tag = None if (path / manifest.NAME).exists() else latest_in(path)
            folder = path if tag is None else path / tag
            if comm.rank == 0:
                held.enter_context(locked(folder, exclusive=False))
        with comm.failing_together(OSError, ValueError):
            source = _source_in(folder, held, weights_suffice and not is_checkpoint(path))
        comm.require_equal(
            {"the checkpoint": source.manifest["sha256"]}, "Load the same one on each"
        )
        yield source


def _source_in(folder: Path, held: ExitStack, may_be_safetensors: bool) -> Source:
    if may_be_safetensors and safetensors_files(folder):
        return SafetensorsSource(folder)
    if (folder / manifest.NAME).exists() or not is_deepspeeds(folder):
        source = Source(folder, manifest.read(folder))
        source.hold_files(held)
        return source
    try:
        return DeepSpeedSource(folder)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{folder} is not laid out as the checkpoints of DeepSpeed 0.20 are: {error!r}"
        ) from error


def _shared_entries(
    entries: list[ModelEntry], source: Source, loose: Collection[str], call: Call
) -> list[ModelEntry]:
    """Returns the entries that the source has too, for a load that is not strict."""
    if not call.topology.is_plain:
        raise ValueError(
            "with a pipeline or experts, a rank cannot tell a name that the model lacks from one "
            "that another rank holds: leave strict=True, and in an engine "
            "leave load_module_strict=True"
        )
    saved = {name: weight.shape for name, weight in source.weights().items()}
    own = {entry.name: entry.value.shape for entry in entries if isinstance(entry.value, Tensor)}
    names.require_same_naming(source.folder, own, saved)
    shared = [entry for entry in entries if entry.name in saved or entry.name in loose]
    if call.comm.rank == 0:
        ours, theirs = {entry.name for entry in entries}, {*saved, *loose}
        unexpected = theirs - ours if call.only in (None, "model") else ()
        names.warn_of_unmatched(source.folder, sorted(ours - theirs), sorted(unexpected))
    if slot := lacked_parameter(shared, call):
        raise MismatchError(
            f"the optimizer has {slot.label}, which {source.folder} lacks, so its state does not "
            'fit: pass only="model", or in an engine pass load_optimizer_states=False'
        )
    return shared


def _check_weights(source: Source, inventory: Inventory) -> list[Slot]:
    """Raises if they do not fit. Returns those that have to drop their groups first."""
    ungrouped = []
    for name, slot in (inventory.slots | inventory.copies).items():
        scheme = slot.quantized.quantizer.name if slot.is_quantized else None
        if slot.is_quantized and slot.quantized.drops_groups_for(source.scheme(name)):
            ungrouped.append(slot)
        elif scheme != source.scheme(name):
            raise MismatchError(
                f"{name!r} is {scheme or 'not quantized'} in the model, and "
                f"{source.scheme(name) or 'not quantized'} in the checkpoint: load it into a "
                "model that is quantized as the saved one was"
            )
        shape, dtype = source.weight_shape(name), source.dtype(manifest.weight_key(name))
        converts = dtype.is_floating_point and slot.weight.is_floating_point()
        if shape != slot.split.box.whole or not (converts or dtype == slot.memory.dtype):
            raise MismatchError(
                f"{name!r} is {slot.weight.dtype} {tuple(slot.split.box.whole)} in the model, and "
                f"{dtype} {tuple(shape)} in the checkpoint"
            )
    return ungrouped


def _load_weight(source: Source, name: str, slot: Slot) -> None:
    """A weight that trains in another dtype than it was saved in is rounded from its master."""
    key, entry = manifest.weight_key(name), source.entry(name)
    if slot.is_quantized:
        keys, boxes = manifest.quantized_keys(name), quantized_boxes(slot)
        runs = slot.packing, slot.group_size
        for key, box, tensor, each in zip(keys, boxes, slot.plain_tensors, runs, strict=True):
            _read_into(tensor, source, key, Run(box, slot.order[: tensor.ndim], 0, 0), slot, each)
        torch.autograd.graph.increment_version(slot.plain_tensors)  # So that the master follows.
    elif entry.weight_dtype == slot.weight.dtype or not entry.fields or slot.part.home is None:
        _read_into(slot.weight, source, key, Run(slot.split.box, slot.order, 0, 0), slot)
    else:
        first, end = slot.held_span if slot.shard else (0, slot.numel)
        flat = slot.own_memory() if slot.shard else slot.flatten(slot.part.home)
        for start, stop in pieces(end - first):
            run = Run(slot.split.box, slot.order, first + start, first + stop)
            flat[start:stop] = entry.values(MASTER_FIELD, run)
    torch.autograd.graph.increment_version(slot.param)


def _read_into(
    tensor: Tensor, source: Source, key: str, place: Run, slot: Slot, each: int = 1
) -> None:
    """Fills one of a weight's plain tensors, which has one element for `each` of the weight's.

    At stage 3 that is only our piece.
    """
    if not (isinstance(tensor, DividedWeight) and tensor.shard):
        return source.fill(key, [Region(place.box.offsets, tensor.detach())])
    start, stop = (end // each for end in slot.held_span)
    own = slot.run_of(tensor, start, stop)
    source.fill(key, place._replace(start=start, stop=stop).regions(own))
    let_go(own)


def _load_loose(
    source: Source, entries: Mapping[str, ModelEntry], loose: Mapping[str, Any]
) -> None:
    """Other libraries save a loose entry that is a tensor among the weights."""
    weights = source.weights() if entries.keys() - loose.keys() else {}
    for module in dict.fromkeys(entry.module for entry in entries.values()):
        own = {
            entry.key: loose[name] if name in loose else weights[name].read(())
            for name, entry in entries.items()
            if entry.module is module
        }
        module.load_state_dict(own, strict=False)
