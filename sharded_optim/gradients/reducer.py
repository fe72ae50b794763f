"""Reduces gradients to their owners while backward runs.

A hook can fire twice in a backward pass or never, differently on each rank, yet collectives
must match. So a synchronised pass is one *round*: every bucket once, in an agreed order. What
arrives after its bucket has left waits in `.grad`, and is sent in step() once ranks agree.

A rank that has made fewer rounds than another catches up in step(). It does so unasked for as
many rounds as the last steps had. Any further round is announced in a vote.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from sharded_optim import _torch_internals as internals
from sharded_optim.gradients.agreement import Fault, Report, Vote
from sharded_optim.gradients.exchange import Exchange, Shipment
from sharded_optim.gradients.gloo import GlooExchange
from sharded_optim.gradients.ledger import Ledger
from sharded_optim.gradients.local import Listener, LocalGradients, call_if_alive
from sharded_optim.gradients.nccl import NcclExchange
from sharded_optim.options import Sharding
from sharded_optim.sharding.partition import Bucket, Partition
from sharded_optim.sharding.slot import Slot


@dataclass
class _Round:
    queue: deque[Bucket]
    waiting: dict[Bucket, set[int]]
    finished: list[Bucket] = field(default_factory=list)
    backward_ids: set[int] = field(default_factory=set)
    # Parameters that this pass is known to reach, later than the order of the buckets says.
    overdue: set[int] = field(default_factory=set)


@dataclass
class _RoundCounts:
    """Since the last step."""

    sent: int = 0
    begun_by_backward: int = 0
    dropped: int = 0


class GradientReducer(LocalGradients):
    def __init__(self, partition: Partition, sharding: Sharding, listener: Listener | None) -> None:
        super().__init__(partition, listener)
        link = self._link = partition.everyone.link
        self._ledger = Ledger(sharding.stage == 2, link)
        self._exchange: Exchange = (
            GlooExchange(sharding.reduce_dtype, depth=2 if sharding.overlap else 0)
            if link is None
            else NcclExchange(sharding.reduce_dtype, link)
        )
        self._sends_in_backward = sharding.overlap or sharding.stage == 2
        self._bucket_of: dict[int, Bucket] = {}
        self._order_is_learnt = False
        self._first_finished: list[Bucket] | None = None
        self._has_nested_passes = False
        self._sums: dict[Bucket, Tensor] = {}
        self._sum_of: dict[int, Tensor] = {}
        self._begun: set[Bucket] = set()  # Those whose sums belong to the coming step.
        self._round: _Round | None = None
        self._rounds = _RoundCounts()
        self._recent_rounds = deque[int](maxlen=2)  # In each of the last steps, on all ranks alike.
        self._announcements: list[Vote] = []

    def reduces(self, slot: Slot) -> bool:
        return slot.replica_count > 1

    def follow_partition(self, placed: Sequence[Slot]) -> None:
        super().follow_partition(placed)
        self._end_round()
        buckets, known = set(self._partition.forward_order), set(self._bucket_of.values())
        if buckets != known:
            if not known <= buckets:
                self._sums, self._sum_of, self._begun = {}, {}, set()
                self._ledger.resend()
            self._order_is_learnt, self._first_finished = False, None
            self._bucket_of = {slot.index: bucket for bucket in buckets for slot in bucket.slots}
        self._add_hooks()

    def holds_gradients(self) -> bool:
        return bool(self._ledger.consumed)

    def agree(self, rates: Sequence[float], loaded_state: bool) -> Report:
        self._end_round()  # Still open only if backward raised.
        self._conform_gradients()
        ours = [slot for slot in self._partition.slots if self.reduces(slot)]
        late_faults = dict.fromkeys(self._ledger.last_steps_edits(), Fault.EDITED)
        while self._rounds.sent < min(self._recent_rounds, default=0):
            self._catch_up()
        while self._announcements:
            self._announcements.pop().tally()
        while True:
            report = self._own_report(rates, loaded_state)
            report.dropped_rounds = self._rounds.dropped
            report.faults |= late_faults
            self._ledger.fill(report, ours)
            tally = Vote(self._partition.everyone, report, self._rounds.begun_by_backward).tally()
            if not tally.starts_round:
                self._rounds.begun_by_backward = tally.rounds
                return self._accept(report, tally.is_unanimous)
            self._catch_up()

    def doubt(self) -> Tensor | None:
        """An edit of a DTensor's gradient shows only in its checksum. The next step raises."""
        if self._link is None or not any(map(self.reduces, self._dtensors)):
            return None
        flag = self._ledger.defer_comparison()
        return (
            torch.zeros((), dtype=torch.bool, device=self._partition.device)
            if flag is None
            else flag
        )

    def collect(self, report: Report, owned: Sequence[Slot]) -> list[Tensor]:
        late = {self._bucket_of[index] for index in report.unsent if index in self._bucket_of}
        for bucket in reversed(self._partition.forward_order):
            if bucket in late:
                self._send(bucket)
        self._exchange.join()
        if not self._order_is_learnt and self._first_finished is not None:
            self._learn_order(self._first_finished)
        local = iter(super().collect(report, [s for s in owned if not self.reduces(s)]))
        return [self._sum_of[s.index] if self.reduces(s) else next(local) for s in owned]

    def end_step(self, updated: Collection[int]) -> None:
        self._ledger.end_step(updated)
        self._begun.clear()
        self._recent_rounds.append(self._rounds.begun_by_backward)
        self._rounds = _RoundCounts()
        self._add_hooks()

    def discard(self, set_to_none: bool) -> None:
        super().discard(set_to_none)
        self._end_round()
        self._ledger.discard(set_to_none)
        if self._ledger.consumes:
            self._begun.clear()
            self._rounds.dropped = self._rounds.sent

    def free_buffers(self) -> None:
        if not self._begun:
            self._sums, self._sum_of = {}, {}
            self._exchange.release()

    def close(self) -> None:
        super().close()
        self._ledger.discard(set_to_none=True)
        self._sums, self._sum_of = {}, {}
        self._exchange.release()

    def _add_hooks(self) -> None:
        for index in self._bucket_of.keys() - self._hooks.keys():
            slot = self._partition.slots[index]
            if slot.param.requires_grad and slot.grad_attribute == "grad":
                hook = partial(call_if_alive, weakref.WeakMethod(self._on_gradient), index)
                self._hooks[index] = slot.param.register_post_accumulate_grad_hook(hook)

    def _on_gradient(self, index: int) -> None:
        slot = self._partition.slots[index]
        self._ledger.note_backward(slot)
        is_due = self.sync and self._sends_in_backward and not slot.split.is_sent_in_step
        if not (is_due and index in self._bucket_of):
            return
        round_ = self._round or self._begin_round_in_backward()
        if internals.current_backward_id() not in round_.backward_ids:
            round_.backward_ids.add(internals.current_backward_id())
            internals.after_outermost_backward(self._end_round, self._note_nesting)
        self._exchange.note_gradient()
        bucket = self._bucket_of[index]
        if index in round_.waiting[bucket]:
            round_.waiting[bucket].remove(index)
            if not round_.waiting[bucket]:
                round_.finished.append(bucket)
                while round_.queue and self._is_complete(round_.queue[0], round_):
                    self._send(round_.queue.popleft())

    def _is_complete(self, bucket: Bucket, round_: _Round) -> bool:
        """A bucket that another has overtaken stops waiting for what this pass will not reach."""
        missing = round_.waiting[bucket]
        # Only a whole pass shows that no reentrant checkpoint hides a part of the graph.
        can_foresee = self._first_finished is not None and not self._has_nested_passes
        is_in_doubt = missing and can_foresee and missing.isdisjoint(round_.overdue)
        if is_in_doubt and round_.finished[-1] in round_.queue:
            slots = self._partition.slots
            round_.overdue.update(i for i in missing if internals.will_get_gradient(slots[i].param))
            missing &= round_.overdue
        return not missing

    def _note_nesting(self) -> None:
        self._has_nested_passes = True

    def _begin_round_in_backward(self) -> _Round:
        if self._rounds.sent >= min(self._recent_rounds, default=0):
            self._announcements.append(Vote(self._partition.everyone, None))
        self._rounds.begun_by_backward = self._rounds.sent + 1
        return self._begin_round()

    def _catch_up(self) -> None:
        """With a rank that has made a backward pass which we have not, or that reached nothing."""
        self._begin_round()
        self._end_round()

    def _begin_round(self) -> _Round:
        waiting = {
            bucket: {slot.index for slot in bucket.slots if slot.param.requires_grad}
            for bucket in reversed(self._partition.forward_order)
            if not bucket.slots[0].split.is_sent_in_step
        }
        self._round = _Round(deque(waiting), waiting)
        self._rounds.sent += 1
        return self._round

    def _end_round(self) -> None:
        round_, self._round = self._round, None
        if round_ is None:
            return
        for bucket in round_.queue:
            self._send(bucket)
        with torch.no_grad():
            self._exchange.join()
        if self._first_finished is None:
            self._first_finished = round_.finished

    def _learn_order(self, finished: Sequence[Bucket]) -> None:
        """Forward runs the other way. Buckets that rank 0 did not finish are sent last."""
        partition = self._partition
        position = {bucket: number for number, bucket in enumerate(partition.forward_order)}
        reports = partition.everyone.gather_objects([position[bucket] for bucket in finished])
        first = reports[partition.everyone.ranks.index(partition.topology.replicas.ranks[0])]
        rest = sorted(set(position.values()).difference(first))
        partition.forward_order = [partition.forward_order[at] for at in rest + first[::-1]]
        self._order_is_learnt = True

    @torch.no_grad()
    def _send(self, bucket: Bucket) -> None:
        if bucket not in self._sums:
            self._allocate_sums(bucket)
        shipment = Shipment(
            bucket.replicas,
            bucket.layout,
            [self._ledger.take(slot) for slot in bucket.slots],
            bucket.slots[0].grad_dtype,
            self._sums[bucket].view(-1, bucket.layout.shard_size),
            adds=self._ledger.consumes and bucket in self._begun,
            on_arrival=self._notices(bucket),
        )
        self._begun.add(bucket)
        self._exchange.send(shipment, self._partition.bucket_bytes())

    def _notices(self, bucket: Bucket) -> list[Callable[[], None]]:
        """They do not refer to the reducer, which a transfer in flight must not keep alive."""
        if self._listener is None or not bucket.slots[0].part.is_cut:
            return []
        slots = (
            slot for slot in bucket.slots if slot.treatment.is_offloaded and slot.part.length > 0
        )
        return [partial(self._listener, slot.index, self._sum_of[slot.index]) for slot in slots]

    def _allocate_sums(self, bucket: Bucket) -> None:
        layout, is_sharded = bucket.layout, bucket.slots[0].part.is_cut
        sums = self._sums[bucket] = torch.zeros(
            layout.shard_size if is_sharded else layout.size,
            dtype=torch.promote_types(bucket.slots[0].grad_dtype, torch.float32),
            device=self._partition.device,
        )
        if is_sharded:
            for fragment in layout.shards[bucket.replicas.rank]:
                self._sum_of[bucket.slots[fragment.member].index] = sums[fragment.in_shard]
        else:
            for slot, offset in zip(bucket.slots, layout.offsets, strict=True):
                self._sum_of[slot.index] = sums[offset : offset + slot.numel]
