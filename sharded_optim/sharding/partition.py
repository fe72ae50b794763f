"""Gives every element of every weight an owner, and keeps the replicas equal."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from sharded_optim.devices import return_freed_memory
from sharded_optim.layout.buckets import (
    BucketLayout,
    Candidate,
    bucket_bytes,
    fill_buckets,
    lay_out,
    lay_out_pieces,
)
from sharded_optim.layout.order import is_dense
from sharded_optim.options import Sharding
from sharded_optim.sharding.arrival import Arrival, can_arrive_late
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.homes import (
    BucketViews,
    gather_through_copy,
    is_at_home,
    memory_range,
    place_in,
    settled,
)
from sharded_optim.sharding.slot import Part, Slot
from sharded_optim.sharding.topology import Topology

BucketPlan = list[list[int]]  # The parameter numbers in each bucket.


@dataclass(eq=False)
class Bucket:
    """Parameters that travel together, and are cut into one shard for each of their replicas."""

    slots: list[Slot]
    replicas: Communicator
    layout: BucketLayout
    # What has to be gathered: nothing, the weights, or their codes and their groups' scales.
    buffers: list[Tensor]


class Partition:
    def __init__(
        self,
        topology: Topology,
        sharding: Sharding,
        device: torch.device,
        sends_alone: bool = False,
    ) -> None:
        """If it `sends_alone`, gradients leave in buckets even where there is no other rank."""
        self.sends_alone = sends_alone
        self.topology, self.everyone, self.device = topology, topology.everyone, device
        self.slots: list[Slot] = []
        self.quantized: list[Slot] = []
        self.buckets: list[Bucket] = []
        self.forward_order: list[Bucket] = []  # A guess, until a backward pass has shown it.
        self.sharding, self._placed_bytes, self._arrivals = sharding, 0, list[Arrival]()

    @property
    def plan(self) -> BucketPlan:
        return [[slot.index for slot in bucket.slots] for bucket in self.buckets]

    def bucket_bytes(self, more: int = 0) -> int:
        """The size of a bucket, once `more` bytes of weights have been placed."""
        replicas, nbytes = self.topology.replicas, self._placed_bytes + more
        return bucket_bytes(self.sharding.bucket_mb, bool(replicas.link), replicas.world, nbytes)

    def cuts(self, slot: Slot) -> bool:
        return self.sharding.stage > 0 and slot.replica_count > 1

    def copies(self, slot: Slot) -> float:
        """How many ranks update each of its elements."""
        sharers = slot.replica_count if self.cuts(slot) else 1
        return self.everyone.world / (slot.distinct_parts * sharers)

    def spans_of(self, slot: Slot) -> dict[int, tuple[int, int]]:
        """The fragment of each replica that has one, for a parameter that is cut."""
        bucket = self._bucket_with(slot)
        member, shards = bucket.slots.index(slot), enumerate(bucket.layout.shards)
        return {rank: (f.start, f.stop) for rank, its in shards for f in its if f.member == member}

    def add(self, slots: Sequence[Slot]) -> None:
        self.slots += slots
        self.quantized += [slot for slot in slots if slot.is_quantized]

    def place(self, slots: Sequence[Slot]) -> None:
        ours = [slot for slot in slots if slot.split.replicas is not None]
        candidates = [Candidate(slot.index, bucket_kind(slot), _nbytes(slot)) for slot in ours]
        self.extend(fill_buckets(candidates, self.bucket_bytes(sum(map(_nbytes, ours)))))
        for slot in slots:
            if slot.split.replicas is None:
                slot.part = settled(slot, Part(0, slot.numel), BucketViews(), self.slots)

    def extend(self, plan: BucketPlan) -> None:
        buckets = [self._fill([self.slots[index] for index in members]) for members in plan]
        self.buckets += buckets
        if any(bucket.replicas.world > 1 or self.sends_alone for bucket in buckets):
            self.forward_order = _guess_forward_order(self.buckets)
        if self.device.type == "cpu" and any(bucket.buffers for bucket in buckets):
            return_freed_memory()  # Where the weights were.

    def clear(self) -> None:
        self.await_weights()
        self.buckets, self.forward_order, self._placed_bytes = [], [], 0
        for slot in self.slots:
            slot.part = Part()

    def release_weights(self) -> None:
        """They are another optimizer's from now on."""
        self.await_weights()
        for bucket in self.buckets:
            bucket.buffers = []
        for slot in self.slots:
            slot.part = replace(slot.part, home=None, scales_home=None)

    def require_distinct_memory(self, new: Sequence[Slot]) -> None:
        """Two parameters on the same memory would be parted by bucketing, or race in a kernel."""
        ranges = {
            slot: memory_range(_stored(slot))
            for slot in new
            if slot.has_weight and slot.numel and is_dense(slot.memory, slot.order)
        }
        begin = min((r[0] for r in ranges.values()), default=0)
        end = max((r[1] for r in ranges.values()), default=0)
        near = (
            s for s in self.slots if s.part.memory_range[0] < end and begin < s.part.memory_range[1]
        )
        ranges = {slot: slot.part.memory_range for slot in near if slot.numel} | ranges
        for low, high in pairwise(sorted(ranges, key=ranges.__getitem__)):
            # A range that was noted earlier may be stale, if the script has replaced that weight.
            if ranges[low][1] > ranges[high][0] and _overlap(_stored(low), _stored(high)):
                raise ValueError(
                    f"{low.label} and {high.label} share memory: tie weights by using one "
                    "Parameter in both modules, and give it to the optimizer once"
                )

    def require_weights_unchanged(self) -> list[Slot]:
        """Refuses weights that were moved or cast. Returns those whose `.data` was replaced."""
        self.await_weights()
        away = [s for s in self.slots if s.placed and s.has_weight and not is_at_home(s)]
        for slot in away:
            _require_unchanged(slot)
        return away

    def take_in_weights(self) -> None:
        """Take in weights whose `.data` was replaced, and refuse those moved or cast."""
        outside = [slot for slot in self.slots if slot.part.is_outside]  # They may be free by now.
        for slot in dict.fromkeys(self.require_weights_unchanged() + outside):
            place = self._place_in_bucket(slot) if slot.part.is_cut else BucketViews()
            slot.part = settled(slot, slot.part, place, self.slots)

    def publish(self, updated: Container[int]) -> None:
        """Gather the new weights, in the order in which the next forward pass will need them."""
        overlaps = self.sharding.overlap_gather and can_arrive_late([s.param for s in self.slots])
        pending = []
        for bucket in self.forward_order:
            if bucket.buffers and any(slot.index in updated for slot in bucket.slots):
                params = [slot.param for slot in bucket.slots]
                gather = partial(bucket.replicas.start_gather, may_be_left=overlaps)
                if any(slot.part.is_outside for slot in bucket.slots):
                    gather_through_copy(bucket.slots, bucket.layout.offsets, bucket.buffers, gather)
                    continue
                works = [work for buffer in bucket.buffers for work in gather(buffer)]
                if overlaps and all(type(param) is nn.Parameter for param in params):
                    self._arrivals.append(Arrival(works, params, bucket.replicas.link))
                else:
                    pending += works
        for work in pending:
            work.wait()

    def await_weights(self) -> None:
        while self._arrivals:
            self._arrivals.pop().finish()

    def _fill(self, slots: list[Slot]) -> Bucket:
        first, is_cut = slots[0], self.cuts(slots[0])
        replicas = first.split.replicas
        assert replicas is not None
        layout, buffers = layout_of(slots, replicas.world), []
        if is_cut and first.has_weight and not first.shard:
            kinds = (first.packing, first.memory.dtype), (first.group_size, torch.float32)
            zeros = partial(torch.zeros, device=self.device)
            buffers = [zeros(layout.size // each, dtype=dtype) for each, dtype in kinds if each]
        spans = {member: (start, stop) for member, start, stop, _ in layout.shards[replicas.rank]}
        for member, (slot, offset) in enumerate(zip(slots, layout.offsets, strict=True)):
            part = Part(*spans.get(member, (0, 0)), is_cut=True) if is_cut else Part(0, slot.numel)
            slot.part = settled(slot, part, place_in(buffers, offset, slot), self.slots)
        self._placed_bytes += sum(map(_nbytes, slots))
        return Bucket(slots, replicas, layout, buffers)

    def _bucket_with(self, slot: Slot) -> Bucket:
        return next(bucket for bucket in self.buckets if slot in bucket.slots)

    def _place_in_bucket(self, slot: Slot) -> BucketViews:
        bucket = self._bucket_with(slot)
        return place_in(bucket.buffers, bucket.layout.offsets[bucket.slots.index(slot)], slot)


def bucket_kind(slot: Slot) -> Hashable:
    """Only parameters of one kind share a bucket. Alone, a tied one is cut alike on all stages."""
    dtypes, split = (slot.memory.dtype, slot.packing, slot.group_size, slot.grad_dtype), slot.split
    ways = split.replicas, split.is_sent_in_step, split.is_expert, split.tie, bool(slot.shard)
    return slot.group, dtypes, ways


def _nbytes(slot: Slot) -> int:
    """The mean size of a part, so that ranks with uneven parts still fill buckets alike."""
    return slot.split.box.whole.numel() // slot.split.box.parts * slot.dtype.itemsize


def _guess_forward_order(buckets: Sequence[Bucket]) -> list[Bucket]:
    """Groups such as "decay" and "no decay" each run through the whole model, side by side."""
    by_group: dict[int, list[int]] = {}
    for index, group in sorted((s.index, s.group) for bucket in buckets for s in bucket.slots):
        by_group.setdefault(group, []).append(index)
    depth = {i: at / len(members) for members in by_group.values() for at, i in enumerate(members)}
    return sorted(buckets, key=lambda bucket: min(depth[slot.index] for slot in bucket.slots))


def layout_of(slots: Sequence[Slot], world: int) -> BucketLayout:
    return (lay_out_pieces if slots[0].shard else lay_out)([slot.numel for slot in slots], world)


def _stored(slot: Slot) -> Tensor:
    return slot.shard.rows if slot.shard else slot.memory


def _overlap(first: Tensor, second: Tensor) -> bool:
    begins, ends = zip(memory_range(first), memory_range(second), strict=True)
    return bool(max(begins) < min(ends))


def _require_unchanged(slot: Slot) -> None:
    found, known = (f"{x.dtype} {tuple(x.shape)} on {x.device}" for x in (slot.weight, slot))
    if found != known:
        raise RuntimeError(
            f"{slot.label} was moved, cast or resized after the optimizer was built: it was "
            f"{known}, and is {found}. Build the optimizer after model.to()"
        )
    if slot.part.is_divided != bool(slot.shard):
        raise RuntimeError(
            f"{slot.label} was given other memory, or divided, after the optimizer was built: "
            "build a new one"
        )
    if slot.numel and _stored(slot).untyped_storage().nbytes() == 0:
        raise RuntimeError(f"the memory of {slot.label} was freed: restore it first")
