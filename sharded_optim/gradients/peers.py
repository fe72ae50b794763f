"""How a use of stage 2's `.grad` reaches the replicas that hold the rest of it.

A rank changes its sums only once it knows that all replicas have come to the same call. Until this
rank has, it can therefore read theirs alone.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sharded_optim.devices import is_capturing
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.staging import Staging, read_into

_SHELF = "gradients"
# How long a reader waits to see whether all replicas are reading, before it reads alone.
_PATIENCE_SECONDS = 0.25


@dataclass
class _Muster:
    """The replicas that have come to one read."""

    parameter: int
    present: set[int] = field(default_factory=set)
    are_together: bool | None = None  # Once it is decided, it stays so.


class GradientShelf:
    """What other ranks may ask of this one's gradients, in the thread that answers them."""

    def __init__(self, device: torch.device) -> None:
        self.sums: dict[int, Tensor] = {}
        self._staging, self._lock = Staging(device), threading.Lock()
        self._musters: dict[tuple[int, int, bool], _Muster] = {}

    def read(self, parameter: int, begin: int, end: int) -> Tensor:
        if (sums := self.sums.get(parameter)) is not None:
            piece = self._staging.copy(sums, begin, end)
            if self.sums.get(parameter) is sums:
                return piece
        raise RuntimeError(
            "another rank has freed or replaced its part of this gradient: put a barrier after a "
            "use of .grad that only some ranks make"
        )

    def muster(
        self, key: tuple[int, int, bool], parameter: int, rank: int, of: int, gives_up: bool
    ) -> bool | None:
        """Whether all replicas read together, or None while that is open. One rank decides it for
        all, so that none launches a collective which another has stopped waiting for."""
        with self._lock:
            self._musters = {k: m for k, m in self._musters.items() if k[0] == key[0]}
            muster = self._musters.setdefault(key, _Muster(parameter))
            muster.present.add(rank)
            if muster.are_together is None and parameter != muster.parameter:
                muster.are_together = False
            if muster.are_together is None and (gives_up or len(muster.present) == of):
                muster.are_together = len(muster.present) == of
            return muster.are_together


class GradientPeers:
    def __init__(self, partition: Partition, vote: Callable[[int], bool]) -> None:
        """`vote` is a method that meets all ranks, and returns whether they gave one number."""
        self._partition, self._vote = partition, weakref.WeakMethod(vote)
        self._shelf = GradientShelf(partition.device)
        if partition.everyone.world > 1:
            partition.everyone.server.shelve(_SHELF, self._shelf)
        self.changes = 0  # Of any sums. It tells a copy whether the others' are still its own.
        self._passes = 0
        # In this pass, of dense gradients and of experts'. None once a read was not everyone's.
        self._joint_reads: list[int | None] = [0, 0]

    def offer(self, sums: Mapping[int, Tensor]) -> None:
        """Collective. These are complete once the next collective is."""
        self._shelf.sums = dict(sums)
        self.changes, self._passes, self._joint_reads = self.changes + 1, self._passes + 1, [0, 0]

    def withdraw(self, parameters: Iterable[int]) -> None:
        """Our sums of these are about to change or go, with no word to the other ranks."""
        self.changes += 1
        for index in parameters:
            self._shelf.sums.pop(index, None)

    def agree(self, slot: Slot, digest: int) -> bool:
        """Collective among the slot's replicas. Returns whether all have given the same digest."""
        partition, vote = self._partition, self._vote()
        # Ranks with other parts of the model, or other experts, need not use the same gradients.
        if _replicas_of(slot) is partition.everyone and not slot.split.is_expert and vote:
            return vote(digest)
        if is_capturing(partition.device):
            return True
        extremes = torch.tensor([digest, -digest], device=partition.device)
        _replicas_of(slot).maximum(extremes)
        return extremes.tolist() == [digest, -digest]

    def are_all_reading(self, slot: Slot) -> bool:
        """NCCL gathers a tensor far faster than ranks can read it from each other's hosts."""
        replicas, kind = _replicas_of(slot), slot.split.is_expert
        if is_capturing(slot.device):  # A graph can hold only the collective.
            return True
        if replicas.link is None or replicas.world == 1:
            return False
        if (number := self._joint_reads[kind]) is None:
            return False
        server, first = self._partition.everyone.server, self._peer(replicas, 0)
        call = (self._passes, number, kind), slot.index, replicas.rank, replicas.world
        deadline, verdict = time.monotonic() + _PATIENCE_SECONDS, None
        while verdict is None:
            verdict = server.ask(first, _SHELF, "muster", *call, time.monotonic() > deadline)
            if verdict is None:
                time.sleep(0.0002)
        self._joint_reads[kind] = number + 1 if verdict else None
        return verdict

    def read_sums(self, slot: Slot, own: Tensor) -> Tensor:
        """All replicas' sums, flat and on the host. It needs no other rank's help."""
        if (replicas := _replicas_of(slot)).world == 1:
            return own
        server = self._partition.everyone.server
        whole = torch.empty(slot.numel, dtype=own.dtype, device="cpu")
        for replica, (start, stop) in self._partition.spans_of(slot).items():
            if replica == replicas.rank:
                whole[start:stop] = own
            else:
                peer = self._peer(replicas, replica)
                read_into(whole[start:stop], server, peer, _SHELF, slot.index)
        return whole

    def _peer(self, replicas: Communicator, replica: int) -> int:
        return self._partition.everyone.ranks.index(replicas.ranks[replica])


def _replicas_of(slot: Slot) -> Communicator:
    assert slot.split.replicas is not None
    return slot.split.replicas
