"""Loads from a checkpoint that was not saved from just this model."""

from __future__ import annotations

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sharded_optim import checkpoint
from sharded_optim.checkpoint.inventory import without_wrappers
from sharded_optim.checkpoint.loader import load_weights
from sharded_optim.checkpoint.manifest import weight_key
from sharded_optim.checkpoint.saver import begin_call
from sharded_optim.checkpoint.sources import opened
from sharded_optim.integrations.excerpt import Excerpt
from sharded_optim.optimizers.access import Access, held_by
from sharded_optim.optimizers.adam.optimizer import AdamW
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.options import Sharding
from sharded_optim.sharding.communicator import Communicator

_log = logging.getLogger("sharded_optim")


def idle_optimizer(sharding: Sharding | None) -> ShardedOptimizer:
    """It holds nothing, and tells a checkpoint which ranks have the model."""
    return AdamW([{"params": []}], sharding=sharding)


def load(
    folder: Path, model: nn.Module, optimizer: ShardedOptimizer, strict: bool, with_state: bool
) -> Any:
    """Collective. Returns the checkpoint's `extra`."""
    if not strict:
        (access,) = begin_call("so.load()", [optimizer])
        if not access.state.partition.topology.is_plain:
            raise ValueError(
                "with a pipeline or experts, a rank cannot tell a name that the model lacks from "
                "one that another rank holds: leave load_module_strict=True"
            )
        model = _as_saved(folder, model, access.ranks)
        if not set(map(id, held_by(optimizer))) <= set(map(id, model.state_dict().values())):
            if with_state:
                raise ValueError(
                    f"the optimizer has parameters that {folder} lacks, so its state does not "
                    "fit: pass load_optimizer_states=False"
                )
            optimizer = idle_optimizer(Access(optimizer).setup.sharding)
    return (checkpoint.load if with_state else load_weights)(folder, model, optimizer)


def load_schedule(state: dict[str, Any], scheduler: Any, optimizer: ShardedOptimizer) -> None:
    """`state` is the engine's.

    A scheduler's lists have an item for each group, and DeepSpeed drops empty groups. Those keep
    the items that the scheduler has now.
    """
    if lacked := state.get("scheduler_lacks"):
        raise ValueError(
            f"the saved scheduler holds a {lacked[0]}, which only code could restore: load with "
            "load_lr_scheduler_states=False, and step the scheduler to where it was"
        )
    groups, own, saved = optimizer.param_groups, scheduler.state_dict(), dict(state["scheduler"])
    filled = [n for n, g in enumerate(groups) if any(p.requires_grad for p in g["params"])]
    for key in saved.keys() & own.keys() if len(filled) < len(groups) else ():
        theirs, ours = saved[key], own[key]
        are_lists = isinstance(theirs, list) and isinstance(ours, list)
        if are_lists and (len(theirs), len(ours)) == (len(filled), len(groups)):
            items = dict(enumerate(ours)) | dict(zip(filled, theirs, strict=True))
            saved[key] = list(items.values())
    scheduler.load_state_dict(saved)


def _as_saved(folder: Path, model: nn.Module, comm: Communicator) -> Excerpt:
    """The model with just the checkpoint's names, in its order."""
    with opened(folder, comm) as reader, comm.failing_together(OSError, ValueError, RuntimeError):
        saved, loose = reader.manifest, reader.unpacked("model")
    firsts = {name: name for name in (*saved["weights"], *loose)} | saved["aliases"]
    entries = model.state_dict(keep_vars=True)
    keys = {without_wrappers(key, model): key for key in entries}
    shapes = {name: reader.weight_shape(name) for name in saved["weights"]}
    _require_same_naming(
        folder,
        {name: shapes[first] for name, first in firsts.items() if first in shapes},
        {
            name: entries[key].shape
            for name, key in keys.items()
            if isinstance(entries[key], Tensor)
        },
    )
    for has, lacks, names in (
        ("the model", folder, [name for name in keys if name not in firsts]),
        (folder, "the model", [name for name in firsts if name not in keys]),
    ):
        if names and comm.rank == 0:
            _log.warning("%s lacks %d entries of %s, such as %r", lacks, len(names), has, names[0])

    # A name that the model lacks gets None, which is not read. One with a tie needs a tensor.
    values = {first: entries[keys[name]] for name, first in firsts.items() if name in keys}
    spares = {
        first: torch.empty(reader.weight_shape(first), dtype=reader.dtype(weight_key(first)))
        for first in set(saved["aliases"].values()) - values.keys()
    }
    values |= spares
    matched = {
        keys.get(name, name): entries[keys[name]] if name in keys else values.get(first)
        for name, first in firsts.items()
    }
    return Excerpt(model, matched, spares.values())


def _require_same_naming(
    folder: Path, saved: dict[str, torch.Size], own: dict[str, torch.Size]
) -> None:
    """A new head, or a part that was left out, is meant. A model under other names is not."""
    unused = {name: shape for name, shape in saved.items() if name not in own}
    unfilled = {name: shape for name, shape in own.items() if name not in saved}
    pairs = Counter(unused.values()) & Counter(unfilled.values())
    renamed = sum(shape.numel() for shape in pairs.elements())
    loaded = sum(own[name].numel() for name in own.keys() & saved.keys())
    if unused and unfilled and (loaded == 0 or renamed > loaded):
        raise ValueError(
            f"most of the model would not be loaded: it has {next(iter(unfilled))!r}, "
            f"where {folder} has {next(iter(unused))!r}. Build and wrap it as the saved one was"
        )
