"""The names of a checkpoint's tensors: one set for all ranks, and its match with a saved set.

Where two stages or expert ranks have one name for different parameters, their names say nothing of
the whole model. They then get the holder as a suffix, and so fit only the same layout.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Size, nn

from sharded_optim.checkpoint.manifest import MismatchError
from sharded_optim.sharding.topology import Topology

_OF_STAGE, _OF_EXPERTS = " (on stage ", " (on expert rank "
_log = logging.getLogger("sharded_optim")


class Entry(NamedTuple):
    """What other ranks must know about one entry of this rank's state dict."""

    first: str  # The first name that its tensor has there.
    is_parameter: bool
    tie: str | None
    is_expert: bool = False  # Whether other ranks of the stage have another tensor in its place.


class Names(NamedTuple):
    own: dict[str, str]  # The checkpoint's name for each of this rank's.
    firsts: dict[str, str]  # For each name in the checkpoint: the first of that tensor.
    saved_here: set[str]  # Those of this rank's whose tensors no earlier stage has.


def without_wrappers(key: str, model: nn.Module) -> str:
    """Returns a key of the state dict without the parts that DDP and torch.compile add."""
    parts: list[str] = []
    module: object = model
    for part in key.split("."):
        if part != "_orig_mod" and not isinstance(module, nn.parallel.DistributedDataParallel):
            parts.append(part)
        module = getattr(module, part, None)
    return ".".join(parts)


def join_names(entries: Mapping[str, Entry], topology: Topology) -> Names:
    """Collective. Agrees with the other stages and expert ranks on one name for each tensor."""
    here = topology.stage, topology.expert_rank.number
    holders = {here: entries}
    if not topology.is_plain:
        offer = holders if topology.with_our_experts.rank == 0 else {}
        holders = dict(
            sorted(x for each in topology.job.gather_objects(offer) for x in each.items())
        )
        holders[here] = entries
    params = [
        (stage, expert_rank, name, entry)
        for (stage, expert_rank), its in holders.items()
        for name, entry in its.items()
        if entry.is_parameter
    ]
    by_stage = _clash((name, entry.tie or stage) for stage, _, name, entry in params)
    by_experts = _clash(((stage, name), rank) for stage, rank, name, e in params if e.is_expert)

    def full_name(name: str, holder: tuple[int, int]) -> str:
        suffix = f"{_OF_STAGE}{holder[0]} of {topology.stages})" if by_stage else ""
        if by_experts and holders[holder][name].is_expert:
            suffix += f"{_OF_EXPERTS}{holder[1]} of {topology.expert_rank.of})"
        return name + suffix

    firsts, of_ties, saving_stage = dict[str, str](), dict[str, str](), dict[str, int]()
    for holder, its in holders.items():
        for name, entry in its.items():
            first = full_name(entry.first, holder)
            first = first if entry.tie is None else of_ties.setdefault(entry.tie, first)
            saving_stage.setdefault(firsts.setdefault(full_name(name, holder), first), holder[0])
    own = {name: full_name(name, here) for name in entries}
    return Names(own, firsts, {n for n in own if saving_stage[firsts[own[n]]] == topology.stage})


def match_names(ours: Mapping[str, str], theirs: Mapping[str, str], is_whole: bool) -> None:
    """Raises unless the checkpoint has all of our names, tied alike. Both map each name to the
    first of its tensor. Only if we are the `whole` model must it have no others."""
    unmatched = [name for name in ours if name not in theirs]
    if is_whole:
        unmatched += [name for name in theirs if name not in ours]
    if unmatched:
        has, lacks = ("model", "checkpoint") if unmatched[0] in ours else ("checkpoint", "model")
        message = f"the {has} has {unmatched[0]!r}, and the {lacks} does not"
        if any(_OF_STAGE in name or _OF_EXPERTS in name for name in (*ours, *theirs)):
            message += (
                ". Stages or experts that have the same names on different ranks load only in the "
                "layout that saved them: name them as the whole model does"
            )
        raise MismatchError(message)
    takers: dict[str, str] = {}
    for name, first in ours.items():
        if theirs[name] != theirs[first] or takers.setdefault(theirs[name], first) != first:
            raise MismatchError(f"{name!r} is not tied in the model as it is in the checkpoint")


def require_same_naming(label: object, own: Mapping[str, Size], saved: Mapping[str, Size]) -> None:
    """Keeps a load that is not strict from passing over a model that has other names. A new head,
    or a part that was left out, is meant."""
    unused = {name: shape for name, shape in saved.items() if name not in own}
    unfilled = {name: shape for name, shape in own.items() if name not in saved}
    pairs = Counter(unused.values()) & Counter(unfilled.values())
    renamed = sum(shape.numel() for shape in pairs.elements())
    loaded = sum(own[name].numel() for name in own.keys() & saved.keys())
    if unused and unfilled and (loaded == 0 or renamed > loaded):
        raise MismatchError(
            f"most of the model would not be loaded: it has {next(iter(unfilled))!r}, "
            f"where {label} has {next(iter(unused))!r}. Build and wrap it as the saved one was"
        )


def warn_of_unmatched(label: object, missing: Sequence[str], unexpected: Sequence[str]) -> None:
    """Logs the model's names that the files with this `label` lack, and theirs that it lacks."""
    for has, lacks, names in (("the model", label, missing), (label, "the model", unexpected)):
        if names:
            _log.warning("%s lacks %d entries of %s, such as %r", lacks, len(names), has, names[0])


def _clash(claims: Iterable[tuple[object, object]]) -> bool:
    """Whether any name has two different claimants."""
    distinct = set(claims)
    return len(distinct) > len(dict(distinct))
