"""The buffers in which this rank sums its fragments of the gradients, and the sending into them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharded_optim.gradients.away import Addition, AwaySums
from sharded_optim.gradients.exchange import Exchange, Shipment
from sharded_optim.gradients.gloo import GlooExchange
from sharded_optim.gradients.nccl import NcclExchange
from sharded_optim.gradients.record import GradientRecord
from sharded_optim.sharding.partition import Bucket, Partition
from sharded_optim.sharding.slot import Slot

Listener = Callable[[int, Tensor], None]  # It gets a parameter's number, and our fragment.


class BucketSums:
    def __init__(
        self, partition: Partition, listener: Listener | None, away: AwaySums | None
    ) -> None:
        """`listener` hears of each offloaded fragment that has come, and stays on the device."""
        sharding, link = partition.sharding, partition.everyone.link
        self._partition, self._listener, self._away = partition, listener, away
        self._buffers: dict[Bucket, Tensor | None] = {}  # None where the sums are away.
        self.exchange: Exchange = (
            GlooExchange(sharding.reduce_dtype, depth=2 if sharding.overlap else 0)
            if link is None
            else NcclExchange(sharding.reduce_dtype, link)
        )

    def is_away(self, bucket: Bucket | None) -> bool:
        return self._away is not None and bucket is not None and self._away.takes(bucket)

    def reserve(self, records: Sequence[GradientRecord]) -> None:
        """Takes the memory of those among their sums that are away."""
        new = [r for r in records if self.is_away(r.bucket) and r.bucket not in self._buffers]
        if new and self._away is not None:
            owned = {r.slot: _dtype_of_sums(r.slot) for r in new if r.slot.part.length}
            made = self._away.allocate(owned)
            for record in new:
                assert record.bucket is not None
                record.sums, self._buffers[record.bucket] = made.get(record.slot), None

    def send(
        self, bucket: Bucket, records: Sequence[GradientRecord], grads: Sequence[Tensor | None]
    ) -> None:
        """Collective. `grads` replace the sums, or add to them where `records` have averages."""
        if self.is_away(bucket):
            return self._send_away(bucket, records, grads)
        if (sums := self._buffers.get(bucket)) is None:
            sums = self._allocate(bucket, records)
        averages = [average for record in records if (average := record.average)]
        adds = not all(average.is_zero for average in averages)
        preparations = [r.sums.zero_ for r in records if r.sums is not None and not r.average]
        preparations += [work for average in averages for work in average.prepare_to_add()]
        notices = [
            partial(self._listener, r.slot.index, r.sums)
            for r in records
            if self._listener and r.slot.part.is_cut and r.slot.treatment.is_offloaded
            if r.sums is not None
        ]
        self._ship(bucket, grads, sums, notices, preparations if adds else None)

    def free(self, records: Sequence[GradientRecord]) -> None:
        for record in records:
            record.forget_sums()
            record.sums = None
        self._buffers = {}
        self.exchange.release()

    def _send_away(
        self, bucket: Bucket, records: Sequence[GradientRecord], grads: Sequence[Tensor | None]
    ) -> None:
        """Replicas first sum their gradients on the device, in a buffer that then leaves it."""
        assert self._away is not None
        self.reserve(records)
        fresh, sums = dict(enumerate(grads)), None
        if bucket.replicas.world > 1:
            dtype, size = _dtype_of_sums(bucket.slots[0]), bucket.layout.shard_size
            sums = torch.empty(size, dtype=dtype, device=self._partition.device)
            fresh = {f.member: sums[f.in_shard] for f in bucket.layout.shards[bucket.replicas.rank]}
        additions = []
        for member, record in enumerate(records):
            average = record.average
            keeps = average is not None and not average.is_zero
            factor = average.factor if average and average.is_scaled else None
            # A step uses the sums of a split tensor if any rank's part of it has a gradient.
            needs_zeros = average.is_zero if average else record.slot.split.box.parts > 1
            if (values := fresh.get(member)) is None and needs_zeros:
                values = torch.zeros(record.slot.part.length, **_like(record.slot))
            if record.sums is not None:
                additions.append(Addition(record.slot.index, record.sums, values, keeps, factor))
            if average is not None:
                average.prepare_to_add()
        if sums is None:
            self._away.add(additions)
        else:
            self._ship(bucket, grads, sums, [partial(self._away.add, additions)], None)

    def _ship(
        self,
        bucket: Bucket,
        grads: Sequence[Tensor | None],
        sums: Tensor,
        on_arrival: Sequence[Callable[[], None]],
        preparations: Sequence[Callable[[], object]] | None,
    ) -> None:
        """With no `preparations`, the sums are replaced."""
        layout, dtype, adds = bucket.layout, bucket.slots[0].grad_dtype, preparations is not None
        rows = sums.view(-1, layout.shard_size)
        shipment = Shipment(
            bucket.replicas, layout, grads, dtype, rows, adds, on_arrival, preparations or ()
        )
        self.exchange.send(shipment, self._partition.bucket_bytes())

    def _allocate(self, bucket: Bucket, records: Sequence[GradientRecord]) -> Tensor:
        layout, first = bucket.layout, bucket.slots[0]
        size = layout.shard_size if first.part.is_cut else layout.size
        sums = self._buffers[bucket] = torch.zeros(size, **_like(first))
        if first.part.is_cut:
            for fragment in layout.shards[bucket.replicas.rank]:
                records[fragment.member].sums = sums[fragment.in_shard]
        else:
            for record, offset in zip(records, layout.offsets, strict=True):
                record.sums = sums[offset : offset + record.slot.numel]
        return sums


def _dtype_of_sums(slot: Slot) -> torch.dtype:
    """One rank alone adds up its gradients in their own type, as torch does."""
    is_alone = slot.replica_count == 1
    return slot.grad_dtype if is_alone else torch.promote_types(slot.grad_dtype, torch.float32)


def _like(slot: Slot) -> dict[str, Any]:
    return {"dtype": _dtype_of_sums(slot), "device": slot.device}
