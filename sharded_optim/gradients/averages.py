"""What stage 2's averaged gradients share: the tables of their norms and of their factors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim._torch.tensors import foreach_copy_
from sharded_optim.devices import Uploaded, upload
from sharded_optim.gradients.away import AwaySums
from sharded_optim.gradients.peers import GradientPeers
from sharded_optim.gradients.reduced import ReducedGradient
from sharded_optim.kernels.lanes import Meter, Task
from sharded_optim.kernels.work import Backend, Operands, Variant
from sharded_optim.offload.residence import is_away
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.places import Places
from sharded_optim.sharding.slot import Slot


class _Measuring(NamedTuple):
    fragments: list[int]  # The parameters of which we have sums.
    meter: Meter
    flags: Tensor
    uploaded: Uploaded
    places: Places


class Averages:
    def __init__(
        self,
        partition: Partition,
        backend: Backend,
        vote: Callable[[int], bool],
        away: AwaySums | None,
    ) -> None:
        self._partition, self._backend, self._away = partition, backend, away
        self.peers = GradientPeers(partition, vote)
        self.round = 0  # The last that has begun, counted alike on all ranks.
        self.next_round = 1  # The first whose sums are not complete.
        # For each parameter. They are written in place, since a CUDA graph may hold their address.
        self.squares, self.factors = torch.ones(2, 0, dtype=torch.float64, device=partition.device)
        self.grow([])

    def grow(self, held: Sequence[ReducedGradient]) -> None:
        """Parameters have been added. `held` are the averages that belong to the coming step."""
        table = self.squares.new_ones(2, len(self._partition.slots))
        table[:, : len(self.squares)] = torch.stack([self.squares, self.factors])
        self.squares, self.factors = table
        self._squares_of, self._factor_of = self.squares.unbind(), self.factors.unbind()
        self._measuring: _Measuring | None = None
        for average in held:
            average.factor = self._factor_of[average.slot.index]
        self.show_norms(held)

    def new(self, slot: Slot, sums: Tensor | None) -> ReducedGradient:
        """`sums` is None if we own no part of the parameter."""
        if sums is None:
            dtype = torch.promote_types(slot.grad_dtype, torch.float32)
            sums = torch.zeros(0, dtype=dtype, device=slot.device)
        away = self._away if is_away(sums) else None
        return ReducedGradient(slot, sums, self.peers, self._factor_of[slot.index], away)

    def take_back(self, kept: ReducedGradient, sums: Tensor | None) -> None:
        """Moves an average that had parted ways into our memory again."""
        index = kept.slot.index
        self.peers.withdraw([index])  # Another rank may not have come so far.
        kept.before_edit()
        kept.sums = kept.sums if sums is None else sums.copy_(kept.sums)
        kept.squares = self._squares_of[index].copy_(kept.require_squares())
        kept.factor = self._factor_of[index].copy_(kept.factor)
        kept.parted_at, kept.is_taken_back = None, True

    def measure(
        self, sums: Mapping[int, Tensor], held: Sequence[ReducedGradient], late: Collection[int]
    ) -> Tensor:
        """Collective. Completes the sums of squares. Returns three rows of counts: of the replicas
        that hold each parameter's gradient, of those that have more of it to send, and of all
        ranks that have, whichever expert they hold."""
        here = {index: values for index, values in sums.items() if not is_away(values)}
        if self._measuring is None or self._measuring.fragments != list(here):
            self._measuring = self._plan_measuring(here)
        _, meter, flags, uploaded, places = self._measuring
        for average in held:
            average.settle_zero()
        away = {index: values for index, values in sums.items() if index not in here}
        elsewhere = self._away.squares(away) if self._away and away else {}
        self._reset_factors([average.factor for average in held if average.is_scaled])
        self.peers.offer(sums)
        self.next_round = self.round + 1
        meter.run(list(here.values()))
        count, holds = len(self.squares), {average.slot.index for average in held}
        uploaded.write([index in row for row in (holds, late, late) for index in range(count)])
        message = torch.cat([meter.sums.totals[0], flags])
        if elsewhere:
            row = [elsewhere.get(index, 0.0) for index in range(count)]
            on_host = torch.tensor(row, dtype=torch.float64, device="cpu")
            message[:count] += upload(on_host, message.device)
        message = places.complete(message, self._partition.topology.replicas.sum)
        self.squares.copy_(message[:count])
        return message[count:].view(3, count)

    def show_norms(self, held: Sequence[ReducedGradient]) -> None:
        """The script may use these averages from now on."""
        for average in held:
            average.squares = self._squares_of[average.slot.index]

    def _plan_measuring(self, sums: Mapping[int, Tensor]) -> _Measuring:
        slots, device = self._partition.slots, self._partition.device
        tasks = [
            Task(Variant.for_measuring(values.dtype), Operands(index, 0, len(values)), at)
            for at, (index, values) in enumerate(sums.items())
        ]
        flags = torch.zeros(3 * len(slots), dtype=torch.float64, device=device)
        expert_rank = self._partition.topology.expert_rank
        boxes = [expert_rank if slot.split.is_expert else (0, 1) for slot in slots]
        meter = Meter(self._backend, tasks, len(slots), device)
        places = Places(3 * boxes + len(slots) * [(0, 1)], device)
        return _Measuring(list(sums), meter, flags, Uploaded(flags), places)

    def _reset_factors(self, but: list[Tensor]) -> None:
        kept = [factor.clone() for factor in but]
        self.factors.fill_(1)
        if but:
            foreach_copy_(but, kept)
