"""The record of one parameter's gradient on this rank: its states, and the ways between them."""

from __future__ import annotations

import weakref
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from sharded_optim._torch.subclasses import as_plain_tensors
from sharded_optim._torch.tensors import local_of, version_of
from sharded_optim.gradients.agreement import Fault, fault_of
from sharded_optim.gradients.averages import Averages
from sharded_optim.gradients.grad_view import AveragedGradient, gradient_showing
from sharded_optim.gradients.probe import Probe, Uses, stop_watching, watch
from sharded_optim.gradients.reduced import ReducedGradient
from sharded_optim.sharding.partition import Bucket
from sharded_optim.sharding.slot import Slot


class State(Enum):
    """What `.grad` holds, and how that relates to the sums that the owners have.

    event                     stages 0 and 1          stage 2
    backward adds to `.grad`  any -> OWN              AVERAGE -> OWN_OVER_AVERAGE, EMPTY -> OWN
    its bucket is sent        OWN -> SENT             OWN, OWN_OVER_AVERAGE -> AVERAGE
                              WITHDRAWN -> EMPTY      EMPTY -> AVERAGE, if another rank has one
    the script edits it       SENT -> OWN             no change
    it assigns a tensor       any -> OWN              any -> OWN, or AVERAGE for one that it kept
    it assigns None           OWN, SENT -> WITHDRAWN  any -> EMPTY
    a step ends               any -> EMPTY            AVERAGE stays, as in torch

    The script tells us nothing, so its events are found by `look`, which comes before all others.
    """

    EMPTY = auto()  # No gradient, and the sums do not count.
    OWN = auto()  # This rank's own, which is not in the sums.
    SENT = auto()  # This rank's own, which is.
    WITHDRAWN = auto()  # No gradient, though the sums may still include one.
    AVERAGE = auto()  # The average, which the sums hold.
    OWN_OVER_AVERAGE = auto()  # This rank's own, which is still to be added to the sums.


class _Made(NamedTuple):
    """This rank's own gradient, as a backward pass left it."""

    grad: Tensor
    probe: Probe
    weight_version: int | None  # None under no_sync(), where the script wants its own gradient.


class GradientRecord:
    """At stage 2, where there are `averages`, sending a gradient takes it away and adds it to the
    sums. Otherwise `.grad` keeps this rank's total, and sending it replaces them."""

    def __init__(self, slot: Slot, averages: Averages | None) -> None:
        self.slot, self.averages, self.state = slot, averages, State.EMPTY
        self.bucket: Bucket | None = None
        self.sums: Tensor | None = None  # Our fragment of the sum over ranks.
        self.has_hooks = False
        self.is_expecting = False  # Between `before_backward` and `after_backward`.
        self.sent_in = 0  # The last round that took a gradient from this rank.
        # Of this rank's own gradient:
        self._made: _Made | None = None
        self._is_edited = self._is_misread = False
        self._is_exposed = False  # Whether the script may hold an alias of it.
        self._read_at: int | None = None  # The weight's version, if the script has read it.
        # Of the average. The references are weak, to show whether the script keeps what it drops.
        self._average: weakref.ref[ReducedGradient] | None = None
        self._in_grad: weakref.ref[Tensor] | None = None  # Anything else there drops the average.
        self._hidden: ReducedGradient | None = None  # It keeps the average under OWN_OVER_AVERAGE.
        self.since = 0  # The first round in the average.
        self.was_used = False  # By a step.

    @property
    def has_gradient(self) -> bool:
        return self.state not in (State.EMPTY, State.WITHDRAWN)

    @property
    def shows_own(self) -> bool:
        return self.state in (State.OWN, State.SENT, State.OWN_OVER_AVERAGE)

    @property
    def is_unsent(self) -> bool:
        return self.state in (State.OWN, State.WITHDRAWN, State.OWN_OVER_AVERAGE)

    @property
    def average(self) -> ReducedGradient | None:
        return None if self._average is None else self._average()

    @property
    def fault(self) -> Fault:
        """Why a step must not use it."""
        if self._is_misread or self._is_edited:
            return Fault.MISREAD if self._is_misread else Fault.EDITED
        with as_plain_tensors():
            grad = self.slot.grad if self.shows_own else None
            return Fault.NONE if grad is None else fault_of(self.slot, grad)

    def look(self) -> None:
        """Takes in what the script has done to `.grad`."""
        grad, self.is_expecting = self.slot.grad, False
        is_zeroed = self._made is not None and self._look_at_own(self._made, grad)
        if self._in_grad is not None:
            if grad is not None and grad is self._in_grad():
                return self._look_at_average(is_zeroed)
            self._let_go_of_average()
        if grad is None:
            self._is_edited = False  # The gradient that an edit has spoilt is gone.
            is_in_sums = self.averages is None and self.state is not State.EMPTY
            self.state = State.WITHDRAWN if is_in_sums else State.EMPTY
        elif self._made is None and not self._take_back(grad):
            self.state = State.OWN

    def before_backward(self) -> None:
        """Autograd is about to add to `.grad`, which an average must make room for."""
        if self.state is State.AVERAGE:
            self._hidden, self.slot.grad, self.state = self.average, None, State.OWN_OVER_AVERAGE
        self._note_reading()
        self._is_misread |= self._read_at not in (None, version_of(self.slot.param))
        self._read_at, self.is_expecting = None, True
        self._is_exposed = (grad := self.slot.grad) is not None and not stop_watching(grad)

    def after_backward(self, uses: Uses, is_synced: bool, is_about_to_leave: bool) -> None:
        """A gradient that stays in `.grad` is watched from now on."""
        slot, grad, self.is_expecting = self.slot, self.slot.grad, False
        assert grad is not None and slot.split.replicas is not None
        # The script may scale a gradient of which no part has left this rank for good.
        is_whole = self.averages is None or (slot.split.is_sent_in_step and self._hidden is None)
        probe = Probe(grad, slot.split.replicas.ranks if is_whole else None, uses)
        # Scripts complete a gradient that is sent in step() by a collective, and rightly so.
        probe.is_needed = not slot.split.is_sent_in_step
        self._made = _Made(grad, probe, version_of(slot.param) if is_synced else None)
        if self._hidden is None:
            self.state = State.OWN
        else:
            self._in_grad = weakref.ref(grad)
        if (self.averages is None or not is_about_to_leave) and not fault_of(slot, grad):
            probe.touch(grad) if self._is_exposed else watch(grad, probe)

    def take(self) -> Tensor | None:
        """Returns the flat gradient to send, if this rank has one."""
        self.look()
        if self.state is State.WITHDRAWN:
            self.state = State.EMPTY
        with as_plain_tensors():
            grad = self.slot.grad if self.shows_own else None
            if grad is None or fault_of(self.slot, grad):
                return None
            if self.averages is not None:
                self._forget_own()
            elif self._made is not None:  # An edit of one that the script made would go unseen.
                self.state = State.SENT
            return self.slot.flatten(local_of(grad).detach())

    def note_sent(self, round_number: int) -> None:
        self.sent_in = round_number
        if self.averages is not None:
            self.show()

    def show(self) -> None:
        """Puts the average into `.grad`. This rank's own gradient, if any, has been taken."""
        assert self.averages is not None
        if (average := self.average) is None:
            average = self.averages.new(self.slot, self.sums)
            self.since, self.was_used = self.averages.round, False
        self.slot.grad = grad = gradient_showing(average)
        self._hold(average, grad)

    def discard(self, set_to_none: bool) -> None:
        """Follows `zero_grad`, which has just dropped or zeroed `.grad`."""
        self._forget_own()
        self._is_edited = self._is_misread = False
        if not set_to_none and self._hidden is not None:
            self._hidden.clear()
        self.look()

    def end_step(self) -> None:
        self._forget_own()
        self._read_at, self.was_used = None, True
        if self.slot.grad_attribute != "grad":  # The script puts a new tensor there for each step.
            self.forget_sums()
        if self._in_grad is None:
            self.state = State.EMPTY

    def forget_sums(self) -> None:
        """What the owners hold will no longer be used."""
        if self.state is State.SENT:
            self.state = State.OWN
        elif self._in_grad is not None:
            if self.state is State.AVERAGE and self.slot.grad is self._in_grad():
                self.slot.grad = None
            self._let_go_of_average()

    def _look_at_own(self, made: _Made, grad: Tensor | None) -> bool:
        """Returns whether the script has zeroed it."""
        probe = made.probe
        with as_plain_tensors():
            is_same = grad is made.grad and version_of(made.grad) == probe.version
            is_same = is_same and not probe.sees_edit(made.grad)
            if self.state is State.SENT and (probe.is_transformed or not is_same):
                self.state = State.OWN
            if is_same:
                probe.is_transformed = False
                return False
            is_dropped = grad is None or not (fault_of(self.slot, grad) or local_of(grad).any())
        self._is_edited = not is_dropped
        if is_dropped:
            self._forget_own()
        return is_dropped and grad is not None

    def _look_at_average(self, is_own_zeroed: bool) -> None:
        average = self.average
        assert average is not None and self.averages is not None
        if is_own_zeroed:
            average.clear()
        if average.is_cleared:
            average.is_cleared, self.since, self.was_used = False, self.averages.next_round, False

    def _take_back(self, grad: Tensor) -> bool:
        """Returns whether the script has put an average that it had dropped back into `.grad`."""
        shown = local_of(grad)
        if not (self.averages and isinstance(shown, AveragedGradient)) or shown.source.is_cast:
            return False
        has_room = self.sums is not None or not self.slot.part.length
        if not (shown.source.slot is self.slot and shown.is_like_its_parameter and has_room):
            return False
        self.averages.take_back(shown.source, self.sums)
        self._hold(shown.source, grad)
        self.since, self.was_used = -1, False
        return True

    def _hold(self, average: ReducedGradient, grad: Tensor) -> None:
        self._average, self._in_grad = weakref.ref(average), weakref.ref(grad)
        self._hidden, self.state = None, State.AVERAGE

    def _let_go_of_average(self) -> None:
        self.state = State.EMPTY if self.state is State.AVERAGE else State.OWN
        self._hidden = None
        kept, self._average, self._in_grad = self.average, None, None
        if kept is not None and kept.squares is not None:  # Without them, backward has failed.
            kept.part_ways()

    def _note_reading(self) -> None:
        made = self._made
        if made and made.probe.checksum is not None and made.weight_version is not None:
            self._read_at = made.weight_version

    def _forget_own(self) -> None:
        if self._made is not None:
            self._note_reading()
            self._made.probe.is_needed, self._made = False, None
