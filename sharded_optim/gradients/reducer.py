"""Reduces gradients to their owners while backward runs.

A hook can fire twice in a backward pass or never, differently on each rank, yet collectives
must match. So a synchronised pass is one *round*: every bucket once, in an agreed order. What
arrives after its bucket has left waits in `.grad`, and is sent in step() once ranks agree.

A rank that has made fewer rounds than another catches up in step(). It does so unasked for the
rounds that are expected. Any further one is announced in a vote.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from sharded_optim._torch.autograd import after_outermost_backward, current_backward_id
from sharded_optim.gradients import ddp
from sharded_optim.gradients.agreement import LONE_BACKWARD, STEP, Report, Tally, Vote
from sharded_optim.gradients.exchange import Exchange, Shipment
from sharded_optim.gradients.gloo import GlooExchange
from sharded_optim.gradients.launch_gates import LaunchGates
from sharded_optim.gradients.ledger import Ledger
from sharded_optim.gradients.local import Collected, Listener, LocalGradients, call_if_alive
from sharded_optim.gradients.nccl import NcclExchange
from sharded_optim.gradients.rounds import BucketOrder, Round, RoundCounts
from sharded_optim.options import Sharding
from sharded_optim.sharding.partition import Bucket, Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.waiting import Waiting


class GradientReducer(LocalGradients):
    """Stages 0 and 1, at which `.grad` stays this rank's own."""

    def __init__(self, partition: Partition, sharding: Sharding, listener: Listener | None) -> None:
        super().__init__(partition, listener)
        link, self._ledger = partition.everyone.link, Ledger(sharding.stage == 2)
        self._exchange: Exchange = (
            GlooExchange(sharding.reduce_dtype, depth=2 if sharding.overlap else 0)
            if link is None
            else NcclExchange(sharding.reduce_dtype, link)
        )
        # A pipeline's schedule makes a backward pass for each micro-batch, and knows no no_sync().
        overlaps = sharding.overlap and partition.topology.stages == 1
        self._sends_in_backward = overlaps or sharding.stage == 2
        self._fsdp_experts: list[Slot] = []
        self._bucket_of: dict[int, Bucket] = {}
        self._order = BucketOrder(partition)
        self._sums: dict[Bucket, Tensor] = {}
        self._sum_of: dict[int, Tensor] = {}
        self._accumulators: dict[int, object] = {}  # Autograd keeps their hooks only while we do.
        self._by_ddp: set[int] = set()
        ddp.start_watching()
        self._ddp_passes_at_step = ddp.passes() - 1  # A pass may be under way.
        self._ddp_passes_seen: int | None = None
        self._round: Round | None = None
        self._last_pass: int | None = None  # The last backward pass that needs no new round.
        # On NCCL only the device waits for a round. The host needs a vote to see who stays away.
        self._rounds = RoundCounts(expects_any=link is None)
        self._gates = LaunchGates(partition.topology)

    def reduces(self, slot: Slot) -> bool:
        return slot.replica_count > 1 and slot.index not in self._by_ddp

    def shows_averages(self) -> bool:
        self._follow_ddp()
        return not any(map(self.reduces, self._partition.slots)) and not self._shows_sums()

    def admit(self, new: Sequence[Slot]) -> None:
        super().admit(new)
        self._fsdp_experts += [s for s in new if s.split.is_expert and s.split.is_fsdp]

    def follow_partition(self, placed: Sequence[Slot]) -> None:
        super().follow_partition(placed)
        self._end_round()
        buckets, known = set(self._partition.forward_order), set(self._bucket_of.values())
        if buckets != known:
            if not known <= buckets:
                self._drop_sums()
                self._ledger.resend()
            self._order.start_over()
            self._gates.start_over()
            self._bucket_of = {slot.index: bucket for bucket in buckets for slot in bucket.slots}
        self._add_hooks()

    def agree(self, report: Report, option_names: Sequence[str]) -> Report:
        if self._ddp_passes_seen is not None or ddp.passes() != self._ddp_passes_at_step:
            self._follow_ddp()
        if any(self.terms[slot.index] != self._terms_of(slot) for slot in self._fsdp_experts):
            self._list_anew()  # The script has set FSDP2's divisor since.
        self._end_round()  # Still open only if backward raised.
        self._conform_gradients()
        ours = [slot for slot in self._partition.slots if self.reduces(slot)]

        def digest() -> int:
            self._look(ours)
            report.faults, report.has_collectives = {}, self._gates.has_seen_collectives
            report.has_grad = self._find_gradients(report.faults)
            self._fill(report, ours)
            return report.digest()

        self._catch_up_as_expected()
        tally = self._vote(STEP, digest)
        self._rounds.begun_by_backward = tally.rounds
        agreed = self._accept(report, tally.is_unanimous, option_names)
        self._gates.end_step(agreed.has_collectives)
        return agreed

    def meet(self, call: str) -> None:
        """A rank that is in backward instead is drawn on to its step, where both learn of it."""
        self._end_round()
        self._catch_up_as_expected()
        self._vote(call, int)
        self._rounds.note_meeting()

    def collect(self, report: Report, owned: Sequence[Slot]) -> Collected:
        unsent = map(self._partition.slots.__getitem__, report.unsent)
        self._send_late(list(filter(self.reduces, unsent)), report)
        self._exchange.join()
        self._order.learn()
        local = iter(super().collect(report, [s for s in owned if not self.reduces(s)]).grads)
        return Collected([self._sum_of[s.index] if self.reduces(s) else next(local) for s in owned])

    def end_step(self) -> None:
        self._ledger.end_step()
        self._rounds.note_step()
        self._ddp_passes_at_step, self._ddp_passes_seen = ddp.passes(), None
        self._add_hooks()

    def discard(self, set_to_none: bool) -> None:
        self._end_round()
        self._ledger.discard()
        super().discard(set_to_none)

    def free_buffers(self) -> None:
        if not self._rounds.since_step:
            self._drop_sums()

    def close(self) -> None:
        super().close()
        self._ledger.discard()
        self._accumulators.clear()
        self._drop_sums()

    def _terms_of(self, slot: Slot) -> float:
        if slot.split.is_expert and slot.split.fsdp is not None:
            return self._partition.topology.replicas.world / slot.split.fsdp.divisor
        return slot.batches_in_sum if self.reduces(slot) else slot.split.batches

    def _shows_sums(self) -> bool:
        """Whether any `.grad` is a sum over batches, as that of an expert with no replicas is."""
        return any(self.terms[slot.index] != 1 for slot in self._unreduced)

    def _drop_sums(self) -> None:
        self._forget_sums(self._partition.slots)
        self._sums, self._sum_of = {}, {}
        self._exchange.release()

    def _vote(self, call: str, digest: Callable[[], int]) -> Tally:
        everyone, rounds = self._partition.everyone, self._rounds
        while (
            tally := Vote(everyone, call, digest(), rounds.begun_by_backward).tally()
        ).starts_round:
            self._catch_up()
        return tally

    def _catch_up_as_expected(self) -> None:
        while self._rounds.is_expected:
            self._catch_up()

    def _catch_up(self) -> None:
        """With a rank that has made a backward pass which we have not, or that reached nothing."""
        self._begin_round(is_in_backward=False)
        self._end_round()

    def _follow_ddp(self) -> None:
        """Leave to DDP the parameters of the wrappers that have run since the last step."""
        if self._ddp_passes_seen == ddp.passes():
            return
        slots = self._partition.slots
        by_ddp = ddp.averaged_since(self._ddp_passes_at_step, slots)
        self._ddp_passes_seen = ddp.passes()
        if by_ddp != self._by_ddp:
            self._forget_sums(slots[index] for index in by_ddp)
            self._by_ddp = by_ddp
            self._list_anew()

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
        for slot in self._partition.slots if self._bucket_of else ():
            if slot.split.is_fsdp and slot.param.requires_grad and slot.index not in self._hooks:
                hook = partial(call_if_alive, weakref.WeakMethod(self._on_gradient), slot.index)
                self._hooks[slot.index] = slot.param.register_post_accumulate_grad_hook(hook)

    def _before_gradient(self, index: int) -> None:
        self._follow_ddp()
        if self.reduces(slot := self._partition.slots[index]):
            if self._round is not None and index in self._round.sent and slot.grad is None:
                self._end_round()  # The last backward pass failed, and the script has dropped it.
            self._look([slot])
            self._make_room(slot)

    def _on_gradient(self, index: int) -> None:
        slot = self._partition.slots[index]
        if not self.reduces(slot):
            if slot.split.is_fsdp or self._partition.topology.expert_rank.of > 1:
                self._join_collective_pass()
            return
        is_due = self._is_synced() and self._sends_in_backward and not slot.split.is_sent_in_step
        is_due &= index in self._bucket_of
        is_late = self._round is not None and index in self._round.sent
        self._note_gradient(slot, is_about_to_leave=is_due and not is_late)
        if not is_due:
            return
        round_ = self._round_of_this_pass()
        self._exchange.note_gradient()
        round_.ready += self._order.ready(round_, self._bucket_of[index], index)
        self._launch(round_, self._gates.release(round_.launched + len(round_.ready)))

    def _launch(self, round_: Round, count: int) -> None:
        """Sends ready buckets, until the round has sent `count` in all."""
        while round_.launched < count:
            round_.launched += 1
            round_.sent.update(self._send(round_.ready.popleft()))

    def _join_collective_pass(self) -> None:
        """A model that communicates would stop a rank on its way to catching up in step(). So that
        rank makes the round now, even if the pass reaches none of the parameters that we reduce."""
        if self._last_pass == current_backward_id():
            return
        self._last_pass = current_backward_id()
        ours = filter(self.reduces, self._partition.slots)
        is_any_due = any(s.param.requires_grad and not s.split.is_sent_in_step for s in ours)
        if self._is_synced() and self._sends_in_backward and is_any_due:
            self._round_of_this_pass()

    def _round_of_this_pass(self) -> Round:
        round_ = self._round or self._begin_round(is_in_backward=True)
        if current_backward_id() not in round_.backward_ids:
            round_.backward_ids.add(current_backward_id())
            after_outermost_backward(self._end_round, self._order.note_nesting)
        return round_

    def _begin_round(self, is_in_backward: bool) -> Round:
        is_news = is_in_backward and not self._rounds.is_expected
        announcement = Vote(self._partition.everyone, None) if is_news else None
        waiting = {
            bucket: {slot.index for slot in ours if slot.param.requires_grad}
            for bucket in reversed(self._partition.forward_order)
            if (ours := list(filter(self.reduces, bucket.slots)))
            and not ours[0].split.is_sent_in_step
        }
        self._round = Round(deque(waiting), waiting, announcement)
        self._rounds.note_round(is_in_backward)
        self._gates.begin_round(len(waiting))
        return self._round

    def _end_round(self) -> None:
        round_, self._round = self._round, None
        if round_ is None:
            return
        self._last_pass = current_backward_id()  # FSDP2 may call a hook after this.
        self._gates.end_round()
        round_.ready += round_.queue
        self._launch(round_, len(round_.waiting))
        if round_.announcement is not None:
            round_.announcement.tally()
        topology = self._partition.topology
        comms = topology.everyone, topology.replicas, topology.experts.replicas
        with torch.no_grad(), Waiting("backward", LONE_BACKWARD, comms):
            self._exchange.join()
            self._after_round(round_)
        self._order.note_end(round_)

    def _send_again(self, slots: Sequence[Slot]) -> bool:
        late = {self._bucket_of[slot.index] for slot in slots if slot.index in self._bucket_of}
        for bucket in reversed(self._partition.forward_order):
            if bucket in late:
                self._send(bucket)
        return bool(late)

    @torch.no_grad()
    def _send(self, bucket: Bucket) -> list[int]:
        """Returns the parameters of which this rank had a gradient."""
        if bucket not in self._sums:
            self._allocate_sums(bucket)
        ours = list(filter(self.reduces, bucket.slots))
        self._look(ours)
        grads = {slot: self._ledger.take(slot) for slot in self._with_own_gradients(ours)}
        taken = [slot for slot, grad in grads.items() if grad is not None]
        preparations = self._hand_over(bucket, taken)
        shipment = Shipment(
            bucket.replicas,
            bucket.layout,
            list(map(grads.get, bucket.slots)),
            bucket.slots[0].grad_dtype,
            self._sums[bucket].view(-1, bucket.layout.shard_size),
            adds=preparations is not None,
            on_arrival=self._notices(bucket),
            preparations=preparations or (),
        )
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

    # Stage 2 differs in the methods from here on.

    def _look(self, slots: Iterable[Slot]) -> None:
        """Take in what the script has done to these parameters' `.grad`."""
        for slot in slots:
            self._ledger.look(slot)

    def _with_own_gradients(self, slots: Sequence[Slot]) -> Sequence[Slot]:
        """Returns the slots whose `.grad` does not show an average."""
        return slots

    def _fill(self, report: Report, ours: Sequence[Slot]) -> None:
        self._ledger.fill(report, self._with_own_gradients(ours))

    def _make_room(self, slot: Slot) -> None:
        """Autograd is about to add to its `.grad`."""
        self._ledger.before_backward(slot)

    def _note_gradient(self, slot: Slot, is_about_to_leave: bool) -> None:
        self._ledger.after_backward(slot, True, self.sync, is_whole=True)

    def _is_synced(self) -> bool:
        """Whether the running backward pass sends its gradients."""
        return self.sync

    def _hand_over(
        self, bucket: Bucket, taken: Sequence[Slot]
    ) -> list[Callable[[], object]] | None:
        """These gradients are being sent. Returns None if they replace the sums, and otherwise the
        work that makes those ready for more."""
        return None

    def _send_late(self, late: Sequence[Slot], report: Report) -> None:
        self._send_again(late)

    def _after_round(self, round_: Round) -> None:
        """Its sums have arrived."""

    def _forget_sums(self, slots: Iterable[Slot]) -> None:
        """Theirs will no longer be used."""
