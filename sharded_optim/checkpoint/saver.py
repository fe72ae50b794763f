"""Decides what each rank writes, and writes it now or in the background."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sharded_optim.checkpoint import foreign, manifest, writer
from sharded_optim.checkpoint.collecting import (
    add_everything,
)
from sharded_optim.checkpoint.contents import Contents, Model, survey
from sharded_optim.checkpoint.description import describe
from sharded_optim.checkpoint.merging import merge_at_first
from sharded_optim.checkpoint.packing import pack, packed_or_none
from sharded_optim.checkpoint.replicas import describe_drift
from sharded_optim.checkpoint.writer import Share
from sharded_optim.engine.parameters import has_optimizer
from sharded_optim.layout.regions import Region
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.saved_forms import options_of
from sharded_optim.sharding.communicator import Communicator

_log = logging.getLogger("sharded_optim")
_unfinished: list[Future[None]] = []
_CALLER = 4  # The script's frame, counted from `save` through no_grad and the public function.


def wait_for_background() -> None:
    """A failure is not raised here: it was logged, and its future has it."""
    if _unfinished:
        _unfinished.pop().exception()


def begin_call(call: str, optimizers: Sequence[ShardedOptimizer]) -> list[Access]:
    """Collective. Every save and load starts here."""
    wait_for_background()
    params = (p for each in optimizers for group in each.param_groups for p in group["params"])
    if any(hasattr(param, "stands_for_a_shard") for param in params):
        raise RuntimeError("a checkpoint holds shards: save and load it outside so.gathered")
    accesses = list(map(Access, optimizers))
    for access in accesses:
        access.meet(call)
    return accesses


@torch.no_grad()
def save(
    folder: Path,
    model: Model,
    optimizers: Sequence[ShardedOptimizer],
    extra: Any,
    background: bool,
) -> Future[None] | None:
    accesses = begin_call("so.save()", optimizers)
    comm, topology = accesses[0].ranks, accesses[0].state.partition.topology
    comm.require_equal({"background": background}, "Pass the same on each")
    for access in accesses:
        access.settle()
    contents = survey(model, accesses)
    share = Share(describe(optimizers, contents), trained_elsewhere=_trained_elsewhere(contents))
    with comm.failing_together(TypeError, RuntimeWarning):
        share.objects = {f"extra/{comm.rank}": pack(extra, "extra")}
        common = _common(optimizers, contents) if topology.with_our_experts.rank == 0 else {}
        names = {slot: name for name, slot in contents.copies.items()} | contents.names()
        share.objects |= foreign.packed(accesses, names)
        for slot, entry in (x for each in accesses for x in each.whole_entries.items() if x[1]):
            key = manifest.whole_state_key(names[slot])
            share.objects[key] = pack(entry, f"the state of {names[slot]!r}")
    if drift := describe_drift(contents.slots, topology.everyone):
        warnings.warn(drift, RuntimeWarning, stacklevel=_CALLER)
    with ExitStack() as held:
        for access in accesses:
            held.enter_context(access.masters_following_weights())
        add_everything(share, contents, accesses)
    merge_at_first(share, common, topology)
    if not background:
        writer.write(folder, share, comm)
        return None

    with comm.failing_together(RuntimeError, MemoryError):
        share.regions = [
            (key, Region(at, _snapshot(values))) for key, (at, values) in share.regions
        ]
    thread = ThreadPoolExecutor(1, thread_name_prefix="sharded_optim")
    _unfinished.append(thread.submit(_write_or_log, folder.absolute(), share, comm.in_background()))
    thread.shutdown(wait=False)
    return _unfinished[-1]


def _snapshot(values: Tensor) -> Tensor:
    return values.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _write_or_log(folder: Path, share: Share, comm: Communicator) -> None:
    try:
        writer.write(folder, share, comm)
    except Exception as error:
        _log.error("the checkpoint %s was not saved: %s", folder, error)
        raise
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
    """An option that cannot be packed is left out, since it must not cost the checkpoint."""
    groups = list(map(options_of, optimizer.param_groups))
    if (data := packed_or_none(groups)) is not None:
        return data
    for number, options in enumerate(groups):
        for key in [key for key, value in options.items() if packed_or_none({key: value}) is None]:
            warnings.warn(
                f"option {key!r} of group {number} is not saved, since only code could restore a "
                f"{type(options.pop(key)).__name__}: a load keeps the optimizer's own value",
                RuntimeWarning,
                stacklevel=_CALLER + 2,
            )
    return pack(groups, "param_groups")
