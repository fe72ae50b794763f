"""Packs tensors into buckets and cuts each bucket into one shard a rank."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeVar

from sharded_optim.formats.floats import BLOCK

T = TypeVar("T")
_DEFAULT_BYTES = 25 << 20


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def bucket_bytes(bucket_mb: float | None, is_nccl: bool, ranks: int, model_bytes: int) -> int:
    """On NCCL a collective's latency grows with the ranks, and each costs the host a launch. So by
    default every rank's shard has at least 1 MiB, and no model has more than a few hundred buckets.
    """
    if bucket_mb is not None:
        return int(bucket_mb * 2**20)
    return max(_DEFAULT_BYTES, ranks * 2**20, model_bytes // 256) if is_nccl else _DEFAULT_BYTES


def pack(items: Iterable[T], size_of: Callable[[T], int], capacity: float) -> list[list[T]]:
    """Cuts them, in order, into runs within `capacity`. A larger item gets a run to itself."""
    runs: list[list[T]] = []
    room = -1.0
    for item in items:
        if (size := size_of(item)) > room:
            runs.append([])
            room = capacity
        runs[-1].append(item)
        room -= size
    return runs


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
    return [
        [candidate.key for candidate in bucket]
        for same_kind in by_kind.values()
        for bucket in pack(reversed(same_kind), lambda candidate: candidate.nbytes, capacity)
    ]


class Fragment(NamedTuple):
    """Elements `start:stop` of a bucket's `member`-th tensor, at `offset` in their shard."""

    member: int
    start: int
    stop: int
    offset: int

    @property
    def in_shard(self) -> slice:
        return slice(self.offset, self.offset + self.stop - self.start)


class Stripe(NamedTuple):
    """`length` elements at `offset` in the shard of each of `ranks`, from the `member`-th tensor.

    The first rank's begin at its element `start`, and each next one's `step` further on.
    """

    member: int
    start: int
    ranks: range
    offset: int
    length: int
    step: int

    def among(self, ranks: range) -> Stripe:
        both = range(max(ranks.start, self.ranks.start), min(ranks.stop, self.ranks.stop))
        start = self.start + (both.start - self.ranks.start) * self.step
        return self._replace(start=start, ranks=both)


@dataclass(frozen=True)
class BucketLayout:
    """Where each tensor starts in a bucket, and the fragments in each rank's shard."""

    offsets: tuple[int, ...]
    shard_size: int
    shards: tuple[tuple[Fragment, ...], ...]
    stripes: tuple[Stripe, ...]  # The same fragments, at most three entries a tensor.

    @property
    def size(self) -> int:
        return self.shard_size * len(self.shards)

    def window(self, begin: int, end: int) -> list[Stripe]:
        """The parts of the stripes within `begin:end` of every shard, counted from `begin`."""
        return [
            Stripe(member, start + low - offset, ranks, low - begin, high - low, step)
            for member, start, ranks, offset, length, step in self.stripes
            if (low := max(offset, begin)) < (high := min(offset + length, end))
        ]


def piece_of(numel: int, world: int) -> int:
    """The size of each rank's equal share of so many elements."""
    return max(1, ceil_div(numel, world * BLOCK)) * BLOCK


def lay_out(numels: Sequence[int], world: int) -> BucketLayout:
    """The tensors lie end to end, and the cuts fall where they may."""
    *offsets, end = accumulate((ceil_div(numel, BLOCK) * BLOCK for numel in numels), initial=0)
    size, stripes = piece_of(end, world), []
    for member, (offset, numel) in enumerate(zip(offsets, numels, strict=True)):
        start = 0
        while start < numel:
            rank, offset_in_shard = divmod(offset + start, size)
            length = min(numel - start, size - offset_in_shard)
            count = (numel - start) // length if length == size else 1
            ranks = range(rank, rank + count)
            stripes.append(Stripe(member, start, ranks, offset_in_shard, length, size))
            start += count * length
    return _layout_of(offsets, size, stripes, world)


def lay_out_pieces(numels: Sequence[int], world: int) -> BucketLayout:
    """Each tensor is cut by itself, as stage 3 keeps it, and a shard has one piece of each."""
    pieces, stripes = [piece_of(numel, world) for numel in numels], []
    *offsets, size = accumulate(pieces, initial=0)
    for member, (numel, piece, offset) in enumerate(zip(numels, pieces, offsets, strict=True)):
        full, rest = divmod(numel, piece)
        if full:
            stripes.append(Stripe(member, 0, range(full), offset, piece, piece))
        if rest:
            stripes.append(Stripe(member, full * piece, range(full, full + 1), offset, rest, piece))
    return _layout_of(offsets, size, stripes, world)


def _layout_of(offsets: list[int], size: int, stripes: list[Stripe], world: int) -> BucketLayout:
    shards: list[list[Fragment]] = [[] for _ in range(world)]
    for member, start, ranks, offset, length, step in stripes:
        for number, rank in enumerate(ranks):
            first = start + number * step
            shards[rank].append(Fragment(member, first, first + length, offset))
    return BucketLayout(tuple(offsets), size, tuple(map(tuple, shards)), tuple(stripes))
