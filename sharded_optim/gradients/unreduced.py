"""Reads `.grad` as it is: in one process, or after DDP or FSDP2 has averaged it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim._torch.tensors import LayoutGuard, local_of, locals_of
from sharded_optim.gradients.agreement import Fault, fault_of
from sharded_optim.layout.order import is_dense
from sharded_optim.sharding.slot import Slot


class _Pattern(NamedTuple):
    """Gradients that were found sound. Others that pass its guard need no closer look."""

    is_present: list[bool]
    guard: LayoutGuard
    indices: list[int]
    in_place: dict[int, int]  # For each that a kernel can read as it lies, its place among them.


class UnreducedGradients:
    """The gradients of some parameters. A steady step checks them with no Python frame for each."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self._params = [slot.param for slot in slots]
        self._attributes = [slot.grad_attribute for slot in slots]
        self._has_dtensors = any(slot.mesh is not None for slot in slots)
        self._pattern: _Pattern | None = None
        self._found: list[Tensor] = []  # Between `find` and `collect`.

    def find(self, faults: dict[int, Fault]) -> list[int]:
        """Returns the parameters that have a gradient. Adds to `faults`."""
        grads: list[Any] = list(map(getattr, self._params, self._attributes, repeat(None)))
        grads = self._found = locals_of(grads) if self._has_dtensors else grads
        known = self._pattern
        if known and known.guard.accepts(grads):  # Every parameter has one, as before.
            return known.indices
        is_present = list(map(is_not, grads, repeat(None)))
        found = self._found = list(compress(grads, is_present))
        if known and known.is_present == is_present and known.guard.accepts(found):
            return known.indices
        pairs = list(zip(compress(self.slots, is_present), found, strict=True))
        indices = [slot.index for slot, _ in pairs]
        faults |= {slot.index: fault for slot, grad in pairs if (fault := fault_of(slot, grad))}
        self._pattern = None
        if not faults:
            in_place = {s.index: at for at, (s, grad) in enumerate(pairs) if _lies_right(s, grad)}
            self._pattern = _Pattern(is_present, LayoutGuard(found), indices, in_place)
        return indices

    def collect(self, owned: Sequence[Slot]) -> list[Tensor]:
        """Returns our fragment of each of these gradients, and lets go of those that were found."""
        found, self._found = self._found, []
        in_place = self._pattern.in_place if self._pattern else {}
        if len(in_place) == len(owned) == len(found):
            return found
        return [found[in_place[s.index]] if s.index in in_place else fragment_of(s) for s in owned]

    def forget_layouts(self) -> None:
        """Parameters have been given other parts."""
        self._pattern = None


def fragment_of(slot: Slot) -> Tensor:
    if (grad := slot.grad) is None:
        return torch.zeros(slot.part.length, dtype=slot.grad_dtype, device=slot.device)
    grad = local_of(grad)
    return grad if _lies_right(slot, grad) else slot.own_part(grad)


def conformed(placements: tuple[Any, ...], grad: Any) -> Tensor:
    """Under sequence parallelism a replicated weight gets a gradient that is a partial sum."""
    is_alike = getattr(grad, "placements", placements) == placements
    return grad if is_alike else grad.redistribute(placements=placements)


def _lies_right(slot: Slot, grad: Tensor) -> bool:
    return (
        slot.part.length == slot.numel > 0 and not slot.part.is_cut and is_dense(grad, slot.order)
    )
