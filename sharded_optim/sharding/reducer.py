"""Reduces gradients to their owners while backward runs.

A hook can fire twice in a backward pass or never, differently on each rank, yet collectives
must match. So a synchronised pass is one *round*: every bucket once, in an agreed order. What
arrives after its bucket has left waits in `.grad`, and is sent in step() once ranks agree.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharded_optim._torch_internals import after_outermost_backward, current_backward_id
from sharded_optim.layout.slot import Slot
from sharded_optim.options import Sharding
from sharded_optim.sharding.agreement import Poll, Report, Verdict
from sharded_optim.sharding.exchange import Exchange, Transfer
from sharded_optim.sharding.gradients import Listener, LocalGradients, call_if_alive
from sharded_optim.sharding.ledger import Ledger
from sharded_optim.sharding.partition import Bucket, Partition

_TRANSFERS_IN_FLIGHT = 2


@dataclass
class _Round:
    queue: deque[Bucket]
    waiting: dict[Bucket, set[int]]
    announcement: Poll | None
    finished: list[Bucket] = field(default_factory=list)
    backward_ids: set[int] = field(default_factory=set)


class GradientReducer(LocalGradients):
    def __init__(self, partition: Partition, sharding: Sharding, listener: Listener | None) -> None:
        super().__init__(partition, listener)
        self._ledger = Ledger(consumes=sharding.stage == 2)
        self._exchange = Exchange(self._comm, sharding)
        self._sends_in_backward = sharding.overlap or sharding.stage == 2
        self._depth = _TRANSFERS_IN_FLIGHT if sharding.overlap else 0
        self._groups = 0
        self._bucket_of: dict[int, Bucket] = {}
        self._order: list[Bucket] = []
        self._order_is_learnt = False
        self._first_finished: list[Bucket] | None = None
        self._sums: dict[Bucket, Tensor] = {}
        self._sum_of: dict[int, Tensor] = {}
        self._begun: set[Bucket] = set()  # Those whose sums belong to the coming step.
        self._round: _Round | None = None
        self._rounds = self._dropped_rounds = 0
        self._transfers: deque[tuple[Bucket, Transfer]] = deque()
        self._gathers: list[Any] = []

    def reduces(self, slot: Slot) -> bool:
        return slot.is_ours_to_replicate

    def follow_partition(self, groups: int) -> None:
        super().follow_partition(groups)
        self._end_round()
        self._groups = groups
        buckets = self._partition.buckets
        if set(buckets) != set(self._order):
            if not set(self._order) <= set(buckets):
                self._sums, self._sum_of, self._begun = {}, {}, set()
                self._ledger.resend()
            self._order, self._order_is_learnt, self._first_finished = list(buckets), False, None
            self._bucket_of = {slot.index: bucket for bucket in buckets for slot in bucket.slots}
        self._add_hooks()

    def holds_gradients(self) -> bool:
        return bool(self._ledger.consumed)

    def agree(self, rates: Sequence[float], loaded_state: bool) -> Report:
        self._end_round()  # Still open only if backward raised.
        self._conform_gradients()
        slots = self._partition.slots
        ours = [slot for slot in slots if self.reduces(slot)]
        if slots and not ours:
            return self._agree_with_everyone(Report(rates, loaded_state=loaded_state))
        verdict = self._agree_with_replicas(ours, rates, loaded_state)
        if len(ours) == len(slots) and self._comm is self._partition.everyone:
            return self._accept(verdict)
        agreed = verdict.merged
        report = replace(agreed, rates=rates, dropped_rounds=self._dropped_rounds)
        merged = self._agree_with_everyone(report)
        # What only other parts of the model have a gradient for gets a sum of zeros here.
        merged.unsent = {*agreed.unsent, *set(merged.has_grad).difference(agreed.has_grad)}
        return merged

    def collect(self, report: Report, owned: Sequence[Slot]) -> list[Tensor]:
        late = {self._bucket_of[index] for index in report.unsent if index in self._bucket_of}
        for bucket in self._order:
            if bucket in late:
                self._send(bucket)
        self._drain()
        if not self._order_is_learnt and self._first_finished is not None:
            self._learn_order(self._first_finished)
        local = iter(super().collect(report, [s for s in owned if not self.reduces(s)]))
        return [self._sum_of[s.index] if self.reduces(s) else next(local) for s in owned]

    def end_step(self, updated: Collection[int]) -> None:
        self._ledger.end_step(updated)
        self._begun.clear()
        self._rounds = self._dropped_rounds = 0
        self._add_hooks()

    def discard(self, set_to_none: bool) -> None:
        self._end_round()
        self._ledger.discard(set_to_none)
        if self._ledger.consumes:
            self._begun.clear()
            self._dropped_rounds = self._rounds

    def free_buffers(self) -> None:
        if not self._begun:
            self._sums, self._sum_of = {}, {}
            self._exchange.release()

    def close(self) -> None:
        super().close()
        self._ledger.discard(set_to_none=True)
        self._sums, self._sum_of = {}, {}
        self._exchange.release()

    def _agree_with_replicas(
        self, ours: Sequence[Slot], rates: Sequence[float], loaded_state: bool
    ) -> Verdict:
        while True:
            report = Report(rates, loaded_state=loaded_state, dropped_rounds=self._dropped_rounds)
            self._ledger.fill(report, ours)
            verdict = Poll(self._comm, report, len(self._partition.slots)).result()
            if not verdict.merged.starts_round:
                return verdict
            # Another rank is in a backward pass that reached none of our parameters.
            self._begin_round(announce=False)
            self._end_round()

    def _add_hooks(self) -> None:
        for index in self._bucket_of.keys() - self._hooks.keys():
            slot = self._partition.slots[index]
            if slot.param.requires_grad and slot.grad_attribute == "grad":
                hook = partial(call_if_alive, weakref.WeakMethod(self._on_gradient), index)
                self._hooks[index] = slot.param.register_post_accumulate_grad_hook(hook)

    def _on_gradient(self, index: int) -> None:
        slot = self._partition.slots[index]
        self._ledger.note_backward(slot)
        is_due = self.sync and self._sends_in_backward and not slot.is_sent_in_step
        if not (is_due and index in self._bucket_of):
            return
        round_ = self._round or self._begin_round(announce=True)
        if current_backward_id() not in round_.backward_ids:
            round_.backward_ids.add(current_backward_id())
            after_outermost_backward(self._end_round)
        bucket = self._bucket_of[index]
        if index in round_.waiting[bucket]:
            round_.waiting[bucket].remove(index)
            if not round_.waiting[bucket]:
                round_.finished.append(bucket)
        while round_.queue and not round_.waiting[round_.queue[0]]:
            self._send(round_.queue.popleft())

    def _begin_round(self, announce: bool) -> _Round:
        announcement = None
        if announce:
            report = Report([0.0] * self._groups, starts_round=True)
            announcement = Poll(self._comm, report, len(self._partition.slots))
        waiting = {
            bucket: {slot.index for slot in bucket.slots if slot.param.requires_grad}
            for bucket in self._order
            if not bucket.slots[0].is_sent_in_step
        }
        self._round = _Round(deque(waiting), waiting, announcement)
        self._rounds += 1
        return self._round

    def _end_round(self) -> None:
        round_, self._round = self._round, None
        if round_ is None:
            return
        for bucket in round_.queue:
            self._send(bucket)
        self._drain()
        if round_.announcement is not None:
            round_.announcement.wait()
        if self._first_finished is None:
            self._first_finished = round_.finished

    def _learn_order(self, finished: Sequence[Bucket]) -> None:
        position = {bucket: number for number, bucket in enumerate(self._order)}
        first = self._comm.gather_objects([position[bucket] for bucket in finished])[0]
        rest = sorted(set(position.values()).difference(first))
        self._order = [self._order[number] for number in first + rest]
        self._order_is_learnt = True

    @torch.no_grad()
    def _send(self, bucket: Bucket) -> None:
        if bucket not in self._sums:
            self._allocate_sums(bucket)
        total = self._sums[bucket]
        if not self._partition.is_sharded:
            total = total.chunk(self._comm.world)[self._comm.rank]
        grads = [self._ledger.take(slot) for slot in bucket.slots]
        add = self._ledger.consumes and bucket in self._begun
        self._begun.add(bucket)
        for transfer in self._exchange.start(bucket, grads, total, add):
            self._transfers.append((bucket, transfer))
            while len(self._transfers) > self._depth:
                self._receive()

    @torch.no_grad()
    def _receive(self) -> None:
        bucket, transfer = self._transfers.popleft()
        self._exchange.finish(transfer)
        if transfer.is_last and not self._partition.is_sharded:
            self._gathers += self._comm.start_gather(self._sums[bucket])
        elif transfer.is_last and self._listener is not None:
            for slot in bucket.slots:
                if slot.is_offloaded and slot.stop > slot.start:
                    self._listener(slot.index, self._sum_of[slot.index])

    def _drain(self) -> None:
        while self._transfers:
            self._receive()
        while self._gathers:
            self._gathers.pop().wait()

    def _allocate_sums(self, bucket: Bucket) -> None:
        layout, is_sharded = bucket.layout, self._partition.is_sharded
        sums = self._sums[bucket] = torch.zeros(
            layout.shard_size if is_sharded else layout.size,
            dtype=torch.promote_types(bucket.slots[0].grad_dtype, torch.float32),
            device=self._partition.device,
        )
        if is_sharded:
            for fragment in layout.shards[self._comm.rank]:
                self._sum_of[bucket.slots[fragment.member].index] = sums[fragment.in_shard]
        else:
            for slot, offset in zip(bucket.slots, layout.offsets, strict=True):
                self._sum_of[slot.index] = sums[offset : offset + slot.numel]
