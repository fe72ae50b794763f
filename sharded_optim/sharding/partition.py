"""Gives every element of every weight an owner, and keeps the replicas equal."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat

import torch
from torch import Tensor, nn

from sharded_optim._torch_internals import locals_of
from sharded_optim.devices import return_freed_memory
from sharded_optim.layout.buckets import (
    BucketLayout,
    Candidate,
    bucket_bytes,
    fill_buckets,
    lay_out,
)
from sharded_optim.layout.order import is_dense, unflatten
from sharded_optim.layout.slot import Slot
from sharded_optim.memo import Memo, addresses_of, each
from sharded_optim.options import Sharding
from sharded_optim.sharding.arrival import Arrival, can_arrive_late
from sharded_optim.sharding.topology import Topology

Plan = list[list[int]]  # The parameter numbers in each bucket.


@dataclass(eq=False)
class Bucket:
    slots: list[Slot]
    layout: BucketLayout
    weights: Tensor | None  # Only where weights have to be gathered.


class Partition:
    def __init__(self, topology: Topology, sharding: Sharding, device: torch.device) -> None:
        self.topology = topology
        self.comm, self.everyone, self.device = topology.replicas, topology.everyone, device
        self.is_sharded = sharding.stage > 0 and self.comm.world > 1
        self.slots: list[Slot] = []
        self.buckets: list[Bucket] = []
        self.forward_order: list[Bucket] = []  # A guess, until a backward pass has shown it.
        self.generation = 0  # Grows whenever an address that kernels were given goes stale.
        self._placed: Memo[list[Slot]] = Memo()
        self._quantized: Memo[list[Slot]] = Memo()
        self._overlaps, self._arrivals = sharding.overlap_gather, list[Arrival]()
        self._bucket_mb, self._placed_bytes = sharding.bucket_mb, 0

    @property
    def plan(self) -> Plan:
        return [[slot.index for slot in bucket.slots] for bucket in self.buckets]

    @property
    def bucket_bytes(self) -> int:
        return self._bucket_bytes_with(0)

    def _bucket_bytes_with(self, more: int) -> int:
        is_nccl = self.comm.link is not None
        return bucket_bytes(self._bucket_mb, is_nccl, self.comm.world, self._placed_bytes + more)

    def quantized(self) -> list[Slot]:
        return self._quantized.get(
            len(self.slots), lambda: [s for s in self.slots if s.is_quantized]
        )

    def cuts(self, slot: Slot) -> bool:
        return self.is_sharded and slot.is_ours_to_replicate

    def copies(self, slot: Slot) -> float:
        """How many ranks update each of its elements."""
        return self.everyone.world / (slot.box.parts * (self.comm.world if self.cuts(slot) else 1))

    def place(self, slots: Sequence[Slot]) -> None:
        ours = [slot for slot in slots if slot.is_ours_to_replicate]
        candidates = [Candidate(slot.index, bucket_kind(slot), _nbytes(slot)) for slot in ours]
        capacity = self._bucket_bytes_with(sum(map(_nbytes, ours)))
        self.extend(fill_buckets(candidates, capacity))
        for slot in slots:
            if not slot.is_ours_to_replicate:
                slot.start, slot.stop = 0, slot.numel
                _settle(slot, None)
        self.generation += 1

    def extend(self, plan: Plan) -> None:
        for members in plan:
            slots = [self.slots[index] for index in members]
            layout = lay_out([slot.numel for slot in slots], self.comm.world)
            weights = None
            if self.is_sharded and slots[0].has_weight:
                size, dtype = layout.size // slots[0].packing, slots[0].memory.dtype
                weights = torch.zeros(size, dtype=dtype, device=self.device)
            for slot, offset in zip(slots, layout.offsets, strict=True):
                slot.start, slot.stop = 0, 0 if self.is_sharded else slot.numel
                slot.is_cut = self.is_sharded
                _settle(slot, None if weights is None else _alias(weights, offset, slot))
            if self.is_sharded:
                for member, start, stop, _ in layout.shards[self.comm.rank]:
                    slots[member].start, slots[member].stop = start, stop
            self.buckets.append(Bucket(slots, layout, weights))
            self._placed_bytes += sum(map(_nbytes, slots))
            self.generation += 1
        if plan and self.comm.world > 1:
            self.forward_order = _guess_forward_order(self.buckets)
        if plan and self.is_sharded and self.device.type == "cpu":
            return_freed_memory()  # Where the weights were.

    def clear(self) -> None:
        self.buckets, self.forward_order, self._placed_bytes = [], [], 0
        self.generation += 1
        for slot in self.slots:
            slot.home, slot.start, slot.stop, slot.is_cut = None, 0, 0, False

    def check_weights(self) -> None:
        """Take in weights whose `.data` was replaced, and refuse those moved or cast."""
        self.await_weights()
        placed = self._placed.get(self.generation, lambda: [s for s in self.slots if s.placed])
        if _are_at_home(placed):
            return
        for slot in placed:
            if _are_at_home([slot]):
                continue
            weight = slot.weight
            found = weight.dtype, tuple(weight.shape), weight.device
            known = slot.dtype, tuple(slot.shape), slot.device
            if found != known:
                raise RuntimeError(
                    f"{slot.label} was moved, cast or resized after the optimizer was built: it "
                    f"was {_describe(*known)}, and is {_describe(*found)}. Build the optimizer "
                    "after model.to()"
                )
            if slot.numel and slot.memory.untyped_storage().nbytes() == 0:
                raise RuntimeError(f"the memory of {slot.label} was freed: restore it first")
            _settle(slot, self._place_in_bucket(slot) if slot.is_cut else None)
            self.generation += 1

    def _place_in_bucket(self, slot: Slot) -> Tensor:
        bucket = next(bucket for bucket in self.buckets if slot in bucket.slots)
        assert bucket.weights is not None
        return _alias(bucket.weights, bucket.layout.offsets[bucket.slots.index(slot)], slot)

    def publish(self, updated: Container[int]) -> None:
        """Gather the new weights, in the order in which the next forward pass will need them."""
        overlaps = self._overlaps and can_arrive_late(each("param", self.slots))
        pending = []
        for bucket in self.forward_order:
            if bucket.weights is not None and any(slot.index in updated for slot in bucket.slots):
                params = each("param", bucket.slots)
                is_late = overlaps and all(type(param) is nn.Parameter for param in params)
                works = self.comm.start_gather(bucket.weights, may_be_left=overlaps)
                if is_late:
                    self._arrivals.append(Arrival(works, params, self.comm.link))
                else:
                    pending += works
        for work in pending:
            work.wait()

    def await_weights(self) -> None:
        while self._arrivals:
            self._arrivals.pop().finish()


def _nbytes(slot: Slot) -> int:
    """The mean size of a part, so that ranks with uneven parts still fill buckets alike."""
    return slot.box.whole.numel() // slot.box.parts * slot.dtype.itemsize


def _guess_forward_order(buckets: Sequence[Bucket]) -> list[Bucket]:
    """Groups such as "decay" and "no decay" each run through the whole model, side by side."""
    by_group: dict[int, list[int]] = {}
    for index, group in sorted((s.index, s.group) for bucket in buckets for s in bucket.slots):
        by_group.setdefault(group, []).append(index)
    depth = {i: at / len(members) for members in by_group.values() for at, i in enumerate(members)}
    return sorted(buckets, key=lambda bucket: min(depth[slot.index] for slot in bucket.slots))


def bucket_kind(slot: Slot) -> Hashable:
    return slot.group, slot.memory.dtype, slot.packing, slot.grad_dtype, slot.is_sent_in_step


def require_distinct_memory(slots: Sequence[Slot]) -> None:
    """Two parameters on the same memory would be parted by bucketing, or race in a kernel."""
    dense = [slot for slot in slots if slot.numel and is_dense(slot.memory, slot.order)]
    for low, high in pairwise(sorted(dense, key=lambda slot: slot.memory.data_ptr())):
        if low.memory.data_ptr() + low.memory.nbytes > high.memory.data_ptr():
            raise ValueError(
                f"{low.label} and {high.label} share memory: tie weights by using one Parameter "
                "in both modules, and give it to the optimizer once"
            )


def _describe(dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> str:
    return f"{dtype} {shape} on {device}"


def _are_at_home(slots: Sequence[Slot]) -> bool:
    """A storage can keep its identity and change its address, as in `share_memory_()`."""
    weights = locals_of(each("param", slots))
    memories = list(map(getattr, weights, repeat("_codes"), weights))  # `Slot.memory`, in bulk.
    homes = each("home", slots)
    return (
        all(map(Tensor.is_set_to, memories, homes))
        and each("dtype", memories) == each("dtype", homes)
        and addresses_of(memories) == each("address", slots)
    )


def _alias(flat: Tensor, offset: int, slot: Slot) -> Tensor:
    """A view with a storage object of its own, so that saving it does not save the bucket."""
    offset, numel = offset // slot.packing, slot.numel // slot.packing
    if numel == 0:
        return flat.new_empty(0)
    size = flat.element_size()
    storage = flat.untyped_storage()[offset * size : (offset + numel) * size]
    return flat.new_empty(0).set_(storage, 0, (numel,), (1,))


def _settle(slot: Slot, flat: Tensor | None) -> None:
    """Make the weight live in `flat`, or with None wherever it is dense in the slot's order."""
    weight = slot.memory.detach()
    if flat is None and (is_dense(weight, slot.order) or not slot.has_weight):
        slot.home = weight
    else:
        values = slot.flatten(weight)
        values = values if flat is None else flat.copy_(values)
        slot.home = unflatten(values, weight.shape, slot.order)
        slot.memory.data = slot.home
    slot.address = slot.home.data_ptr()
