"""Finds weights whose copies on different ranks are not the same."""

from __future__ import annotations

from collections.abc import Sequence

from sharded_optim.formats.floats import checksum
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Slot


def fingerprints(slots: Sequence[Slot]) -> list[tuple[int, ...]]:
    """It waits for the device."""
    return [tuple(checksum(slot.memory).tolist()) for slot in slots]


def drifted(slots: Sequence[Slot], everyone: Communicator) -> list[Slot]:
    """Collective. Those of which two ranks hold the same box with different values."""
    if everyone.world == 1 or not slots:
        return []
    own = list(zip((slot.split.box for slot in slots), fingerprints(slots), strict=True))
    by_slot = zip(slots, zip(*everyone.gather_objects(own), strict=True), strict=True)
    return [slot for slot, copies in by_slot if len(set(copies)) > len(dict(copies))]
