"""Which rank holds what of a tensor, and which of them are enough to have it once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sharded_optim.layout.box import Box
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Slot


class Holding(NamedTuple):
    rank: int
    copy: int  # The same for all ranks whose spans together make up one copy of the box.
    box: Box
    span: tuple[int, int]


def copy_number(slot: Slot, everyone: Communicator) -> int:
    replicas = slot.split.replicas
    return replicas.ranks[0] if replicas and slot.part.is_cut else everyone.ranks[everyone.rank]


def gather_holdings(slots: Sequence[Slot], everyone: Communicator) -> list[Sequence[Holding]]:
    """Collective. Returns every rank's holding of each slot."""
    spans = (slot.part.span if slot.part.is_cut else (0, slot.numel) for slot in slots)
    own = [
        Holding(everyone.rank, copy_number(slot, everyone), slot.split.box, span)
        for slot, span in zip(slots, spans, strict=True)
    ]
    return list(zip(*everyone.gather_objects(own), strict=True))


def one_copy(holdings: Sequence[Holding], preferred: int) -> list[Holding]:
    """Two copies of a box may be cut in different places, so they are never mixed."""
    first_with: dict[Box, Holding] = {}
    chosen = []
    for holding in (*holdings[preferred:], *holdings[:preferred]):
        first = first_with.setdefault(holding.box, holding)
        if holding.copy == first.copy and holding.span[0] < holding.span[1]:
            chosen.append(holding)
    return chosen
