"""Decides what each rank writes, and writes it now or in the background."""

from __future__ import annotations

import inspect
import os
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sharded_optim._torch.tensors import tree_leaves
from sharded_optim.checkpoint import custom_state, manifest, writer
from sharded_optim.checkpoint.background import start
from sharded_optim.checkpoint.call import Call, Model, Only, Optimizers, begin_call
from sharded_optim.checkpoint.description import describe, merge_at_first
from sharded_optim.checkpoint.drift import require_no_drift
from sharded_optim.checkpoint.inventory import (
    Inventory,
    ModelEntry,
    list_entries,
    select_entries,
    take_inventory,
)
from sharded_optim.checkpoint.packing import pack, packed_or_none
from sharded_optim.checkpoint.rank_share import add_tensors
from sharded_optim.checkpoint.writer import Share
from sharded_optim.engine.parameters import has_optimizer
from sharded_optim.layout.regions import Region
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.saved_forms import options_of
from sharded_optim.options import Sharding
from sharded_optim.sharding.communicator import Communicator


@torch.no_grad()
def save(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    only: Only = None,
    background: bool = False,
    sharding: Sharding | None = None,
) -> Future[None] | None:
    """Write the model, the optimizer and `extra` to the folder `path`. Call it on every rank.

    A checkpoint that is already there stays whole until this one is on disk.

    Args:
        model: a module, or a list of the pipeline's stages that this rank holds.
        optimizer: one, or a list or tuple of several that span the same ranks, or None.
        extra: tensors and plain Python values, such as a scheduler's state dict.
        only: "model" leaves out the optimizer's state. "optimizer" keeps that and the parameters
            that it trains. A function of a name and a value chooses from the model's state dict.
        background: copy this rank's share to host memory and write it while training goes on.
            The result of the returned future is ready once the checkpoint is complete. A failure
            that the script does not take from it is raised by the next save or load, or else ends
            the process with status 1.
        sharding: if there is no optimizer, its groups say which ranks hold which part of the model.

    Raises:
        RuntimeError: a trainable weight differs among replicas. Nothing has been written.
    """
    call = begin_call("so.save()", model, optimizer, only, sharding, background=background)
    for access in call.accesses:
        access.settle()
    comm, entries = call.comm, list(list_entries(call))
    inventory = take_inventory(select_entries(entries, call), call)
    share = Share(describe(inventory, call), _trained_elsewhere(entries, inventory, call))
    with comm.failing_together(TypeError):
        share.objects = {f"extra/{comm.rank}": pack(extra, "extra"), **_own(inventory, call)}
        common = _common(inventory, call) if call.topology.with_our_experts.rank == 0 else {}
    with comm.failing_together(RuntimeError):  # Each stage of a pipeline finds only its own.
        require_no_drift(inventory.slots, call.topology.everyone)
    with ExitStack() as held:
        for access in call.stateful:
            held.enter_context(access.masters_following_weights())
        add_tensors(share, inventory, call)
    merge_at_first(share, common, call.topology)
    if not background:
        writer.write(Path(path), share, comm)
        return None

    with comm.failing_together(RuntimeError, MemoryError):
        share.regions = [
            (key, Region(at, values.to("cpu", copy=True, memory_format=torch.contiguous_format)))
            for key, (at, values) in share.regions
        ]
    folder = Path(path).absolute()
    return start(folder, partial(_write_snapshot, folder, share, comm))


def _write_snapshot(folder: Path, share: Share, comm: Communicator) -> None:
    try:
        writer.write(folder, share, comm.in_background())
    finally:
        share.regions.clear()


def _trained_elsewhere(entries: Sequence[ModelEntry], inventory: Inventory, call: Call) -> set[str]:
    """Names the parameters of optimizers whose state this save does not hold, chosen or not."""
    values = {entry.name: entry.value for entry in entries}
    values |= {name: slot.param for name, slot in inventory.slots.items()}
    saved = call.trained()
    return {
        name
        for name, value in values.items()
        if isinstance(value, nn.Parameter) and has_optimizer(value) and id(value) not in saved
    }


def _own(inventory: Inventory, call: Call) -> dict[str, bytes]:
    """Packs the state that is no field of ours, which each rank writes for itself."""
    names = {slot: name for name, slot in inventory.copies.items()} | inventory.names()
    objects = custom_state.packed(call.stateful, names, call.comm.rank)
    for slot, entry in (x for each in call.stateful for x in each.whole_entries.items() if x[1]):
        name = names[slot]
        objects[manifest.whole_state_key(name)] = pack(entry, f"the state of {name!r}")
    return objects


def _common(inventory: Inventory, call: Call) -> dict[str, bytes]:
    """Packs the objects that a checkpoint holds once."""
    loose = {name: entry.value for name, entry in inventory.loose.items()}
    objects = {"model": pack(loose, "the model's extra state")}
    for number, access in enumerate(call.stateful):
        objects[manifest.groups_key(number, len(call.stateful))] = _packed_groups(access.optimizer)
    return objects


def _packed_groups(optimizer: ShardedOptimizer) -> bytes:
    """An option that is code or a constant, and cannot be packed, is left to the script."""
    groups = list(map(options_of, optimizer.param_groups))
    if (data := packed_or_none(groups)) is not None:
        return data
    for options in groups:
        for key, value in list(options.items()):
            unpackable = [leaf for leaf in tree_leaves(value) if packed_or_none(leaf) is None]
            if unpackable and all(map(_is_stateless, unpackable)):
                del options[key]
    return pack(groups, "param_groups")


def _is_stateless(value: object) -> bool:
    """Functions and classes are, and so is what hashes by value, such as a path or an enum."""
    is_code = inspect.isroutine(value) or isinstance(value, type | partial)
    return is_code or type(value).__hash__ not in (None, object.__hash__)
