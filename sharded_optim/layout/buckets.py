"""Packs tensors into buckets and cuts each bucket into one shard a rank."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Elements that share a scale. Tensors start and shards end on multiples of it, so no cut
# falls inside a block and stored state is the same at every world size.
BLOCK = 256


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


class Candidate(NamedTuple):
    """A tensor to be packed. Only tensors of one `kind` share a bucket."""

    key: int
    kind: Hashable
    nbytes: int


def fill_buckets(candidates: Iterable[Candidate], capacity: float) -> list[list[int]]:
    """The keys in each bucket, last tensor first, as backward is likely to reach them.

    A tensor larger than `capacity` bytes gets a bucket to itself.
    """
    by_kind: dict[Hashable, list[Candidate]] = {}
    for candidate in candidates:
        by_kind.setdefault(candidate.kind, []).append(candidate)

    buckets: list[list[int]] = []
    for same_kind in by_kind.values():
        room = -1.0
        for candidate in reversed(same_kind):
            if candidate.nbytes > room:
                buckets.append([])
                room = capacity
            buckets[-1].append(candidate.key)
            room -= candidate.nbytes
    return buckets


class Fragment(NamedTuple):
    """Elements `start:stop` of a bucket's `member`-th tensor, at `offset` in their shard."""

    member: int
    start: int
    stop: int
    offset: int

    @property
    def in_tensor(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def in_shard(self) -> slice:
        return slice(self.offset, self.offset + self.stop - self.start)


Shards = tuple[tuple[Fragment, ...], ...]


@dataclass(frozen=True)
class BucketLayout:
    """Where each tensor starts in a bucket, and the fragments in each rank's shard."""

    offsets: tuple[int, ...]
    shard_size: int
    shards: Shards

    @property
    def size(self) -> int:
        return self.shard_size * len(self.shards)

    def window(self, begin: int, end: int) -> Shards:
        """The parts of the fragments within `begin:end` of every shard, counted from `begin`."""
        return tuple(
            tuple(
                Fragment(member, start + low - offset, start + high - offset, low - begin)
                for member, start, stop, offset in shard
                if (low := max(offset, begin)) < (high := min(offset + stop - start, end))
            )
            for shard in self.shards
        )


def lay_out(numels: Sequence[int], world: int) -> BucketLayout:
    offsets, end = [], 0
    for numel in numels:
        offsets.append(end)
        end += ceil_div(numel, BLOCK) * BLOCK
    shard_size = max(1, ceil_div(end, world * BLOCK)) * BLOCK

    shards: list[list[Fragment]] = [[] for _ in range(world)]
    for member, (offset, numel) in enumerate(zip(offsets, numels, strict=True)):
        start = 0
        while start < numel:
            rank, offset_in_shard = divmod(offset + start, shard_size)
            stop = min(numel, start + shard_size - offset_in_shard)
            shards[rank].append(Fragment(member, start, stop, offset_in_shard))
            start = stop
    return BucketLayout(tuple(offsets), shard_size, tuple(map(tuple, shards)))
