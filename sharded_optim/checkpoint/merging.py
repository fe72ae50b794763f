"""Makes one checkpoint's description from those of ranks with different stages or experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.packing import pack, unpack
from sharded_optim.checkpoint.writer import Share
from sharded_optim.sharding.topology import Topology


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
    merged, descriptions = dict(into.description), [share.description for share in shares]
    into.shapes = _union([share.shapes for share in shares])
    into.trained_elsewhere = frozenset().union(*(share.trained_elsewhere for share in shares))
    for key in ("weights", "state", "quantized"):
        if parts := [description[key] for description in descriptions if key in description]:
            merged[key] = _union(parts)
    loose = _union([unpack(share.objects["model"]) for share in shares])
    objects = {"model": pack(loose, "the model's extra state")}
    optimizers = [dict(record) for record in merged.get("optimizers", ())] or [merged]
    for number, record in enumerate(optimizers):
        key = manifest.groups_key(number, len(optimizers))
        parts = [manifest.optimizers(description)[number] for description in descriptions]
        for field in ("lr_ratios", "undecayed", "state"):
            record[field] = _union([part[field] for part in parts])
        groups: dict[object, tuple[dict[str, Any], Any]] = {}
        for part, share in zip(parts, shares, strict=True):
            pairs = zip(part["groups"], unpack(share.objects[key]), strict=True)
            for place, (group, options) in enumerate(pairs):
                # Stages that give a group different options keep them apart.
                alike = place, repr(group["options"]), repr(sorted(options.items(), key=repr))
                joint, _ = groups.setdefault(alike, (dict(group), options))
                joint["params"] = _union([joint["params"], group["params"]])
        record["groups"] = [group for group, _ in groups.values()]
        objects[key] = pack([options for _, options in groups.values()], "param_groups")
    into.description = merged | ({"optimizers": optimizers} if "optimizers" in merged else {})
    return objects


def _union(parts: Sequence[Any]) -> Any:
    """Merges lists or dicts in order, keeping the first value of each key."""
    if isinstance(parts[0], list):
        return list(dict.fromkeys(name for part in parts for name in part))
    union: dict[Any, Any] = {}
    for part in parts:
        union |= {key: value for key, value in part.items() if key not in union}
    return union
