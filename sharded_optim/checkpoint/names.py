"""Gives one set of names to the tensors of ranks that hold different stages or experts.

Where two of them have one name for different parameters, their names say nothing of the whole
model. They then get the holder as a suffix, and so fit only the same layout.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sharded_optim.sharding.topology import Topology

_OF_STAGE, _OF_EXPERTS = " (on stage ", " (on expert rank "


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


def advice_on(names: Iterable[str]) -> str:
    """Returns a hint for a mismatch of names, if any has a stage's or an expert rank's suffix."""
    if not any(_OF_STAGE in name or _OF_EXPERTS in name for name in names):
        return ""
    return (
        ". Stages or experts that have the same names on different ranks load only in the layout "
        "that saved them: name them as the whole model does"
    )


def _clash(claims: Iterable[tuple[object, object]]) -> bool:
    """Whether any name has two different claimants."""
    distinct = set(claims)
    return len(distinct) > len(dict(distinct))
