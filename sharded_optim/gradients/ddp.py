"""Finds the DDP wrappers that are in use, whose parameters' gradients come to us averaged."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from sharded_optim._torch.ddp import before_ddp_forward, parameters_of_ddp
from sharded_optim.sharding.slot import Slot

# For each wrapper: the number of its last forward pass that could lead to a backward pass.
_last_pass: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_averaged: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
_passes = 0


@cache
def _start_watching() -> None:
    before_ddp_forward(lambda wrapper: note_pass(wrapper) if torch.is_grad_enabled() else None)


def note_pass(wrapper: Any) -> None:
    global _passes
    _passes = _last_pass[wrapper] = _passes + 1
    averaged_by(wrapper)


class DdpFollower:
    """Knows which of an optimizer's parameters DDP has `taken` to average in the coming step."""

    def __init__(self) -> None:
        _start_watching()
        self.taken: set[int] = set()
        self._passes_at_step = _passes - 1  # A pass may be under way.
        self._passes_seen: int | None = None

    def follow(self, slots: Sequence[Slot], is_in_step: bool) -> bool:
        """Takes in the wrappers that have run since the last step. Returns whether `taken` has
        changed. A step with no pass before it leaves that as it was."""
        is_idle = is_in_step and self._passes_seen is None and _passes == self._passes_at_step
        if is_idle or self._passes_seen == _passes:
            return False
        before, self.taken = self.taken, _averaged_since(self._passes_at_step, slots)
        self._passes_seen = _passes
        return self.taken != before

    def note_step(self) -> None:
        self._passes_at_step, self._passes_seen = _passes, None


def averaged_by(wrapper: Any) -> set[int]:
    """The ids of its parameters, as they were at its first use."""
    if wrapper not in _averaged:
        _averaged[wrapper] = set(map(id, parameters_of_ddp(wrapper)))
    return _averaged[wrapper]


def _averaged_since(number: int, slots: Sequence[Slot]) -> set[int]:
    """Those among the slots that belong to a wrapper which has run after that pass."""
    found: set[int] = set()
    for wrapper in [wrapper for wrapper, last in _last_pass.items() if last > number]:
        params = averaged_by(wrapper)
        its = [slot for slot in slots if id(slot.param) in params and slot.split.replicas]
        ranks = set(dist.get_process_group_ranks(wrapper.process_group))
        for slot in its:
            assert slot.split.replicas is not None
            if slot.shard:
                raise RuntimeError(
                    f"stage 3 has divided {slot.label}, and averages its gradient itself: train "
                    "the model without DDP"
                )
            if slot.split.is_expert and ranks != set(slot.split.replicas.ranks):
                raise RuntimeError(
                    f"DDP mixes {slot.label} with other ranks' experts: train without DDP, or "
                    "have it ignore the experts"
                )
            if not ranks.issuperset(slot.split.replicas.ranks):
                raise RuntimeError(
                    f"DDP averages {slot.label} over ranks {sorted(ranks)}, and the optimizer has "
                    "other replicas: pass DDP's process group as Sharding(group=...)"
                )
        found.update(slot.index for slot in its)
    return found
