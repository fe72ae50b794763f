"""Checks, at a parameter's first step, that copies which nobody averages get the same gradient."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from sharded_optim.sharding.holdings import copy_number
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot

# Allowed between the squared norms of one gradient, computed twice by kernels that use atomics.
_NOISE = 1.01


class CopyCheck:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._judged: set[int] = set()

    def run(self, active: Sequence[Slot], owned: Sequence[Slot], grads: Sequence[Tensor]) -> None:
        """Collective. `grads` are those of the `owned` fragments."""
        everyone = self._partition.everyone
        if everyone.world == 1:
            return
        unjudged = [slot for slot in active if slot.index not in self._judged]
        slots = list(filter(self._is_unaveraged, unjudged))
        self._judged.update(slot.index for slot in set(unjudged).difference(slots))
        if not slots:
            return
        by_slot = dict(zip(owned, grads, strict=True))
        own = [(s.split.box, copy_number(s, everyone), _squares(by_slot.get(s))) for s in slots]
        by_rank = everyone.gather_objects(own)
        for slot, reports in zip(slots, zip(*by_rank, strict=True), strict=True):
            if not all(math.isfinite(squares) for *_, squares in reports):
                continue  # The step will be skipped.
            copies: dict[object, dict[int, float]] = defaultdict(lambda: defaultdict(float))
            for box, copy, squares in reports:
                copies[box][copy] += squares
            if any(max(c.values()) > min(c.values()) * _NOISE for c in copies.values()):
                raise RuntimeError(
                    f"{slot.label} counts as the same tensor on several ranks of the model, but "
                    "gets different gradients there. If it is split, declare that. If each rank "
                    "sees a part of its input, sum its gradient over them"
                )
            self._judged.add(slot.index)

    def _is_unaveraged(self, slot: Slot) -> bool:
        if slot.split.replicas is not None:
            averaged = slot.split.box.parts * slot.replica_count
        else:
            averaged = slot.mesh.size()
        return averaged < self._partition.everyone.world


def _squares(grad: Tensor | None) -> float:
    if grad is None:
        return 0.0
    wide = torch.promote_types(grad.dtype, torch.float32)
    return float(torch.linalg.vector_norm(grad, dtype=wide)) ** 2
