"""The order in which a backward pass sends its buckets, and when each is ready to go."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from sharded_optim._torch.autograd import will_get_gradient
from sharded_optim.gradients.agreement import Vote
from sharded_optim.sharding.partition import Bucket, Partition


@dataclass
class Round:
    """One backward pass's sending of every bucket."""

    queue: deque[Bucket]  # Those that are not yet ready.
    waiting: dict[Bucket, set[int]]
    announcement: Vote | None  # None if the other ranks expect it, or have announced it.
    ready: deque[Bucket] = field(default_factory=deque)  # Those that wait for a gate.
    launched: int = 0
    finished: list[Bucket] = field(default_factory=list)
    backward_ids: set[int] = field(default_factory=set)
    sent: set[int] = field(default_factory=set)  # Parameters whose gradient has left this rank.
    # Parameters that this pass is known to reach, later than the order of the buckets says.
    overdue: set[int] = field(default_factory=set)


class RoundCounts:
    """How many rounds this rank has made since the last collective call, and how many are expected.

    All ranks expect as many as each of the last two steps had. Those need no announcement.
    """

    def __init__(self, expects_any: bool) -> None:
        self.since_step = self._sent = self.begun_by_backward = 0
        self._recent, self._has_met = deque[int](maxlen=2 if expects_any else 0), False

    @property
    def is_expected(self) -> bool:
        """Whether the next round is."""
        return self._sent < min(self._recent, default=0)

    def note_round(self, is_in_backward: bool) -> None:
        self.since_step, self._sent = self.since_step + 1, self._sent + 1
        if is_in_backward:
            self.begun_by_backward = self._sent

    def note_meeting(self) -> None:
        if self._has_met:  # Or each of many calls in a row would make a round of its own.
            self._recent.clear()
        self._sent, self.begun_by_backward, self._has_met = 0, 0, True

    def note_step(self) -> None:
        self._recent.append(self.begun_by_backward)
        self.since_step, self._sent, self.begun_by_backward, self._has_met = 0, 0, 0, False


class BucketOrder:
    """What the first backward pass over a set of buckets has shown."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._first_finished: list[Bucket] | None = None
        self._is_learnt = self._has_nested_passes = False

    def start_over(self) -> None:
        self._is_learnt, self._first_finished = False, None

    def note_nesting(self) -> None:
        self._has_nested_passes = True

    def note_end(self, round_: Round) -> None:
        if self._first_finished is None:
            self._first_finished = round_.finished

    def ready(self, round_: Round, bucket: Bucket, index: int) -> Iterator[Bucket]:
        """The buckets that can leave, now that this parameter of `bucket` has its gradient."""
        if index not in round_.waiting[bucket]:
            return
        round_.waiting[bucket].remove(index)
        if not round_.waiting[bucket]:
            round_.finished.append(bucket)
            while round_.queue and self._is_complete(round_.queue[0], round_):
                yield round_.queue.popleft()

    def learn(self) -> None:
        """Collective. Forward runs the other way. What rank 0 did not finish is sent last."""
        if self._is_learnt or self._first_finished is None:
            return
        partition = self._partition
        position = {bucket: number for number, bucket in enumerate(partition.forward_order)}
        reports = partition.everyone.gather_objects([position[b] for b in self._first_finished])
        first = reports[partition.everyone.ranks.index(partition.topology.replicas.ranks[0])]
        rest = sorted(set(position.values()).difference(first))
        partition.forward_order = [partition.forward_order[at] for at in rest + first[::-1]]
        self._is_learnt = True

    def _is_complete(self, bucket: Bucket, round_: Round) -> bool:
        """A bucket that another has overtaken stops waiting for what this pass will not reach."""
        missing = round_.waiting[bucket]
        # Only a whole pass shows that no reentrant checkpoint hides a part of the graph.
        can_foresee = self._first_finished is not None and not self._has_nested_passes
        is_in_doubt = missing and can_foresee and missing.isdisjoint(round_.overdue)
        if is_in_doubt and round_.finished[-1] in round_.queue:
            slots = self._partition.slots
            round_.overdue.update(i for i in missing if will_get_gradient(slots[i].param))
            missing &= round_.overdue
        return not missing
