"""Stage 2's gradients between backward and step: what the owners hold, and what `.grad` shows."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharded_optim._torch.tensors import as_dtensor_like, foreach_copy_, local_of
from sharded_optim.devices import Uploaded, is_capturing
from sharded_optim.gradients.grad_view import AveragedGradient
from sharded_optim.gradients.peers import GradientPeers
from sharded_optim.gradients.reduced import ReducedGradient
from sharded_optim.kernels.lanes import Meter, Task
from sharded_optim.kernels.work import Backend, Operands, Variant
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.places import Places
from sharded_optim.sharding.slot import Slot


@dataclass
class _Held:
    """A parameter whose sums belong to the coming step. The references are weak, so that we can
    tell whether the script has kept a gradient that it dropped."""

    average: weakref.ref[ReducedGradient]
    left: weakref.ref[Tensor]  # What we last saw in `.grad`. Anything else there drops the sums.
    since: int  # The first round in the sums.
    hidden: ReducedGradient | None = None  # While this rank's own gradient is in `.grad`.
    was_used: bool = False  # By a step.


class HeldGradients:
    """Tracks which reduced sums belong to the coming step, and keeps `.grad` showing them."""

    def __init__(self, partition: Partition, backend: Backend, peers: GradientPeers) -> None:
        self._partition, self._backend, self._peers = partition, backend, peers
        self.held: dict[int, _Held] = {}
        self.round = 0  # Counted alike on all ranks.
        self._next_round = 1  # The first whose sums are not complete.
        # For each parameter. They are written in place, since a CUDA graph may hold their address.
        self.squares, self._factors = torch.ones(2, 0, dtype=torch.float64, device=partition.device)
        self._squares_of: Sequence[Tensor] = ()
        self._factor_of: Sequence[Tensor] = ()
        self._meter: tuple[list[int], Meter, Tensor, Uploaded, Places] | None = None
        self._has_warned = False
        weakref.finalize(self, _clear_gradients, partition.slots, self.held)

    def look(self, slot: Slot, sums: Mapping[int, Tensor]) -> None:
        """Take in what the script has done to its `.grad`."""
        grad, held = slot.grad, self.held.get(slot.index)
        if held is not None and grad is not None and grad is held.left():
            average = self._average_of(slot.index)
            if average.is_cleared:
                average.is_cleared, held.since, held.was_used = False, self._next_round, False
            return
        if held is not None and (kept := self.held.pop(slot.index).average()) is not None:
            del held
            if kept.squares is not None:  # Otherwise backward failed, and it holds nothing sound.
                kept.part_ways()
        shown = None if grad is None else local_of(grad)
        is_ours = isinstance(shown, AveragedGradient) and shown.source.slot is slot
        if is_ours and shown.is_like_its_parameter:  # type: ignore[union-attr]
            self._take_back(slot, shown.source, sums.get(slot.index))  # type: ignore[union-attr]

    def hide(self, slot: Slot) -> None:
        """So that autograd can put this rank's new gradient into `.grad`."""
        if (held := self.held.get(slot.index)) is not None and held.hidden is None:
            held.hidden, slot.grad = self._average_of(slot.index), None

    def note_own_gradient(self, slot: Slot) -> None:
        if (held := self.held.get(slot.index)) is not None and slot.grad is not None:
            held.left = weakref.ref(slot.grad)

    def clear(self, index: int) -> None:
        """The script has zeroed the gradient behind which the average is hidden."""
        if (held := self.held.get(index)) is not None:
            average = self._average_of(index)
            average.clear()
            average.is_cleared, held.since, held.was_used = False, self._next_round, False

    def prepare_to_add(
        self, slots: Sequence[Slot], sums: Mapping[int, Tensor]
    ) -> list[Callable[[], object]] | None:
        """Returns the work that makes a bucket's sums ready for more, or None if they can just be
        replaced."""
        averages = {s.index: self._average_of(s.index) for s in slots if s.index in self.held}
        adds = not all(average.is_zero for average in averages.values())
        work = [sums[s.index].zero_ for s in slots if s.index in sums and s.index not in averages]
        for average in averages.values():
            work += average.fold_factor()  # type: ignore[arg-type]
            average.squares = None
        return list(work) if adds else None

    def settle_zeros(self) -> None:
        """Zeroes the sums of the gradients that were cleared. All ranks must have met."""
        for average in map(self._average_of, self.held):
            if average.is_zero:
                average.sums.zero_()
                average.factor.fill_(1)
                average.is_zero = average.is_scaled = False

    def show(self, slot: Slot, sums: Mapping[int, Tensor]) -> None:
        """Put its average into `.grad`. This rank's own gradient, if any, has been sent."""
        held = self.held.get(slot.index)
        own = sums[slot.index] if slot.index in sums else _no_fragment(slot)
        if held is None:
            self._make_room_for_all()
            average = ReducedGradient(slot, own, self._peers, self._factor_of[slot.index])
        else:
            average = self._average_of(slot.index)
        grad = slot.grad = _as_gradient(average)
        since, was_used = (self.round, False) if held is None else (held.since, held.was_used)
        self.held[slot.index] = _Held(
            weakref.ref(average), weakref.ref(grad), since, None, was_used
        )

    def measure(self, sums: Mapping[int, Tensor], late: Collection[int]) -> Tensor:
        """Collective. Completes the sums of squares. Returns three rows of counts: of the replicas
        that hold each parameter's gradient, of those that have more of it to send, and of all
        ranks that have, whichever expert they hold."""
        count, device = len(self._partition.slots), self._partition.device
        if self._meter is None or self._meter[0] != [count, *sums]:
            slots = [self._partition.slots[index] for index in sorted(sums)]
            tasks = [
                Task(
                    Variant.for_measuring(sums[s.index].dtype),
                    Operands(s.index, 0, s.part.length),
                    at,
                )
                for at, s in enumerate(slots)
            ]
            flags = torch.zeros(3 * count, dtype=torch.float64, device=device)
            expert_rank = self._partition.topology.expert_rank
            boxes = [expert_rank if s.split.is_expert else (0, 1) for s in self._partition.slots]
            self._meter = (
                [count, *sums],
                Meter(self._backend, tasks, count, device),
                flags,
                Uploaded(flags),
                Places(3 * boxes + count * [(0, 1)], device),
            )
        _, meter, flags, uploaded, places = self._meter
        self._make_room_for_all()
        self.settle_zeros()
        self._reset_factors()
        self._peers.offer(sums)
        self._next_round = self.round + 1
        meter.run([sums[index] for index in sorted(sums)])
        uploaded.write(
            [index in members for members in (self.held, late, late) for index in range(count)]
        )
        message = torch.cat([meter.sums.totals[0], flags])
        message = places.complete(message, self._partition.topology.replicas.sum)
        self.squares.copy_(message[:count])
        return message[count:].view(3, count)

    def publish_squares(self) -> None:
        for index in self.held:
            self._average_of(index).squares = self._squares_of[index]

    def edits(self) -> tuple[int, int]:
        """Checksums for the dense parameters and for the experts."""
        dense, experts = kinds = list[object](), list[object]()
        for index, held in sorted(self.held.items()):
            average = self._average_of(index)
            kinds[average.slot.split.is_expert].append((index, held.since, average.edits))
        return hash(tuple(dense)), hash(tuple(experts))

    def factors(self) -> Tensor | None:
        """One for each parameter, unless the script has scaled none and no graph will replay."""
        is_any_scaled = any(self._average_of(index).is_scaled for index in self.held)
        if not (is_any_scaled or is_capturing(self._partition.device)):
            return None
        self._make_room_for_all()
        return self._factors.clone()

    def end_step(self) -> None:
        """As in torch, the gradients stay until the script drops them."""
        if not self._has_warned and any(held.was_used for held in self.held.values()):
            self._has_warned = True
            warnings.warn(
                "this step's gradients include those of the step before, as they would in torch: "
                "call zero_grad() after step() unless that is meant",
                RuntimeWarning,
                stacklevel=2,
            )
        for held in self.held.values():
            held.was_used = True
        slots = self._partition.slots
        self.forget(slots[i] for i in list(self.held) if slots[i].grad_attribute != "grad")

    def forget(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            if (held := self.held.get(slot.index)) is not None:
                if held.hidden is None and slot.grad is held.left():
                    slot.grad = None
                del held
                if (kept := self.held.pop(slot.index).average()) is not None:
                    kept.part_ways()

    def _average_of(self, index: int) -> ReducedGradient:
        average = self.held[index].average()
        assert average is not None, "look() comes first"
        return average

    def _take_back(self, slot: Slot, kept: ReducedGradient, own: Tensor | None) -> None:
        """The script has put a gradient that it had dropped back into `.grad`."""
        assert slot.grad is not None
        if own is None and slot.part.length:
            return
        self._peers.shelf.sums.pop(slot.index, None)  # Another rank may not have come so far.
        self._peers.changes += 1
        kept.sums = kept.sums if own is None else own.copy_(kept.sums)
        kept.squares = self._squares_of[slot.index].copy_(kept.require_squares())
        kept.factor = self._factor_of[slot.index].copy_(kept.factor)
        kept.parted_at, kept.is_taken_back = None, True
        self.held[slot.index] = _Held(weakref.ref(kept), weakref.ref(slot.grad), since=-1)

    def _make_room_for_all(self) -> None:
        """Parameters may have been added."""
        if (count := len(self._partition.slots)) == len(self.squares):
            return
        table = self.squares.new_ones(2, count)
        table[:, : len(self.squares)] = torch.stack([self.squares, self._factors])
        self.squares, self._factors = table
        self._squares_of, self._factor_of = self.squares.unbind(), self._factors.unbind()
        for index in self.held:
            if (average := self.held[index].average()) is not None:
                average.factor = self._factor_of[index]
                average.squares = None if average.squares is None else self._squares_of[index]

    def _reset_factors(self) -> None:
        """All but those of scaled gradients that this pass has not added to."""
        scaled = [self._factor_of[i] for i in self.held if self._average_of(i).is_scaled]
        kept = [factor.clone() for factor in scaled]
        self._factors.fill_(1)
        if scaled:
            foreach_copy_(scaled, kept)


def _no_fragment(slot: Slot) -> Tensor:
    dtype = torch.promote_types(slot.grad_dtype, torch.float32)
    return torch.zeros(0, dtype=dtype, device=slot.device)


def _as_gradient(average: ReducedGradient) -> Tensor:
    slot = average.slot
    like = torch.empty_permuted(slot.shape, slot.order, dtype=slot.grad_dtype, device="meta")
    grad = AveragedGradient(average, like)
    if slot.mesh is None:
        return grad

    param: Any = slot.param
    with torch.no_grad():
        return as_dtensor_like(grad, param)


def _clear_gradients(slots: Sequence[Slot], held: Mapping[int, _Held]) -> None:
    """Without its optimizer, a later backward pass could not add to an averaged gradient."""
    for index, its in held.items():
        if its.hidden is None and slots[index].grad is its.left():
            slots[index].grad = None
