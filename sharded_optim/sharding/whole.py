"""Brings whole tensors to the ranks that work on them, and their results back to the fragments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim.formats.floats import BLOCK
from sharded_optim.layout.box import window
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.layout.regions import Run
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.holdings import Holding, one_copy
from sharded_optim.sharding.slot import Slot


class Job(NamedTuple):
    """Who holds a tensor and who works on it. It is the same on every rank."""

    slot: Slot
    holdings: Sequence[Holding]
    workers: Sequence[int]  # The ranks that need it whole.
    givers: Sequence[int]  # Those among them whose results, added up, are the result.


class _Leg(NamedTuple):
    """One rank's fragment, on its way to or from a worker."""

    slot: Slot
    holding: Holding
    worker: int

    @property
    def length(self) -> int:
        return self.holding.span[1] - self.holding.span[0]

    def boxes(self, flat: Tensor, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of the fragment and of the whole tensor."""
        run = Run(self.holding.box, self.slot.order, *self.holding.span)
        for corner, values in run.regions(flat):
            yield values, window(whole, corner, values.shape)


class _AllToAll:
    """One collective. Each message is a leg with the rank at its other end."""

    def __init__(
        self,
        comm: Communicator,
        outgoing: Sequence[tuple[int, _Leg]],
        incoming: Sequence[tuple[int, _Leg]],
        like: Tensor,
        layers: int,
    ) -> None:
        self._comm, self._buffers, self._splits, views = comm, [], [], []
        for messages in (incoming, outgoing):
            ordered = sorted(messages, key=lambda message: message[0])
            sizes, splits = [layers * leg.length for _, leg in ordered], [0] * comm.world
            for (peer, _), size in zip(ordered, sizes, strict=True):
                splits[peer] += size
            self._buffers.append(like.new_empty(sum(sizes)))
            self._splits.append(splits)
            parts = zip(ordered, self._buffers[-1].split(sizes), strict=False)
            views.append([(leg, part.view(layers, -1)) for (_, leg), part in parts])
        self.received, self.sent = views

    def run(self) -> None:
        if self._comm.world > 1:
            (received, sent), (incoming, outgoing) = self._buffers, self._splits
            torch.distributed.all_to_all_single(received, sent, incoming, outgoing, self._comm.data)


class WholeTensors:
    """A fragment travels only to the ranks that work on its tensor, and not at all within one."""

    def __init__(
        self, jobs: Sequence[Job], wholes: Mapping[Slot, Tensor], comm: Communicator, like: Tensor
    ) -> None:
        """`wholes` has a buffer for each tensor that this rank works on, with a layer for each
        thing that is gathered. The result is to be left in the last layer."""
        me, layers = comm.rank, len(like)
        there = [
            _Leg(job.slot, holding, worker)
            for job in jobs
            for worker in job.workers
            for holding in one_copy(job.holdings, worker)
            if me in (worker, holding.rank)
        ]
        back = [
            _Leg(job.slot, holding, giver)
            for job in jobs
            for giver in job.givers
            for holding in job.holdings
            if me in (giver, holding.rank) and holding.span[0] < holding.span[1]
        ]

        def of_workers(legs: Sequence[_Leg]) -> list[tuple[int, _Leg]]:
            return [(leg.worker, leg) for leg in legs if leg.worker != me]

        def of_holders(legs: Sequence[_Leg]) -> list[tuple[int, _Leg]]:
            return [(leg.holding.rank, leg) for leg in legs if leg.holding.rank != me]

        self._there = _AllToAll(comm, of_workers(there), of_holders(there), like, layers)
        self._back = _AllToAll(comm, of_holders(back), of_workers(back), like, 1)
        self._arrivals = [
            (box, values)
            for leg, message in self._there.received
            for flat, whole in zip(message, wholes[leg.slot], strict=True)
            for values, box in leg.boxes(flat, whole)
        ]
        self._departures = [
            pair
            for leg, (flat,) in self._back.sent
            for pair in leg.boxes(flat, wholes[leg.slot][-1])
        ]

        held = [job.slot for job in jobs if job.slot.part.length]
        # They begin on blocks, which lets the kernels use wide loads.
        rooms = [ceil_div(slot.part.length, BLOCK) * BLOCK for slot in held]
        rows = zip(held, like.new_zeros(sum(rooms)).split(rooms), strict=False)
        self.results = {slot.index: row[: slot.part.length] for slot, row in rows}
        self._own_boxes = [
            _OwnBox(leg.slot, layer, values, box)
            for leg in there
            if leg.worker == leg.holding.rank
            for layer, whole in enumerate(wholes[leg.slot])
            for values, box in leg.boxes(self.results[leg.slot.index], whole)
        ]
        self._offsets = [
            int(own.like.storage_offset()) - int(self.results[own.slot.index].storage_offset())
            for own in self._own_boxes
        ]
        self._plan_results(back, wholes, me)

    def gather(self, layers: Sequence[Mapping[int, Tensor]]) -> None:
        """Collective. Each layer maps parameters to our fragments, dense in their slots' order."""
        pairs = [
            (own.box, _like(layers[own.layer][own.slot.index], own.like, offset))
            for own, offset in zip(self._own_boxes, self._offsets, strict=True)
        ]
        for leg, message in self._there.sent:
            pairs += [
                (f, _like(x[leg.slot.index], f, 0)) for f, x in zip(message, layers, strict=True)
            ]
        _apply(torch._foreach_copy_, pairs)
        self._there.run()
        _apply(torch._foreach_copy_, self._arrivals)

    def scatter(self) -> None:
        """Collective. Afterwards `results` has our fragment of each result."""
        _apply(torch._foreach_copy_, self._departures)
        self._back.run()
        for number, pairs in enumerate(self._terms):
            _apply(torch._foreach_add_ if number else torch._foreach_copy_, pairs)

    def _plan_results(self, back: Sequence[_Leg], wholes: Mapping[Slot, Tensor], me: int) -> None:
        """The givers' terms are added in their order, so that all copies get the same bits."""
        received = {(leg.slot, leg.worker): flat for leg, (flat,) in self._back.received}
        by_slot: dict[Slot, list[_Leg]] = {}
        for leg in back:
            if leg.holding.rank == me:
                by_slot.setdefault(leg.slot, []).append(leg)
        most = max(map(len, by_slot.values()), default=0)
        self._terms: list[list[tuple[Tensor, Tensor]]] = [[] for _ in range(most)]
        for slot, legs in by_slot.items():
            result = self.results[slot.index]
            for pairs, leg in zip(self._terms, legs, strict=False):
                if leg.worker != me:
                    pairs.append((result, received[slot, leg.worker]))
                elif len(legs) == 1 and _is_all_of(result, wholes[slot][-1], slot):
                    self.results[slot.index] = wholes[slot][-1].view(-1)
                else:
                    pairs += leg.boxes(result, wholes[slot][-1])


class _OwnBox(NamedTuple):
    """A box of one of our fragments that we work on ourselves."""

    slot: Slot
    layer: int
    like: Tensor  # It has the box's shape and strides within the fragment.
    box: Tensor


def _is_all_of(fragment: Tensor, whole: Tensor, slot: Slot) -> bool:
    """If so, the kernel can read the result where it lies."""
    is_in_order = whole.is_contiguous() and list(slot.order) == sorted(slot.order)
    return is_in_order and fragment.numel() == whole.numel()


def _like(fragment: Tensor, model: Tensor, offset: int) -> Tensor:
    if fragment.shape == model.shape and fragment.stride() == model.stride():
        return fragment
    return fragment.as_strided(model.shape, model.stride(), int(fragment.storage_offset()) + offset)


def _apply(operation: Callable[..., object], pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        operation(*map(list, zip(*pairs, strict=True)))
