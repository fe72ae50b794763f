"""What one rank has of a divided tensor, and the shelf from which other ranks read that."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from sharded_optim.offload.residence import Residence
from sharded_optim.sharding.read_server import NotYet
from sharded_optim.sharding.staging import Staging
from sharded_optim.streams import files
from sharded_optim.streams.queues import Event

SHELF = "weights"


class LazyCopy(Protocol):
    def part_ways(self) -> None:
        """The tensor is about to change, so the copy takes memory of its own."""


@dataclass(eq=False)
class Shard:
    """The tensor, flat and padded, is cut into one *piece* for each replica, in their order.

    A rank updates its own piece. Under `weight_ranks` it also keeps those of the ranks that have
    its place in the other nodes, and so has a row for each node.
    """

    number: int  # The same on all replicas.
    numel: int
    rows: Tensor
    node: int  # The row that is our own piece.
    rank: int
    world: int
    first_rank: int  # Of the replicas, in the world's numbering.
    residence: Residence | None  # Where `rows` are, if not on the device.
    version: int = 0  # It counts the changes, which all replicas make together.
    written: Event | None = None  # From when on the rows, and the memory around them, are at rest.
    loadable: Event | None = None  # From when on the rows alone are, if that is earlier.

    # All of the tensor, which wins over the pieces on this rank. It is kept while the script has
    # its address, and from an edit until all replicas are known to have made that edit too.
    whole: Tensor | None = None
    is_edited: bool = False
    exposed_as: int | None = None  # The fingerprint of `whole`, while it may be edited unseen.
    holds: int = 0  # The blocks of `so.gathered` that it is in.
    copies: WeakSet[LazyCopy] = field(default_factory=WeakSet)

    @property
    def piece(self) -> int:
        return self.rows.shape[1]

    @property
    def own(self) -> Tensor:
        return self.rows[self.node]

    @property
    def size(self) -> int:
        """The elements of the whole tensor, with its padding."""
        return self.piece * self.world

    def await_writes(self) -> None:
        """Comes before the host uses the rows. It raises if their update has failed."""
        if self.written is not None and self.residence is not None:
            self.written.synchronize()

    def run(self, start: int, stop: int) -> Tensor:
        """The memory of these elements of the tensor, which lie within our own piece."""
        self.await_writes()
        begin = start - self.rank * self.piece if start < stop else 0
        assert 0 <= begin <= self.piece - (stop - start)
        return self.own[begin : begin + stop - start]

    def part_from_copies(self) -> None:
        for copy in list(self.copies):
            copy.part_ways()
        self.copies.clear()

    def keep_own_rows(self, flat: Tensor) -> None:
        """`flat` has all of the tensor's values, with or without padding."""
        self.await_writes()
        per_node = self.world // len(self.rows)
        for node, row in enumerate(self.rows):
            start = (node * per_node + self.rank % per_node) * self.piece
            values = flat[start : start + self.piece]
            row[: len(values)] = values
        files.let_go(self.rows)


class WeightShelf:
    """`read` and `note_dropped` are for the thread that answers other ranks."""

    def __init__(self, device: torch.device, world: int) -> None:
        self.shards: dict[int, Shard] = {}
        self.staging, self._world = Staging(device), world
        self._dropped_by: dict[range, set[int]] = {}

    def add(self, shards: Iterable[Shard]) -> None:
        self.shards.update((shard.number, shard) for shard in shards)

    def read(self, number: int, version: int, begin: int, end: int) -> Tensor:
        shard = self.shards.get(number)
        if shard is None or shard.version < version:
            raise NotYet
        if shard.version > version:
            raise RuntimeError("another rank has changed its piece of a weight without this one")
        rows = shard.rows
        piece = self.staging.copy(rows, begin, end, shard.written)
        files.let_go(rows)
        return piece

    def note_dropped(self, numbers: range, rank: int) -> None:
        """A shard stays until no rank can read it any more."""
        (ranks := self._dropped_by.setdefault(numbers, set())).add(rank)
        if len(ranks) == self._world:
            self._dropped_by.pop(numbers, None)
            for number in numbers:
                self.shards.pop(number, None)
