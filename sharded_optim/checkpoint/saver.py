"""Decides what each rank writes, and writes it now or in the background."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sharded_optim._torch.tensors import tree_leaves
from sharded_optim.checkpoint import background, custom_state as foreign, manifest, writer
from sharded_optim.checkpoint.rank_share import (
    add_everything,
)
from sharded_optim.checkpoint.inventory import Contents, Model, survey
from sharded_optim.checkpoint.description import describe
from sharded_optim.checkpoint.merging import merge_at_first
from sharded_optim.checkpoint.packing import pack, packed_or_none
from sharded_optim.checkpoint.drift import require_no_drift
from sharded_optim.checkpoint.writer import Share
from sharded_optim.engine.parameters import has_optimizer
from sharded_optim.layout.regions import Region
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.saved_forms import options_of
from sharded_optim.sharding.communicator import Communicator


def begin_call(call: str, optimizers: Sequence[ShardedOptimizer]) -> list[Access]:
    """Collective. Every save and load starts here."""
    params = (p for each in optimizers for group in each.param_groups for p in group["params"])
    if any(hasattr(param, "stands_for_a_shard") for param in params):
        raise RuntimeError("a checkpoint holds shards: save and load it outside so.gathered")
    failure = background.finish()
    accesses = list(map(Access, optimizers))
    for access in accesses:
        access.meet(call)
    with accesses[0].ranks.failing_together(Exception):
        if failure is not None:
            raise failure
    return accesses


@torch.no_grad()
def save(
    folder: Path,
    model: Model,
    optimizers: Sequence[ShardedOptimizer],
    extra: Any,
    in_background: bool,
) -> Future[None] | None:
    accesses = begin_call("so.save()", optimizers)
    comm, topology = accesses[0].ranks, accesses[0].state.partition.topology
    comm.require_equal({"background": in_background}, "Pass the same on each")
    for access in accesses:
        access.settle()
    contents = survey(model, accesses)
    share = Share(describe(optimizers, contents), trained_elsewhere=_trained_elsewhere(contents))
    with comm.failing_together(TypeError):
        share.objects = {f"extra/{comm.rank}": pack(extra, "extra")}
        common = _common(optimizers, contents) if topology.with_our_experts.rank == 0 else {}
        names = {slot: name for name, slot in contents.copies.items()} | contents.names()
        share.objects |= foreign.packed(accesses, names)
        for slot, entry in (x for each in accesses for x in each.whole_entries.items() if x[1]):
            key = manifest.whole_state_key(names[slot])
            share.objects[key] = pack(entry, f"the state of {names[slot]!r}")
    with comm.failing_together(RuntimeError):  # Each stage of a pipeline finds only its own.
        require_no_drift(contents.slots, topology.everyone)
    with ExitStack() as held:
        for access in accesses:
            held.enter_context(access.masters_following_weights())
        add_everything(share, contents, accesses)
    merge_at_first(share, common, topology)
    if not in_background:
        writer.write(folder, share, comm)
        return None

    with comm.failing_together(RuntimeError, MemoryError):
        share.regions = [
            (key, Region(at, _snapshot(values))) for key, (at, values) in share.regions
        ]
    folder = folder.absolute()
    return background.start(folder, partial(_write_snapshot, folder, share, comm.in_background()))


def _snapshot(values: Tensor) -> Tensor:
    return values.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _write_snapshot(folder: Path, share: Share, comm: Communicator) -> None:
    try:
        writer.write(folder, share, comm)
    finally:
        share.regions.clear()


def _trained_elsewhere(contents: Contents) -> frozenset[str]:
    slots = contents.slots.items()
    return frozenset(name for name, slot in slots if slot.index < 0 and has_optimizer(slot.param))


def _common(optimizers: Sequence[ShardedOptimizer], contents: Contents) -> dict[str, bytes]:
    loose = {name: entry.value for name, entry in contents.loose.items()}
    objects = {"model": pack(loose, "the model's extra state")}
    for number, optimizer in enumerate(optimizers):
        objects[manifest.groups_key(number, len(optimizers))] = _packed_groups(optimizer)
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
