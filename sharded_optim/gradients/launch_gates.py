"""Keeps our NCCL collectives in one order with those that the model launches in backward.

NCCL needs that order on all ranks. But a rank that lacks a gradient has its bucket ready at another
point of the pass than the others, and not every pass can be foreseen. So where the model does
communicate, buckets leave in a few batches. A batch leaves once all ranks have it ready after the
same number of the model's collectives. Otherwise it waits for the next, or for the end of the pass.
"""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sharded_optim.sharding.activity import nccl_groups
from sharded_optim.sharding.topology import Topology

_BATCHES = 8  # Each costs two small all-reduces on the host, and holds back so much less.
# A rank may be unable to come to a gate until we have launched the model's next collective.
_PATIENCE_SECONDS = 1.0


class LaunchGates:
    def __init__(self, topology: Topology) -> None:
        self._everyone = topology.everyone
        self._teams = topology.replicas, topology.experts.replicas
        self._is_nccl = self._everyone.link is not None and self._everyone.world > 1
        self.has_seen_collectives = False  # In any backward pass of this rank.
        self._are_needed = self._is_nccl  # Until a step has shown that the model launches none.
        self._gates = deque[int]()  # For each that is still to come, the buckets ready by then.
        self._at_step = self._at_first_gradient = self._launches()
        self._has_passes = False

    def start_over(self) -> None:
        """Other parameters train now, so backward may reach other layers."""
        self._are_needed = self._is_nccl

    def begin_round(self, buckets: int) -> None:
        self._at_first_gradient, self._has_passes = self._launches(), True
        if self._are_needed:
            batches = min(_BATCHES, buckets)
            self._gates = deque(buckets * number // batches for number in range(1, batches))

    def release(self, ready: int) -> int:
        """Returns how many of this round's buckets may have left, now that so many are ready."""
        if not self._are_needed:
            return ready
        allowed = 0
        while self._gates and self._gates[0] <= ready:
            count = self._gates.popleft()
            allowed = count if self._pass_gate(is_ready=True) else allowed
        return allowed

    def end_round(self) -> None:
        """Collective. The model launches no more, so all that is left may leave."""
        self.has_seen_collectives |= self._launches() != self._at_first_gradient
        while self._gates:
            self._gates.popleft()
            self._pass_gate(is_ready=False)

    def end_step(self, any_has_seen_collectives: bool) -> None:
        if self._has_passes:
            self._are_needed = self.has_seen_collectives = any_has_seen_collectives
        self._at_step, self._has_passes = self._launches(), False

    def _pass_gate(self, is_ready: bool) -> bool:
        """Ranks first compare their places. A second vote then makes all act alike, though some
        may have stopped waiting for the first. A rank that says no waits for neither."""
        place = self._launches() - self._at_step
        places, work = self._start_maximum([place, -place, not is_ready])
        is_willing = is_ready and _is_done_within(work, _PATIENCE_SECONDS)
        is_willing = is_willing and places.tolist() == [place, -place, False]
        objections, work = self._start_maximum([not is_willing])
        if is_willing:
            work.wait()
        return is_willing and not objections.item()

    def _start_maximum(self, words: list[int]) -> tuple[torch.Tensor, Any]:
        values = torch.tensor(words, dtype=torch.int64, device="cpu")
        return values, dist.all_reduce(values, dist.ReduceOp.MAX, self._everyone.host, True)

    def _launches(self) -> int:
        """How many collectives this rank has launched on other NCCL groups than ours."""
        if not self._is_nccl:
            return 0
        comms = (comm for team in self._teams for comm in (team, *(team.nodes or ())))
        ours = {comm.data.group_name for comm in comms if comm.world > 1}
        return sum(use.launches for name, use in nccl_groups().items() if name not in ours)


def _is_done_within(work: Any, seconds: float) -> bool:
    """`work` is a gloo collective, which unlike a message survives a wait that runs out."""
    with suppress(RuntimeError):
        work.wait(timedelta(seconds=seconds))
    if is_done := work.is_completed():
        work.wait()  # Raises if it has failed.
    return is_done
