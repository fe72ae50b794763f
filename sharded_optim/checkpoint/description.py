"""Describes a model and its optimizers for the manifest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

import torch.distributed as dist

from sharded_optim.checkpoint.inventory import Contents, named_states
from sharded_optim.checkpoint.manifest import Manifest
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer


def describe(optimizers: Sequence[ShardedOptimizer], contents: Contents) -> Manifest:
    """Returns the manifest's entries for what this rank holds. The saver fills in "state"."""
    comm = Access(optimizers[0]).ranks
    job = {
        "world_size": comm.world,
        "ranks": comm.ranks,
        "job_size": dist.get_world_size() if dist.is_initialized() else 1,
    }
    model = {"weights": list(contents.slots), "aliases": contents.aliases, "state": {}}
    records = [_describe_optimizer(optimizer, contents) for optimizer in optimizers]
    if len(records) > 1:
        return {**job, "optimizers": records, **model}
    (only,) = records
    del only["state"]  # All of the manifest's state is this optimizer's.
    return {"rule": only["rule"], "optimizer": only["optimizer"], **job, **only, **model}


def _describe_optimizer(optimizer: ShardedOptimizer, contents: Contents) -> Manifest:
    access, names = Access(optimizer), contents.names()
    setup, slots = access.setup, [slot for slot in access.state.slots if slot in names]
    return {
        "rule": access.rule_name,
        "optimizer": type(optimizer).__name__,
        "skipped_steps": optimizer.skipped_steps,
        "options": {
            "max_grad_norm": setup.max_grad_norm and float(setup.max_grad_norm),
            "skip_nonfinite": setup.skip_nonfinite,
            "stage": setup.sharding and setup.sharding.stage,
            "precision": asdict(setup.precision),
        },
        "groups": [
            {"params": [names[slot] for slot in slots if slot.group == number], "options": options}
            for number, options in enumerate(access.plain_options())
        ],
        "lr_ratios": {names[s]: s.treatment.lr_ratio for s in slots if s.treatment.lr_ratio != 1},
        "undecayed": [names[slot] for slot in slots if not slot.treatment.decays],
        "state": [
            name
            for state, named in named_states(access, contents)
            for name, slot in named.items()
            if slot.index in state.store.fields
        ],
    }
