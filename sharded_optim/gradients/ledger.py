"""Tracks how each `.grad` on this rank relates to the sums that the owners hold."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim._torch_internals import local_of, version_of
from sharded_optim.devices import download, is_capturing
from sharded_optim.formats.floats import checksum
from sharded_optim.gradients.agreement import Fault, Report, fault_of
from sharded_optim.sharding.slot import Slot
from sharded_optim.streams.queues import Event, Link


class _Comparison(NamedTuple):
    """Whether each of these parameters' gradients had changed, on its way to the host."""

    indices: list[int]
    flags: Tensor
    arrived: Event
    device: torch.device


class Ledger:
    """At stages 0 and 1 `.grad` keeps this rank's total, and sending it replaces the owner's
    sum. At stage 2 (`consumes`), sending frees `.grad` and adds to the owner's sum."""

    def __init__(self, consumes: bool, link: Link | None) -> None:
        """With a `link`, the host does not wait for the device to compare checksums."""
        self.consumes, self._link = consumes, link
        self._changes: tuple[list[int], Tensor] | None = None
        self._unread: _Comparison | None = None
        self.consumed: set[int] = set()
        self._seen: dict[int, tuple[Tensor | None, int]] = {}
        self._unsent: set[int] = set()
        self._edited: set[int] = set()
        self._last_updated: Collection[int] = ()
        # clip_grad_norm_ and other foreach operations leave a DTensor's version as it was.
        self._checksums: dict[int, Tensor] = {}

    def note_backward(self, slot: Slot) -> None:
        grad = slot.grad
        if grad is None:
            return
        before, version = self._seen.get(slot.index, (None, 0))
        if before is not grad:
            self._edited.discard(slot.index)
        elif version_of(grad) > version + 1:  # Accumulating counts as one write.
            self._edited.add(slot.index)
        self._seen[slot.index] = grad, version_of(grad)
        self._unsent.add(slot.index)
        if slot.mesh is not None:
            self._checksums[slot.index] = checksum(local_of(grad))

    def take(self, slot: Slot) -> Tensor | None:
        """The flat gradient to send."""
        index, grad = slot.index, slot.grad
        self._compare(index, grad)
        self._unsent.discard(index)
        if grad is not None and fault_of(slot, grad):
            return None
        if grad is not None and self.consumes:
            slot.grad = None
            self.consumed.add(index)
            self._seen[index] = None, 0
        elif grad is not None:
            self._seen[index] = grad, version_of(grad)
        return None if grad is None else slot.flatten(local_of(grad).detach())

    def fill(self, report: Report, slots: Iterable[Slot]) -> None:
        """Add these parameters to the report."""
        has_grad, changes = {*report.has_grad, *self.consumed}, {}
        for slot in slots:
            grad = slot.grad
            self._compare(slot.index, grad)
            if grad is not None:
                has_grad.add(slot.index)
                if fault := fault_of(slot, grad):
                    report.faults[slot.index] = fault
                elif slot.index in self._checksums:
                    changes[slot.index] = checksum(local_of(grad)) != self._checksums[slot.index]
        self._changes = (
            (list(changes), torch.stack([*changes.values()]).any(dim=1)) if changes else None
        )
        if self._changes is not None and self._link is None:
            self._edited.update(compress(changes, self._changes[1].tolist()))
        report.faults.update(dict.fromkeys(self._edited, Fault.EDITED))
        report.has_grad, report.unsent = sorted(has_grad), set(self._unsent)

    def defer_comparison(self) -> Tensor | None:
        """Whether any checksum differed in `fill`, as a flag that stays on the device."""
        if self._changes is None or self._link is None:
            return None
        indices, flags = self._changes
        if not is_capturing(flags.device):
            self._unread = _Comparison(
                indices, download(flags), self._link.compute.record(), flags.device
            )
        return flags.any()

    def last_steps_edits(self) -> list[int]:
        """A whole forward and backward pass is queued behind that step, so the GPU stays busy."""
        unread, self._unread = self._unread, None
        if unread is None or is_capturing(unread.device):
            return []
        unread.arrived.synchronize()
        return list(compress(unread.indices, unread.flags.tolist()))

    def resend(self) -> None:
        self._unsent.update(self._seen)

    def discard(self, set_to_none: bool) -> None:
        self._unsent.update(self._seen)
        self._seen.clear()
        self._checksums.clear()
        self._edited.clear()
        if set_to_none:
            self.consumed, self._last_updated = set(), ()
        elif self.consumes:
            # torch would be left with zeros, which count as a gradient.
            self.consumed.update(self._last_updated)
            self._unsent.update(self.consumed)

    def end_step(self, updated: Collection[int]) -> None:
        self._seen.clear()
        self._checksums.clear()
        self._unsent.clear()
        self.consumed, self._last_updated = set(), updated

    def _compare(self, index: int, grad: Tensor | None) -> None:
        """Record whatever the script did to a gradient since we last looked."""
        if index not in self._seen:
            if grad is not None:
                self._unsent.add(index)
            return
        before, version = self._seen[index]
        if grad is None:
            if before is not None:
                del self._seen[index]
                self._edited.discard(index)
                self._unsent.add(index)
        elif grad is not before or version_of(grad) != version:
            self._edited.add(index)
