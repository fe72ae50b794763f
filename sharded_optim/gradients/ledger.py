"""Tracks this rank's own gradients: which are unsent, and which the script has edited."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from sharded_optim._torch.subclasses import as_plain_tensors
from sharded_optim._torch.tensors import local_of, version_of
from sharded_optim.gradients.agreement import Fault, Report, fault_of
from sharded_optim.gradients.watched import Probe, Uses, stop_watching, watch
from sharded_optim.sharding.slot import Slot


class _Seen(NamedTuple):
    grad: Tensor
    probe: Probe
    weight_version: int | None  # None under no_sync(), where the script wants its own gradient.


class Ledger:
    """At stages 0 and 1 `.grad` keeps this rank's total, and sending it replaces the owner's
    sum. At stage 2 (`consumes`), sending takes it away and adds to the owner's sum."""

    def __init__(self, consumes: bool) -> None:
        self.consumes = consumes
        self.unsent: set[int] = set()
        self._seen: dict[int, _Seen] = {}  # As a backward pass left them.
        self._edited: set[int] = set()
        self._exposed: set[int] = set()  # The script may hold an alias of these.
        self._read_at: dict[int, int] = {}  # The weight's version, if the script read its gradient.
        self._misled: set[int] = set()
        self._uses = Uses()

    def before_backward(self, slot: Slot) -> None:
        self._note_reading(slot.index)
        if self._read_at.pop(slot.index, version := version_of(slot.param)) != version:
            self._misled.add(slot.index)
        if (grad := slot.grad) is not None and not stop_watching(grad):
            self._exposed.add(slot.index)
        else:
            self._exposed.discard(slot.index)

    def after_backward(self, slot: Slot, stays: bool, is_synced: bool, is_whole: bool) -> None:
        """A gradient that `stays` in `.grad` is watched from now on. The script may scale one that
        `is_whole`, which means that no part of it has left this rank for good."""
        if (grad := slot.grad) is None:
            return
        weight_version = version_of(slot.param) if is_synced else None
        assert slot.split.replicas is not None
        probe = Probe(grad, slot.split.replicas.ranks if is_whole else None, self._uses)
        self._seen[slot.index] = _Seen(grad, probe, weight_version)
        self.unsent.add(slot.index)
        # Scripts complete a gradient that is sent in step() by a collective, and rightly so.
        probe.is_needed = not slot.split.is_sent_in_step
        if stays and not fault_of(slot, grad):
            probe.touch(grad) if slot.index in self._exposed else watch(grad, probe)

    def look(self, slot: Slot) -> bool:
        """Record what the script has done to its gradient. Returns whether it has zeroed it."""
        index, grad, seen = slot.index, slot.grad, self._seen.get(slot.index)
        if grad is None:  # The gradient that an edit has spoilt is gone.
            self._edited.discard(index)
        if seen is None:
            return False
        with as_plain_tensors():
            if (
                grad is seen.grad
                and version_of(grad) == seen.probe.version
                and not seen.probe.sees_edit(grad)
            ):
                if seen.probe.is_transformed:
                    self.unsent.add(index)
                    seen.probe.is_transformed = False
                return False
            is_dropped = grad is None or not (fault_of(slot, grad) or local_of(grad).any())
        self.unsent.add(index)
        if is_dropped:
            self._forget(index)
            self._edited.discard(index)
        else:
            self._edited.add(index)
        return is_dropped and grad is not None

    def take(self, slot: Slot) -> Tensor | None:
        """The flat gradient to send."""
        grad = slot.grad
        self.unsent.discard(slot.index)
        with as_plain_tensors():
            if grad is None or fault_of(slot, grad):
                return None
            if self.consumes:
                self._forget(slot.index)
            return slot.flatten(local_of(grad).detach())

    def fill(self, report: Report, slots: Iterable[Slot]) -> None:
        """Add these parameters to the report. Their `.grad` is this rank's own, or None."""
        has_grad = set(report.has_grad)
        with as_plain_tensors():
            for slot in slots:
                if (grad := slot.grad) is None:
                    continue
                has_grad.add(slot.index)
                if slot.index not in self._seen:
                    self.unsent.add(slot.index)
                if fault := fault_of(slot, grad):
                    report.faults[slot.index] = fault
        report.faults.update(dict.fromkeys(self._edited, Fault.EDITED))
        report.faults.update(dict.fromkeys(self._misled, Fault.MISREAD))
        if self._uses.scalings:
            report.edits = hash((report.edits[0], frozenset(self._uses.scalings))), report.edits[1]
        report.has_grad, report.unsent = sorted(has_grad), set(self.unsent)

    def resend(self) -> None:
        self.unsent.update(self._seen)

    def discard(self) -> None:
        self.resend()
        self._edited.clear()
        self._misled.clear()
        self._uses = Uses()
        self._forget(*self._seen)

    def end_step(self) -> None:
        self.unsent.clear()
        self._forget(*self._seen)
        self._read_at.clear()
        self._uses = Uses()

    def _note_reading(self, index: int) -> None:
        seen = self._seen.get(index)
        if seen and seen.probe.checksum is not None and seen.weight_version is not None:
            self._read_at[index] = seen.weight_version

    def _forget(self, *indices: int) -> None:
        for index in indices:
            self._note_reading(index)
            if (seen := self._seen.pop(index, None)) is not None:
                seen.probe.is_needed = False
