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
def start_watching() -> None:
    before_ddp_forward(lambda wrapper: note_pass(wrapper) if torch.is_grad_enabled() else None)


def note_pass(wrapper: Any) -> None:
    global _passes
    _passes = _last_pass[wrapper] = _passes + 1
    averaged_by(wrapper)


def passes() -> int:
    return _passes


def averaged_by(wrapper: Any) -> set[int]:
    """The ids of its parameters, as they were at its first use."""
    if wrapper not in _averaged:
        _averaged[wrapper] = set(map(id, parameters_of_ddp(wrapper)))
    return _averaged[wrapper]


def averaged_since(number: int, slots: Sequence[Slot]) -> set[int]:
    """Those among the slots that belong to a wrapper which has run after that pass."""
    found: set[int] = set()
    for wrapper in [wrapper for wrapper, last in _last_pass.items() if last > number]:
        params = averaged_by(wrapper)
        its = [slot for slot in slots if id(slot.param) in params and slot.split.replicas]
        ranks = set(dist.get_process_group_ranks(wrapper.process_group))
        for slot in its:
            assert slot.split.replicas is not None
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
