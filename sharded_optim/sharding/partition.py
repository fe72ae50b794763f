"""Gives every element of every weight an owner, and keeps the replicas equal."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from sharded_optim.layout.buckets import BucketLayout, Candidate, fill_buckets, lay_out
from sharded_optim.layout.order import is_dense
from sharded_optim.layout.slot import Slot
from sharded_optim.options import Sharding
from sharded_optim.sharding.communicator import Communicator

Plan = list[list[int]]  # The parameter numbers in each bucket.


@dataclass(eq=False)
class Bucket:
    slots: list[Slot]
    layout: BucketLayout
    weights: Tensor | None  # Only where weights have to be gathered.


class Partition:
    def __init__(self, comm: Communicator, sharding: Sharding, device: torch.device) -> None:
        self.comm, self.device = comm, device
        self.is_sharded = sharding.stage > 0 and comm.world > 1
        self.slots: list[Slot] = []
        self.buckets: list[Bucket] = []
        self.generation = 0  # Grows whenever an address that kernels were given goes stale.
        self._capacity = sharding.bucket_mb * 2**20

    @property
    def plan(self) -> Plan:
        return [[slot.index for slot in bucket.slots] for bucket in self.buckets]

    def plan_for(self, slots: Iterable[Slot]) -> Plan:
        candidates = (
            Candidate(s.index, (s.group, s.dtype, s.grad_dtype), s.numel * s.dtype.itemsize)
            for s in slots
        )
        return fill_buckets(candidates, self._capacity)

    def broadcast(self, slots: Iterable[Slot]) -> None:
        if self.comm.world == 1:
            return
        for slot in slots:
            weight = slot.param.detach()
            if type(weight).__torch_dispatch__ is Tensor.__torch_dispatch__:
                flat = slot.flatten(weight)
                self.comm.broadcast(flat)
                if flat.data_ptr() != weight.data_ptr():
                    weight.copy_(slot.unflatten(flat))

    def extend(self, plan: Plan) -> None:
        for members in plan:
            slots = [self.slots[index] for index in members]
            layout = lay_out([slot.numel for slot in slots], self.comm.world)
            weights = None
            if self.is_sharded:
                weights = torch.zeros(layout.size, dtype=slots[0].dtype, device=self.device)
            for slot, offset in zip(slots, layout.offsets, strict=True):
                slot.start, slot.stop = 0, 0 if self.is_sharded else slot.numel
                _settle(slot, None if weights is None else _alias(weights, offset, slot.numel))
            if self.is_sharded:
                for member, start, stop, _ in layout.shards[self.comm.rank]:
                    slots[member].start, slots[member].stop = start, stop
            self.buckets.append(Bucket(slots, layout, weights))
            self.generation += 1

    def clear(self) -> None:
        self.buckets = []
        self.generation += 1
        for slot in self.slots:
            slot.home, slot.start, slot.stop = None, 0, 0

    def check_weights(self) -> None:
        """Take in weights whose `.data` was replaced, and refuse those moved or cast."""
        for slot in self.slots:
            param, home = slot.param, slot.home
            if home is None or (param.dtype is slot.dtype and _is_at(param, home)):
                continue
            if (param.shape, param.dtype, param.device) != (slot.shape, slot.dtype, slot.device):
                raise RuntimeError(
                    f"{slot.label} was moved, cast or resized after the optimizer was built: it "
                    f"was {slot.dtype} {tuple(slot.shape)} on {slot.device}, and is {param.dtype} "
                    f"{tuple(param.shape)} on {param.device}. Build the optimizer after model.to()"
                )
            _settle(slot, slot.flatten(home) if self.is_sharded else None)
            self.generation += 1

    def publish(self, updated: Container[int]) -> None:
        pending = []
        for bucket in self.buckets:
            if bucket.weights is not None and any(slot.index in updated for slot in bucket.slots):
                pending += self.comm.start_gather(bucket.weights)
        for work in pending:
            work.wait()


def require_distinct_memory(slots: Sequence[Slot]) -> None:
    """Two parameters on the same memory would be parted by bucketing, or race in a kernel."""
    dense = [slot for slot in slots if slot.numel and is_dense(slot.param, slot.order)]
    for low, high in pairwise(sorted(dense, key=lambda slot: slot.param.data_ptr())):
        if low.param.data_ptr() + low.param.nbytes > high.param.data_ptr():
            raise ValueError(
                f"{low.label} and {high.label} share memory: tie weights by using one Parameter "
                "in both modules, and give it to the optimizer once"
            )


def _is_at(param: Tensor, home: Tensor) -> bool:
    return (
        param.data_ptr() == home.data_ptr()
        and param.stride() == home.stride()
        and param.shape == home.shape
    )


def _alias(flat: Tensor, offset: int, numel: int) -> Tensor:
    """A view with a storage object of its own, so that saving it does not save the bucket."""
    if numel == 0:
        return flat.new_empty(0)
    size = flat.element_size()
    storage = flat.untyped_storage()[offset * size : (offset + numel) * size]
    return flat.new_empty(0).set_(storage, 0, (numel,), (1,))


def _settle(slot: Slot, flat: Tensor | None) -> None:
    """Make the weight live in `flat`, or with None wherever it is dense in the slot's order."""
    weight = slot.param.detach()
    if flat is None and is_dense(weight, slot.order):
        slot.home = weight
        return
    values = slot.flatten(weight)
    slot.home = slot.unflatten(values if flat is None else flat.copy_(values))
    slot.param.data = slot.home
