"""The sizes of a job's weights, gradients and optimizer state, and each rank's share of them."""

from __future__ import annotations

import copy
from functools import cache, cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from sharded_optim.cli import models
from sharded_optim.cli.plan.choices import PRECISIONS, Job
from sharded_optim.formats.storage import quantized_storage, resolve_storage
from sharded_optim.layout import buckets
from sharded_optim.optimizers.catalogue import RULES
from sharded_optim.optimizers.detached import Detached, without_engine
from sharded_optim.options import Precision, Sharding
from sharded_optim.quantize import default_group_size, layers_for
from sharded_optim.sharding.slot import Part, Slot, Treatment
from sharded_optim.state.store import requests_for, size_of
from sharded_optim.weights.dividing import large_slots
from sharded_optim.weights.fetcher import batch_bytes
from sharded_optim.weights.forecast import Forecast, Key

_Fragments = list[list[Slot]]  # For each rank, copies of slots that describe only its part.


class RankState(NamedTuple):
    """One rank's bytes of optimizer state, and the number of elements that it updates."""

    state: int
    elements: int


class Parameters:
    """Raises ValueError if the job's rule or scheme cannot take this model."""

    def __init__(self, model: Any, job: Job) -> None:
        self._model, self._job = model, job
        named = enumerate(model.named_parameters())
        self.all = [Slot(index, 0, param, name, Treatment()) for index, (name, param) in named]
        self.trained = [slot for slot in self.all if slot.param.requires_grad]
        self.quantized = _quantized_weights(model, job)
        self.all_weight_bytes = sum(map(self.weight_bytes, self.all))
        self.all_gradient_bytes = sum(map(gradient_bytes, self.trained))
        # Those that stage 3 divides.
        self._large = dict.fromkeys(large_slots(self.all, Sharding(stage=3), job.gpus))
        self.piece_bytes = sum(map(self._piece_bytes, self._large))
        self.divided_bytes = sum(map(self.weight_bytes, self._large))
        self.batch_bytes = batch_bytes(None, job.gpus > 1, job.gpus, self.divided_bytes)
        rule = RULES[job.optimizer]
        rule = rule._replace(optimizer=without_engine(rule.optimizer))
        self.footprint = cast(Detached, rule.build(model, **job.rule_options)).plan(self.trained)
        self._annexes = list(self.footprint.annexes)
        self._fragments_at, self._share_at = cache(self._divide), cache(self._largest_share)
        self.fetched_bytes, self.bucket_sizes = cache(self._fetched), cache(self._bucket_sizes)
        self.operations_a_token = cache(self._operations)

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

    def sum_bytes(self, elements: int) -> int:
        """One rank alone sums gradients in their own type."""
        return elements * (4 if self._job.gpus > 1 else self.trained[0].dtype.itemsize)

    def wire_bytes(self, stage: int) -> int:
        """What a reduction of all gradients sends. At stage 0 that is a ring in fp32, twice."""
        widening = 4 // self.trained[0].dtype.itemsize
        return self.all_gradient_bytes * (1 if stage else 2 * widening)

    def bucket_bytes(self) -> int:
        gpus = self._job.gpus
        return buckets.bucket_bytes(None, gpus > 1, gpus, self.all_gradient_bytes)

    @cached_property
    def layer_count(self) -> int:
        return len(models.layers(self._model))

    @cached_property
    def width(self) -> int:
        return getattr(self._model.config.get_text_config(), "hidden_size", 0)

    @property
    def layer_input_bytes(self) -> int:
        """Of one token, in one layer."""
        return self.width * self._model.dtype.itemsize

    def _operations(self, seq_len: int) -> tuple[float, float]:
        """In forward and in backward: the products with weights, and causal attention."""
        config, head = self._model.config.get_text_config(), self._model.get_output_embeddings()
        tables = {m.weight for m in self._model.modules() if isinstance(m, torch.nn.Embedding)}
        tables -= {getattr(head, "weight", None)}  # They are only looked up.
        chosen = getattr(config, "num_experts_per_tok", None)

        def multiplied(slot: Slot) -> float:
            if slot.param in tables:
                return 0
            has_experts = chosen and len(slot.shape) == 3 and "experts" in str(slot.name)
            return slot.shape[1:].numel() * chosen if chosen and has_experts else slot.numel

        used, trained = (sum(map(multiplied, slots)) for slots in (self.all, self.trained))
        attention = self.layer_count * self.width * seq_len
        return 2 * (used + attention), 2 * (used + trained + 2 * attention)

    def _piece_bytes(self, slot: Slot) -> int:
        return self.weight_bytes(slot) * buckets.piece_of(slot.numel, self._job.gpus) // slot.numel

    def _fetched(self, checkpointing: bool) -> int:
        """The most bytes of whole weights that stage 3 has at hand, once it knows their order."""
        numbers = {slot.param: number for number, slot in enumerate(self._large)}
        sizes = dict(enumerate(map(self.weight_bytes, self._large)))
        backward = list(reversed(sizes))
        if checkpointing:
            for layer in models.layers(self._model):
                if again := [numbers[param] for param in layer.parameters() if param in numbers]:
                    at = backward.index(again[-1])
                    backward[at:at] = again
        forecast, held, most = Forecast(lambda key: sizes.get(key[0], 0)), set[Key](), 0
        for is_learnt in (False, True):
            for is_backward, order in ((False, list(sizes)), (True, backward)):
                for number in order:
                    forecast.note((number, 0), is_backward, 2 * self.batch_bytes)
                    if is_learnt:
                        held -= set(forecast.unwanted(held))
                        held |= {(number, 0), *forecast.expected}
                        most = max(most, sum(sizes[each] for each, _ in held))
            forecast.start_over()
        return most

    def _buckets(self, stage: int) -> list[list[Slot]]:
        def kind(slot: Slot) -> tuple[Any, ...]:
            is_divided = stage == 3 and slot in self._large
            return slot.dtype, slot.param in self.quantized, slot.group, is_divided

        candidates = (buckets.Candidate(s.index, kind(s), gradient_bytes(s)) for s in self.trained)
        plan = buckets.fill_buckets(candidates, self.bucket_bytes())
        return [[self.all[index] for index in members] for members in plan]

    def _bucket_sizes(self, stage: int) -> list[int]:
        """Their gradients' bytes, in the order of backward."""
        in_order = sorted(self._buckets(stage), key=lambda members: -members[-1].index)
        return [sum(map(gradient_bytes, members)) for members in in_order]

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
        for members in filter(None, [self._annexes, *self._buckets(stage)]):
            is_divided = stage == 3 and members[0] in self._large
            lay_out = buckets.lay_out_pieces if is_divided else buckets.lay_out
            shards = lay_out([slot.numel for slot in members], gpus).shards
            for held, shard in zip(by_rank, shards, strict=True):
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
