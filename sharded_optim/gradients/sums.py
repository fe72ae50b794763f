"""The buffers in which this rank sums its fragments of the gradients, and the sending into them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from sharded_optim.gradients.exchange import Exchange, Shipment
from sharded_optim.gradients.gloo import GlooExchange
from sharded_optim.gradients.nccl import NcclExchange
from sharded_optim.gradients.record import GradientRecord
from sharded_optim.sharding.partition import Bucket, Partition

Listener = Callable[[int, Tensor], None]  # It gets a parameter's number, and our fragment.


class BucketSums:
    def __init__(self, partition: Partition, listener: Listener | None) -> None:
        """`listener` hears of each offloaded fragment as soon as its sum has arrived."""
        sharding, link = partition.sharding, partition.everyone.link
        self._partition, self._listener = partition, listener
        self._buffers: dict[Bucket, Tensor] = {}
        self.exchange: Exchange = (
            GlooExchange(sharding.reduce_dtype, depth=2 if sharding.overlap else 0)
            if link is None
            else NcclExchange(sharding.reduce_dtype, link)
        )

    def send(
        self, bucket: Bucket, records: Sequence[GradientRecord], grads: Sequence[Tensor | None]
    ) -> None:
        """Collective. `grads` replace the sums, or add to them where `records` have averages."""
        if bucket not in self._buffers:
            self._allocate(bucket, records)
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
        shipment = Shipment(
            bucket.replicas,
            bucket.layout,
            grads,
            bucket.slots[0].grad_dtype,
            self._buffers[bucket].view(-1, bucket.layout.shard_size),
            adds,
            notices,
            preparations if adds else (),
        )
        self.exchange.send(shipment, self._partition.bucket_bytes())

    def free(self, records: Sequence[GradientRecord]) -> None:
        for record in records:
            record.forget_sums()
            record.sums = None
        self._buffers = {}
        self.exchange.release()

    def _allocate(self, bucket: Bucket, records: Sequence[GradientRecord]) -> None:
        layout, is_cut = bucket.layout, bucket.slots[0].part.is_cut
        dtype = torch.promote_types(bucket.slots[0].grad_dtype, torch.float32)
        size = layout.shard_size if is_cut else layout.size
        sums = self._buffers[bucket] = torch.zeros(size, dtype=dtype, device=self._partition.device)
        if is_cut:
            for fragment in layout.shards[bucket.replicas.rank]:
                records[fragment.member].sums = sums[fragment.in_shard]
        else:
            for record, offset in zip(records, layout.offsets, strict=True):
                record.sums = sums[offset : offset + record.slot.numel]
