"""Brings whole tensors to the ranks that work on them, and their results back to the fragments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim.layout.box import Box, window
from sharded_optim.layout.regions import Index, Run
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.holdings import Holding, one_copy
from sharded_optim.sharding.slot import Slot


class Job(NamedTuple):
    """A box of a tensor, and the rank that needs all of it. Its holders must agree on these."""

    slot: Slot
    holdings: Sequence[Holding]
    worker: int
    box: Box


class Ends(NamedTuple):
    """Where this rank keeps a job's values. It needs only the ends that are its own."""

    fragment: Tensor | None  # Of the slot, and flat.
    whole: Tensor | None  # It has the shape of the job's box.


class Leg(NamedTuple):
    """What one rank holds of a job's box, or a part of that."""

    holder: int
    region: int  # Its number among the regions of the holder's fragment.
    in_region: Index
    in_box: Index
    shape: Index


def legs_of(job: Job, is_inward: bool) -> Iterator[Leg]:
    """One copy is enough on the way to the worker, and the result goes to all."""
    for holding in one_copy(job.holdings, job.worker) if is_inward else job.holdings:
        regions = Run(holding.box, job.slot.order, *holding.span).boxes()
        for number, (offsets, sizes) in enumerate(regions):
            low = list(map(max, offsets, job.box.offsets))
            bounds = zip(offsets, sizes, job.box.offsets, job.box.shape, low, strict=True)
            shape = tuple(min(a + m, b + n) - first for a, m, b, n, first in bounds)
            if all(size > 0 for size in shape):
                in_region, in_box = (
                    tuple(at - start for at, start in zip(low, origin, strict=True))
                    for origin in (offsets, job.box.offsets)
                )
                yield Leg(holding.rank, number, in_region, in_box, shape)


class Transfer:
    """Moves jobs' values one way, with one message for each peer. Within a rank it only copies.

    All ranks that have a part in it list its jobs in the same order.
    """

    def __init__(
        self,
        jobs: Sequence[tuple[Job, Ends]],
        comm: Communicator,
        is_inward: bool,
        staging: Callable[[int], Tensor],
    ) -> None:
        """`staging` returns a flat buffer of so many elements, in the type that they travel in."""
        self._comm, self._work = comm, None
        self._local: list[tuple[Tensor, Tensor]] = []
        as_holder, as_worker = (dict[int, list[tuple[Hashable, Tensor]]]() for _ in range(2))
        for number, (job, ends) in enumerate(jobs):
            is_worker = job.worker == comm.rank
            own = [holding for holding in job.holdings if holding.rank == comm.rank]
            regions = None
            for leg in legs_of(job, is_inward) if is_worker else _own_legs(job, own, is_inward):
                views = []
                if is_worker:
                    assert ends.whole is not None
                    views.append(window(ends.whole, leg.in_box, leg.shape))
                if leg.holder == comm.rank:
                    assert ends.fragment is not None
                    regions = regions or Run(own[0].box, job.slot.order, *own[0].span).regions(
                        ends.fragment
                    )
                    views.append(window(regions[leg.region].values, leg.in_region, leg.shape))
                if len(views) == 2:
                    self._local.append((views[0], views[1]) if is_inward else (views[1], views[0]))
                else:
                    messages, peer = (
                        (as_worker, leg.holder) if is_worker else (as_holder, job.worker)
                    )
                    messages.setdefault(peer, []).append(
                        ((number, leg.in_box, leg.shape), views[0])
                    )
        incoming, outgoing = (as_worker, as_holder) if is_inward else (as_holder, as_worker)
        self._lay_out(incoming, outgoing, staging)

    def start(self) -> None:
        _copy(self._packing)
        if self._received or self._sent:
            self._work = self._comm.start_messages(self._received, self._sent)
        _copy(self._local)

    def finish(self) -> None:
        work: Any
        work, self._work = self._work, None
        if work is not None:
            work.wait()
        _copy(self._unpacking)

    def run(self) -> None:
        self.start()
        self.finish()

    def _lay_out(
        self,
        incoming: dict[int, list[tuple[Hashable, Tensor]]],
        outgoing: dict[int, list[tuple[Hashable, Tensor]]],
        staging: Callable[[int], Tensor],
    ) -> None:
        """Replicas that get the same pieces share one buffer."""
        contents = {peer: tuple(key for key, _ in pieces) for peer, pieces in outgoing.items()}
        distinct = {contents[peer]: pieces for peer, pieces in outgoing.items()}
        messages = [
            [view for _, view in pieces] for pieces in (*incoming.values(), *distinct.values())
        ]
        sizes = [sum(view.numel() for view in views) for views in messages]
        flats = staging(sum(sizes)).split(sizes) if sizes else ()
        pairs = [
            [
                (part.view(view.shape), view)
                for part, view in zip(flat.split([v.numel() for v in views]), views, strict=True)
            ]
            for flat, views in zip(flats, messages, strict=True)
        ]
        count = len(incoming)
        self._received = dict(zip(incoming, flats, strict=False))
        by_contents = dict(zip(distinct, flats[count:], strict=True))
        self._sent = {peer: by_contents[contents[peer]] for peer in outgoing}
        self._unpacking = [(view, part) for message in pairs[:count] for part, view in message]
        self._packing = [pair for message in pairs[count:] for pair in message]


def _own_legs(job: Job, own: Sequence[Holding], is_inward: bool) -> Iterator[Leg]:
    is_needed = not is_inward or (own and own[0] in one_copy(job.holdings, job.worker))
    return legs_of(job._replace(holdings=own if is_needed else []), is_inward=False)


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        torch._foreach_copy_(*map(list, zip(*pairs, strict=True)))
