"""Stage 2: sending a gradient frees it, and `.grad` then shows the average that the owners hold."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

import torch

from sharded_optim.gradients.agreement import USE_OF_GRAD, Report
from sharded_optim.gradients.held import HeldGradients
from sharded_optim.gradients.local import Collected, Listener
from sharded_optim.gradients.peers import GradientPeers
from sharded_optim.gradients.reducer import GradientReducer
from sharded_optim.gradients.rounds import Round
from sharded_optim.kernels.work import Backend
from sharded_optim.options import Sharding
from sharded_optim.sharding.partition import Bucket, Partition
from sharded_optim.sharding.slot import Slot


class ConsumingReducer(GradientReducer):
    def __init__(
        self, partition: Partition, sharding: Sharding, listener: Listener | None, backend: Backend
    ) -> None:
        super().__init__(partition, sharding, listener)
        self._peers = GradientPeers(partition, self._agree_on_use)
        self._averages = HeldGradients(partition, backend, self._peers)
        self._all_are_replicas = partition.topology.replicas is partition.everyone
        self._expects_late_gradients = True  # Until a step has shown that there are none.
        self._has_seen_late_gradients = False

    def shows_averages(self) -> bool:
        self._follow_ddp()
        ours = list(filter(self.reduces, self._partition.slots))
        self._look(ours)
        has_own = any(slot.grad is not None for slot in self._with_own_gradients(ours))
        return not has_own and not self._shows_sums()

    def holds_gradients(self) -> bool:
        self._look(self._partition.slots)
        return not all(held.was_used for held in self._averages.held.values())

    def _agree_on_use(self, digest: int) -> bool:
        return self._vote(USE_OF_GRAD, lambda: digest).is_unanimous

    def collect(self, report: Report, owned: Sequence[Slot]) -> Collected:
        grads, averages = super().collect(report, owned).grads, self._averages
        averages.settle_zeros()
        is_measured = self._all_are_replicas and self._partition.topology.is_plain
        is_measured &= averages.held.keys() >= set(report.has_grad) and bool(averages.held)
        return Collected(grads, averages.factors(), averages.squares if is_measured else None)

    def end_step(self) -> None:
        if self._rounds.since_step:
            self._expects_late_gradients = self._has_seen_late_gradients
        super().end_step()
        self._averages.end_step()

    def discard(self, set_to_none: bool) -> None:
        super().discard(set_to_none)
        held = self._averages.held
        for index in list(held):
            self._averages.look(self._partition.slots[index], self._sum_of)
            if index in held and held[index].hidden is not None:
                self._averages.clear(index)

    def free_buffers(self) -> None:
        self._look(self._partition.slots)
        if not self._averages.held:
            self._drop_sums()

    def _drop_sums(self) -> None:
        self._peers.shelf.sums = {}
        super()._drop_sums()
        self._peers.changes += 1

    def _is_synced(self) -> bool:
        """Under `create_graph=True` the script wants `.grad` with its graph, which only this rank's
        own gradient has."""
        return self.sync and not torch.is_grad_enabled()

    def _forget_sums(self, slots: Iterable[Slot]) -> None:
        self._averages.forget(slots)

    def _look(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            is_zeroed = self._ledger.look(slot)
            self._averages.look(slot, self._sum_of)
            if is_zeroed:
                self._averages.clear(slot.index)

    def _with_own_gradients(self, slots: Sequence[Slot]) -> Sequence[Slot]:
        held = self._averages.held
        return [s for s in slots if s.index not in held or held[s.index].hidden is not None]

    def _fill(self, report: Report, ours: Sequence[Slot]) -> None:
        report.has_grad = [*report.has_grad, *self._averages.held]
        report.edits = self._averages.edits()
        super()._fill(report, ours)

    def _make_room(self, slot: Slot) -> None:
        self._averages.hide(slot)
        super()._make_room(slot)

    def _note_gradient(self, slot: Slot, is_about_to_leave: bool) -> None:
        is_whole = slot.split.is_sent_in_step and slot.index not in self._averages.held
        self._ledger.after_backward(slot, not is_about_to_leave, self._is_synced(), is_whole)
        self._averages.note_own_gradient(slot)

    def _begin_round(self, is_in_backward: bool) -> Round:
        self._averages.round += 1
        return super()._begin_round(is_in_backward)

    def _hand_over(
        self, bucket: Bucket, taken: Sequence[Slot]
    ) -> list[Callable[[], object]] | None:
        preparations = self._averages.prepare_to_add(bucket.slots, self._sum_of)
        for slot in taken:
            self._averages.show(slot, self._sum_of)
        return preparations

    def _send_late(self, late: Sequence[Slot], report: Report) -> None:
        if self._send_again(late):
            self._settle(report.has_grad)
        if self._rounds.since_step and any(not slot.split.is_sent_in_step for slot in late):
            self._has_seen_late_gradients = True

    def _after_round(self, round_: Round) -> None:
        """Only a rank that lacks a gradient has to read the counts, and so wait for its device."""
        slots, held = self._partition.slots, self._averages.held
        members = [s for bucket in round_.waiting for s in bucket.slots if self.reduces(s)]
        if not members:
            return
        self._look(members)
        late = {
            slot.index
            for slot in self._with_own_gradients(members)
            if slot.index in self._ledger.unsent and slot.grad is not None
        }
        counts, present = self._averages.measure(self._sum_of, late), list[int]()
        lacks_any = any(slot.index not in held and slot.param.requires_grad for slot in members)
        if lacks_any or self._expects_late_gradients:
            holders, late_ranks, late_anywhere = counts.tolist()
            present = [s.index for s in members if holders[s.index] or late_ranks[s.index]]
            again = [slot for slot in slots if late_anywhere[slot.index]]
            if self._expects_late_gradients and self._send_again(again):
                self._has_seen_late_gradients = True
                return self._settle(present)
            present = [index for index in present if holders[index]]
        self._show(present)

    def _settle(self, present: Collection[int]) -> None:
        self._exchange.join()
        self._averages.measure(self._sum_of, ())
        self._show(present)

    def _show(self, present: Collection[int]) -> None:
        """These parameters have a gradient on some rank."""
        for slot in map(self._partition.slots.__getitem__, present):
            if self.reduces(slot) and slot.index not in self._averages.held and slot.grad is None:
                self._averages.show(slot, self._sum_of)
        self._averages.publish_squares()
