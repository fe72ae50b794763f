"""Decides when each bucket leaves, so that all ranks send the same ones in the same order.

A hook can fire twice in a backward pass or never, differently on each rank, yet collectives must
match. So a synchronised pass is one *round*: every bucket once, in an agreed order. What arrives
after its bucket has left waits in `.grad`, and is sent again once ranks agree.

A rank that has made fewer rounds than another catches up in step(). It does so unasked for as many
as each of the last two steps had. Any further round is announced in a vote.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from sharded_optim._torch.autograd import will_get_gradient
from sharded_optim.gradients.agreement import Vote
from sharded_optim.gradients.launch_gates import LaunchGates
from sharded_optim.sharding.partition import Bucket, Partition
from sharded_optim.weights.division import Division
from sharded_optim.weights.fetcher import Fetcher

_MOST_HELD_BACK = 3  # Buckets.


@dataclass(eq=False)
class Round:
    number: int
    waiting: dict[Bucket, set[int]]  # For each bucket, the parameters that have no gradient yet.
    announcement: Vote | None  # None if the other ranks expect it, or have announced it.
    order: list[Bucket]
    send: Callable[[Bucket, int], None]  # It takes the round's number too.
    ready: int = 0  # So many of those could leave,
    launched: int = 0  # and so many have.
    finished: list[Bucket] = field(default_factory=list)  # In the order in which backward did.
    backward_ids: set[int] = field(default_factory=set)
    # Parameters that this pass is known to reach, later than the order of the buckets says.
    overdue: set[int] = field(default_factory=set)

    def launch(self, count: int) -> None:
        """Sends the next buckets, until so many have left."""
        while self.launched < count:
            self.launched += 1
            self.send(self.order[self.launched - 1], self.number)


class Rounds:
    def __init__(self, partition: Partition) -> None:
        self._partition, self.gates = partition, LaunchGates(partition.topology)
        self.current: Round | None = None
        self._fetcher: Fetcher | None = None
        self._is_stage_3 = partition.sharding.stage == 3
        self._count = self.since_step = self._since_call = 0
        self.begun_by_backward = 0  # The last of `_since_call` that was not made to catch up.
        # On NCCL only the device waits for a round, so the host needs a vote to see who stays away.
        self._recent = deque[int](maxlen=2 if partition.everyone.link is None else 0)
        self._has_met = False  # In another call than step(), since the last one.
        self._first_finished: list[Bucket] | None = None
        self._is_order_learnt = self._has_nested_passes = False

    @property
    def is_next_expected(self) -> bool:
        return self._since_call < min(self._recent, default=0)

    def follow(self, division: Division) -> None:
        """Collective. Buckets then leave at its meetings, which serve as gates."""
        self._fetcher, self._name = division.fetcher, division.next_optimizer()

    def begin(
        self,
        waiting: dict[Bucket, set[int]],
        is_in_backward: bool,
        send: Callable[[Bucket, int], None],
    ) -> Round:
        is_news = is_in_backward and not self.is_next_expected
        announcement = Vote(self._partition.everyone, None) if is_news else None
        self._count += 1
        self.since_step += 1
        self._since_call += 1
        if is_in_backward:
            self.begun_by_backward = self._since_call
        round_ = self.current = Round(self._count, waiting, announcement, list(waiting), send)
        if self._fetcher is None:
            self.gates.begin_round(len(waiting))
        else:
            self._fetcher.rounds[self._name, round_.number] = round_
        return round_

    def note_gradient(self, bucket: Bucket, index: int) -> None:
        """Sends the buckets that may leave, now that this parameter of `bucket` has its own."""
        round_ = self.current
        assert round_ is not None
        if index not in (missing := round_.waiting[bucket]):
            return
        missing.remove(index)
        if missing:
            return
        round_.finished.append(bucket)
        while round_.ready < len(round_.order) and self._is_next_complete(round_):
            round_.ready += 1
        if self._fetcher is None:
            return round_.launch(self.gates.release(round_.ready))
        kept = round_.order[round_.launched : round_.ready]
        nbytes = sum(each.layout.size * each.slots[0].grad_dtype.itemsize for each in kept)
        is_due = bool(kept) and nbytes >= self._fetcher.batch_bytes
        if is_due and not self._fetcher.meet() and self._partition.everyone.link is None:
            round_.launch(round_.ready)  # Only NCCL needs one order.

    def end(self) -> Round | None:
        """Sends all other buckets of the round that was open, and returns that."""
        round_, self.current = self.current, None
        if round_ is None:
            return None
        round_.ready = len(round_.order)
        if self._fetcher is None:
            self.gates.end_round()
        else:
            self._fetcher.serve_until_all_are_done()
            del self._fetcher.rounds[self._name, round_.number]
        if self._first_finished is None:
            self._first_finished = round_.finished
        round_.launch(round_.ready)
        return round_

    def note_nesting(self) -> None:
        self._has_nested_passes = True

    def note_meeting(self) -> None:
        if self._has_met:  # Or each of many calls in a row would make a round of its own.
            self._recent.clear()
        self._since_call, self.begun_by_backward, self._has_met = 0, 0, True

    def note_step(self) -> None:
        self._recent.append(self.begun_by_backward)
        self.since_step, self._since_call, self.begun_by_backward, self._has_met = 0, 0, 0, False

    def start_over(self) -> None:
        """There are other buckets now."""
        self._is_order_learnt, self._first_finished = False, None
        self.gates.start_over()

    def learn_order(self) -> None:
        """Collective. Takes the order of rank 0's first pass, which forward runs the other way.
        What that pass did not finish is sent last."""
        if self._is_order_learnt or self._first_finished is None:
            return
        partition = self._partition
        position = {bucket: number for number, bucket in enumerate(partition.forward_order)}
        reports = partition.everyone.gather_objects([position[b] for b in self._first_finished])
        first = reports[partition.everyone.ranks.index(partition.topology.replicas.ranks[0])]
        rest = sorted(set(position.values()).difference(first))
        partition.forward_order = [partition.forward_order[at] for at in rest + first[::-1]]
        self._is_order_learnt = True

    def _is_next_complete(self, round_: Round) -> bool:
        """A bucket that another has overtaken stops waiting for what this pass will not reach."""
        missing = round_.waiting[round_.order[round_.ready]]
        # Only a whole pass shows that no reentrant checkpoint hides a part of the graph.
        can_foresee = self._first_finished is not None and not self._has_nested_passes
        # At stage 3 the gradients that wait behind it may not fit. Late ones are sent again.
        can_foresee |= self._is_stage_3 and len(round_.finished) - round_.ready >= _MOST_HELD_BACK
        is_in_doubt = missing and can_foresee and missing.isdisjoint(round_.overdue)
        if is_in_doubt and round_.finished[-1] in round_.order[round_.ready :]:
            slots = self._partition.slots
            round_.overdue.update(i for i in missing if will_get_gradient(slots[i].param))
            missing &= round_.overdue
        return not missing
