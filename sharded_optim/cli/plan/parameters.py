"""The sizes of a job's weights, gradients and optimizer state, and each rank's share of them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from sharded_optim.cli import models
from sharded_optim.cli.plan.choices import PRECISIONS, Job
from sharded_optim.formats.storage import quantized_storage, resolve_storage
from sharded_optim.layout.buckets import Candidate, bucket_bytes, ceil_div, fill_buckets, lay_out
from sharded_optim.optimizers.catalogue import RULES
from sharded_optim.optimizers.detached import Detached, without_engine
from sharded_optim.options import DTYPES, Precision, Sharding
from sharded_optim.quantize import default_group_size, layers_for
from sharded_optim.sharding.slot import Part, Slot, Split, Treatment
from sharded_optim.state.store import requests_for, size_of

_Fragments = list[list[Slot]]  # For each rank, copies of slots that describe only its part.


class RankState(NamedTuple):
    """One rank's bytes of optimizer state, and the number of elements that it updates."""

    state: int
    elements: int


class Parameters:
    """Raises ValueError if the job's rule or scheme cannot take this model."""

    def __init__(self, model: Any, job: Job, casts_adapters: bool = False) -> None:
        """PEFT keeps adapters in fp32, and a config casts them along with the model."""
        self._model, self._job = model, job
        named = enumerate(model.named_parameters())
        self.all = [Slot(index, 0, param, name, Treatment()) for index, (name, param) in named]
        self.trained = [slot for slot in self.all if slot.param.requires_grad]
        self.quantized = _quantized_weights(model, job)
        for slot in self.trained if casts_adapters else ():
            slot.dtype = DTYPES[job.dtype]
        rule = RULES[job.optimizer]
        rule = rule._replace(optimizer=without_engine(rule.optimizer))
        self.footprint = cast(Detached, rule.build(model, **job.rule_options)).plan(self.trained)
        self._annexes = list(self.footprint.annexes)
        self._fragments_at, self._share_at = cache(self._divide), cache(self._largest_share)

    def precisions(self) -> list[str]:
        """A smaller master is on offer only where it applies."""
        is_grouped = any(self.quantized.values()) and self._job.lora_rank is None
        has_bf16 = any(slot.dtype == torch.bfloat16 for slot in self.trained)
        applies = {"auto": True, "remainder8": has_bf16, "fp16": is_grouped}
        return [name for name, precision in PRECISIONS.items() if applies[precision.master]]

    def weight_bytes(self, slot: Slot) -> int:
        if slot.param not in self.quantized:
            return gradient_bytes(slot)
        if group_size := self.quantized[slot.param]:
            scales = slot.numel // group_size
        else:
            scales = 1 if self._job.quantize == "fp8" else slot.shape[0]
        codes_a_byte = 2 if str(self._job.quantize).endswith("w4") else 1
        return slot.numel // codes_a_byte + 4 * scales

    def bucket_bytes(self) -> int:
        size = sum(map(gradient_bytes, self.trained))
        return bucket_bytes(Sharding().bucket_mb, True, self._job.gpus, size)

    def by_unit(self, size: Callable[[Slot], int]) -> tuple[int, list[int]]:
        """Totals for what FSDP2 gathers together: all that is outside the layers, and each one."""
        sizes = {slot.param: size(slot) for slot in self.all}
        layers = [sum(sizes[p] for p in layer.parameters()) for layer in models.layers(self._model)]
        return sum(sizes.values()) - sum(layers), sorted(layers)

    def largest_share(self, stage: int, precision: Precision) -> RankState:
        """Returns the fullest rank's share, computed by the code that lays out real state."""
        alike = 0 if self._job.gpus == 1 else 1 if stage == 2 else stage
        return self._share_at(alike, precision)

    def _largest_share(self, stage: int, precision: Precision) -> RankState:
        return max(
            RankState(
                sum(self._state_bytes(slot, precision) for slot in held),
                sum(slot.part.length for slot in held if slot.has_weight),
            )
            for held in self._fragments_at(stage)
        )

    def _divide(self, stage: int) -> _Fragments:
        gpus = self._job.gpus
        if stage == 0:
            return [[_fragment(s, 0, s.numel) for s in (*self.trained, *self._annexes)]]
        by_rank: _Fragments = [[] for _ in range(gpus)]
        buckets = [self._annexes] if self._annexes else []
        if stage == 3:  # Rank 0 has the most rows under FSDP2, and the most of the annexes.
            by_rank = [[_first_rows(slot, gpus) for slot in self.trained]]
        else:
            candidates = (  # Parameter groups share no bucket.
                Candidate(s.index, (s.dtype, s.param in self.quantized, s.group), gradient_bytes(s))
                for s in self.trained
            )
            plan = fill_buckets(candidates, self.bucket_bytes())
            buckets += [[self.all[index] for index in members] for members in plan]
        for members in buckets:
            shards = lay_out([slot.numel for slot in members], gpus).shards
            for held, shard in zip(by_rank, shards, strict=False):
                held += [_fragment(members[number], a, b) for number, a, b, _ in shard]
        return by_rank

    def _state_bytes(self, slot: Slot, precision: Precision) -> int:
        fields, is_quantized = slot.treatment.fields, slot.param in self.quantized
        dtype = torch.float32 if is_quantized else slot.dtype
        storage = resolve_storage(precision, dtype, "the model", {field.kind for field in fields})
        if is_quantized:
            master = precision.master if self.quantized[slot.param] else "fp32"
            storage = quantized_storage(storage, master)
        return size_of(requests_for(slot, storage, fields))


def gradient_bytes(slot: Slot) -> int:
    return slot.numel * slot.dtype.itemsize


def _fragment(slot: Slot, start: int, stop: int) -> Slot:
    held = copy.copy(slot)
    held.part = Part(start, stop)
    return held


def _first_rows(slot: Slot, ranks: int) -> Slot:
    shape = torch.Size([*(ceil_div(rows, ranks) for rows in slot.shape[:1]), *slot.shape[1:]])
    held = _fragment(slot, 0, shape.numel())
    held.split = Split(slot.split.box._replace(shape=shape))
    return held


def _quantized_weights(model: Any, job: Job) -> dict[Tensor, int]:
    """Each with the size of its groups, or 0."""
    if job.quantize is None:
        return {}
    layers = layers_for(model, job.quantize, job.group_size, None)
    group = job.group_size or (2 if job.quantize.endswith("w4") else 1)
    for name, layer in layers.items():
        if (width := layer.weight.shape[1]) % group:
            raise ValueError(
                f"layer {name!r} cannot be quantized: groups of {group} do not divide its "
                f"width {width}"
            )
    return {
        layer.weight: job.group_size or default_group_size(layer, job.quantize, layer.weight.shape)
        for layer in layers.values()
    }
