"""Changes of divided weights that all ranks make together, over whichever divisions those have."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from sharded_optim.sharding.slot import Slot
from sharded_optim.weights.division import Division, Winner
from sharded_optim.weights.shard import Shard


def by_division(slots: Iterable[Slot]) -> dict[Division, dict[Shard, Slot]]:
    found: dict[Division, dict[Shard, Slot]] = {}
    for slot in slots:
        for tensor in slot.divided_tensors:
            found.setdefault(tensor.home.lease.division, {})[tensor.shard] = slot
    return found


def before_meeting(slots: Sequence[Slot]) -> list[Slot]:
    """Does all the reading that a change calls for, while the other ranks still wait for this one.

    Returns those that have edits which must be settled.
    """
    edited = []
    for division, shards in by_division(slots).items():
        division.look_at_exposed()
        for shard, slot in shards.items():
            if shard.copies:
                shard.part_from_copies()
            if shard.is_edited:
                edited.append(slot)
    return edited


def settle(slots: Iterable[Slot], call: str, winner: Winner = None) -> None:
    """Collective. Makes each rank's edits those of all. With no `winner` they must be the same."""
    for division, shards in by_division(slots).items():
        for shard in division.settle(list(shards), winner, call):
            _refuse_difference(shards[shard])


@contextmanager
def changing(slots: Iterable[Slot]) -> Iterator[None]:
    """Collective, once ranks have met and settled. The block writes our own pieces of these."""
    with ExitStack() as stack:
        for division, shards in by_division(slots).items():
            stack.enter_context(division.changing(list(shards)))
        yield


@contextmanager
def replacing(slots: Sequence[Slot], call: str) -> Iterator[None]:
    """`changing` for a block that loads them, so that earlier edits do not matter."""
    settle(slots, call, winner=0)
    with changing(slots):
        yield


def _refuse_difference(slot: Slot) -> NoReturn:
    raise RuntimeError(
        f"{slot.label} was written outside the optimizer and now differs among ranks, of which "
        "each keeps a part. Make the same change on every rank, or make it in so.gathered"
    )
