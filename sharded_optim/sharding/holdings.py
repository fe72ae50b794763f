"""Which rank holds what of a tensor, and which of them are enough to have it once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from sharded_optim.layout.box import Box
from sharded_optim.sharding.communicator import Communicator, require_agreement
from sharded_optim.sharding.slot import Slot

T = TypeVar("T")


class Holding(NamedTuple):
    rank: int
    copy: int  # The same for all ranks whose spans together make up one copy of the box.
    box: Box
    span: tuple[int, int]


def copy_number(slot: Slot, everyone: Communicator) -> int:
    if (shard := slot.shard) and shard.world > 1:
        return shard.first_rank
    replicas = slot.split.replicas
    return replicas.ranks[0] if replicas and slot.part.is_cut else everyone.ranks[everyone.rank]


def gather_by_parameter(values: Mapping[Slot, T], everyone: Communicator) -> list[list[T]]:
    """Collective. For each slot, returns the values of the ranks that hold that very parameter."""
    own = [(slot.split.sibling.number, value) for slot, value in values.items()]
    by_slot = zip(own, zip(*everyone.gather_objects(own), strict=True), strict=True)
    return [[value for theirs, value in all_ if theirs == ours] for (ours, _), all_ in by_slot]


def require_equal_by_parameter(
    what: str, facts: Mapping[Slot, object], everyone: Communicator, remedy: str
) -> None:
    """Collective. Raises on all ranks if two differ on a parameter that both hold."""
    own = [(slot.split.sibling.number, slot.label, fact) for slot, fact in facts.items()]
    for of_slot in zip(*everyone.gather_objects(own), strict=True):
        if of_slot.count(of_slot[0]) == len(of_slot):
            continue
        for sibling, label in {sibling: label for sibling, label, _ in of_slot}.items():
            by_rank = {
                rank: {f"{what} of {label}": fact}
                for rank, (theirs, _, fact) in enumerate(of_slot)
                if theirs == sibling
            }
            require_agreement(by_rank, remedy)


def own_holding(slot: Slot, everyone: Communicator) -> Holding:
    return Holding(everyone.rank, copy_number(slot, everyone), slot.split.box, slot.held_span)


def gather_holdings(slots: Sequence[Slot], everyone: Communicator) -> dict[Slot, list[Holding]]:
    """Collective. Returns for each slot the holdings of the ranks that have it, in their order."""
    own = {slot: own_holding(slot, everyone) for slot in slots}
    return dict(zip(slots, gather_by_parameter(own, everyone), strict=True))


def one_copy(holdings: Sequence[Holding], preferred_rank: int) -> list[Holding]:
    """Two copies of a box may be cut in different places, so they are never mixed."""
    first_with: dict[Box, Holding] = {}
    chosen = []
    for holding in sorted(holdings, key=lambda holding: holding.rank < preferred_rank):
        first = first_with.setdefault(holding.box, holding)
        if holding.copy == first.copy and holding.span[0] < holding.span[1]:
            chosen.append(holding)
    return chosen
