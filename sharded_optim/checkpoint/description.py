"""Describes a model and its optimizers for the manifest, over all stages and experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch.distributed as dist

from sharded_optim.checkpoint.call import Call
from sharded_optim.checkpoint.inventory import Inventory, named_states
from sharded_optim.checkpoint.manifest import GroupRecord, Manifest, OptimizerRecord, groups_key
from sharded_optim.checkpoint.packing import pack, unpack
from sharded_optim.checkpoint.writer import Share
from sharded_optim.optimizers.access import Access
from sharded_optim.sharding.topology import Topology


def describe(inventory: Inventory, call: Call) -> Manifest:
    """Returns the manifest's entries for what this rank holds. `add_tensors` fills in "state"."""
    return {
        "world_size": call.comm.world,
        "ranks": call.comm.ranks,
        "job_size": dist.get_world_size() if dist.is_initialized() else 1,
        "optimizers": [_describe_optimizer(access, inventory) for access in call.stateful],
        "weights": list(inventory.slots),
        "aliases": {name: first for name, first in inventory.firsts.items() if name != first},
        "state": {},
    }


def _describe_optimizer(access: Access, inventory: Inventory) -> OptimizerRecord:
    setup, names = access.setup, inventory.names()
    slots = [slot for slot in access.state.slots if slot in names]
    return {
        "rule": access.rule_name,
        "optimizer": type(access.optimizer).__name__,
        "skipped_steps": access.optimizer.skipped_steps,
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
            for state, named in named_states(access, inventory)
            for name, slot in named.items()
            if slot.index in state.store.fields
        ],
    }


def merge_at_first(share: Share, common: dict[str, bytes], topology: Topology) -> None:
    """Collective. `common` has the objects that the checkpoint holds once, as this rank has them.

    Only rank 0 writes those and the manifest, so only its share is completed.
    """
    job = topology.job
    if not topology.is_plain:
        is_speaker = topology.with_our_experts.rank == 0
        offers = job.at_first(replace(share, regions=[], objects=common) if is_speaker else None)
        if shares := {rank: its for rank, its in enumerate(offers) if its is not None}:
            common = _merge(share, list(shares.values()))
            share.description |= {"stages": topology.stages, "holders": list(shares)}
    if job.rank == 0:
        share.objects |= common


def _merge(into: Share, shares: Sequence[Share]) -> dict[str, bytes]:
    merged, descriptions = into.description, [share.description for share in shares]
    into.shapes = _union([share.shapes for share in shares])
    into.trained_elsewhere = set().union(*(share.trained_elsewhere for share in shares))
    for key in ("weights", "state", "quantized"):
        if parts := [description[key] for description in descriptions if key in description]:
            merged[key] = _union(parts)
    loose = _union([unpack(share.objects["model"]) for share in shares])
    objects = {"model": pack(loose, "the model's extra state")}
    for number, record in enumerate(merged["optimizers"]):
        of_groups = groups_key(number, len(merged["optimizers"]))
        records = [description["optimizers"][number] for description in descriptions]
        for field in ("lr_ratios", "undecayed", "state"):
            record[field] = _union([its[field] for its in records])
        groups: dict[object, tuple[GroupRecord, Any]] = {}
        for its, share in zip(records, shares, strict=True):
            pairs = zip(its["groups"], unpack(share.objects[of_groups]), strict=True)
            for place, (group, options) in enumerate(pairs):
                # Stages that give a group different options keep them apart.
                alike = place, repr(group["options"]), repr(sorted(options.items(), key=repr))
                joint, _ = groups.setdefault(alike, (group, options))
                joint["params"] = _union([joint["params"], group["params"]])
        record["groups"] = [group for group, _ in groups.values()]
        objects[of_groups] = pack([options for _, options in groups.values()], "param_groups")
    return objects


def _union(parts: Sequence[Any]) -> Any:
    """Merges lists or dicts in order, keeping the first value of each key."""
    if isinstance(parts[0], list):
        return list(dict.fromkeys(name for part in parts for name in part))
    union: dict[Any, Any] = {}
    for part in parts:
        union |= {key: value for key, value in part.items() if key not in union}
    return union
