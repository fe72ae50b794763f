"""The data-parallel ranks, and what keeps their copies of a model equal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim.quant.weight import QuantizedWeight
from sharded_optim.sharding.experts import expert_prefixes, is_marked

_MESSAGE_BYTES = 2**25


class Replicas(NamedTuple):
    group: dist.ProcessGroup | None  # None is the world.

    @property
    def world(self) -> int:
        return dist.get_world_size(self.group) if dist.is_initialized() else 1

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group) if dist.is_initialized() else 0

    def equalize_model(self, model: nn.Module, device: torch.device) -> None:
        """The optimizer does this for its own parameters, but not once FSDP2 has cut them."""
        if self.world == 1:
            return
        named = chain(model.named_parameters(), model.named_buffers())
        tensors = _without_experts((pair for pair in named if not pair[1].is_meta), model)
        facts: list[Any] = [None] * self.world
        own = [(name, tuple(tensor.shape), str(tensor.dtype)) for name, tensor in tensors.items()]
        dist.all_gather_object(facts, own, group=self.group)
        for theirs in facts:
            if theirs != facts[0]:
                name = min(set(theirs) ^ set(facts[0]), default=("the order of tensors",))[0]
                raise ValueError(f"ranks disagree on {name}: build the same model on each")
        plain = (t.contents if isinstance(t, QuantizedWeight) else [t] for t in tensors.values())
        self._broadcast(chain.from_iterable(plain), device)

    def equalize_buffers(self, model: nn.Module, device: torch.device) -> None:
        """Copies the buffers of the state dict. The others are caches, which may differ by rank."""
        if self.world > 1:
            buffers = [
                (f"{prefix}.{name}".removeprefix("."), buffer)
                for prefix, module in model.named_modules()
                for name, buffer in module.named_buffers(recurse=False)
                if name not in module._non_persistent_buffers_set
            ]
            self._broadcast(_without_experts(buffers, model).values() if buffers else (), device)

    @torch.no_grad()
    def _broadcast(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        """Sends the first replica's tensors, as bytes, since gloo lacks some types."""
        for message in _messages(tensors):
            parts = [
                tensor.to(device).contiguous().view(-1).view(torch.uint8) for tensor in message
            ]
            flat = torch.cat(parts)
            dist.broadcast(flat, group=self.group, group_src=0)
            received = zip(message, flat.split([len(part) for part in parts]), strict=True)
            for tensor, part in received if self.rank > 0 else ():
                values = part.clone().view(tensor.dtype).view(tensor.shape)  # A clone is aligned.
                if 0 in tensor.stride():  # An expanded tensor cannot be written to.
                    tensor.data = values.to(tensor.device)
                else:
                    tensor.copy_(values)


def groups_of(mpu: Any) -> dict[str, dist.ProcessGroup | None]:
    """`Sharding`'s groups, from the getters that Megatron and DeepSpeed have for them."""

    def ask(*kinds: str) -> dist.ProcessGroup | None:
        getters = (getattr(mpu, f"get_{kind}_parallel_group", None) for kind in kinds)
        return next((getter() for getter in getters if getter is not None), None)

    pipeline = ask("pipeline_model", "pipe")
    # In a pipeline, the model's group spans the stages.
    within_stage = ("tensor_model", "slice") if pipeline and pipeline.size() > 1 else ()
    model = ask(*within_stage, "model")
    if pipeline and model and len(_ranks_in(model) & _ranks_in(pipeline)) > 1:
        if model.size() > pipeline.size():
            raise ValueError("mpu has a pipeline, and lacks get_tensor_model_parallel_group")
        model = None
    return {
        "group": mpu.get_data_parallel_group(),
        "model_group": model,
        "expert_group": ask("expert_model", "expert"),
        "pipeline_group": pipeline,
    }


def _ranks_in(group: dist.ProcessGroup) -> set[int]:
    return set(dist.get_process_group_ranks(group))


def _without_experts(named: Iterable[tuple[str, Tensor]], model: nn.Module) -> dict[str, Tensor]:
    """They differ among ranks. The optimizer makes the replicas of each equal."""
    experts = expert_prefixes(model)
    return {name: t for name, t in named if not (is_marked(t) or name.startswith(experts))}


def _messages(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    message, size = list[Tensor](), 0
    for tensor in tensors:
        if tensor.layout == torch.strided and tensor.numel() > 0:
            message.append(tensor)
            size += tensor.nbytes
        if size >= _MESSAGE_BYTES:
            yield message
            message, size = [], 0
    if message:
        yield message
