"""The tensors that one set of replicas has divided, and the changes that they make together."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_optim.checksums import fingerprint
from sharded_optim.offload.residence import Residence
from sharded_optim.options import Offload, Sharding
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.waiting import Waiting
from sharded_optim.streams import files
from sharded_optim.weights.fetcher import Fetcher, batch_bytes
from sharded_optim.weights.shard import SHELF, Shard, WeightShelf

T = TypeVar("T")
# Whose copy holds where ranks differ: that replica's, the first one's that has edited it, or none.
Winner = int | Literal["editor"] | None
DivisionKey = tuple[tuple[int, ...], int, str]

# Making one is collective and garbage collection is not, so they last as long as their job.
_by_job: weakref.WeakKeyDictionary[Any, dict[DivisionKey, Division]] = weakref.WeakKeyDictionary()
_alone: dict[DivisionKey, Division] = {}


def known_divisions(ranks: Sequence[int]) -> dict[DivisionKey, Division]:
    is_shared = len(ranks) > 1 and dist.is_initialized()
    return _by_job.setdefault(dist.group.WORLD, {}) if is_shared else _alone


def division_of(replicas: Communicator, sharding: Sharding, device: torch.device) -> Division:
    """Collective. All models of these replicas share it, so that their uses can be mixed."""
    per_node = min(sharding.weight_ranks or replicas.world, replicas.world)
    if replicas.world % per_node:
        raise ValueError(f"weight_ranks={per_node} does not divide the {replicas.world} replicas")
    key, known = (tuple(replicas.ranks), per_node, str(device)), known_divisions(replicas.ranks)
    if key not in known or known[key].replicas.is_closed:
        known[key] = Division(key, replicas.another(), device)
    return known[key]


class Cut(NamedTuple):
    """A flat tensor that is to be divided."""

    numel: int
    piece: int
    dtype: torch.dtype


class Lease:
    """Tensors that were divided together. Once no rank uses any of them, their shards are freed."""

    def __init__(self, division: Division, sharding: Sharding, offload: Offload | None) -> None:
        self.division, self.sharding, self.offload = division, sharding, offload


class Division:
    def __init__(self, key: DivisionKey, replicas: Communicator, device: torch.device) -> None:
        self.key, self.replicas, self.device = key, replicas, device
        ranks, per_node = replicas.ranks, key[1]
        self._node_number, place = divmod(replicas.rank, per_node)
        first = self._node_number * per_node
        self._node = replicas.among(ranks[first : first + per_node])
        self._across = replicas.among(ranks[place::per_node])
        self._shelf = WeightShelf(device, replicas.world)
        if replicas.world > 1:
            replicas.server.shelve(SHELF, self._shelf)
        self.fetcher = Fetcher(replicas, self._node, self._shelf, device)
        self._exposed = weakref.WeakSet[Shard]()
        self._shards_made = self._optimizers = 0

    def add(
        self, cuts: Sequence[Cut], lease: Lease, residence: Residence | None
    ) -> Iterator[Shard]:
        """Collective. Yields a zeroed shard for each. Fill it before asking for the next.

        On the device they are allocated one by one, so that whole weights can be freed meanwhile.
        """
        replicas, nodes = self.replicas, self._across.world
        requests = [(nodes * piece, dtype) for _, piece, dtype in cuts]
        with replicas.failing_together(OSError, MemoryError):
            away = residence.allocate(requests) if residence else None
        numbers = range(self._shards_made, self._shards_made + len(cuts))
        self._shards_made = numbers.stop
        weakref.finalize(lease, self._note_dropped, numbers).atexit = False
        for number, cut, (count, dtype) in zip(numbers, cuts, requests, strict=True):
            flat = away.pop(0) if away else torch.zeros(count, dtype=dtype, device=self.device)
            place = self._node_number, replicas.rank, replicas.world, replicas.ranks[0]
            yield (shard := Shard(number, cut.numel, flat.view(nodes, -1), *place, residence))
            shard.written = self._shelf.staging.mark()
            self._shelf.add([shard])
            self.fetcher.leases[number] = lease
        in_use = (self._shelf.shards[number] for number in list(self.fetcher.leases))
        total = sum(shard.size * shard.rows.itemsize for shard in in_use)
        is_nccl, node = replicas.link is not None and replicas.world > 1, self._node
        self.fetcher.batch_bytes = batch_bytes(
            lease.sharding.prefetch_mb, is_nccl, node.world, total
        )
        for comm in (node, self._across):
            comm.warm_up(self.fetcher.transport.pack_bytes)
        self.fetcher.rest()

    def next_optimizer(self) -> int:
        """Collective. Returns a number by which all replicas know its rounds."""
        self._optimizers += 1
        return self._optimizers

    def move(self, shards: Sequence[Shard], residence: Residence | None) -> None:
        """Puts our rows there, or on the device. It does not communicate."""
        self.fetcher.drop_fetched()
        requests = [(shard.rows.numel(), shard.rows.dtype) for shard in shards]
        away = residence.allocate(requests) if residence else None
        for shard in shards:
            shard.await_writes()
            with torch.inference_mode(False):
                rows = away.pop(0) if away else torch.empty_like(shard.rows, device=self.device)
                rows = rows.view(shard.rows.shape).copy_(shard.rows)
            files.let_go(rows)
            shard.written, shard.loadable = self._shelf.staging.mark(), None
            shard.rows, shard.residence = rows, residence

    def expose(self, shard: Shard) -> Tensor:
        """Returns the whole tensor in memory that stays until the next step. Edits of it count."""
        if shard.exposed_as is None or shard.whole is None:
            shard.whole = self.fetcher.take(shard)
            shard.exposed_as = fingerprint(shard.whole)
            self._exposed.add(shard)
        return shard.whole

    def look_at_exposed(self) -> None:
        """Finds the edits that were made through addresses, and lets go of what was only read."""
        for shard in list(self._exposed):
            assert shard.whole is not None
            shard.is_edited |= fingerprint(shard.whole) != shard.exposed_as
            if not shard.holds:
                self.end_exposure(shard, keeps_edits=shard.is_edited)

    def end_exposure(self, shard: Shard, keeps_edits: bool) -> None:
        self._exposed.discard(shard)
        shard.exposed_as = None
        if not keeps_edits:
            self.fetcher.withdraw_edit(shard)

    def compare(self, value: T, call: str) -> list[T]:
        """Collective. Returns each replica's value."""
        if self.replicas.world == 1:
            return [value]
        with Waiting(call, "At stage 3, every rank must make this call", [self.replicas]):
            return self.replicas.gather_objects(value)

    def settle(self, shards: Sequence[Shard], winner: Winner, call: str) -> list[Shard]:
        """Collective. Makes the ranks' edits those of all. Returns the shards on which they differ.

        Afterwards no rank is reading these, so they may be changed.
        """
        self.look_at_exposed()
        for shard in shards:
            shard.part_from_copies()
        own = {
            s.number: fingerprint(s.whole) for s in shards if s.is_edited and s.whole is not None
        }
        by_rank, differing = self.compare(own, call), []
        for number in sorted(set().union(*by_rank)):
            shard, marks = self._shelf.shards[number], [theirs.get(number) for theirs in by_rank]
            if len(set(marks)) == 1 or self._agree_on(shard, marks, winner):
                self.fetcher.commit(shard)
            else:
                differing.append(shard)
        return differing

    @contextmanager
    def changing(self, shards: Sequence[Shard]) -> Iterator[None]:
        """Collective, once all have met and settled. The block writes our own pieces of these.

        If it leaves that to a thread, it sets their `written` and `loadable`.
        """
        self.fetcher.rest()
        for shard in shards:
            with suppress(OSError, RuntimeError):  # A load may be mending a failed update.
                shard.await_writes()
            shard.written = shard.loadable = None
        try:
            yield
            if self._across.world > 1:
                gathers = [self._across.start_gather(shard.rows.view(-1)) for shard in shards]
                for work in (work for works in gathers for work in works):
                    work.wait()
        finally:  # Ranks count alike, whichever of them has failed.
            done = self._shelf.staging.mark()
            for shard in shards:
                shard.written, shard.version = shard.written or done, shard.version + 1
        self.fetcher.rest()
        for shard in shards:
            if (exposed := shard.whole) is not None:
                shard.whole = None
                shard.whole = exposed.copy_(self.fetcher.take(shard))
                shard.exposed_as = fingerprint(exposed)

    def _agree_on(self, shard: Shard, marks: list[int | None], winner: Winner) -> bool:
        """Collective. An edit that was undone is none, so copies are compared with the pieces."""
        (fetch,) = self.fetcher.transport.start([(shard, shard.rows.dtype)])
        unedited = fingerprint(before := fetch.values())
        marks = [unedited if mark is None else mark for mark in marks]
        if len(set(marks)) > 1:
            if winner is None:
                return False
            if winner == "editor":
                winner = next(rank for rank, mark in enumerate(marks) if mark != unedited)
        if shard.whole is None:
            shard.whole = before
        if len(set(marks)) > 1:
            assert isinstance(winner, int)
            self.replicas.broadcast(shard.whole, winner)
        return True

    def _note_dropped(self, numbers: range) -> None:
        if self.replicas.world > 1:
            self.replicas.server.notify(SHELF, "note_dropped", numbers, self.replicas.rank)
        else:
            self._shelf.note_dropped(numbers, 0)
