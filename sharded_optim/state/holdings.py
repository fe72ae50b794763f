"""Which rank holds what of a tensor, and which of them are enough to have it once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sharded_optim.layout.box import Box
from sharded_optim.layout.slot import Slot
from sharded_optim.sharding.partition import Partition


class Holding(NamedTuple):
    rank: int
    replicas: int  # The first of them, which stands for all.
    box: Box
    span: tuple[int, int]


def gather_holdings(slots: Sequence[Slot], partition: Partition) -> list[Sequence[Holding]]:
    """Collective. For each slot, every rank's."""
    rank, replicas = partition.everyone.rank, partition.comm.ranks[0]
    own = [
        Holding(
            rank, replicas, slot.box, (slot.start, slot.stop) if slot.is_cut else (0, slot.numel)
        )
        for slot in slots
    ]
    return list(zip(*partition.everyone.gather_objects(own), strict=True))


def one_copy(holdings: Sequence[Holding], preferred: int, is_cut: bool) -> list[Holding]:
    """Two copies of a box may be cut in different places, so they are never mixed."""
    first_with: dict[Box, Holding] = {}
    chosen = []
    for holding in (*holdings[preferred:], *holdings[:preferred]):
        first = first_with.setdefault(holding.box, holding)
        is_same_copy = holding.replicas == first.replicas if is_cut else holding is first
        if is_same_copy and holding.span[0] < holding.span[1]:
            chosen.append(holding)
    return chosen
