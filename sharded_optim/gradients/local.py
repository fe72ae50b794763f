"""Where a step's gradients come from when there is nothing for us to reduce."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from sharded_optim._torch_internals import LayoutGuard, local_of, locals_of
from sharded_optim.gradients.agreement import Fault, Report, Verdict, Vote, fault_of, merge_reports
from sharded_optim.layout.order import is_dense
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot

Listener = Callable[[int, Tensor], None]

EDIT_REMEDY = (
    "To clip, pass max_grad_norm to the optimizer instead of calling clip_grad_norm_. To edit "
    "gradients, or if the model is wrapped in DDP, let DDP average them and pass "
    "Sharding(reduce_grads=False)"
)
_FAULTS = {
    Fault.EDITED: "the gradient of {} was changed after backward, while it was still one rank's "
    f"own and not the average. {EDIT_REMEDY}",
    Fault.SPARSE: "{} has a sparse gradient, which is not supported: use sparse=False",
    Fault.MISSHAPEN: "the gradient of {} is not a float tensor with its weight's shape and device",
}


class _Pattern(NamedTuple):
    """Gradients that were found sound. Others that pass its guard need no closer look."""

    is_present: list[bool]
    guard: LayoutGuard
    indices: list[int]
    in_place: dict[int, int]  # For each that a kernel can read as it lies, its place among them.


class LocalGradients:
    """Reads `.grad` as it is: in one process, or after DDP or FSDP2 has averaged it."""

    def __init__(self, partition: Partition, listener: Listener | None) -> None:
        """`listener` hears during backward of each offloaded fragment's averaged gradient."""
        self._partition, self._listener = partition, listener
        self.sync = True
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

    def agree(self, rates: Sequence[float], loaded_state: bool) -> Report:
        """What all ranks together have to do in this step. Raises on all of them or on none."""
        self._conform_gradients()
        report, everyone = self._own_report(rates, loaded_state), self._partition.everyone
        return self._accept(
            report, everyone.world == 1 or Vote(everyone, report).tally().is_unanimous
        )

    def doubt(self) -> Tensor | None:
        """A flag on the device which, if it is set, says that this step must not be taken."""
        return None

    def collect(self, report: Report, owned: Sequence[Slot]) -> list[Tensor]:
        """The gradient of each owned fragment, dense and in the order of the weight's memory."""
        found, self._found = self._found, []
        in_place = self._pattern.in_place if self._pattern else {}
        if len(in_place) == len(owned) == len(found):
            return found
        return [
            found[in_place[s.index]] if s.index in in_place else _own_gradient(s) for s in owned
        ]

    def admit(self, new: Sequence[Slot]) -> None:
        unreduced = [slot for slot in new if not self.reduces(slot)]
        self._unreduced += unreduced
        self._has_dtensors |= any(slot.mesh is not None for slot in new)
        self._params += [slot.param for slot in unreduced]
        self._attributes += [slot.grad_attribute for slot in unreduced]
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

    def end_step(self, updated: Collection[int]) -> None:
        """The collected gradients were used."""

    def discard(self, set_to_none: bool) -> None:
        """The script called zero_grad()."""
        self._found = []

    def free_buffers(self) -> None:
        """Those that hold nothing. They come back when they are needed."""

    def close(self) -> None:
        """Remove hooks and free buffers."""
        _remove_hooks(self._hooks)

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

    def _own_report(self, rates: Sequence[float], loaded_state: bool) -> Report:
        report = Report(rates, loaded_state=loaded_state)
        report.has_grad = self._find_gradients(report.faults)
        return report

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

    def _accept(self, own: Report, is_unanimous: bool) -> Report:
        slots, verdict = self._partition.slots, Verdict(own, own.rates)
        if not is_unanimous:
            verdict = merge_reports(own, self._partition, list(map(self.reduces, slots)))
        report = verdict.merged
        for index, fault in sorted(report.faults.items()):
            raise RuntimeError(_FAULTS[fault].format(slots[index].label))
        for group, (high, low) in enumerate(zip(report.rates, verdict.lowest_rates, strict=True)):
            if not math.isclose(high, low, rel_tol=1e-6):
                raise RuntimeError(
                    f"group {group} has lr={low:g} on one rank and lr={high:g} on another: "
                    "step the scheduler on every rank, with the same inputs"
                )
        if not verdict.same_rounds_dropped:
            raise RuntimeError(
                "only some ranks dropped a batch with zero_grad(). At stage 2 its gradients are "
                "already mixed with the others': drop it on every rank"
            )
        for index in verdict.lopsided:
            raise RuntimeError(
                f"{slots[index].label} has a gradient on some ranks only, so its copies would "
                "drift apart. If nobody has averaged the gradients, use reduce_grads=True"
            )
        return report


def call_if_alive(method: weakref.WeakMethod[Any], index: int, _: Tensor) -> None:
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
