"""Keeps the replicas' copies of a model's weights and buffers equal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim._torch.layers import is_persistent
from sharded_optim.quant.weight import QuantizedWeight
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.experts import expert_prefixes, is_marked
from sharded_optim.weights import is_divided

_MESSAGE_BYTES = 2**25


def communicator_of(group: dist.ProcessGroup | None, device: torch.device) -> Communicator:
    """Collective. None stands for all ranks. Once dropped, its connections serve an optimizer."""
    group = group or dist.group.WORLD
    return Communicator() if group is None else Communicator.joining([group], device)


def equalize_model(model: nn.Module, replicas: Communicator, device: torch.device) -> None:
    """Gives all replicas the first one's parameters and buffers."""
    if replicas.world == 1:
        return
    named = chain(model.named_parameters(), model.named_buffers())
    tensors = _without_experts([pair for pair in named if not pair[1].is_meta], model)
    facts: dict[str, object] = {name: (t.dtype, tuple(t.shape)) for name, t in tensors.items()}
    facts["the order of tensors"] = list(tensors)
    replicas.require_equal(facts, "Build the same model on each")
    plain = (t.contents if isinstance(t, QuantizedWeight) else [t] for t in tensors.values())
    whole = (t for t in chain.from_iterable(plain) if not is_divided(t))
    broadcast(whole, replicas, device)


def shared_buffers(model: nn.Module) -> list[Tensor]:
    """Returns the buffers of the state dict. The others are caches, which may differ by rank."""
    buffers = [
        (f"{prefix}.{name}".removeprefix("."), buffer)
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_persistent(module, name)
    ]
    return list(_without_experts(buffers, model).values()) if buffers else []


@torch.no_grad()
def broadcast(tensors: Iterable[Tensor], replicas: Communicator, device: torch.device) -> None:
    """Sends the first replica's tensors to the others, many in one message."""
    for message in _messages(tensors):
        parts = [tensor.to(device).contiguous().view(-1).view(torch.uint8) for tensor in message]
        replicas.broadcast(flat := torch.cat(parts))
        if replicas.rank == 0:
            continue
        for tensor, part in zip(message, flat.split(list(map(len, parts))), strict=True):
            values = part.clone().view(tensor.dtype).view(tensor.shape)  # A clone is aligned.
            if 0 in tensor.stride():  # An expanded tensor cannot be written to.
                tensor.data = values.to(tensor.device)
            else:
                tensor.copy_(values)


def _without_experts(named: list[tuple[str, Tensor]], model: nn.Module) -> dict[str, Tensor]:
    """Leaves out experts, which differ among ranks. The optimizer equalizes their replicas."""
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
