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
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from sharded_optim import _torch_internals as internals
from sharded_optim.gradients import ddp
from sharded_optim.gradients.agreement import STEP, USE_OF_GRAD, Report, Tally, Vote
from sharded_optim.gradients.averages import Averages
from sharded_optim.gradients.exchange import Exchange, Shipment
from sharded_optim.gradients.gloo import GlooExchange
from sharded_optim.gradients.ledger import Ledger
from sharded_optim.gradients.local import Collected, Listener, LocalGradients, call_if_alive
from sharded_optim.gradients.nccl import NcclExchange
from sharded_optim.kernels.work import Backend
from sharded_optim.options import Sharding
from sharded_optim.sharding.partition import Bucket, Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.waiting import Waiting

_LONE_BACKWARD = (
    "Every rank must make this backward pass, or go on to step(). Run one that is only this "
    "rank's under the optimizer's no_sync()."
)


@dataclass
class _Round:
    queue: deque[Bucket]
    waiting: dict[Bucket, set[int]]
    finished: list[Bucket] = field(default_factory=list)
    backward_ids: set[int] = field(default_factory=set)
    sent: set[int] = field(default_factory=set)  # Parameters whose gradient has left this rank.
    # Parameters that this pass is known to reach, later than the order of the buckets says.
    overdue: set[int] = field(default_factory=set)


@dataclass
class _RoundCounts:
    """Since the last step."""

    sent: int = 0
    begun_by_backward: int = 0


class GradientReducer(LocalGradients):
    def __init__(
        self, partition: Partition, sharding: Sharding, backend: Backend, listener: Listener | None
    ) -> None:
        super().__init__(partition, listener)
        link, self._ledger = partition.everyone.link, Ledger(sharding.stage == 2)
        meet = partial(_meet_if_alive, weakref.ref(self))
        self._averages = Averages(partition, backend, meet) if sharding.stage == 2 else None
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
        self._accumulators: dict[int, object] = {}  # Autograd keeps their hooks only while we do.
        self._expects_late_gradients = True  # Until a step has shown that there are none.
        self._has_seen_late_gradients = False
        self._by_ddp: set[int] = set()
        ddp.start_watching()
        self._ddp_passes_at_step = ddp.passes() - 1  # A pass may be under way.
        self._ddp_passes_seen: int | None = None
        self._round: _Round | None = None
        self._rounds = _RoundCounts()
        self._recent_rounds = deque[int](maxlen=2)  # In each of the last steps, on all ranks alike.
        self._announcements: list[Vote] = []

    def reduces(self, slot: Slot) -> bool:
        return slot.replica_count > 1 and slot.index not in self._by_ddp

    def shows_averages(self) -> bool:
        self._follow_ddp()
        ours = [slot for slot in self._partition.slots if self.reduces(slot)]
        if self._averages is None:
            return not ours
        self._look(ours)
        return not any(slot.grad is not None for slot in self._with_own_gradients(ours))

    def follow_partition(self, placed: Sequence[Slot]) -> None:
        super().follow_partition(placed)
        self._end_round()
        buckets, known = set(self._partition.forward_order), set(self._bucket_of.values())
        if buckets != known:
            if not known <= buckets:
                self._drop_sums()
                self._ledger.resend()
            self._order_is_learnt, self._first_finished = False, None
            self._bucket_of = {slot.index: bucket for bucket in buckets for slot in bucket.slots}
        self._add_hooks()

    def holds_gradients(self) -> bool:
        if self._averages is None:
            return False
        self._look(self._partition.slots)
        return not all(held.was_used for held in self._averages.held.values())

    def agree(self, report: Report, option_names: Sequence[str]) -> Report:
        if self._ddp_passes_seen is not None or ddp.passes() != self._ddp_passes_at_step:
            self._follow_ddp()
        self._end_round()  # Still open only if backward raised.
        self._conform_gradients()
        ours = [slot for slot in self._partition.slots if self.reduces(slot)]

        def digest() -> int:
            self._look(ours)
            report.faults = {}
            report.has_grad = self._find_gradients(report.faults)
            if self._averages is not None:
                report.has_grad, report.edits = (
                    [*report.has_grad, *self._averages.held],
                    self._averages.edits(),
                )
            self._ledger.fill(report, self._with_own_gradients(ours))
            return report.digest()

        self._catch_up_as_expected()
        tally = self._vote(STEP, digest)
        self._rounds.begun_by_backward = tally.rounds
        return self._accept(report, tally.is_unanimous, option_names)

    def meet(self, call: str) -> None:
        """A rank that is in backward instead is drawn on to its step, where both learn of it."""
        self._end_round()
        self._catch_up_as_expected()
        self._vote(call, int)
        self._rounds = _RoundCounts()

    def meet_to_use_gradient(self, index: int) -> None:
        # Under tensor parallelism, the parts of the model need not use the same gradients.
        is_for_all = self._partition.topology.replicas is self._partition.everyone
        if is_for_all and not self._vote(USE_OF_GRAD, lambda: index).is_unanimous:
            raise RuntimeError("ranks use different parameters' .grad: do the same on every rank")

    def collect(self, report: Report, owned: Sequence[Slot]) -> Collected:
        slots, averages = self._partition.slots, self._averages
        late = [slots[index] for index in report.unsent if self.reduces(slots[index])]
        if self._send_again(late) and averages is not None:
            self._settle(report.has_grad)
        self._exchange.join()
        if not self._order_is_learnt and self._first_finished is not None:
            self._learn_order(self._first_finished)
        local = iter(super().collect(report, [s for s in owned if not self.reduces(s)]).grads)
        grads = [self._sum_of[s.index] if self.reduces(s) else next(local) for s in owned]
        if averages is None:
            return Collected(grads)
        if self._rounds.sent and any(not slot.split.is_sent_in_step for slot in late):
            self._has_seen_late_gradients = True
        is_measured = self._partition.topology.replicas is self._partition.everyone
        is_measured &= averages.held.keys() >= set(report.has_grad) and bool(averages.held)
        return Collected(grads, averages.factors(), averages.squares if is_measured else None)

    def end_step(self) -> None:
        self._ledger.end_step()
        if self._rounds.sent:
            self._expects_late_gradients = self._has_seen_late_gradients
        self._recent_rounds.append(self._rounds.begun_by_backward)
        self._rounds = _RoundCounts()
        self._ddp_passes_at_step, self._ddp_passes_seen = ddp.passes(), None
        self._add_hooks()
        if self._averages is not None:
            self._averages.end_step()

    def discard(self, set_to_none: bool) -> None:
        self._end_round()
        self._ledger.discard()
        super().discard(set_to_none)
        for index in list(self._averages.held) if self._averages is not None else ():
            assert self._averages is not None
            self._averages.look(self._partition.slots[index], self._sum_of)
            if index in self._averages.held and self._averages.held[index].hidden is not None:
                self._averages.clear(index)

    def free_buffers(self) -> None:
        self._look(self._partition.slots)
        if not (self._averages.held if self._averages is not None else self._rounds.sent):
            self._drop_sums()

    def close(self) -> None:
        super().close()
        self._ledger.discard()
        self._accumulators.clear()
        self._drop_sums()

    def _drop_sums(self) -> None:
        if self._averages is not None:
            self._averages.forget(self._partition.slots)
        self._sums, self._sum_of = {}, {}
        self._exchange.release()

    def _vote(self, call: str, digest: Callable[[], int]) -> Tally:
        while self._announcements:
            self._announcements.pop().tally()
        everyone = self._partition.everyone
        while (
            tally := Vote(everyone, call, digest(), self._rounds.begun_by_backward).tally()
        ).starts_round:
            self._catch_up()
        return tally

    def _follow_ddp(self) -> None:
        """Leave to DDP the parameters of the wrappers that have run since the last step."""
        if self._ddp_passes_seen == ddp.passes():
            return
        slots = self._partition.slots
        by_ddp = ddp.averaged_since(self._ddp_passes_at_step, slots)
        self._ddp_passes_seen = ddp.passes()
        if by_ddp != self._by_ddp:
            if self._averages is not None:
                self._averages.forget(slots[index] for index in by_ddp)
            self._by_ddp = by_ddp
            self._list_anew()

    def _look(self, slots: Iterable[Slot]) -> None:
        """Take in what the script has done to these parameters' `.grad`."""
        for slot in slots:
            is_zeroed = self._ledger.look(slot)
            if self._averages is not None:
                self._averages.look(slot, self._sum_of)
                if is_zeroed:
                    self._averages.clear(slot.index)
            if slot.grad is None:
                self._ledger.forgive(slot.index)

    def _with_own_gradients(self, slots: Sequence[Slot]) -> Sequence[Slot]:
        """Those whose `.grad` does not show an average."""
        if self._averages is None:
            return slots
        held = self._averages.held
        return [s for s in slots if s.index not in held or held[s.index].hidden is not None]

    def _add_hooks(self) -> None:
        for index in self._bucket_of.keys() - self._hooks.keys():
            slot = self._partition.slots[index]
            if slot.param.requires_grad and slot.grad_attribute == "grad":
                before, after = (
                    partial(call_if_alive, weakref.WeakMethod(method), index)
                    for method in (self._before_gradient, self._on_gradient)
                )
                node = self._accumulators[index] = get_gradient_edge(slot.param).node
                self._hooks["before", index] = node.register_prehook(before)
                self._hooks[index] = slot.param.register_post_accumulate_grad_hook(after)

    def _before_gradient(self, index: int) -> None:
        self._follow_ddp()
        if self.reduces(slot := self._partition.slots[index]):
            if self._round is not None and index in self._round.sent and slot.grad is None:
                self._end_round()  # The last backward pass failed, and the script has dropped it.
            self._look([slot])
            if self._averages is not None:
                self._averages.hide(slot)
            self._ledger.before_backward(slot)

    def _on_gradient(self, index: int) -> None:
        slot = self._partition.slots[index]
        if not self.reduces(slot):
            return
        is_due = self.sync and self._sends_in_backward and not slot.split.is_sent_in_step
        is_due &= index in self._bucket_of
        is_late = self._round is not None and index in self._round.sent
        stays = self._averages is None or is_late or not is_due
        self._ledger.after_backward(slot, stays, self.sync)
        if self._averages is not None:
            self._averages.note_own_gradient(slot)
        if not is_due:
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
                    round_.sent.update(self._send(round_.queue.popleft()))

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

    def _catch_up_as_expected(self) -> None:
        while self._rounds.sent < min(self._recent_rounds, default=0):
            self._catch_up()

    def _catch_up(self) -> None:
        """With a rank that has made a backward pass which we have not, or that reached nothing."""
        self._begin_round()
        self._end_round()

    def _begin_round(self) -> _Round:
        waiting = {
            bucket: {slot.index for slot in ours if slot.param.requires_grad}
            for bucket in reversed(self._partition.forward_order)
            if (ours := list(filter(self.reduces, bucket.slots)))
            and not ours[0].split.is_sent_in_step
        }
        if self._averages is not None:
            self._averages.round += 1
        self._round = _Round(deque(waiting), waiting)
        self._rounds.sent += 1
        return self._round

    def _end_round(self) -> None:
        round_, self._round = self._round, None
        if round_ is None:
            return
        for bucket in round_.queue:
            self._send(bucket)
        with torch.no_grad(), Waiting("backward", _LONE_BACKWARD):
            self._exchange.join()
            if self._averages is not None and round_.waiting:
                self._settle_round(round_)
        if self._first_finished is None:
            self._first_finished = round_.finished

    def _settle_round(self, round_: _Round) -> None:
        """Only a rank that lacks a gradient has to read the counts, and so wait for its device."""
        assert self._averages is not None
        slots, held = self._partition.slots, self._averages.held
        members = [s for bucket in round_.waiting for s in bucket.slots if self.reduces(s)]
        self._look(members)
        late = {
            slot.index
            for slot in self._with_own_gradients(members)
            if slot.index in self._ledger.unsent and slot.grad is not None
        }
        counts, present = self._averages.measure(self._sum_of, late), list[int]()
        lacks_any = any(slot.index not in held and slot.param.requires_grad for slot in members)
        if lacks_any or self._expects_late_gradients:
            holders, late_ranks = counts.tolist()
            present = [s.index for s in members if holders[s.index] or late_ranks[s.index]]
            again = [slot for slot in slots if late_ranks[slot.index]]
            if self._expects_late_gradients and self._send_again(again):
                self._has_seen_late_gradients = True
                return self._settle(present)
            present = [index for index in present if holders[index]]
        self._show(present)

    def _settle(self, present: Collection[int]) -> None:
        assert self._averages is not None
        self._exchange.join()
        self._averages.measure(self._sum_of, ())
        self._show(present)

    def _show(self, present: Collection[int]) -> None:
        """These parameters have a gradient on some rank."""
        assert self._averages is not None
        for slot in map(self._partition.slots.__getitem__, present):
            if self.reduces(slot) and slot.index not in self._averages.held and slot.grad is None:
                self._averages.show(slot, self._sum_of)
        self._averages.publish_squares()

    def _send_again(self, slots: Sequence[Slot]) -> bool:
        late = {self._bucket_of[slot.index] for slot in slots if slot.index in self._bucket_of}
        for bucket in reversed(self._partition.forward_order):
            if bucket in late:
                self._send(bucket)
        return bool(late)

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
    def _send(self, bucket: Bucket) -> list[int]:
        """Returns the parameters of which this rank had a gradient."""
        if bucket not in self._sums:
            self._allocate_sums(bucket)
        ours, averages = list(filter(self.reduces, bucket.slots)), self._averages
        self._look(ours)
        grads = {slot: self._ledger.take(slot) for slot in self._with_own_gradients(ours)}
        taken = [slot for slot, grad in grads.items() if grad is not None]
        shipment = Shipment(
            bucket.replicas,
            bucket.layout,
            list(map(grads.get, bucket.slots)),
            bucket.slots[0].grad_dtype,
            self._sums[bucket].view(-1, bucket.layout.shard_size),
            adds=averages is not None and averages.prepare_to_add(bucket.slots, self._sum_of),
            on_arrival=self._notices(bucket),
        )
        for slot in taken if averages is not None else ():
            assert averages is not None
            averages.show(slot, self._sum_of)
        self._exchange.send(shipment, self._partition.bucket_bytes())
        return [slot.index for slot in taken]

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


def _meet_if_alive(reducer: weakref.ref[GradientReducer], index: int) -> None:
    if (alive := reducer()) is not None:
        alive.meet_to_use_gradient(index)
