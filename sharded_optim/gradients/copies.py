"""Checks, at a parameter's first step, that copies which nobody averages get the same gradient."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from sharded_optim.formats.noise import draw
from sharded_optim.sharding.holdings import copy_number
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot

# Allowed between two results for one gradient, of kernels that add 16-bit numbers with atomics.
_NOISE = 0.02
# A gradient of zeros shows nothing, so the next is looked at, up to so many.
_MOST_TRIES = 8
# A sketch's shape. Fragments begin on multiples of its width.
_SIGN_BITS, _WIDTH = 4, 16
_PIECE = 1 << 22


class CopyCheck:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._judged: set[int] = set()
        self._tries = Counter[int]()

    def run(self, indices: Sequence[int], owned: Sequence[Slot], grads: Sequence[Tensor]) -> None:
        """Collective. All ranks give the same `indices`. `grads` are the `owned` fragments'."""
        everyone = self._partition.everyone
        if everyone.world == 1 or self._judged.issuperset(indices):
            return
        unjudged = [self._partition.slots[i] for i in sorted(set(indices) - self._judged)]
        slots = list(filter(self._is_unaveraged, unjudged))
        self._judged.update(slot.index for slot in set(unjudged).difference(slots))
        if not slots:
            return
        by_slot = dict(zip(owned, grads, strict=True))
        own = [
            ((s.split.sibling, s.split.box), copy_number(s, everyone), _sketch(by_slot.get(s), s))
            for s in slots
        ]
        for slot, reports in zip(
            slots, zip(*everyone.gather_objects(own), strict=True), strict=True
        ):
            copies: dict[object, dict[int, Tensor]] = {}
            for box, copy, sketch in reports:
                of_box = copies.setdefault(box, {})
                of_box[copy] = of_box.get(copy, 0) + sketch
            self._judge(slot, copies)

    def _judge(self, slot: Slot, copies: Mapping[object, Mapping[int, Tensor]]) -> None:
        sketches = [torch.stack(list(of_box.values())) for of_box in copies.values()]
        if not all(each.isfinite().all() for each in sketches):
            return  # The step will be skipped.
        for each in sketches:
            if (each - each[0]).norm(dim=1).max() > _NOISE * each.norm(dim=1).max():
                raise RuntimeError(
                    f"{slot.label} counts as the same tensor on several ranks of the model, but "
                    "gets different gradients there. If it is split, declare that. If each rank "
                    "sees a part of its input, sum its gradient over them. If those ranks hold "
                    "different experts, pass Sharding(expert_group=...)"
                )
        self._tries[slot.index] += 1
        if any(each.any() for each in sketches) or self._tries[slot.index] == _MOST_TRIES:
            self._judged.add(slot.index)

    def _is_unaveraged(self, slot: Slot) -> bool:
        if slot.split.replicas is not None:
            averaged = slot.distinct_parts * slot.replica_count
        else:
            averaged = slot.mesh.size() * slot.split.sibling.of
        return averaged < self._partition.everyone.world


def _sketch(grad: Tensor | None, slot: Slot) -> Tensor:
    """Sums with random signs, which keep distances. Those of a tensor's fragments add up."""
    sketch = torch.zeros(_SIGN_BITS, _WIDTH, dtype=torch.float64, device=slot.device)
    flat = sketch[:0] if grad is None else grad.detach().as_strided((slot.part.length,), (1,))
    bits = torch.arange(_SIGN_BITS, device=slot.device)[:, None]
    for begin in range(0, len(flat), _PIECE):
        piece = flat[begin : begin + _PIECE].to(slot.device, torch.float64)
        rows = pad(piece, (0, -len(piece) % _WIDTH)).view(-1, _WIDTH)
        first = (slot.part.start + begin) // _WIDTH
        numbers = torch.arange(first, first + len(rows), device=slot.device)
        noise = draw(0, 0, numbers.new_zeros(()), numbers).first
        assert noise is not None
        sketch += ((noise >> bits & 1) * 2 - 1).double() @ rows
    return sketch.view(-1).cpu()
