"""Brings whole tensors to the ranks that work on them, and their results back to the fragments."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sharded_optim._torch.tensors import foreach_copy_
from sharded_optim.layout.box import Box, overlap, window
from sharded_optim.layout.regions import Index, Run
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.holdings import Holding, one_copy
from sharded_optim.sharding.slot import Slot

_Message = dict[Hashable, Tensor]  # Its pieces in their order, each under what it is.


class Assignment(NamedTuple):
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


def legs_of(job: Assignment, is_inward: bool) -> Iterator[Leg]:
    """One copy is enough on the way to the worker, and the result goes to all."""
    for holding in one_copy(job.holdings, job.worker) if is_inward else job.holdings:
        regions = Run(holding.box, job.slot.order, *holding.span).boxes()
        for number, region in enumerate(regions):
            if common := overlap(region, (job.box.offsets, job.box.shape)):
                yield Leg(holding.rank, number, *common)


def peers_of(jobs: Iterable[Assignment], rank: int) -> set[int]:
    """The ranks with which these jobs have that one exchange messages."""
    peers: set[int] = set()
    for job in jobs:
        holders = {h.rank for h in job.holdings if h.span[0] < h.span[1]}
        if job.worker == rank:
            peers |= holders
        elif rank in holders:
            peers.add(job.worker)
    return peers


class Transfer:
    """Moves jobs' values one way, with one message for each peer.

    All ranks that have a part in it list its jobs in the same order. It reads its sources only
    in `start`, and writes its targets only in `finish`, so their memory can serve others between.
    """

    def __init__(
        self, jobs: Sequence[tuple[Assignment, Ends]], comm: Communicator, is_inward: bool
    ) -> None:
        self._comm = comm
        self._work: Any = None
        as_holder, as_worker = dict[int, _Message](), dict[int, _Message]()
        for number, (job, (fragment, whole)) in enumerate(jobs):
            if job.worker == comm.rank:
                for leg in legs_of(job, is_inward):
                    assert whole is not None
                    piece = window(whole, leg.in_box, leg.shape)
                    as_worker.setdefault(leg.holder, {})[number, leg.in_box, leg.shape] = piece
            sources = one_copy(job.holdings, job.worker) if is_inward else job.holdings
            for own in (h for h in sources if h.rank == comm.rank and h.span[0] < h.span[1]):
                assert fragment is not None
                regions = Run(own.box, job.slot.order, *own.span).regions(fragment)
                for leg in legs_of(job._replace(holdings=[own]), is_inward):
                    piece = window(regions[leg.region].values, leg.in_region, leg.shape)
                    as_holder.setdefault(job.worker, {})[number, leg.in_box, leg.shape] = piece
        self._incoming, self._outgoing = (
            (as_worker, as_holder) if is_inward else (as_holder, as_worker)
        )
        # Replicas that get the same pieces share a place in the buffer.
        self._distinct = {tuple(message): message for message in self._outgoing.values()}
        from_others = [message for peer, message in self._incoming.items() if peer != comm.rank]
        self._sizes = list(map(_size, [*self._distinct.values(), *from_others]))
        self.size = sum(self._sizes)

    def use(self, buffer: Tensor) -> Transfer:
        """It is flat, has at least `size` elements, and is of the type in which values travel."""
        flats = iter(buffer[: self.size].split(self._sizes) if self._sizes else ())
        rank = self._comm.rank
        places = {contents: next(flats) for contents in self._distinct}
        self._sent = {peer: places[tuple(message)] for peer, message in self._outgoing.items()}
        self._received = {p: self._sent[p] if p == rank else next(flats) for p in self._incoming}
        self._packing = [
            x for key, flat in places.items() for x in _pairs(flat, self._distinct[key])
        ]
        self._unpacking = [
            pair[::-1]
            for p, flat in self._received.items()
            for pair in _pairs(flat, self._incoming[p])
        ]
        for messages in (self._sent, self._received):
            messages.pop(rank, None)
        return self

    def start(self) -> None:
        _copy(self._packing)
        if self._received or self._sent:
            self._work = self._comm.start_messages(self._received, self._sent)

    def finish(self) -> None:
        if self._work is not None:
            self._work.wait()
        self._work = None
        _copy(self._unpacking)

    def run(self) -> None:
        self.start()
        self.finish()


def _size(message: _Message) -> int:
    return sum(piece.numel() for piece in message.values())


def _pairs(flat: Tensor, message: _Message) -> list[tuple[Tensor, Tensor]]:
    """Each piece's place in the flat message, and the piece."""
    places = flat.split([piece.numel() for piece in message.values()])
    return [
        (at.view(piece.shape), piece) for at, piece in zip(places, message.values(), strict=True)
    ]


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        targets, sources = zip(*pairs, strict=True)
        foreach_copy_(targets, sources)
