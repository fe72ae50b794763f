"""Takes each gradient from backward to the rank that updates it, and hands a step what it needs.

`record.py` has the states of one gradient, and `rounds.py` says when a bucket leaves.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim._torch.autograd import after_outermost_backward, current_backward_id
from sharded_optim._torch.modes import never_compiled
from sharded_optim.devices import is_capturing
from sharded_optim.gradients import agreement
from sharded_optim.gradients.agreement import Report, Tally, Vote, fault_of
from sharded_optim.gradients.averages import Averages
from sharded_optim.gradients.away import AwaySums
from sharded_optim.gradients.ddp import DdpFollower
from sharded_optim.gradients.hooks import Hooks
from sharded_optim.gradients.probe import Uses
from sharded_optim.gradients.record import GradientRecord, State
from sharded_optim.gradients.reduced import ReducedGradient
from sharded_optim.gradients.rounds import Round, Rounds
from sharded_optim.gradients.sums import BucketSums
from sharded_optim.gradients.unreduced import UnreducedGradients, conformed, fragment_of
from sharded_optim.offload.offloader import Offloader
from sharded_optim.sharding.partition import Bucket, Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.waiting import Waiting
from sharded_optim.weights.division import Division


class Collected(NamedTuple):
    """A step's gradients, and what else is known of them."""

    grads: list[Tensor]  # Of each owned fragment, dense and in the order of the weight's memory.
    factors: Tensor | None = None  # For each parameter, by which the script has scaled it.
    squares: Tensor | None = None  # For each parameter, of the whole tensor as it is given.


class Reducer:
    def __init__(self, partition: Partition, offloader: Offloader) -> None:
        sharding, mirror = partition.sharding, offloader.mirror
        # It hears during backward of each offloaded fragment's gradient that stays on the device.
        self._partition, self._listener = partition, mirror.send if mirror else None
        has_replicas = partition.topology.replicas.world > 1 and sharding.reduce_grads
        self._sends = has_replicas or partition.sends_alone
        self.sync = True
        self.terms: list[float] = []  # Each parameter's gradient is so many times the average.
        self._records: list[GradientRecord] = []
        self._leaving: set[int] = set()  # The parameters whose sums are away.
        self._reduced: list[GradientRecord] = []  # Those of the parameters that we reduce.
        self._unreduced = UnreducedGradients([])
        self._dtensors: list[Slot] = []  # Without FSDP2's.
        self._fsdp_experts: list[Slot] = []
        self._ddp = DdpFollower() if self._sends else None
        self._averages = self._away = None
        if self._sends and sharding.stage >= 2:
            self._away = AwaySums(offloader) if offloader.takes_gradients else None
            self._averages = Averages(partition, offloader.backend, self._agree_on_use, self._away)
            weakref.finalize(self, _forget_sums, self._records)
        self._sums = BucketSums(partition, self._listener, self._away)
        self._rounds, self._hooks, self._uses = Rounds(partition), Hooks(), Uses()
        self._last_pass: int | None = None  # The last backward pass that needs no new round.
        self._expects_late = True  # Gradients after their bucket, until a step has had none.
        self._has_seen_late = self._has_warned = False

    # What the optimizer holds.

    def reduces(self, slot: Slot) -> bool:
        if self._ddp is None or slot.index in self._ddp.taken:
            return False
        return slot.replica_count > 1 or slot.index in self._leaving

    @property
    def away(self) -> set[int]:
        """The parameters whose gradients a step finds on the host, or in files."""
        return {record.slot.index for record in self._reduced} & self._leaving

    def reserve(self) -> None:
        """Takes the room of those now, so that a lack of it shows before any training."""
        self._sums.reserve(self._reduced)

    def follow_division(self, division: Division) -> None:
        """Collective. Gradients leave in one order with its gathers."""
        if self._sends and division.replicas.world > 1:
            self._rounds.follow(division)

    def admit(self, new: Sequence[Slot]) -> None:
        if self._averages is not None:
            self._look()
            self._averages.grow(self._held())
        self._records += [GradientRecord(slot, self._averages) for slot in new]
        self._dtensors += [s for s in new if s.mesh is not None and not s.split.is_fsdp]
        self._fsdp_experts += [s for s in new if s.split.is_expert and s.split.is_fsdp]
        self._sort()

    def follow_partition(self, placed: Sequence[Slot]) -> None:
        """These parameters have been given their parts."""
        self._unreduced.forget_layouts()
        self._end_round()
        for slot in (slot for slot in placed if slot.param.requires_grad):
            if slot.mesh is not None and not slot.split.is_fsdp:
                self._hooks.transform(slot, partial(conformed, _placements(slot)))
            # With replicas that we do not reduce over, DDP has yet to average what a hook sees.
            is_final = slot.replica_count == 1 and slot.grad_attribute == "grad"
            if is_final and self._listener is not None and slot.treatment.is_offloaded:
                self._hooks.after_gradient(slot, self._tell_listener)
        if not self._sends:
            return
        buckets = set(self._partition.forward_order)
        known = {record.bucket for record in self._records} - {None}
        if buckets != known:
            if not known <= buckets:
                self._drop_sums()
            self._rounds.start_over()
            bucket_of = {slot.index: bucket for bucket in buckets for slot in bucket.slots}
            for record in self._records:
                record.bucket = bucket_of.get(record.slot.index)
            self._leaving = {r.slot.index for r in self._records if self._sums.is_away(r.bucket)}
            self._sort()
        self._add_hooks()

    def shows_averages(self) -> bool:
        """Whether `.grad` is what the step will use, so that a script may edit it."""
        self._follow_ddp()
        if self._reduced and self._averages is None:
            return False
        self._look()
        # That of an expert with no replicas is a sum over batches.
        shows_sums = any(self.terms[slot.index] != 1 for slot in self._unreduced.slots)
        return not shows_sums and not any(record.shows_own for record in self._reduced)

    def holds_gradients(self) -> bool:
        """Whether any gradient that no step has used exists only in our buffers."""
        self._look()
        return any(record.average and not record.was_used for record in self._reduced)

    def discard(self, set_to_none: bool) -> None:
        """Drops the gradients, as torch's `zero_grad` does."""
        if self._away is not None:
            self._away.forget_failure()
        self._end_round()
        self._unreduced.collect([])
        for slot in self._partition.slots:
            if set_to_none:
                slot.grad = None
            elif (grad := slot.grad) is not None:
                (grad.requires_grad_(False) if grad.grad_fn is None else grad.detach_()).zero_()
        for record in self._reduced:
            record.discard(set_to_none)
        self._uses = Uses()

    def free_buffers(self) -> None:
        """Frees the buffers that hold nothing. They come back when they are needed."""
        self._look()
        if not (self._held() if self._averages else self._rounds.since_step):
            self._drop_sums()

    def close(self) -> None:
        """Leaves the gradients alone from now on, also in the calls that ranks still make."""
        self._hooks.remove()
        self._drop_sums()
        self._sends, self._ddp = False, None
        self._sort()

    # A backward pass.

    def _before_gradient(self, index: int) -> None:
        self._follow_ddp()
        record = self._records[index]
        if self.reduces(record.slot):
            if self._has_left(record) and record.slot.grad is None:
                self._end_round()  # The last backward pass failed, and the script has dropped it.
            record.look()
            record.before_backward()

    def _after_gradient(self, index: int) -> None:
        record, sharding = self._records[index], self._partition.sharding
        slot, topology = record.slot, self._partition.topology
        # Under create_graph=True the script wants the graph, which only its own gradient has.
        is_synced = self.sync and not (self._averages and torch.is_grad_enabled())
        # A pipeline's schedule makes a backward pass for each micro-batch, and knows no no_sync().
        sends = is_synced and bool(self._averages or (sharding.overlap and topology.stages == 1))
        if not self.reduces(slot):
            if sends and (slot.split.is_fsdp or topology.expert_rank.of > 1):
                self._join_collective_pass()
            return
        bucket = record.bucket if sends and not slot.split.is_sent_in_step else None
        if record.is_expecting:
            record.after_backward(
                self._uses, is_synced, bool(bucket) and not self._has_left(record)
            )
        if bucket is not None:
            self._round_of_this_pass()
            self._sums.exchange.note_gradient()
            self._rounds.note_gradient(bucket, index)

    def _join_collective_pass(self) -> None:
        """A model that communicates would stop a rank on its way to catching up in step(). So that
        rank makes the round now, even if the pass reaches none of the parameters that we reduce."""
        if self._last_pass != current_backward_id():
            self._last_pass = current_backward_id()
            slots = (record.slot for record in self._reduced)
            if any(s.param.requires_grad and not s.split.is_sent_in_step for s in slots):
                self._round_of_this_pass()

    def _round_of_this_pass(self) -> Round:
        round_ = self._rounds.current or self._begin_round(is_in_backward=True)
        if current_backward_id() not in round_.backward_ids:
            round_.backward_ids.add(current_backward_id())
            after_outermost_backward(self._end_round, self._rounds.note_nesting)
        return round_

    def _begin_round(self, is_in_backward: bool) -> Round:
        waiting = {
            bucket: {slot.index for slot in ours if slot.param.requires_grad}
            for bucket in reversed(self._partition.forward_order)
            if (ours := list(filter(self.reduces, bucket.slots)))
            and not ours[0].split.is_sent_in_step
        }
        round_ = self._rounds.begin(waiting, is_in_backward, self._send)
        if self._averages is not None:
            self._averages.round = round_.number
        return round_

    @never_compiled
    def _end_round(self) -> None:
        """A round is still open outside backward only if that has raised."""
        if (round_ := self._rounds.end()) is None:
            return
        self._last_pass = current_backward_id()  # FSDP2 may call a hook after this.
        if round_.announcement is not None:
            round_.announcement.tally()
        topology = self._partition.topology
        comms = topology.everyone, topology.replicas, topology.experts.replicas
        with torch.no_grad(), Waiting("backward", agreement.LONE_BACKWARD, comms):
            self._sums.exchange.join()
            if self._averages is not None and round_.order:
                self._complete_averages(round_)

    def _complete_averages(self, round_: Round) -> None:
        """Measures them, sends what came late, and shows those that only other ranks had."""
        members = [record for record in self._reduced if record.bucket in round_.waiting]
        self._look()
        counts = self._measure(late={r.slot.index for r in members if r.shows_own})
        lacks_any = any(r.average is None and r.slot.param.requires_grad for r in members)
        present: list[int] = []
        if lacks_any or self._expects_late:  # Reading the counts waits for the device.
            holders, late_ranks, late_anywhere = counts.tolist()
            indices = [record.slot.index for record in members]
            again = [record for record in self._records if late_anywhere[record.slot.index]]
            if self._expects_late and again:
                self._has_seen_late = True
                return self._send_again(again, [i for i in indices if holders[i] or late_ranks[i]])
            present = [index for index in indices if holders[index]]
        self._show(present)

    @torch.no_grad()
    def _send(self, bucket: Bucket, round_number: int = 0) -> None:
        records = [self._records[slot.index] for slot in bucket.slots]
        grads = [record.take() if self.reduces(record.slot) else None for record in records]
        self._sums.send(bucket, records, grads)
        for record, grad in zip(records, grads, strict=True):
            if grad is not None:
                record.note_sent(round_number)

    def _send_again(self, late: Sequence[GradientRecord], present: Collection[int]) -> None:
        """Collective. Sends their buckets outside a round. Those `present` are on some rank."""
        buckets = {record.bucket for record in late}
        for bucket in filter(buckets.__contains__, reversed(self._partition.forward_order)):
            self._send(bucket)
        self._sums.exchange.join()
        if self._averages is not None:
            self._measure(late=())
            self._show(present)

    def _measure(self, late: Collection[int]) -> Tensor:
        assert self._averages is not None
        sums = {r.slot.index: r.sums for r in self._records if r.sums is not None}
        return self._averages.measure(sums, self._held(), late)

    def _show(self, present: Collection[int]) -> None:
        assert self._averages is not None
        for record in map(self._records.__getitem__, present):
            if self.reduces(record.slot) and record.state is State.EMPTY:
                record.show()
        self._averages.show_norms(self._held())

    def _tell_listener(self, index: int) -> None:
        slot = self._partition.slots[index]
        is_sound = slot.grad is not None and not fault_of(slot, slot.grad)
        if (
            self._listener
            and self.sync
            and is_sound
            and slot.part.length
            and not self.reduces(slot)
        ):
            self._listener(index, fragment_of(slot))

    # A step, and the other calls that all ranks make.

    def agree(self, report: Report, option_names: Sequence[str]) -> Report:
        """Adds the gradients to this rank's report, and returns what all ranks together have to do.

        It raises on all of them or on none.
        """
        self._follow_ddp(is_in_step=True)
        if any(self.terms[slot.index] != self._terms_of(slot) for slot in self._fsdp_experts):
            self._sort()  # The script has set FSDP2's divisor since.
        for slot in self._dtensors:  # A backward pass has a hook for this.
            grad = slot.grad
            if grad is not None and (alike := conformed(_placements(slot), grad)) is not grad:
                slot.grad = alike
        if self._partition.everyone.world == 1:
            if self._reduced:
                self._end_round()
                self._fill(report)
            else:
                report.has_grad = self._unreduced.find(report.faults)
            return agreement.accept(report, True, option_names, self._partition, self.reduces)
        self._catch_up_as_expected()
        tally = self._vote(agreement.STEP, lambda: self._fill(report).digest())
        self._rounds.begun_by_backward = tally.rounds
        is_unanimous = tally.is_unanimous
        agreed = agreement.accept(report, is_unanimous, option_names, self._partition, self.reduces)
        self._rounds.gates.end_step(agreed.has_collectives)
        return agreed

    def collect(self, report: Report, owned: Sequence[Slot]) -> Collected:
        """Collective. `report` is the agreed one."""
        if not self._reduced:
            return Collected(self._unreduced.collect(owned))
        unsent = map(self._records.__getitem__, report.unsent)
        if late := [r for r in unsent if self.reduces(r.slot) and r.bucket is not None]:
            self._send_again(late, report.has_grad)
            is_surprise = any(not record.slot.split.is_sent_in_step for record in late)
            self._has_seen_late |= is_surprise and self._rounds.since_step > 0
        self._rounds.learn_order()
        if self._away is not None:
            self._away.join()
        local = iter(self._unreduced.collect([slot for slot in owned if not self.reduces(slot)]))
        grads: Any = [
            self._records[s.index].sums if self.reduces(s) else next(local) for s in owned
        ]
        if self._averages is None:
            return Collected(grads)
        held, topology = self._held(), self._partition.topology
        for average in held:
            average.settle_zero()
        # A graph must read the factors even if the script has not scaled a gradient so far.
        has_factors = any(a.is_scaled for a in held) or is_capturing(self._partition.device)
        is_measured = topology.replicas is topology.everyone and topology.is_plain and bool(held)
        is_measured &= {average.slot.index for average in held}.issuperset(report.has_grad)
        factors = self._averages.factors.clone() if has_factors else None
        return Collected(grads, factors, self._averages.squares if is_measured else None)

    def end_step(self) -> None:
        """The collected gradients were used. As in torch, they stay until the script drops them."""
        if not self._sends:
            return
        if not self._has_warned and any(r.average and r.was_used for r in self._reduced):
            self._has_warned = True
            warnings.warn(
                "this step's gradients include those of the step before, as they would in torch: "
                "call zero_grad() after step() unless that is meant",
                RuntimeWarning,
                stacklevel=2,
            )
        for record in self._reduced:
            record.end_step()
        if self._rounds.since_step:
            self._expects_late = self._has_seen_late
        self._rounds.note_step()
        self._uses = Uses()
        if self._ddp is not None:
            self._ddp.note_step()
        self._add_hooks()  # The script may have unfrozen parameters that had a bucket before.

    def meet(self, call: str) -> None:
        """Begins a collective call other than a step. A rank that is in backward instead is drawn
        on to its step, where both learn of it."""
        if self._partition.everyone.world > 1:
            self._catch_up_as_expected()
            self._vote(call, int)
            self._rounds.note_meeting()

    def _fill(self, report: Report) -> Report:
        self._look()
        report.faults, report.has_collectives = {}, self._rounds.gates.has_seen_collectives
        has_grad = self._unreduced.find(report.faults)
        report.has_grad = sorted(has_grad + [r.slot.index for r in self._reduced if r.has_gradient])
        report.unsent = [record.slot.index for record in self._reduced if record.is_unsent]
        report.faults |= {r.slot.index: fault for r in self._reduced if (fault := r.fault)}
        dense, experts = edits = list[object]([frozenset(self._uses.scalings)]), list[object]()
        for record in self._reduced:
            if average := record.average:
                slot = record.slot
                edits[slot.split.is_expert].append((slot.index, record.since, average.edits))
        report.edits = hash(tuple(dense)), hash(tuple(experts))
        return report

    def _agree_on_use(self, digest: int) -> bool:
        return self._vote(agreement.USE_OF_GRAD, lambda: digest).is_unanimous

    def _vote(self, call: str, digest: Callable[[], int]) -> Tally:
        while True:
            vote = Vote(self._partition.everyone, call, digest(), self._rounds.begun_by_backward)
            if not (tally := vote.tally()).starts_round:
                return tally
            self._catch_up()

    def _catch_up_as_expected(self) -> None:
        self._end_round()
        while self._rounds.is_next_expected:
            self._catch_up()

    def _catch_up(self) -> None:
        """With a rank that has made a backward pass which we have not, or that reached nothing."""
        self._begin_round(is_in_backward=False)
        self._end_round()

    # Bookkeeping.

    def _look(self) -> None:
        for record in self._reduced:
            record.look()

    def _held(self) -> list[ReducedGradient]:
        """The averages that belong to the coming step."""
        return [average for record in self._reduced if (average := record.average)]

    def _has_left(self, record: GradientRecord) -> bool:
        """Whether the open round has taken a gradient of it already."""
        return self._rounds.current is not None and record.sent_in == self._rounds.current.number

    def _sort(self) -> None:
        """Divides the parameters into those that we reduce and the others."""
        slots = self._partition.slots
        self._reduced = [record for record in self._records if self.reduces(record.slot)]
        self._unreduced = UnreducedGradients([slot for slot in slots if not self.reduces(slot)])
        self.terms = list(map(self._terms_of, slots))

    def _terms_of(self, slot: Slot) -> float:
        if not self._sends:
            return 1
        if slot.split.is_expert and slot.split.fsdp is not None:
            return self._partition.topology.replicas.world / slot.split.fsdp.divisor
        return slot.batches_in_sum if self.reduces(slot) else slot.split.batches

    def _follow_ddp(self, is_in_step: bool = False) -> None:
        if self._ddp is not None and self._ddp.follow(self._partition.slots, is_in_step):
            _forget_sums([self._records[index] for index in self._ddp.taken])
            self._sort()

    def _add_hooks(self) -> None:
        has_buckets = bool(self._partition.forward_order)
        for record in self._records:
            if record.has_hooks or not (slot := record.slot).param.requires_grad:
                continue
            if record.bucket is not None and slot.grad_attribute == "grad":
                self._hooks.before_gradient(slot, self._before_gradient)
            elif not (has_buckets and slot.split.is_fsdp):
                continue
            self._hooks.after_gradient(slot, self._after_gradient)
            record.has_hooks = True

    def _drop_sums(self) -> None:
        self._sums.free(self._records)
        if self._averages is not None:
            self._averages.peers.withdraw(range(len(self._records)))


def _forget_sums(records: Sequence[GradientRecord]) -> None:
    """Without its optimizer, a later backward pass could not add to an averaged gradient."""
    for record in records:
        record.forget_sums()


def _placements(slot: Slot) -> tuple[Any, ...]:
    param: Any = slot.param
    return param.placements
