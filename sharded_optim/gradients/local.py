"""Where a step's gradients come from when there is nothing for us to reduce."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from sharded_optim._torch.tensors import LayoutGuard, local_of, locals_of
from sharded_optim.gradients.agreement import (
    STEP,
    Fault,
    MergedReports,
    Report,
    Vote,
    fault_of,
    merge_reports,
)
from sharded_optim.layout.order import is_dense
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot

Listener = Callable[[int, Tensor], None]

EDIT_REMEDY = (
    "With Sharding(stage=2), .grad is the average after any backward pass outside no_sync(), and "
    "may be edited. Or clip by passing max_grad_norm to the optimizer"
)
_FAULTS = {
    Fault.EDITED: "the gradient of {} was changed after backward, while it was still one rank's "
    f"own and not the average. {EDIT_REMEDY}",
    Fault.MISREAD: "{} was changed between two backward passes, after the script had read a "
    "gradient that was one rank's own and not the average. Use Sharding(stage=2) or, if that is "
    "meant, run the first pass under no_sync()",
    Fault.SPARSE: "{} has a sparse gradient, which is not supported: use sparse=False",
    Fault.MISSHAPEN: "the gradient of {} is not a float tensor with its weight's shape and device",
    Fault.FOREIGN: "the gradient of {} is a view of an averaged gradient, or another parameter's: "
    "assign a clone",
}


class _Pattern(NamedTuple):
    """Gradients that were found sound. Others that pass its guard need no closer look."""

    is_present: list[bool]
    guard: LayoutGuard
    indices: list[int]
    in_place: dict[int, int]  # For each that a kernel can read as it lies, its place among them.


class Collected(NamedTuple):
    """A step's gradients, and what else is known of them."""

    grads: list[Tensor]  # Of each owned fragment, dense and in the order of the weight's memory.
    factors: Tensor | None = None  # For each parameter, by which the script has scaled it.
    squares: Tensor | None = None  # For each parameter, of the whole tensor as it is given.


class LocalGradients:
    """Reads `.grad` as it is: in one process, or after DDP or FSDP2 has averaged it."""

    def __init__(self, partition: Partition, listener: Listener | None) -> None:
        """`listener` hears during backward of each offloaded fragment's averaged gradient."""
        self._partition, self._listener = partition, listener
        self.sync = True
        self.terms: list[float] = []  # Each parameter's gradient is so many times the average.
        self._dtensors: list[Slot] = []  # Without FSDP2's.
        self._has_dtensors = False
        # The parameters that we do not reduce, and where each keeps its gradient.
        self._unreduced: list[Slot] = []
        self._params: list[Tensor] = []
        self._attributes: list[str] = []
        self._pattern: _Pattern | None = None
        self._found: list[Tensor] = []  # Between `agree` and `collect`.
        self._hooks: dict[Hashable, RemovableHandle] = {}
        weakref.finalize(self, _remove_hooks, self._hooks)

    def reduces(self, slot: Slot) -> bool:
        return False

    def shows_averages(self) -> bool:
        """Whether `.grad` is what the step will use, so that a script may edit it."""
        return True

    def agree(self, report: Report, option_names: Sequence[str]) -> Report:
        """Adds the gradients to this rank's report, and returns what all ranks together have to do.

        It raises on all of them or on none.
        """
        self._conform_gradients()
        report.has_grad, everyone = self._find_gradients(report.faults), self._partition.everyone
        is_unanimous = (
            everyone.world == 1 or Vote(everyone, STEP, report.digest()).tally().is_unanimous
        )
        return self._accept(report, is_unanimous, option_names)

    def meet(self, call: str) -> None:
        """Begins a collective call other than a step."""
        if self._partition.everyone.world > 1:
            Vote(self._partition.everyone, call).tally()

    def collect(self, report: Report, owned: Sequence[Slot]) -> Collected:
        found, self._found = self._found, []
        in_place = self._pattern.in_place if self._pattern else {}
        if len(in_place) == len(owned) == len(found):
            return Collected(found)
        return Collected(
            [found[in_place[s.index]] if s.index in in_place else _own_gradient(s) for s in owned]
        )

    def admit(self, new: Sequence[Slot]) -> None:
        self._list(new)
        self._has_dtensors |= any(slot.mesh is not None for slot in new)
        self._dtensors += [s for s in new if s.mesh is not None and not s.split.is_fsdp]

    def follow_partition(self, placed: Sequence[Slot]) -> None:
        """These parameters have been given their parts."""
        self._pattern = None
        for slot in placed:
            if not slot.param.requires_grad:
                continue
            if slot.mesh is not None and not slot.split.is_fsdp and slot not in self._hooks:
                self._hooks[slot] = slot.param.register_hook(partial(_conform, _placements(slot)))
            # With replicas that we do not reduce over, DDP has yet to average what a hook sees.
            is_final = slot.replica_count == 1 and slot.grad_attribute == "grad"
            is_wanted = self._listener is not None and slot.treatment.is_offloaded
            if is_final and is_wanted and ("early", slot) not in self._hooks:
                hook = partial(call_if_alive, weakref.WeakMethod(self._announce), slot.index)
                self._hooks["early", slot] = slot.param.register_post_accumulate_grad_hook(hook)

    def holds_gradients(self) -> bool:
        """Whether any gradient exists only in our buffers."""
        return False

    def end_step(self) -> None:
        """The collected gradients were used."""

    def discard(self, set_to_none: bool) -> None:
        """Drops the gradients, as torch's `zero_grad` does."""
        self._found = []
        for slot in self._partition.slots:
            if set_to_none:
                slot.grad = None
            elif (grad := slot.grad) is not None:
                (grad.requires_grad_(False) if grad.grad_fn is None else grad.detach_()).zero_()

    def free_buffers(self) -> None:
        """Frees the buffers that hold nothing. They come back when they are needed."""

    def close(self) -> None:
        """Remove hooks and free buffers."""
        _remove_hooks(self._hooks)

    def _list(self, slots: Sequence[Slot]) -> None:
        unreduced = [slot for slot in slots if not self.reduces(slot)]
        self._unreduced += unreduced
        self._params += [slot.param for slot in unreduced]
        self._attributes += [slot.grad_attribute for slot in unreduced]
        self.terms = self.terms + list(map(self._terms_of, slots))

    def _terms_of(self, slot: Slot) -> float:
        return 1

    def _list_anew(self) -> None:
        self._unreduced, self._params, self._attributes, self.terms = [], [], [], []
        self._pattern = None
        self._list(self._partition.slots)

    def _announce(self, index: int) -> None:
        slot = self._partition.slots[index]
        is_sound = slot.grad is not None and not fault_of(slot, slot.grad)
        if self._listener and self.sync and is_sound and slot.part.length > 0:
            self._listener(index, _own_gradient(slot))

    def _conform_gradients(self) -> None:
        """Those that were not made by a backward pass, whose hook does this."""
        for slot in self._dtensors:
            grad = slot.grad
            if grad is not None and (conformed := _conform(_placements(slot), grad)) is not grad:
                slot.grad = conformed

    def _find_gradients(self, faults: dict[int, Fault]) -> list[int]:
        """The parameters that have one which we do not reduce. Adds to `faults`."""
        grads: list[Any] = list(map(getattr, self._params, self._attributes, repeat(None)))
        is_present = list(map(is_not, grads, repeat(None)))
        found = list(compress(grads, is_present))
        found = self._found = locals_of(found) if self._has_dtensors else found
        known = self._pattern
        if known and known.is_present == is_present and known.guard.accepts(found):
            return known.indices
        pairs = list(zip(compress(self._unreduced, is_present), found, strict=True))
        indices = [slot.index for slot, _ in pairs]
        faults |= {slot.index: fault for slot, grad in pairs if (fault := fault_of(slot, grad))}
        self._pattern = None
        if not faults:
            in_place = {s.index: at for at, (s, grad) in enumerate(pairs) if _lies_right(s, grad)}
            self._pattern = _Pattern(is_present, LayoutGuard(found), indices, in_place)
        return indices

    def _accept(self, own: Report, is_unanimous: bool, option_names: Sequence[str]) -> Report:
        slots, verdict = self._partition.slots, MergedReports(own, own.options)
        if not is_unanimous:
            verdict = merge_reports(own, self._partition, list(map(self.reduces, slots)))
        report = verdict.merged
        for index, fault in sorted(report.faults.items()):
            raise RuntimeError(_FAULTS[fault].format(slots[index].label))
        extremes = () if is_unanimous else zip(report.options, verdict.lowest_options, strict=True)
        for at, (high, low) in enumerate(extremes):
            if not math.isclose(high, low, rel_tol=1e-6):
                group, name = at // len(option_names), option_names[at % len(option_names)]
                remedy = "step the scheduler" if name == "lr" else "change its options"
                raise RuntimeError(
                    f"group {group} has {name}={low:g} on one rank and {name}={high:g} on another: "
                    f"{remedy} on every rank, with the same inputs"
                )
        if not verdict.same_edits:
            raise RuntimeError(
                "only some ranks dropped a batch or edited a gradient, or they did so differently, "
                "while each works on a part of the average: do the same on every rank. If ranks "
                "hold different experts, clip by passing max_grad_norm to the optimizer"
            )
        for index in verdict.lopsided:
            raise RuntimeError(
                f"{slots[index].label} has a gradient on some ranks only, so its copies would "
                "drift apart. If nobody has averaged the gradients, use reduce_grads=True"
            )
        return report


def call_if_alive(method: weakref.WeakMethod[Any], index: int, *_: object) -> None:
    """A hook must not keep a discarded optimizer alive."""
    if (bound := method()) is not None:
        bound(index)


def _lies_right(slot: Slot, grad: Tensor) -> bool:
    return (
        slot.part.length == slot.numel > 0 and not slot.part.is_cut and is_dense(grad, slot.order)
    )


def _own_gradient(slot: Slot) -> Tensor:
    if (grad := slot.grad) is None:
        return torch.zeros(slot.part.length, dtype=slot.grad_dtype, device=slot.device)
    grad = local_of(grad)
    return grad if _lies_right(slot, grad) else slot.own_part(grad)


def _placements(slot: Slot) -> tuple[Any, ...]:
    param: Any = slot.param
    return param.placements


def _conform(placements: tuple[Any, ...], grad: Any) -> Tensor:
    """Under sequence parallelism a replicated weight gets a gradient that is a partial sum."""
    is_alike = getattr(grad, "placements", placements) == placements
    return grad if is_alike else grad.redistribute(placements=placements)


def _remove_hooks(hooks: dict[Hashable, RemovableHandle]) -> None:
    while hooks:
        hooks.popitem()[1].remove()
