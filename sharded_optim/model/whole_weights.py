"""Lets code that knows only whole weights save and load a model that is split or divided."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from sharded_optim._torch.tensors import local_of
from sharded_optim.quant.weight import QuantizedWeight
from sharded_optim.weights import lease_of
from sharded_optim.weights.saving import on_host


def is_split(model: nn.Module) -> bool:
    return any(hasattr(param, "device_mesh") for param in model.parameters())


def has_divided_weights(model: nn.Module) -> bool:
    return lease_of(model.parameters()) is not None


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(local_of(param), QuantizedWeight) for param in model.parameters())


def frozen_base(model: Any) -> list[Tensor]:
    """The matrices of a PEFT model that `save_pretrained` does not need."""
    if not hasattr(type(model), "get_base_model"):
        return []
    # PEFT saves these too if they were resized or adapted.
    ends = (getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
    kept = {param for module in ends if module is not None for param in module.parameters()}
    return [
        param
        for name, param in model.named_parameters()
        if not (param.requires_grad or param.ndim < 2 or param in kept)
        and model.peft_config.keys().isdisjoint(name.split("."))
    ]


def gather(
    model: nn.Module,
    keep: bool,
    only_trained: bool = False,
    without: Collection[Tensor] = (),
) -> dict[str, Any]:
    """Ranks that `keep` them get the weights in host memory, with tied ones still tied.

    Collective if any are DTensors. Quantized ones come as their values.
    """
    dropped = set(map(id, without))
    entries = {k: v for k, v in model.state_dict(keep_vars=True).items() if id(v) not in dropped}
    if only_trained:
        entries = {name: t for name, t in entries.items() if getattr(t, "requires_grad", False)}
    entries, gathered = on_host(entries) if keep else entries, dict[int, Tensor]()
    for key, tensor in {id(t): t for t in entries.values() if isinstance(t, Tensor)}.items():
        whole = whole_of(tensor) if keep or hasattr(tensor, "device_mesh") else tensor
        if keep:
            gathered[key] = whole.cpu()
    return {name: gathered.get(id(value), value) for name, value in entries.items()} if keep else {}


@torch.inference_mode(False)  # A DTensor cannot be detached in that mode.
def whole_of(tensor: Tensor) -> Tensor:
    """Returns all of a tensor's values as a plain one. Collective if it is split."""
    whole: Any = tensor.detach()
    if hasattr(whole, "device_mesh"):
        # An offloaded shard is on the host, where NCCL cannot reach it.
        whole = whole.to(whole.device_mesh.device_type).full_tensor()
    return whole.dequantize().to(whole.dtype) if isinstance(whole, QuantizedWeight) else whole


def accept_on_load(model: nn.Module) -> None:
    """Make `load_state_dict` take this rank's part of each whole tensor. It sends nothing."""
    model.register_load_state_dict_pre_hook(_take_own_parts)


def _take_own_parts(model: nn.Module, entries: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, param in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        whole = entries.get(name)
        is_whole = whole is not None and not hasattr(whole, "device_mesh")
        if is_whole and hasattr(param, "device_mesh"):
            entries[name] = own_part(entries[name], param)


def own_part(whole: Tensor, like: Any) -> Tensor:
    """Returns a DTensor that is split, placed and quantized as `like` is. It sends nothing."""
    from torch.distributed.tensor import distribute_tensor

    own = local_of(like)
    if isinstance(own, QuantizedWeight) and not isinstance(whole, QuantizedWeight):
        whole = own.quantize_alike(whole)  # A part does not show its scales.
    part = distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None)
    return part.to(like.device)
