"""The data-parallel ranks, and what keeps their copies of a model equal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim.quant.weight import QuantizedWeight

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
        tensors = dict(chain(model.named_parameters(), model.named_buffers()))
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
        """Those of the state dict. The others are caches, which may grow differently by rank."""
        if self.world > 1:
            buffers = (
                buffer
                for module in model.modules()
                for name, buffer in module.named_buffers(recurse=False)
                if name not in module._non_persistent_buffers_set
            )
            self._broadcast(buffers, device)

    @torch.no_grad()
    def _broadcast(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        """From the first replica. They travel as bytes, since gloo lacks some types."""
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
