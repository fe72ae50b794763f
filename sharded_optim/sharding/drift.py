"""Finds weights whose copies on different ranks are not the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from torch import Tensor

from sharded_optim._torch.tensors import versions_of
from sharded_optim.checksums import checksum
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Slot


def fingerprints(slots: Sequence[Slot]) -> list[tuple[int, ...]]:
    """It waits for the device. A divided weight has one copy, and is known by its number."""
    return [
        (slot.shard.number,) if slot.shard else tuple(checksum(slot.memory).tolist())
        for slot in slots
    ]


def drifted(slots: Sequence[Slot], everyone: Communicator) -> list[Slot]:
    """Collective. Those of which two ranks hold the same box with different values."""
    if everyone.world == 1 or not slots:
        return []
    boxes = ((slot.split.sibling, slot.split.box) for slot in slots)
    own = list(zip(boxes, fingerprints(slots), strict=True))
    by_slot = zip(slots, zip(*everyone.gather_objects(own), strict=True), strict=True)
    return [slot for slot, copies in by_slot if len(set(copies)) > len(dict(copies))]


def require_same_order(slots: Sequence[Slot], everyone: Communicator) -> None:
    """Collective. Parameters of one shape that have no names can be told apart only by value."""
    unnamed = [slot for slot in slots if slot.name is None and slot.param.requires_grad]
    unnamed = [slot for slot in unnamed if slot.split.sibling.of == 1]
    if everyone.world == 1 or not unnamed:
        return
    own = list(zip((slot.split.box for slot in unnamed), fingerprints(unnamed), strict=True))
    first, *others = everyone.gather_objects(own)
    for rank, theirs in enumerate(others, start=1):
        if theirs != first and Counter(theirs) == Counter(first):
            at = next(at for at in range(len(first)) if first[at] != theirs[at])
            raise ValueError(
                f"ranks 0 and {rank} list the same parameters in different orders, from "
                f"{unnamed[at].label} on: do not take them from a set"
            )


class WriteCheck:
    """Checks that whatever else writes to the weights does the same on every rank."""

    def __init__(self, slots: Sequence[Slot], everyone: Communicator) -> None:
        self._slots, self._everyone = slots, everyone
        self._params: list[Tensor] = []
        self._versions: list[int] = []
        self._writes = Counter[int]()

    def admit(self) -> None:
        """Parameters were added."""
        new = [s.param for s in self._slots[len(self._params) :] if self._everyone.world > 1]
        self._params, self._versions = self._params + new, self._versions + versions_of(new)

    def note_versions(self) -> None:
        self._versions = versions_of(self._params)

    def written(self) -> list[int]:
        """The weights that were written since `note_versions`."""
        versions = versions_of(self._params)
        if versions == self._versions:
            return []
        pairs = zip(self._slots, versions, self._versions, strict=False)
        return [slot.index for slot, now, then in pairs if now != then and slot.placed]

    def run(self, written: Collection[int]) -> None:
        """Collective. A script that writes in every step is checked ever more rarely."""
        due = [
            self._slots[i]
            for i in written
            if self._writes[i] < 8 or self._writes[i].bit_count() == 1
        ]
        for slot in drifted(due, self._everyone):
            raise RuntimeError(
                f"{slot.label} was written outside the optimizer and now differs among ranks, so a "
                "step would mix their copies. Make the same change on every rank. A forward pass "
                "that writes weights, as Embedding's max_norm does, cannot be sharded"
            )
        self._writes.update(written)
